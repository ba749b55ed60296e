"""A device's files and command outputs, fetched by one shell script in one round trip."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import Path

from farm.core.errors import InputError
from farm.devices import cpu, telemetry

Snapshot = Mapping[str, str]
"""Text by path: a file's without the leading slash (`proc/cpuinfo`), or a command's (`uname.txt`)."""

COMMAND_LIMIT_SECONDS = 3
_SEPARATOR = "\x1e"
_BEGIN = "farm-snapshot"
_LISTING = ".captured"
_MAX_FILE_BYTES = 16 * 2**20

# What the sources' scripts call. Each record is the separator, a path, a newline and the text.
_FUNCTIONS = r"""
emit() { [ -n "$2" ] && printf '\036%s\n%s\n' "$1" "$2"; }

# The first line of each file that can be read, without a fork. The last one stays in $line.
first() {
    for file in "$@"; do
        line=
        IFS= read -r line <"$file"
        emit "$file" "$line"
    done
}

# The lines of a file that start with the given keys, which are in the file's order.
keyed() {
    file=$1
    shift
    printf '\036%s\n' "$file"
    while [ $# -gt 0 ] && IFS= read -r line; do
        case $line in "$1":*) printf '%s\n' "$line"; shift ;; esac
    done <"$file"
}

# Without a terminal a shell makes no process groups, so descendants are found through /proc.
end_tree() {
    kill -STOP "$1"
    for stat in /proc/[0-9]*/stat; do
        read -r line <"$stat" || continue
        parent=${line##*) ? }
        [ "${parent%% *}" = "$1" ] && end_tree "${line%% *}"
    done
    kill -KILL "$1"
}

# The output of a command that may hang. One stuck in a driver survives SIGKILL, which would hold up
# timeout(1), so the wait is for a timer and the command never holds the script's own output.
limited() {
    name=$1
    shift
    command -v "$1" >/dev/null || return
    sleep "$limit" >/dev/null &
    timer=$!
    { emit "$name" "$("$@")"; kill -KILL "$timer"; } &
    job=$!
    wait "$timer" && end_tree "$job"
    wait "$job"
}
"""


def probe_script(root: str = "/", limit_seconds: float = COMMAND_LIMIT_SECONDS) -> str:
    """For `sh` on stdin: what `cpu.identify` and `telemetry.read` need, from the files under `root`."""
    return _script(cpu.SCRIPT + telemetry.SCRIPT, root, limit_seconds)


def poll_script(root: str = "/", limit_seconds: float = COMMAND_LIMIT_SECONDS, opening: bool = False) -> str:
    """As `probe_script`, for telemetry alone. An `opening` poll is the one just before a timing."""
    return _script(telemetry.OPENING_SCRIPT if opening else telemetry.SCRIPT, root, limit_seconds)


def _script(body: str, root: str, limit_seconds: float) -> str:
    # The shell reads the whole group before it runs any of it, so no command can eat the script.
    text = f"""{{
        {_FUNCTIONS}
        LC_ALL=C; export LC_ALL
        limit={limit_seconds:g}
        cd {shlex.quote(root)} || exit
        printf '\\036{_BEGIN}\\n'
        {body}
        printf '\\036\\n'
        exit 0
    }} </dev/null 2>/dev/null"""
    lines = (line.strip() for line in text.splitlines())
    return "".join(f"{line}\n" for line in lines if line and not line.startswith("#"))


def parse(output: bytes) -> Snapshot:
    """The whole records in a script's output. What a login shell prints around them is left out."""
    _, _, text = output.decode(errors="replace").partition(f"{_SEPARATOR}{_BEGIN}\n")
    records = (record.partition("\n") for record in text.split(_SEPARATOR)[1:-1])
    return {path: content for path, _, content in records if content.strip() and _is_relative(path)}


def save(snapshot: Snapshot, folder: str | Path) -> None:
    """Mirrors a device's files in `folder`, in place of any earlier capture there."""
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files = {_inside(folder, path): text for path, text in snapshot.items()}
        for stale in _listed_files(folder):
            stale.unlink(missing_ok=True)
        for file, text in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text.encode())
        (folder / _LISTING).write_text("".join(f"{path}\n" for path in snapshot), encoding="utf-8")
    except OSError as error:
        raise InputError(f"{error.filename or folder}: cannot be written: {error.strerror}") from None


def load(folder: str | Path) -> Snapshot:
    """What `save` wrote, or a copy of a device's files made by hand."""
    folder = Path(folder)
    if not (folder / "proc/cpuinfo").is_file():
        raise InputError(f'{folder}: has no proc/cpuinfo; make such a folder with "farm probe --capture DIR"')
    if not (folder / "uname.txt").is_file():
        raise InputError(f'{folder}: has no uname.txt; save the device\'s "uname -sm" there')
    # In a copy of /sys, the entries of a class are links to their devices.
    linked = [
        file for entry in folder.glob("sys/class/*/*") if entry.is_symlink() for file in entry.glob("*")
    ]
    snapshot = {}
    for file in (
        *folder.glob("*.txt"),
        *folder.glob("*.csv"),
        *folder.glob("proc/**/*"),
        *folder.glob("sys/**/*"),
        *folder.glob("var/lib/nvpmodel/status"),
        *linked,
    ):
        try:
            if file.is_file() and file.stat().st_size <= _MAX_FILE_BYTES:
                text = file.read_bytes().decode("utf-8-sig", errors="replace")
                snapshot[file.relative_to(folder).as_posix()] = text.replace("\r\n", "\n")
        except OSError:
            continue  # As on the device, what cannot be read is absent.
    return snapshot


def _listed_files(folder: Path) -> list[Path]:
    """What an earlier capture wrote. Left in place, another board's sensors would pass for this one's."""
    listing = folder / _LISTING
    paths = listing.read_text(encoding="utf-8", errors="replace").splitlines() if listing.is_file() else []
    return [_inside(folder, path) for path in paths]


def _inside(folder: Path, path: str) -> Path:
    if not (_is_relative(path) and (folder / path).resolve().is_relative_to(folder.resolve())):
        raise InputError(f"{folder}: {path!r} would lie outside this folder; capture into an empty one")
    return folder / path


def _is_relative(path: str) -> bool:
    return path.isprintable() and all(part not in ("", ".", "..") for part in path.split("/"))
