import asyncio
import contextlib
import os
import shutil
import subprocess
import sys

from farm.engines import versions
from farm.engines.fork_server import ForkServer
from farm.engines.work import Work

EDITED_MEANWHILE = """
import asyncio, pathlib
from farm.engines import versions
from farm.engines.fork_server import ForkServer
from farm.engines.work import Work

server = ForkServer()
def in_a_fork(function):
    return asyncio.run(server.do(Work(f"farm.engines.versions:{function}", (), 60, False)))

before, software = in_a_fork("loaded"), versions.software()
with (versions.PACKAGE / "compiler/cpu/tiled.py").open("a") as file:
    file.write("# An edit.")
print(in_a_fork("loaded") == before, in_a_fork("on_disk") == before, versions.software() == software)
server.close()
"""


def test_forks_name_the_compiler_that_they_hold_and_an_edited_client_differs(tmp_path):
    shutil.copytree(versions.PACKAGE, tmp_path / "farm")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    said = subprocess.check_output([sys.executable, "-P", "-c", EDITED_MEANWHILE], env=environment, text=True)
    assert said.split() == ["True", "False", "False"]


def test_light_work_runs_no_wider_than_the_machine(tmp_path):
    script = f"echo 1 >>{tmp_path}/changes; sleep 0.1; echo -1 >>{tmp_path}/changes"

    async def many():
        with contextlib.closing(ForkServer()) as server:
            await asyncio.gather(*(server.do(Work("os:system", (script,), 60, False)) for _ in range(12)))

    asyncio.run(many())
    changes = [*map(int, (tmp_path / "changes").read_text().split())]
    assert len(changes) == 24
    assert max(sum(changes[:end]) for end in range(24)) <= min(len(os.sched_getaffinity(0)), 8)
