"""An inventory file as devices."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from farm.config import document, limits, ranges
from farm.config.addresses import split_address
from farm.config.device_model import ENGINE_DIRS, DeviceModel, check_key
from farm.config.problems import Problems
from farm.config.text import read_text
from farm.config.validation import Entry, Model, entries, resolve, sections, validate
from farm.core.lab.device import THIS_MACHINE, Backend, Device, Inventory, Local, RpcServer, Ssh, TrackerKey

DEFAULT_FILE = Path("inventory.yaml")
_ADDRESSES = ("local", "ssh", "rpc", "tracker")
_MERGED = ("ssh", "rpc", "tracker", "labels", "env")
_TVM_PORTS = {"rpc": 9090, "tracker": 9190}
_BACKEND_OF_KIND = {"llvm": Backend.CPU, "cuda": Backend.CUDA, "opencl": Backend.OPENCL}

Settings = dict[str, Any]
"""The checked keys that an entry gives."""


def load_inventory(path: str | Path | None = None) -> Inventory:
    """Read `path`, else FARM_INVENTORY, else ./inventory.yaml; without any, this machine is `local`."""
    file = inventory_file(path)
    return parse_inventory(read_text(file)[0], file) if file else THIS_MACHINE


def inventory_file(path: str | Path | None = None) -> Path | None:
    path = path or os.environ.get("FARM_INVENTORY")
    if not path and not os.path.lexists(DEFAULT_FILE):
        return None
    return Path(os.path.expanduser(path or DEFAULT_FILE))  # noqa: PTH111 (pathlib's raises for an unknown user)


def parse_inventory(text: str, path: Path) -> Inventory:
    problems = Problems(path)
    root = document.parse(text, problems)
    if isinstance(root, document.Items):
        listed, root = root, document.LocatedMapping()
        root.put("devices", listed, 1)
    if isinstance(root, dict) and "workloads" in root and "devices" not in root:
        raise problems.fatal(1, 'this is a suite, not an inventory; pass it to "farm run" without -i')
    root = sections(root, ("devices", "defaults"), problems)
    defaults = validate(
        DeviceModel, root.get("defaults"), root.lines.get("defaults", 1), "defaults", problems
    )
    reader = _Reader(None if defaults is None else _settings(defaults), problems)
    devices = tuple(device for entry in entries(root, "devices", problems) for device in reader.read(entry))
    for device in devices:
        if device.pool in reader.lines and device.pool != device.name:
            problems.add(
                reader.lines[device.name],
                f'device "{device.name}": its pool "{device.pool}" is also the name of the device on line '
                f"{reader.lines[device.pool]}; both are tracker keys, so rename one",
            )
    problems.check()
    return Inventory(devices, path.absolute())


class _Reader:
    def __init__(self, defaults: Settings | None, problems: Problems) -> None:
        self._defaults = defaults
        self._problems = problems
        self._folder = problems.path.absolute().parent
        # Thousands of devices share one key file, and building paths is slow.
        self._locate = functools.cache(functools.partial(resolve, folder=self._folder))
        self.lines: dict[str, int] = {}

    def read(self, entry: Entry) -> Iterator[Device]:
        """Yield an entry's devices. A range stops at its first bad one, as the rest would repeat it."""
        try:
            for member in ranges.expand(entry):
                device = self._device(member, ranged=member is not entry)
                if device is None:
                    return
                yield device
        except ValueError as error:
            self._problems.add(entry.line, f'device "{entry.name}": {error}')

    def _device(self, entry: Entry, ranged: bool) -> Device | None:
        model = validate(DeviceModel, entry.value, entry.line, f'device "{entry.name}"', self._problems)
        name = check_key(entry.name)
        if name in self.lines:
            raise ValueError(f'duplicate name "{name}", first on line {self.lines[name]}; rename one')
        self.lines[name] = entry.line
        if len(self.lines) > limits.DEVICES:
            raise self._problems.fatal(entry.line, f"more devices than the limit of {limits.DEVICES:,}")
        if model is None or self._defaults is None:
            return None

        own = _settings(model)
        settings = _merge(self._defaults, own, emptied=[key for key in entry.value or () if key not in own])
        kind = _address_kind(own, settings)
        if ranged and kind == "ssh" and "host" not in settings["ssh"]:
            settings["ssh"]["host"] = split_address(name)[0]
        address = _address(kind, settings[kind], self._locate)
        _complete(settings, kind, self._folder)
        keys = {key: value for key, value in settings.items() if key not in _ADDRESSES}
        return Device(name, address, origin=self._problems.origin(entry.line), **keys)


def _settings(model: Model) -> Settings:
    given = {key: getattr(model, key) for key in model.model_fields_set}
    return {key: _settings(value) if isinstance(value, Model) else value for key, value in given.items()}


def _merge(defaults: Settings, own: Settings, emptied: list[str]) -> Settings:
    """An empty value cancels a default, but an empty section is as good as none."""
    settings = {key: value for key, value in defaults.items() if key not in emptied} | own
    for key in _MERGED:
        if key in defaults or key in own:
            both = defaults.get(key, {}) | own.get(key, {})
            settings[key] = {name: value for name, value in both.items() if value is not None}
    return settings


def _address_kind(own: Settings, settings: Settings) -> str:
    """The device's own choice comes first, so that a default SSH user leaves a local device alone."""
    for source in (own, settings):
        kinds = [kind for kind in _ADDRESSES if source.get(kind, False) is not False]
        if source is settings and len(kinds) > 1:
            kinds = [kind for kind in kinds if kind == "local" or "host" in settings[kind]]
        if len(kinds) > 1:
            raise ValueError(f"has both {kinds[0]} and {kinds[1]}; keep exactly one")
        if kinds:
            return kinds[0]
    raise ValueError('has no address; add one of "local: true", "ssh: user@host", "rpc" or "tracker"')


def _address(kind: str, given: Any, locate: Callable[[str], Path]) -> Local | Ssh | RpcServer | TrackerKey:
    if kind == "local":
        return Local()
    if "host" not in given:
        raise ValueError(f'{kind}: "host" is missing; write "{kind}: HOST"')
    if kind == "ssh":
        return _ssh(given, locate)
    host, port = given["host"], given.get("port", _TVM_PORTS[kind])
    if kind == "rpc":
        return RpcServer(host, port, given.get("key", ""))
    if "key" not in given:
        raise ValueError('tracker: "key" is missing; give the key that the device registers with')
    return TrackerKey(host, port, given["key"])


def _ssh(given: Settings, locate: Callable[[str], Path]) -> Ssh:
    files = {key: locate(given[key]) for key in ("identity_file", "known_hosts") if key in given}
    jump = tuple(_ssh(_settings(hop), locate) for hop in given.get("jump", ()))
    return Ssh(given["host"], given.get("port"), given.get("user"), jump=jump, **files)


def _complete(settings: Settings, kind: str, folder: Path) -> None:
    """Check the keys that depend on each other, and fill in what follows from them."""
    target = settings.get("target")
    if kind in _TVM_PORTS and target is None:
        raise ValueError(
            f'the farm cannot probe through "{kind}"; add a target, such as "llvm -mtriple=aarch64-linux-gnu"'
        )
    if isinstance(target, dict) and "kind" in target:
        implied = _BACKEND_OF_KIND[target["kind"]]
        if settings.setdefault("backend", implied) is not implied:
            raise ValueError(
                f'backend "{settings["backend"]}" cannot run a target of kind "{target["kind"]}"; change one'
            )
    settings["emulator"] = tuple(settings.get("emulator", ()))
    if settings["emulator"] and "arch" not in settings:
        raise ValueError('an emulator needs the architecture that it runs; add "arch: aarch64" or the like')
    for key in ("workdir", "runtime_dir", *ENGINE_DIRS):
        # On another machine, the file's folder means nothing.
        if kind == "local" and key in settings and not settings[key].startswith("~"):
            settings[key] = str(folder / settings[key])
    if (own := settings.pop("tvm_dir", None)) and settings.setdefault("runtime_dir", own) != own:
        raise ValueError('"tvm_dir" and "runtime_dir" mean the same; keep one')
    others = [key for key in ENGINE_DIRS if key in settings and not hasattr(Device, key)]
    settings["engine_dirs"] = {ENGINE_DIRS[key]: settings.pop(key) for key in others}
