"""Keeps what a release stores and offers, for test_promises.py. Run it on x86-64, in that release's checkout:

python -m tests.released.record COMMIT
"""

import contextlib
import json
import math
import os
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path
from unittest import mock

import farm
from tests.released import manual, surface
from tests.support.lab import QUICK, cli, cli_json

TWICE = farm.RunOptions(sampling=farm.Sampling(0, 1e9, 2, 2))


def interrupt(progress):
    if progress.done or any("timing" in activity for activity in progress.activities.values()):
        raise KeyboardInterrupt


def fill_home(lab):
    """Returns the target that was tuned."""
    with farm.connect(lab / "inventory.yaml") as fleet:
        suite = lab / "suite.yaml"
        fleet.run(suite, "here,absent", label="first", options=TWICE)
        fleet.run(suite, "here", schedules="naive,default", label="second", options=TWICE)
        with contextlib.suppress(farm.Interrupted):
            fleet.run(suite, "here", label="cut", options=QUICK, on_progress=interrupt)
        shutil.rmtree(Path(os.environ["FARM_HOME"], "kept"))  # Those run only on this processor.
        fleet.run(suite, "generic", label="portable", options=TWICE)
        # Whatever the machine's speed, each search must end with a record in use.
        won = mock.Mock(ratio=0.5, interval=(0.4, 0.6))
        with (
            mock.patch("farm.tuning.confirm.summarise", return_value=won),
            mock.patch("farm.tuning.kernel._CONTENDING", math.inf),
        ):
            return dict(farm.tune(fleet, lab / "tuned.yaml", "generic", trials=2)[0].target)


def farm_keys(lab):
    """Of the commands that start a farm."""
    where = ("-i", lab / "inventory.yaml", "-d", "here")
    commands = {"check": (), "profile": (lab / "tuned.yaml",), "tune": (lab / "tuned.yaml", "--trials", 1)}
    return {name: sorted(surface.key_paths(cli_json(name, *rest, *where))) for name, rest in commands.items()}


def main():
    (kept := surface.HERE / sys.argv[1]).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        lab, home = surface.copy_lab(Path(scratch, "lab")), Path(scratch, "home")
        os.environ |= {"FARM_HOME": str(home), "FARM_CACHE": str(lab / "cache")}
        target = fill_home(lab)
        shutil.copytree(home / "tuning", kept / "tuning", ignore=shutil.ignore_patterns("lock"))
        shutil.copytree(home / "kept", kept / "kept")
        with contextlib.closing(sqlite3.connect(home / "results.db")) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            dump = "\n".join([*db.iterdump(), f"PRAGMA user_version = {version};\n"])
        (kept / "store.sql").write_text(dump.replace(str(lab), surface.PLACEHOLDER))
        cli("report", "first", "-o", lab / "report.csv")
        facts = {
            "python": manual.shown_part(surface.python_names(), manual.code_of(Path())),
            "commands": surface.commands(),
            "routes": surface.routes(),
            "documents": surface.documents(),
            "metrics": surface.metric_samples(),
            "csv_columns": (lab / "report.csv").read_text().splitlines()[0].split(","),
            "tuned_target": target,
            "keys": surface.live_keys(lab) | farm_keys(lab),
        }
        lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in facts.items())
        text = "{\n" + ",\n".join(lines) + "\n}\n"
        (kept / "surface.json").write_text(text.replace(str(lab), surface.PLACEHOLDER))


if __name__ == "__main__":
    main()
