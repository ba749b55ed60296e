import json
import math

import pytest

from farm.core.errors import Status
from farm.core.lab.device import Backend
from farm.core.lab.status import DeviceStatus, WaitingRequest
from farm.core.lab.telemetry import Telemetry
from farm.results.report.json_forms import run_json, status_json
from tests.results import made


def strict(document):
    assert json.loads(json.dumps(document, allow_nan=False)) == document
    return document


def test_a_good_result():
    run = made.run(made.result(0.5, flops=10**9, bytes_sent=7, emulated=True))
    document = strict(run_json(run))
    (result,) = document["results"]
    assert (document["format"], document["run"]) == (2, run.id)
    expected = {
        "device": "pi",
        "workload": "mm",
        "variant": "default",
        "status": "ok",
        "error": None,
        "median_seconds": 0.5,
        "samples_seconds": list(run.results[0].samples_seconds),
        "verified": True,
        "max_abs_error": 1e-6,
        "target": {"kind": "llvm", "mcpu": "cortex-a76"},
        "threads": 4,
        "emulated": True,
        "build_cached": False,
        "bytes_sent": 7,
        "gflops": 2.0,
        "interval_seconds": pytest.approx([0.498, 0.502]),
        "samples_are": "single_calls",
        "marks": ["emulated"],
    }
    assert {key: result[key] for key in expected} == expected
    assert result["percentiles_seconds"].keys() == {"p50", "p90"}
    assert result["conditions"]["tvm_build"] == "0.27.0+aaaa"


def test_a_process_keeps_the_readings_that_its_device_could_give():
    reading = Telemetry({"soc": 51.5}, throttled=False, load_average=0.0)
    (result,) = strict(run_json(made.run(made.result(processes=made.processes([1.0], after=reading)))))[
        "results"
    ]
    (process,) = result["processes"]
    assert process["before"] is None
    assert process["after"] == {"temperature_celsius": {"soc": 51.5}, "throttled": False, "load_average": 0.0}


def test_batch_means_are_called_that_and_get_no_percentiles():
    batched = made.result(processes=made.processes(made.STEADY, calls_per_sample=100))
    (result,) = run_json(made.run(batched))["results"]
    assert (result["samples_are"], result["percentiles_seconds"]) == ("batch_means", None)


def test_only_ok_carries_a_timing_and_nan_is_null():
    wrong = made.failure(Status.WRONG_RESULT, processes=made.processes([1.0]), max_abs_error=math.nan)
    (result,) = strict(run_json(made.run(wrong)))["results"]
    assert (result["median_seconds"], result["gflops"], result["max_abs_error"]) == (None, None, None)
    assert result["samples_seconds"] == result["processes"] == []


def test_status():
    unprobed = DeviceStatus("orin", Backend.CUDA, None, {})
    document = strict(
        status_json(made.status(made.device(), unprobed, queue=(WaitingRequest("pi", "al", 1, 2.5),)))
    )
    assert [
        [each[key] for key in ("name", "backend", "pool", "labels", "state", "arch")]
        for each in document["devices"]
    ] == [
        ["pi", "cpu", "boards", {"rack": "a"}, "idle", "aarch64"],
        ["orin", "cuda", None, {}, "unknown", None],
    ]
    assert document["queue"] == [{"key": "pi", "user": "al", "priority": 1, "waited_seconds": 2.5}]


def test_each_measurement_has_its_value_interval_and_unit():
    result = made.result(0.25, batch=8, energy_per_call_joules=2.0, **made.FOOTPRINT)
    (found,) = run_json(made.run(result))["results"]
    assert found["measurements"]["time"] == {"value": 0.25, "interval": [0.249, 0.251], "unit": "seconds"}
    assert {name: each["value"] for name, each in found["measurements"].items()} == {
        "time": 0.25,
        "items": 32,
        "load": 0.1,
        "first_call": 0.3,
        "energy_per_call": 2.0,
        "peak_memory": 10**8,
        "peak_gpu_memory": 10**7,
        "artifact": 10**6,
    }
    assert "schedule" not in found
