import random

import pytest

from farm.core.errors import Status
from farm.core.lab.telemetry import Telemetry
from farm.core.runs.result import Process
from farm.results.analysis.disturbances import timing_warnings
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


def groups_warning(processes):
    return next(
        (each for each in timing_warnings(made.result(processes=processes)) if "groups" in each), None
    )


@pytest.mark.parametrize(
    ("milliseconds", "said"),
    [
        ([3.2, 20.6, 20.4, 20.7, 20.6], "1 took 3.20 ms and 4 took 20.6 ms"),
        ([3.2, 3.2, 3.3, 20.6, 3.2, 3.1], "5 took 3.20 ms and 1 took 20.6 ms"),
        ([10, 17, 10.1, 17.2, 9.9, 17.1, 10], "4 took 10.0 ms and 3 took 17.1 ms"),
        ([1, 10, 10, 10, 10, 10, 10, 100], "1 took 1.00 ms and 6 took 10.0 ms and 1 took 100 ms"),
    ],
)
def test_processes_that_fall_into_groups_are_named_however_small_the_spread(milliseconds, said):
    assert said in groups_warning(made.processes(each / 1000 for each in milliseconds))


def test_ordinary_noise_is_not_taken_for_groups():
    chance = random.Random(0)
    for count in [5, 8, 20, 40] * 100:
        assert not groups_warning(made.processes(chance.lognormvariate(0, 0.1) for _ in range(count)))
    disturbed = Process((1.0, 3.0, 3.1, 2.9, 3.0))
    assert not groups_warning((*made.processes([1.0] * 4), disturbed, disturbed))
    assert not groups_warning(made.processes([1.0, 1.0, 1.01, 1.7, 0.99]))
