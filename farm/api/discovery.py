"""How a command finds the `farm serve` of its FARM_HOME. Imports neither Ray nor TVM."""

from __future__ import annotations

import contextlib
import http.client
import json
import logging
import os
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from farm import config
from farm.config.inventory import inventory_file
from farm.core.errors import FarmError, InputError
from farm.core.lab.device import THIS_MACHINE, Inventory
from farm.core.system import folders, locks
from farm.core.system.network import dialable

START_SECONDS = 60.0
HTTP_SECONDS = 5.0

log = logging.getLogger("farm")


@dataclass(frozen=True)
class Served:
    pid: int
    inventory: str | None
    http_host: str
    http_port: int
    software: str
    """Only a client with the same farm and TVM builds may join."""

    def get(self, path: str) -> bytes:
        connection = http.client.HTTPConnection(*dialable((self.http_host, self.http_port)), HTTP_SECONDS)
        try:
            with contextlib.closing(connection):
                connection.request("GET", path)
                return connection.getresponse().read()
        except (OSError, http.client.HTTPException) as error:
            raise FarmError(f"farm serve (process {self.pid}) does not answer: {error}") from None

    def devices(self) -> dict[str, Any]:
        document: dict[str, Any] = json.loads(self.get("/api/devices"))
        return document

    def serves(self, inventory: Inventory) -> bool:
        if inventory.path is None:
            return self.inventory is None and inventory.devices == THIS_MACHINE.devices
        return str(inventory.path.resolve()) == self.inventory


def current_inventory(path: str | Path | None = None) -> Inventory:
    """As `load_inventory`, but a standing farm's comes before this machine alone, and outlasts a typo."""
    served = find_served(wait=False)
    named = inventory_file(path)
    if served is None or served.inventory is None:
        return config.load_inventory(path)
    if named and str(named.resolve()) != served.inventory:
        return config.load_inventory(path)
    try:
        return config.load_inventory(named or served.inventory)
    except InputError as error:
        try:
            kept: Inventory = pickle.loads(_kept_path().read_bytes())
        except (OSError, pickle.PickleError, EOFError):
            raise error from None
        log.warning("the inventory's latest edit is not applied, and the old one stays:\n%s", error)
        return kept


def keep_inventory(inventory: Inventory) -> None:
    """For `current_inventory`, whose callers may not want to import Ray to ask for it."""
    with contextlib.suppress(OSError), open(_kept_path(), "wb", opener=_private) as file:
        pickle.dump(inventory, file)


def find_served(wait: bool = True) -> Served | None:
    """With `wait`, one that is still starting is waited for."""
    deadline = time.monotonic() + (START_SECONDS if wait else 0)
    while True:
        try:
            return Served(**json.loads(_path().read_bytes())) if locks.is_locked(_path()) else None
        except (OSError, TypeError):
            return None
        except ValueError:
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.1)


@contextlib.contextmanager
def serving() -> Iterator[Callable[[Served], object]]:
    """Claims FARM_HOME, and gives the function that announces the farm. The claim ends with the process."""
    with contextlib.ExitStack() as held:
        try:
            _path().parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(locks.locked(_path(), locks.give_up_after(locks.LOOK_SECONDS)))
            _path().write_bytes(b"")
        except locks.LockHeld:
            raise InputError(f"another `farm serve` is running with FARM_HOME {folders.home()}") from None
        except OSError as error:
            raise FarmError(f"cannot write {_path()}: {error.strerror}; set FARM_HOME") from None
        yield lambda served: _path().write_text(json.dumps(asdict(served)))


def socket_path() -> Path:
    return folders.home() / "serve.sock"


def _path() -> Path:
    return folders.home() / "serve.json"


def _kept_path() -> Path:
    return folders.home() / "serve-inventory.pickle"


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
