"""`farm tune` as a user runs it."""

import json
import signal
import subprocess

import pytest

from farm.cli import tune
from farm.tuning.outcome import KernelTuning, RecordComparison, Tuning
from tests.support.lab import SMALL_MATMUL, cli, cli_json, command, write


def test_bad_usage_ends_before_the_farm_starts():
    assert "--trials" in cli("tune", "matmul", "--trials", "-1", status=2).stderr
    assert "Starting" not in cli("tune", "matmool", status=2).stderr


def test_the_summary_names_choices_and_failures(capsys):
    won = KernelTuning("conv", 2, 2e-3, 1e-3, 14, True, "", RecordComparison(0.5, (0.45, 0.55)))
    lost = KernelTuning("pool", 1, 1e-5, 2e-5, 2, False, "tuning found nothing faster")
    failures = {"failures": {"timeout": 3}, "first_failures": {"timeout": "it hung"}}
    tune._print_tuning(Tuning("net", ("pi",), trials=16, kernels=(won, lost), seconds=9.0, **failures))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2:6] == [
        "conv 2 14 2.00 ms 1.00 ms 0.50 (0.45 to 0.55) its record",
        "pool 1 2 10.0 µs 20.0 µs - the default: tuning found nothing faster",
        "16 trials in 9.00 s.",
        "3 timeout; the first: it hung",
    ]


@pytest.mark.slow
def test_ctrl_c_keeps_the_trials_for_the_next_call(tmp_path):
    suite = write(tmp_path / "suite.yaml", workloads={"mm": SMALL_MATMUL})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
    with subprocess.Popen(command("tune", suite, "--trials", 100_000, "--json"), **pipes) as process:
        try:
            assert " left" in next(line for line in process.stderr if "best" in line)
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in errors
    (first,) = json.loads(output)["tunings"]
    (second,) = cli_json("tune", suite, "--trials", 0, cwd=tmp_path)["tunings"]
    assert second["earlier_trials"] == first["trials"] > 0
    (result,) = cli_json("run", suite, "-s", "tuned", "--processes", 1, cwd=tmp_path)["results"]
    assert result["status"] == "ok" and result["verified"]
