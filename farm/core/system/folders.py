"""Where the farm keeps things on the controller."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

import platformdirs

from farm.core.errors import InputError

_CACHE_GIGABYTES = 10.0
_OTHER_ACCOUNTS = stat.S_IRWXG | stat.S_IRWXO


def home() -> Path:
    """Results and state."""
    return _folder("FARM_HOME", platformdirs.user_data_path("tvm-farm"))


def store() -> Path:
    return home() / "results.db"


def records() -> Path:
    """Tuning records."""
    return home() / "tuning"


def kept() -> Path:
    """The artifacts of labelled runs."""
    return home() / "kept"


def logs() -> Path:
    """A folder for each run."""
    return home() / "logs"


def cache() -> Path:
    """What can be built again."""
    return _folder("FARM_CACHE", platformdirs.user_cache_path("tvm-farm"))


def sources() -> Path:
    """Copies of what runs were built from."""
    return cache() / "sources"


def data() -> Path:
    """Samples as models' inputs, and the float models' outputs for them."""
    return cache() / "data"


def cache_limit_bytes() -> float:
    return limit_bytes("FARM_CACHE_LIMIT_GB", _CACHE_GIGABYTES)


def limit_bytes(variable: str, default_gigabytes: float) -> float:
    text = os.environ.get(variable) or default_gigabytes
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(
        f'{variable} is "{text}"; set it to a number of gigabytes, such as {default_gigabytes:g}'
    )


def _folder(variable: str, default: Path) -> Path:
    """Return the folder, created and closed to other accounts, since it holds models and their data."""
    path = Path(os.environ.get(variable) or default).expanduser().absolute()
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        found = path.stat()
    except OSError:
        return path  # Whoever writes there says what is wrong, and of which file.
    shared = found.st_mode & stat.S_ISVTX
    if found.st_mode & _OTHER_ACCOUNTS and found.st_uid == os.geteuid() and not shared:
        with contextlib.suppress(OSError):
            path.chmod(stat.S_IMODE(found.st_mode) & ~_OTHER_ACCOUNTS)
    if path.stat().st_mode & stat.S_IRWXO and os.access(path, os.W_OK):
        raise InputError(
            f"{variable} is {path}, which every account can read, and the farm cannot close it. "
            f"Set {variable} to a folder of your own, such as {path / 'tvm-farm'}"
        )
    return path
