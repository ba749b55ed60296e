"""Each option reaches the Python API, whose own tests show what it does there."""

import contextlib
from unittest import mock

import pytest
from typer.testing import CliRunner

import farm
from farm.cli.main import app
from tests.results import made


class Reached(Exception):
    pass


def called(monkeypatch, owner, name, line):
    """The arguments with which the command calls that function."""
    monkeypatch.setattr(owner, name, function := mock.Mock(side_effect=Reached), raising=False)
    assert isinstance(CliRunner().invoke(app, line.split()).exception, Reached)
    return function.call_args


@pytest.fixture
def fleet(monkeypatch):
    stand_in = mock.Mock()
    monkeypatch.setattr(farm, "connect", lambda *_, **__: contextlib.nullcontext(stand_in), raising=False)
    return stand_in


def test_run(monkeypatch, fleet):
    line = "run matmul --build-timeout 2m --cold-cache --cool-down 7 --precision 5 --priority 3 --rebuild"
    call = called(monkeypatch, fleet, "run", f"{line} --rate 30 --copies --threads 1,2 --max-wait 1h")
    sampling = farm.Sampling(precision=0.05, cold_cache=True)
    assert call.kwargs["options"] == farm.RunOptions(600, 120, 7, 60, 3, sampling, True, 3600)
    assert (call.args[0].scenario, call.args[0].threads) == ({"rate_hz": 30, "copies": True}, (1, 2))


def test_add(monkeypatch, tmp_path):
    line = f"add gpu --local -i {tmp_path}/lab.yaml --backend opencl --allow-cpu-opencl --pool boards"
    ((device,),) = called(monkeypatch, farm, "probe", line).args
    assert (device.backend, device.allow_cpu_opencl, device.pool) == ("opencl", True, "boards")


def test_serve(monkeypatch):
    given = called(monkeypatch, farm, "Service", "serve --keep 730d --site-tracker shed=127.0.0.1:1").args
    assert (given[2], given[-1]) == ({"shed": ("127.0.0.1", 1)}, 730 * 86400)


def test_explain_and_prune(monkeypatch):
    given = called(monkeypatch, farm, "explain", "explain matmul -t llvm --kernel main --form asm").kwargs
    assert (given["kernel"], given["form"]) == ("main", "asm")
    assert called(monkeypatch, farm, "prune", "prune --older-than 1h --no-devices").args == (3600, False)


def test_runs_between_dates():
    with farm.Store() as store:
        run_id = made.stored(store, made.result())
    listed = [CliRunner().invoke(app, ["runs", "--until", when]).output for when in ("2999-01-01", "1d")]
    assert [run_id in text for text in listed] == [True, False]


def test_a_removed_device_stays_drained_until_its_name_is_added_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_INVENTORY", str(tmp_path / "lab.yaml"))
    keys = "--set target=llvm --set rpc=127.0.0.1"
    lines = (f"add a {keys}:1", f"add b {keys}:2", "drain b", "remove b")
    assert [CliRunner().invoke(app, line.split()).exit_code for line in lines] == [0] * 4
    assert "b" in farm.drain_reasons()
    assert CliRunner().invoke(app, lines[1].split()).exit_code == 0 and not farm.drain_reasons()
