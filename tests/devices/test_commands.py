import asyncio

from farm.core.lab.device import Device
from farm.devices import commands
from farm.devices.local import LocalTransport

DEVICE = Device("pi")


def test_the_status_is_read_although_something_left_running_prints_on():
    ignored = [].append
    assert (
        asyncio.run(commands.run(LocalTransport(), DEVICE, "yes & sleep 0.1; exit 3", ignored, ignored)) == 3
    )
