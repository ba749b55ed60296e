import contextlib
import os

import platformdirs
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A rule of the compiler that raises fails the test, in whichever process it builds.
os.environ["FARM_STRICT_RULES"] = "1"
# Cross compilers and foreign runtimes take a while to build and fetch, so test sessions share a cache.
os.environ["FARM_CACHE"] = os.environ.get("FARM_TEST_CACHE", platformdirs.user_cache_dir("tvm-farm-tests"))


@pytest.fixture(autouse=True)
def private_home(request, tmp_path, monkeypatch):
    """A test that uses its module's Fleet shares that Fleet's store."""
    if "module_home" not in request.fixturenames:
        monkeypatch.setenv("FARM_HOME", str(tmp_path / "farm-home"))


@pytest.fixture(scope="module")
def module_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FARM_HOME", str(tmp_path_factory.mktemp("farm-home")))
        yield


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    """For tests that leave it running. `sshd.entry(...)` is an inventory's entry for it."""
    from tests.support.sshd import Sshd

    with Sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture(scope="module")
def open_fleet(module_home, tmp_path_factory):
    """`open_fleet(name=entry, ...)` gives a Fleet for the whole module: actors take seconds to start."""
    import farm
    from tests.support.lab import write

    with contextlib.ExitStack() as stack:

        def open_(**devices):
            inventory = write(tmp_path_factory.mktemp("lab") / "lab.yaml", devices=devices)
            return stack.enter_context(farm.connect(inventory))

        yield open_
