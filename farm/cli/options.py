"""Options that several commands share."""

import math
import re
from pathlib import Path
from typing import Annotated

import typer

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds(text: str) -> float:
    """A positive number, or one with a unit, as in 90s, 15m, 2h."""
    found = re.fullmatch(r"([0-9.]+(?:e[-+]?[0-9]+)?) ?([smhd]?)", str(text).strip())
    try:
        value = float(found[1]) * _UNITS[found[2]] if found else math.nan
    except ValueError:
        value = math.nan
    if not 0 < value <= 365 * 86400:
        raise typer.BadParameter(f'"{text}" is no length of time; give seconds, or 90s, 15m, 2h')
    return value


def duration(help: str, *names: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(*names, parser=seconds, metavar="SECONDS", help=help)
    return option


InventoryFile = Annotated[
    Path | None,
    typer.Option(
        "--inventory",
        "-i",
        help="Else FARM_INVENTORY, else ./inventory.yaml, else this machine alone.",
        show_default=False,
    ),
]
Devices = Annotated[
    list[str] | None,
    typer.Option("--device", "-d", help="A name, glob, pool or label=value. Repeat it for more."),
]
Schedules = Annotated[
    list[str] | None,
    typer.Option("--schedule", "-s", help="naive, default or tuned. Repeat it for more."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=SIZE",
        help="An ONNX dimension, or an input's shape as ids=1x128. Repeat a name to sweep it.",
    ),
]
Address = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Use this Ray cluster.")]
Timeout = Annotated[float, duration("The limit for each process on a device. Waiting does not count.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
WorkloadName = Annotated[
    str, typer.Argument(metavar="WORKLOAD", help="A built-in name, an .onnx file or a suite.")
]
FailOnRegression = Annotated[
    float | None,
    typer.Option(metavar="PERCENT", help="Exit 1 if anything is slower by this much, or now fails."),
]
