import pytest

from farm.core.errors import Status
from farm.core.telemetry import Telemetry
from farm.results import timing_warnings
from tests.results import made

HOT = Telemetry({"soc": 86.2}, throttled=True, throttle_reasons=("thermal",))
SAVING = Telemetry(governors={"cpu0": "powersave"}, frequency_hertz={"cpu0": 6e8, "gpu": 1e8})


def steady(**fields):
    return made.processes(made.STEADY, **fields)


def test_a_quiet_timing_and_a_failure_get_no_warning():
    fine = Telemetry(governors={"cpu0": "performance"}, throttled=False)
    assert timing_warnings(made.result(processes=steady(after=fine, other_load_cores=0.1), niceness=0)) == ()
    assert timing_warnings(made.failure(Status.CRASHED, niceness=15)) == ()


@pytest.mark.parametrize(
    ("fields", "number", "advice"),
    [
        ({"processes": made.processes([1.0, 1.2, 0.8])}, "30%, from 800 ms to 1.20 s", "pin `cores`"),
        ({"processes": steady(other_load_cores=1.5)}, "1.5 cores", "Stop them"),
        (
            {"processes": steady(before=SAVING)},
            "(powersave) on 1 clock, seen at 600 to 600 MHz",
            "performance",
        ),
        ({"processes": steady(after=HOT)}, "(thermal, up to 86 °C) during 7 of the 7", "cooling"),
        ({"retaken": 2}, "2 more that were retaken", "cooling"),
        ({"niceness": 15}, "niceness 15", "without `nice`"),
    ],
)
def test_each_disturbance_gives_its_number_and_what_to_do(fields, number, advice):
    (warning,) = timing_warnings(made.result(**fields))
    assert number in warning
    assert advice in warning


def test_a_governor_that_has_only_one_frequency_to_choose_is_no_disturbance():
    fixed = Telemetry(governors={"cpu0": "schedutil"}, fixed_clocks=("cpu0",))
    assert timing_warnings(made.result(processes=steady(before=fixed))) == ()
