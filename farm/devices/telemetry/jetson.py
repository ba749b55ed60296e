"""A Jetson's GPU load, power mode and over-current events, and its power rails before JetPack 5."""

from __future__ import annotations

import re

from farm.core.lab.device import Device
from farm.core.lab.telemetry import Telemetry
from farm.devices.telemetry.files import Files, present, ratio, unique

SCRIPT = """
first sys/devices/gpu.0/load sys/devices/platform/gpu.0/load var/lib/nvpmodel/status
first sys/class/hwmon/hwmon*/oc[1-3]_event_cnt
for monitor in sys/bus/i2c/drivers/ina3221x/*/iio:device*; do
    first "$monitor"/rail_name_[0-2] "$monitor"/in_power[0-2]_input
done
"""


def read(files: Files, device: Device) -> Telemetry:
    loads = files.find(r"sys/devices/(platform/)?gpu\.0/load$")
    load = {"gpu": ratio(files.number(loads[0], 1000)) if loads else None}
    watts: dict[str, float | None] = {}
    for rail in files.find(r"sys/bus/i2c/drivers/ina3221x/[^/]+/iio:device\d+/rail_name_\d$"):
        monitor, _, channel = rail.rpartition("/rail_name_")
        watts[unique(files.text(rail), watts)] = files.number(f"{monitor}/in_power{channel}_input", 1000)
    mode = re.match(r"pmode:0*(\d+)", files.text("var/lib/nvpmodel/status"))
    events = [files.number(path) or 0 for path in files.find(r"sys/class/hwmon/hwmon\d+/oc\d_event_cnt$")]
    return Telemetry(
        utilization_ratio=present(load),
        power_watts=present(watts),
        power_mode=mode[1] if mode else None,
        overcurrent_events=int(sum(events)) if events else None,
    )
