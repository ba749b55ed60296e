import pytest

from farm.core.lab.telemetry import Telemetry, energy_between
from farm.devices.telemetry import too_hot


@pytest.mark.parametrize(
    ("telemetry", "sentence"),
    [
        (Telemetry(), None),
        (Telemetry({"soc": 81.0, "gpu0": 95.0}, {"soc": 85.0}), None),
        (
            Telemetry({"soc": 83.0, "gpu": 90.0}, {"soc": 85.0, "gpu": 99.0}),
            "soc is at 83 °C, and its limit is 85 °C",
        ),
        (Telemetry({"PMIC-Die": 100.0, "acpitz": 95.0}, {"PMIC-Die": 100.0, "acpitz": 90.0}), None),
        (Telemetry({"soc": 50.0}, throttled=True, throttle_reasons=("under-voltage",)), None),
        (
            Telemetry({"gpu0": 88.0}, throttled=True, throttle_reasons=("power cap", "thermal (driver)")),
            "gpu0 is at 88 °C, and the device is throttled: thermal (driver)",
        ),
    ],
)
def test_too_hot(telemetry, sentence):
    assert too_hot(telemetry) == sentence


def counters(uptime=None, **joules):
    return Telemetry(energy_joules=joules, energy_wrap_joules={"package": 100.0}, uptime_seconds=uptime)


@pytest.mark.parametrize(
    ("before", "after", "joules"),
    [
        (counters(package=10, dram=1), counters(package=15, dram=3), 7),
        (counters(package=98), counters(package=3), 5),
        (counters(dram=98), counters(dram=3), None),
        (counters(500, package=98), counters(20, package=3), None),
        (counters(package=1, dram=1), counters(package=2), None),
        (counters(), counters(), None),
    ],
)
def test_energy_between(before, after, joules):
    assert energy_between(before, after) == joules
