import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from farm.cli import results as commands
from farm.cli.tables import print_table
from farm.core import wording
from farm.core.errors import FarmError, InputError, Status
from farm.core.runs.result import RunState
from farm.results import Store
from tests.results import made

app = typer.Typer()
for command in ("runs", "show", "report", "compare", "history", "metrics"):
    app.command()(getattr(commands, command))


def farm(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def stored(*results, label=None):
    with Store() as store:
        return made.stored(store, *results, label=label)


def test_show():
    run_id = stored(
        made.result(0.0123, flops=10**9, warnings=("too warm",)),
        made.result(2.0, 1, "qemu", emulated=True, verified=False),
        made.failure(Status.CRASHED, 2, "orin", error="SIGSEGV\nin kernel"),
    )
    sampled = "±0.4% from 7 processes, 21 single calls; stopped because the interval was tight"
    assert farm("show", "latest").splitlines() == [
        "mm, fastest first",
        "#  device  variant               time  95% interval        memory  load  accuracy    beaten by",
        "1  pi      default            12.3 ms  12.3 ms to 12.3 ms  -       -     verified",
        "2  qemu    default  2.00 s (emulated)  1.99 s to 2.01 s    -       -     unverified",
        "",
        "device  workload  variant             median  spread  GFLOP/s  verified",
        "pi      mm        default            12.3 ms    0.3%     81.3  yes",
        "qemu    mm        default  2.00 s (emulated)    0.3%        -  unverified",
        "orin    mm        default            crashed       -        -  -",
        "",
        "Sampling (95% interval of the median)",
        f"  pi / mm / default: {sampled}",
        f"  qemu / mm / default: {sampled}",
        "",
        "Marks",
        "  qemu / mm / default: ran under an emulator, so the time says nothing about real hardware",
        "  qemu / mm / default: has no reference, so its output was not checked",
        "",
        "Warnings",
        "  pi / mm / default: too warm",
        "",
        "Errors",
        "  orin / mm / default: crashed: SIGSEGV",
        "    in kernel",
        "",
        f"Run {run_id}, finished: 2 of 3 jobs ok",
    ]
    assert json.loads(farm("show", run_id[:5], "--json"))["run"] == run_id


def test_runs():
    assert "No runs yet" in farm("runs")
    assert json.loads(farm("runs", "--json"))["runs"] == []
    first, second = stored(made.result(), label="old"), stored(made.failure(Status.TIMEOUT))
    assert [line.split()[:2] for line in farm("runs").splitlines()[1:]] == [[second, "-"], [first, "old"]]
    (newest,) = json.loads(farm("runs", "-n", "1", "--json"))["runs"]
    assert (newest["run"], newest["ok"], newest["failed"]) == (second, 0, 1)


def test_compare_two_runs():
    stored(made.result(1.0), label="old")
    stored(made.result(1.3, threads=2), label="new")
    text = farm("compare", "old", "new")
    assert "1.30  1.20 to 1.40  slower" in text
    assert "Geometric mean of 1 ratio: 1.30. Each interval has 99% confidence." in text
    assert "drift of 3.0% (assumed)" in text
    assert "threads: 4 -> 2" in text
    (pair,) = json.loads(farm("compare", "old", "new", "--json", "--drift", "1"))["comparisons"]
    assert [pair[key] for key in ("device", "workload", "variant", "verdict")] == [
        "pi",
        "mm",
        "default",
        "slower",
    ]
    assert 1.25 < pair["interval"][0] < pair["ratio"] == pytest.approx(1.3)


def test_compare_variants():
    stored(made.result(1.0, variant="naive"), made.result(0.1, job=1))
    (pair,) = json.loads(farm("compare", "latest", "--baseline", "naive", "--json"))["comparisons"]
    assert (pair["variant"], pair["verdict"], pair["interleaved"]) == ("default", "faster", True)


@pytest.mark.parametrize(
    ("first", "second", "limit", "problem"),
    [
        (made.result(1.0), made.result(1.3), "10", "30.0% slower"),
        (made.result(1.0), made.result(1.3), "50", None),
        (made.result(1.0), made.result(1.02), "0", None),
        (made.result(1.0), made.result(0.5), "0", None),
        (made.result(1.0), made.failure(Status.WRONG_RESULT), "10", "wrong_result"),
        (made.failure(Status.CRASHED), made.result(1.0), "10", "nothing could be compared"),
    ],
)
def test_the_gate_fails_after_printing_its_document(first, second, limit, problem):
    arguments = ["compare", stored(first), stored(second), "--json"]
    outcome = CliRunner().invoke(app, [*arguments, "--fail-on-regression", limit])
    document = json.loads(outcome.stdout)
    assert document | {"gate": None} == json.loads(farm(*arguments))
    assert (document["gate"]["outcome"] == "failed") == bool(problem)
    if problem:
        assert type(outcome.exception) is FarmError
        assert problem in str(outcome.exception)
    else:
        assert outcome.exit_code == {"passed": 0, "undecided": 3}[document["gate"]["outcome"]]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (made.failure(Status.UNREACHABLE, 1, "orin"), made.result(2.0, 1, "orin")),
        (made.result(1.0, 1, "orin", parameters={"m": "8"}), made.result(1.0, 1, "orin")),
        (made.result(1.0, 1, "orin"), made.result(1.0, 1, "orin", processes=made.processes([4.3]))),
    ],
)
def test_a_gate_that_has_not_judged_every_job_exits_with_3_unless_that_is_allowed(first, second):
    runs = [stored(made.result(1.0), other) for other in (first, second)]
    arguments = ["compare", *runs, "--fail-on-regression", "50"]
    assert CliRunner().invoke(app, arguments).exit_code == 3
    assert CliRunner().invoke(app, [*arguments, "--allow-undecided"]).exit_code == 0


def test_the_list_of_runs_shows_each_gate():
    earlier = stored(made.result(1.0))
    with Store() as store:
        store.create_run(replace(made.plan(2), against=earlier, regression_percent=3), "gated")
        store.add_result("gated", made.result(2.0))
        store.add_result("gated", made.result(1.0, 1, variant=f"default@{earlier}"))
        store.set_state("gated", RunState.FINISHED)
    assert [run["gate"] for run in json.loads(farm("runs", "--json"))["runs"]] == ["failed", None]
    assert [line.split()[-1] for line in farm("runs").splitlines()[:2]] == ["gate", "failed"]


def test_history():
    for seconds, build in [(1.0, "old"), (1.5, "new")]:
        stored(made.result(seconds, tvm_build=build), made.result(job=1, device="orin"))
    lines = farm("history", "mm", "-d", "p*").splitlines()
    assert lines[0] == "pi / mm / default"
    assert lines[-1].endswith("1.50 s     ±0.4%  +50.0%  -       -     tvm_build: old -> new")
    _, pi = json.loads(farm("history", "mm", "--json"))["series"]
    assert pi["points"][1]["changes"] == [{"condition": "tvm_build", "first": "old", "second": "new"}]


def test_report_and_metrics(tmp_path):
    stored(made.result(0.25), label="old")
    stored(made.result(0.5))
    farm("report", "latest", "-o", str(tmp_path / "r.md"), "--against", "old")
    assert "| slower |" in (tmp_path / "r.md").read_text()
    labels = 'compute="float32",device="pi",engine="tvm",variant="default",workload="mm"'
    assert f"farm_benchmark_latency_seconds{{{labels}}} 0.5\n" in farm("metrics")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show nope", 'no run "nope"'),
        ("compare latest", "either two runs"),
        ("compare latest latest --baseline mm", "either two runs"),
        ("compare latest latest~1", "in common"),
        ("compare latest latest --fail-on-regression nan", "percentage"),
        ("compare latest latest --drift -1", "percentage"),
        ("history mmm", 'did you mean "mm"'),
        ("history mm -d pie", 'did you mean "pi"'),
        ("history mm --schedule tuned", "choose from default"),
        ("report -o r.md --against latest --baseline mm", "not both"),
    ],
)
def test_bad_input(arguments, message):
    stored(made.result())
    stored(made.result(workload="other"))
    with pytest.raises(InputError, match=message):
        farm(*arguments.split())


def test_wide_characters_line_up(capsys):
    print_table(["name", "n"], [["板子", 10], ["pi", None]])
    assert capsys.readouterr().out.splitlines() == ["name   n", "板子  10", "pi     -"]


@pytest.mark.parametrize("coloured", [True, False])
def test_on_a_narrow_terminal_names_stay_whole_and_stay_text(coloured):
    name = made.AWKWARD * 3
    stored(made.result(device=name, warnings=(name,)), label=name)
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "40", "NO_COLOR": "" if coloured else "1"}
    output = b""
    code = "from farm.cli.results import show; show()"
    with subprocess.Popen([sys.executable, "-c", code], stdout=theirs, env=environment), suppress(OSError):
        os.close(theirs)
        while chunk := os.read(ours, 4096):
            output += chunk
    os.close(ours)
    assert output.decode().count(wording.printable(name)) == 5
    assert b"\x1b[31m" not in output
    assert (b"\x1b[" in output) == coloured


def test_looking_at_results_loads_no_heavy_library_and_survives_an_ascii_terminal():
    stored(made.result(1e-6))
    code = """
import sys
from farm.cli import results
results.runs(); results.show(); results.history("mm")
print({"tvm", "ray", "numpy", "scipy", "jinja2", "prometheus_client", "aiohttp"} & set(sys.modules))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert output.splitlines()[-1] == b"set()"
