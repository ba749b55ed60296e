import pytest

from farm.core.lab.device import Backend, Device
from farm.core.lab.telemetry import Telemetry
from farm.devices.telemetry import read, warnings

HEADER = (
    "index, uuid, temperature.gpu, power.draw [W], utilization.gpu [%], clocks.current.sm [MHz], "
    "clocks.current.memory [MHz], clocks_event_reasons.active\n"
)
TWO = (
    HEADER + "0, GPU-aa11, 40, 70.50 W, 0 %, 345 MHz, 2619 MHz, 0x0000000000000001\n"
    "Unable to determine the device handle for GPU 0000:3B:00.0: Unknown Error\n"
    "2, GPU-bb22, 88, [N/A], 100 %, 900 MHz, [Not Supported], 0x0000000000000020\n"
)


def reading(text, backend=Backend.CUDA, **keys):
    return read({"nvidia-smi.csv": text}, Device("gpu", backend=backend, **keys))


def test_every_gpu_is_read_and_what_is_not_available_is_absent():
    assert reading(TWO) == Telemetry(
        temperature_celsius={"gpu0": 40, "gpu2": 88},
        power_watts={"gpu0": 70.5},
        frequency_hertz={"gpu0": 345e6, "gpu0/memory": 2619e6, "gpu2": 900e6},
        utilization_ratio={"gpu0": 0, "gpu2": 1},
        throttled=False,
    )


@pytest.mark.parametrize(
    ("keys", "throttled"),
    [
        ({"index": 2}, True),
        ({"index": 1}, None),
        ({"index": 2, "backend": Backend.CPU}, None),
        ({"env": {"CUDA_VISIBLE_DEVICES": "2,0"}}, True),
        ({"env": {"CUDA_VISIBLE_DEVICES": "2,0"}, "index": 1}, False),
        ({"env": {"CUDA_VISIBLE_DEVICES": "GPU-bb"}}, True),
        ({"env": {"CUDA_VISIBLE_DEVICES": ""}}, None),
    ],
)
def test_only_the_devices_own_gpu_decides_throttling(keys, throttled):
    assert reading(TWO, **keys).throttled is throttled


@pytest.mark.parametrize("spelling", ["event", "throttle"])
@pytest.mark.parametrize(
    ("load", "mask", "reasons"),
    [
        ("0 %", "0x4", ()),
        ("99 %", "0x4", ("power cap",)),
        ("99 %", "0x102", ()),
        ("0 %", "0x48", ("hardware slowdown", "thermal (hardware)")),
        ("[N/A]", "0x80", ("power brake",)),
    ],
)
def test_reasons(spelling, load, mask, reasons):
    found = reading(HEADER.replace("event", spelling) + f"0, GPU-a, 50, 1 W, {load}, 1 MHz, 1 MHz, {mask}\n")
    assert (found.throttled, found.throttle_reasons) == (bool(reasons), reasons)


@pytest.mark.parametrize(
    "text",
    ["Failed to initialize NVML: Driver/library version mismatch\n", HEADER, HEADER + "0" + ", [N/A]" * 7],
)
def test_no_answer_is_no_reading(text):
    assert reading(text) == Telemetry()


@pytest.mark.parametrize(("mode", "count"), [("Disabled", 1), ("Enabled", 0), ("[N/A]", 0)])
def test_a_gpu_without_persistence_mode_is_warned_of(mode, count):
    table = {"nvidia-smi.csv": f"index, uuid, persistence_mode, temperature.gpu\n0, GPU-a, {mode}, 40\n"}
    assert len(warnings(table, Device("gpu", backend=Backend.CUDA))) == count
