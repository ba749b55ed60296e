"""The `farm` command. Commands import TVM and Ray only when they run, so help comes at once."""

import gc
import logging
import os
import signal
import sys
import warnings
from typing import Annotated, Literal

import typer

from farm.cli import choose, devices, explain, export, profile, results, run, serve, tune, upkeep
from farm.cli.progress import note
from farm.cli.tables import print_json
from farm.config import schemas
from farm.core import wording
from farm.core.errors import FarmError, InputError

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
"""At Python's usual 700, collecting is a tenth of the time that showing a large run takes."""

app = typer.Typer(
    help="Verified Apache TVM benchmarks on a fleet of devices that need only an SSH login.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def schema(kind: Annotated[Literal["inventory", "suite"], typer.Argument()]) -> None:
    """Print the JSON Schema of a file, for an editor."""
    print_json(schemas.schema(kind))


for command in (
    *(choose.choose, run.run, run.resume, run.cancel),
    *(
        devices.add,
        devices.remove,
        devices.devices,
        devices.check,
        devices.probe,
        devices.drain,
        devices.undrain,
    ),
    *(
        results.runs,
        results.show,
        results.logs,
        results.compare,
        results.history,
        results.report,
        results.metrics,
    ),
    *(profile.profile, explain.explain, tune.tune, export.export),
    *(upkeep.copy, upkeep.release, upkeep.prune),
    *(serve.serve, serve.node, schema),
):
    app.command()(command)
app.command("exec")(upkeep.execute)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"farm {metadata.version('tvm-farm')} (TVM {metadata.version('apache-tvm')})")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
    on: Annotated[
        str | None, typer.Option(metavar="USER@HOST", help="Do the command on that controller. Else FARM_ON.")
    ] = None,
) -> None:
    pass


class _Plain(logging.Filter):
    """Log lines quote devices, and a device must not be able to steer the terminal."""

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = "\n".join(map(wording.printable, record.getMessage().splitlines())), ()
        return True


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    debugging = bool(os.environ.get("FARM_DEBUG"))
    if not debugging:
        warnings.simplefilter("ignore")
    handler = logging.StreamHandler()
    handler.addFilter(_Plain())
    log = logging.getLogger("farm")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    # A run that is told to stop, as by a CI job's cancellation, keeps its results as after Ctrl-C.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="farm")
    except (FarmError, OSError) as error:
        if debugging:
            raise
        note(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
