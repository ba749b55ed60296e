"""The commands that look after devices and files: exec, copy, release and prune."""

import shlex
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import farm
from farm import config
from farm.cli import options
from farm.cli.devices import Selectors
from farm.cli.progress import note
from farm.cli.tables import print_json, print_line, print_table
from farm.core import wording
from farm.core.errors import FarmError, InputError
from farm.core.runs.job import RunOptions
from farm.results.report import json_forms

Timeout = Annotated[float, options.duration("The limit on each device. Waiting does not count.")]
_FOREVER = 1e9


def execute(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="One word alone is a shell's line.")
    ],
    inventory: options.InventoryFile = None,
    devices: options.Devices = None,
    timeout: Timeout = RunOptions.timeout_seconds,
    max_wait: options.MaxWait = RunOptions.max_wait_seconds,
    address: options.Address = None,
) -> None:
    """Run a command on devices, under a lease, so that it disturbs no timing."""
    loaded = farm.current_inventory(inventory)
    is_one = len(_chosen(loaded, devices)) == 1
    unended: dict[tuple[str, int], bytes] = {}

    def show(device: str, stream: int, data: bytes) -> None:
        file = (sys.stdout if stream == 1 else sys.stderr).buffer
        if not is_one:
            *lines, unended[device, stream] = (unended.get((device, stream), b"") + data).split(b"\n")
            data = "".join(
                f"{device}: {wording.printable(each.decode(errors='replace').expandtabs())}\n"
                for each in lines
            ).encode()
        file.write(data)
        file.flush()

    limits = RunOptions(timeout_seconds=timeout, max_wait_seconds=max_wait)
    with farm.connect(loaded, address=address) as fleet:
        results = fleet.exec(
            shlex.join(command) if command[1:] else command[0], devices or (), options=limits, on_output=show
        )
    for device, stream in [key for key, rest in unended.items() if rest]:
        show(device, stream, b"\n")
    if is_one and results[0].status is not None:
        raise typer.Exit(results[0].status)
    _finish(results)


def copy(
    source: Annotated[str, typer.Argument(help="A file or folder here, or :PATH on the devices.")],
    destination: Annotated[str, typer.Argument(help="Likewise. DEVICE:PATH stands for -d DEVICE and :PATH.")],
    inventory: options.InventoryFile = None,
    devices: options.Devices = None,
    timeout: Timeout = RunOptions.timeout_seconds,
    max_wait: options.MaxWait = RunOptions.max_wait_seconds,
    address: options.Address = None,
) -> None:
    """Copy a file or a folder to or from devices, under a lease."""
    remote = [text for text in (source, destination) if ":" in text.partition("/")[0]]
    if len(remote) != 1:
        raise InputError(
            "write exactly one of the two as :PATH or DEVICE:PATH, and a local name with a colon as ./NAME"
        )
    selector, _, path = remote[0].partition(":")
    loaded, selectors = farm.current_inventory(inventory), [*(devices or ()), *filter(None, [selector])]
    _chosen(loaded, selectors)
    limits = RunOptions(timeout_seconds=timeout, max_wait_seconds=max_wait)
    with farm.connect(loaded, address=address) as fleet:
        if remote[0] is destination:
            _finish(fleet.put(source, path or ".", selectors, options=limits))
        else:
            _finish(fleet.get(path, destination, selectors, options=limits))


def release(selectors: Selectors, inventory: options.InventoryFile = None) -> None:
    """End the present lease of devices of the running farm. A run's job takes another."""
    loaded, served = farm.current_inventory(inventory), farm.find_served()
    names = [device.name for device in config.select(loaded, selectors)]
    if not (served and served.serves(loaded)):
        raise FarmError("no `farm serve` has these devices; `farm cancel RUN` stops a run")
    with farm.connect(loaded) as fleet:
        if not fleet.joined:
            raise FarmError("only the software that `farm serve` runs can reach its leases")
        holders = fleet.release(selectors)
    for name in names:
        print_line(
            f"Ended the lease of {name}, held by {holders[name]}."
            if name in holders
            else f"Nobody holds {name}."
        )


def prune(
    older_than: Annotated[float | None, options.age("As in 90d. Without it, nothing is removed.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be removed.")] = False,
    inventory: options.InventoryFile = None,
    devices: options.Devices = None,
    no_devices: Annotated[bool, typer.Option("--no-devices", help="Leave the devices alone.")] = False,
    max_wait: options.MaxWait = 60.0,
    address: options.Address = None,
    as_json: options.AsJson = False,
) -> None:
    """Show what takes the space, and remove old runs, kept artifacts, logs and device files."""
    age, dry_run = older_than or _FOREVER, dry_run or older_than is None
    if no_devices:
        pruned = farm.prune(age, dry_run)
    else:
        with farm.connect(farm.current_inventory(inventory), address=address) as fleet:
            pruned = fleet.prune(
                age, devices or (), dry_run=dry_run, options=RunOptions(max_wait_seconds=max_wait)
            )
    if as_json:
        print_json(json_forms.document(dry_run=dry_run, **vars(pruned)))
    else:
        places = [
            *pruned.controller.items(),
            *((f"on {name}", space) for name, space in pruned.devices.items()),
        ]
        rows = [
            (name, *map(wording.size, (space.bytes, space.freed_bytes)), space.error)
            for name, space in places
        ]
        print_table(("files", "size", "would go" if dry_run else "removed", "note"), rows)
        if older_than:
            print_line(
                f"{'Would remove' if dry_run else 'Removed'} {wording.counted(len(pruned.runs), 'run')}."
            )
    raise typer.Exit(any(space.error for space in pruned.devices.values()))


def _chosen(inventory: "farm.Inventory", selectors: Sequence[str] | None) -> "Sequence[farm.Device]":
    if not selectors and len(inventory.devices) > 1:
        raise InputError("say which devices with -d; -d '*' is all of them")
    return config.select(inventory, selectors or ())


def _finish(results: "Sequence[farm.CommandResult]") -> None:
    for result in results:
        if not result.ok:
            note(f"{result.device}: {result.error or f'exit status {result.status}'}")
    raise typer.Exit(not all(result.ok for result in results))
