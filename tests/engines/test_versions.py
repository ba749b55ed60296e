"""The name of the compiler's build covers everything that a build imports."""

import shutil
import sys
from importlib import metadata, util
from pathlib import Path

import grimp
import pytest

from farm import registry
from farm.engines import versions

# TVM has a hash of its own. The others handle folders, processes and manifests, and shape no artifact.
UNVERSIONED = {"tvm", "platformdirs", "psutil", "pydantic"}


@pytest.fixture(scope="module")
def imported():
    """Every module that a build can import, even from inside a function."""
    graph = grimp.build_graph("farm", include_external_packages=True, cache_dir=None)
    listed = [home.partition(":")[0] for home in (*registry.FORMATS, *registry.engines().values())]
    roots = {"farm.engines.build", *listed}
    return roots.union(*map(graph.find_upstream_modules, roots))


def test_every_source_that_a_build_imports_is_hashed(imported):
    files = {Path(util.find_spec(name).origin) for name in imported if name.startswith("farm.")}
    hashed = {file for pattern in versions.COMPILER_SOURCES for file in versions.PACKAGE.glob(pattern)}
    assert versions.PACKAGE / "core/runs/deviations.py" in files
    assert files - hashed == set()


def test_every_package_that_a_build_imports_is_versioned(imported):
    distributions = metadata.packages_distributions()
    foreign = {name.partition(".")[0] for name in imported} - {"farm", *sys.stdlib_module_names, *UNVERSIONED}
    names = {distributions.get(name, [name])[0].replace("_", "-").lower() for name in foreign}
    assert names - set(versions.COMPILER_PACKAGES) == set()


@pytest.mark.parametrize(
    ("file", "counts"),
    [("core/runs/deviations.py", True), ("toolchain/native/engines/entry.c", True), ("cli/main.py", False)],
)
def test_an_edit_renames_the_build_only_if_it_can_change_an_artifact(tmp_path, monkeypatch, file, counts):
    copy = shutil.copytree(versions.PACKAGE, tmp_path / "farm", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(versions, "PACKAGE", copy)
    before = versions.on_disk()
    with (copy / file).open("a") as source:
        source.write("\n")
    assert (versions.on_disk() != before) == counts
