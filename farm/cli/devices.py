"""The commands that list, probe, diagnose and rest devices."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import farm
from farm import config
from farm.cli import options
from farm.cli.progress import Display, note
from farm.cli.tables import print_json, print_line, print_table
from farm.config.addresses import parse_ssh
from farm.config.editing import append_device, preview_device, remove_devices
from farm.config.inventory import inventory_file
from farm.core import wording
from farm.core.errors import FarmError, InputError
from farm.core.lab.device import Backend, Device, Ssh
from farm.core.lab.status import DeviceState, DeviceStatus, FarmStatus
from farm.core.lab.telemetry import Telemetry
from farm.results.report import json_forms
from farm.results.report.json_forms import status_json

Selectors = Annotated[
    list[str], typer.Argument(metavar="DEVICE...", help="Names, globs, pools or label=value.")
]
Trust = Annotated[bool, typer.Option("--yes", "-y", help="Accept unknown host keys without asking.")]


def devices(
    inventory: options.InventoryFile = None, chosen: options.Devices = None, as_json: options.AsJson = False
) -> None:
    """List the devices: live from a running farm, or else from the file, contacting nothing."""
    served = farm.find_served(wait=False)
    loaded = farm.current_inventory(inventory)
    if served and served.serves(loaded):
        document = served.devices()
        if chosen:
            names = {device.name for device in config.select(loaded, chosen)}
            document["devices"] = [entry for entry in document["devices"] if entry["name"] in names]
    else:
        listed = config.select(loaded, chosen) if chosen else loaded.devices
        drained = farm.drain_reasons()
        document = status_json(FarmStatus(tuple(_from_file(d, drained.get(d.name)) for d in listed)))
    if as_json:
        return print_json(document)
    rows = [
        (
            *(entry[key] for key in ("name", "backend", "pool", "state")),
            wording.marked(entry["model"] or "", ["emulated"] * entry.get("emulated", False)).strip() or None,
            " ".join(f"{key}={value}" for key, value in entry["labels"].items()) or None,
            "; ".join(filter(None, (entry.get("hold") or entry["holder"], entry["reason"]))) or None,
        )
        for entry in document["devices"]
    ]
    print_table(("device", "backend", "pool", "state", "model", "labels", "note"), rows)
    return None


def probe(
    inventory: options.InventoryFile = None,
    chosen: options.Devices = None,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="DIR", help="Read a captured device instead.")
    ] = None,
    capture: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the device's files here.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show each device's facts, the target chosen for it, and its telemetry."""
    if source and (capture or chosen):
        raise InputError("--from reads a folder in place of a device, so it goes without --capture and -d")
    if source:
        probes = [farm.probe_capture(source)]
    else:
        probes = farm.probe(config.select(farm.current_inventory(inventory), chosen or ()), capture)
    if as_json:
        print_json(json_forms.document(devices=[_probe_json(found) for found in probes]))
    else:
        for found in probes:
            _print_probe(found)
    raise typer.Exit(any(found.error for found in probes))


def check(
    inventory: options.InventoryFile = None,
    chosen: options.Devices = None,
    trust: Trust = False,
    address: options.Address = None,
    as_json: options.AsJson = False,
) -> None:
    """Walk each device through a whole job, and say how to fix the first step that fails."""
    loaded = farm.current_inventory(inventory)
    logins = [
        d.address for d in config.select(loaded, chosen or ()) if isinstance(d.address, Ssh) and not d.site
    ]
    if trust or sys.stdin.isatty():
        farm.approve_host_keys(logins, lambda key: _approve(key, trust))
    with Display().live("Checking"), farm.connect(loaded, address=address) as fleet:
        checkups = fleet.check(chosen or ())
    if as_json:
        entries = [{"name": c.device, "ok": c.ok, **vars(c)} for c in checkups]
        print_json(json_forms.document(devices=entries))
    for checkup in () if as_json else checkups:
        print_line(checkup.device, "bold")
        for step in checkup.steps:
            line = f"  {'ok    ' if step.passed else 'FAILED'}  {step.name:<9}  {step.detail}".rstrip()
            print_line(line, "" if step.passed else "red")
        for warning in checkup.warnings:
            print_line(f"  warning: {warning}", "yellow")
    raise typer.Exit(not all(checkup.ok for checkup in checkups))


def add(
    name: Annotated[str, typer.Argument(help="Its name in the inventory.")],
    login: Annotated[
        str | None, typer.Argument(metavar="[USER@HOST[:PORT]]", help="Or an alias from ~/.ssh/config.")
    ] = None,
    inventory: options.InventoryFile = None,
    backend: Annotated[Backend, typer.Option(case_sensitive=False)] = Backend.CPU,
    pool: Annotated[str | None, typer.Option(help="A second key, shared by like devices.")] = None,
    identity_file: Annotated[Path | None, typer.Option(help="The private key to log in with.")] = None,
    known_hosts: Annotated[Path | None, typer.Option(help="In place of ~/.ssh/known_hosts.")] = None,
    allow_cpu_opencl: Annotated[
        bool, typer.Option("--allow-cpu-opencl", help="Accept an OpenCL device that is no GPU.")
    ] = False,
    trust: Trust = False,
    local: Annotated[bool, typer.Option("--local", help="It is this machine.")] = False,
    labels: Annotated[
        list[str] | None, typer.Option("--label", metavar="NAME=VALUE", help="Repeat it for more.")
    ] = None,
    keys: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Any device key, as in cores=4-7 or env.A=1."),
    ] = None,
) -> None:
    """Probe a host, and append it to the inventory."""
    path = _file_to_edit(inventory) or Path("inventory.yaml")
    entry: dict[str, Any] = ({"ssh": login} if login else {}) | ({"local": True} if local else {})
    if (identity_file or known_hosts) and not login:
        raise InputError("--identity-file and --known-hosts go with a login")
    if login and (identity_file or known_hosts):
        parsed = parse_ssh(login)
        files = {"identity_file": identity_file, "known_hosts": known_hosts}
        ssh = {"host": parsed.host, "port": parsed.port, "user": parsed.user}
        ssh |= {key: str(file.expanduser().absolute()) for key, file in files.items() if file}
        entry["ssh"] = {key: value for key, value in ssh.items() if value}
    if backend is not Backend.CPU:
        entry["backend"] = backend.value
    if allow_cpu_opencl:
        entry["allow_cpu_opencl"] = True
    if pool:
        entry["pool"] = pool
    for text in (*(keys or ()), *(f"labels.{label}" for label in labels or ())):
        _set(entry, text)
    if entry.keys().isdisjoint(("ssh", "local", "rpc", "tracker")):
        raise InputError("give its login as USER@HOST, or --local, or --set rpc=HOST:PORT")
    device = preview_device(path, name, entry)
    if device.managed and not device.site:  # Only those can be probed from here.
        if isinstance(device.address, Ssh):
            farm.approve_host_keys([device.address], lambda key: _approve(key, trust))
        (found,) = farm.probe([device])
        if found.error:
            advice = found.error.replace("set allow_cpu_opencl: true", "pass --allow-cpu-opencl")
            raise FarmError(f"{name} is not added. {advice}")
        _print_probe(found)
    farm.undrain(name)  # An earlier device may have had this name.
    append_device(path, name, entry)
    print_line(f"Added {name} to {path}.")


def remove(
    names: Annotated[list[str], typer.Argument(metavar="NAME...")], inventory: options.InventoryFile = None
) -> None:
    """Take devices out of the inventory. Their results stay."""
    if (path := _file_to_edit(inventory)) is None:
        raise InputError("there is no inventory here; name one with -i")
    remove_devices(path, names)
    print_line(f"Removed {', '.join(names)} from {path}.")


def drain(
    selectors: Selectors,
    inventory: options.InventoryFile = None,
    reason: Annotated[str | None, typer.Option(help="Shown to whoever wants the device.")] = None,
) -> None:
    """Let devices finish their present lease, and give them no more until `undrain`."""
    names = [device.name for device in config.select(farm.current_inventory(inventory), selectors)]
    farm.drain(names, reason)
    print_line(f"Drained {', '.join(names)}.")


def undrain(selectors: Selectors, inventory: options.InventoryFile = None) -> None:
    """Put drained devices back in service."""
    names = [device.name for device in config.select(farm.current_inventory(inventory), selectors)]
    farm.undrain(names)
    print_line(f"Undrained {', '.join(names)}.")


def _file_to_edit(named: Path | None) -> Path | None:
    """The one that the other commands read."""
    served = farm.find_served(wait=False)
    return inventory_file(named) or (Path(served.inventory) if served and served.inventory else None)


def _set(entry: dict[str, Any], text: str) -> None:
    key, equals, value = text.partition("=")
    outer, _, inner = key.partition(".")
    if not (outer and equals):
        raise InputError(f'expected KEY=VALUE, not "{text.removeprefix("labels.")}"')
    if outer == "ssh" and inner and isinstance(login := entry.get("ssh"), str):
        parsed = parse_ssh(login)
        entry["ssh"] = {key: value for key in ("host", "port", "user") if (value := getattr(parsed, key))}
        _set(entry, text)
    elif inner and not isinstance(entry.setdefault(outer, {}), dict):
        raise InputError(f'"{outer}" is given both whole and in parts; set each part, as in {text}')
    elif inner:
        entry[outer][inner] = value
    else:
        entry[outer] = {"true": True, "false": False}.get(value, int(value) if value.isdecimal() else value)


def _approve(key: "farm.HostKey", trust: bool) -> bool:
    note(f"The host key of {key.pattern} is {key.fingerprint}")
    if trust:
        return True
    try:
        return typer.confirm(f"Is that the device's own? Add it to {key.file}", err=True)
    except typer.Abort:
        if sys.stdin.isatty():
            raise KeyboardInterrupt from None
        raise InputError("nobody is there to approve the key; check it, and pass --yes") from None


def _from_file(device: Device, drained: str | None) -> DeviceStatus:
    state = DeviceState.DRAINED if drained else DeviceState.UNKNOWN
    reason = drained if device.enabled else "disabled in the inventory"
    return DeviceStatus.of(device, state, reason)


def _readings(telemetry: Telemetry | None) -> dict[str, Any]:
    fields = vars(telemetry) if telemetry else {}
    return {name: value for name, value in fields.items() if value not in (None, {}, ())}


def _probe_json(found: "farm.Probe") -> dict[str, Any]:
    entry = {"name": found.name, "error": found.error, "telemetry": _readings(found.telemetry)}
    if found.facts is None:
        return entry | {"target": None, "cores": []}
    facts = dataclasses.asdict(found.facts)
    return {**entry, **facts.pop("platform"), **facts}


def _print_probe(found: "farm.Probe") -> None:
    print_line(found.name, "bold")
    entry = _probe_json(found)
    for key in ("model", "arch", "cores", "threads", "memory_bytes", "gpu", "target"):
        if value := entry.get(key):
            print_line(f"  {key + ':':<27}{value if isinstance(value, str) else json.dumps(value)}")
    for key, value in entry["telemetry"].items():
        print_line(f"  {key + ':':<27}{json.dumps(value)}")
    for warning in entry.get("warnings", ()):
        print_line(f"  warning: {warning}", "yellow")
    if found.error:
        print_line(f"  {found.error}", "red")
