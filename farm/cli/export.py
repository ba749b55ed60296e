"""The command that writes a folder to ship."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

import farm
from farm import config
from farm.cli import options
from farm.cli.progress import Display, note
from farm.cli.tables import print_json, print_line
from farm.core.device import Device
from farm.core.errors import InputError


def export(
    workload: options.WorkloadName,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder.")],
    inventory: options.InventoryFile = None,
    device: Annotated[str | None, typer.Option("--device", "-d", help="The device to compile for.")] = None,
    target: Annotated[
        str | None, typer.Option("--target", "-t", help="A TVM tag, string or JSON in place of a device.")
    ] = None,
    run: Annotated[
        str | None,
        typer.Option("--run", metavar="RUN", help="Take what this run timed, and compile nothing."),
    ] = None,
    schedule: Annotated[str | None, typer.Option("--schedule", "-s", help="naive, default or tuned.")] = None,
    shapes: options.Shapes = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a folder with the compiled model, its runtime, a C example, and a program that checks it."""
    if target and device:
        raise InputError("give --target or --device, not both")
    if run and (target or shapes):
        raise InputError("--run takes what was timed, so it takes neither --target nor --shape")
    if run:
        written = farm.export_stored(run, workload, output, device, schedule)
    else:
        suite = farm.load_suite([workload], schedule or (), shapes or ())
        _only("workload", [each.name for each in suite.workloads], "give a suite or a --shape with one")
        _only("schedule", [str(each) for each in suite.schedules], "choose one with --schedule")
        where = target or _device(inventory, device)
        with Display().live(f"Compiling {suite.workloads[0].name}"):
            written = farm.export(suite.workloads[0], where, output, suite.schedules[0])
    for warning in written.warnings:
        note(f"warning: {warning}")
    if as_json:
        print_json({"format": 1, **dataclasses.asdict(written), "folder": str(written.folder)})
    else:
        print_line(f"Wrote {written.title} to {output} ({written.size_bytes / 1e6:.1f} MB).")
        print_line("Copy the folder to such a device, and start its `run` to verify and time it.")


def _device(inventory: Path | None, selector: str | None) -> Device:
    chosen = config.select(farm.current_inventory(inventory), [selector] if selector else ())
    _only("device", [each.name for each in chosen], "choose one with --device")
    return chosen[0]


def _only(kind: str, names: list[str], advice: str) -> None:
    if len(names) > 1:
        listed = ", ".join(names[:5]) + (", …" if names[5:] else "")
        raise InputError(f"an export is of one {kind}, but there are {len(names)} ({listed}); {advice}")
