"""Under `--on`, a user's Python sees the files and variables of the user's own machine, or it is stopped.

It cannot be left to fail by itself, since it may fall back on a default, and other work would be timed.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from pathlib import Path
from typing import Any, NoReturn

from farm.core.errors import BuildFailed, FarmError
from farm.core.system.asker import Asker, Depth, Profile
from farm.workloads import system_calls
from farm.workloads.system_calls import Use

_SYSTEM = (
    *("/proc", "/sys", "/dev", "/run/systemd", "/var/run/nscd", "/usr/include", "/usr/libexec"),
    *(f"{top}/{name}" for top in ("", "/usr", "/usr/local") for name in ("bin", "sbin", "lib", "lib64")),
    *(f"/usr/local/{name}" for name in ("cuda", "include")),
    *(f"/usr/share/{name}" for name in ("locale", "locale-langpack", "zoneinfo")),
    *(f"/etc/{name}" for name in ("ld.so.cache", "ld.so.preload", "localtime", "nsswitch.conf", "passwd")),
    *(f"/etc/{name}" for name in ("group", "os-release", "selinux", "ssl", "pki", "OpenCL", "alternatives")),
)
"""The controller's software and hardware, on which the user's Python is meant to run."""
_SEARCH_VARIABLES = ("PATH", "LD_LIBRARY_PATH")
_GO_BETWEENS = {__name__, "os", "posixpath", "collections.abc", "string", "copy"}
"""The modules that read a variable on their caller's behalf."""
_MESSAGE_BYTES = 4096


def begin(asker: Asker, scripts: Collection[Path], store: Path) -> None:
    """Return in a child of this process, whose every use of a path this process sees to first.

    This process ends as the child does, or raises `BuildFailed`. `scripts` are the user's Python files,
    and `store` is where the child keeps what they return.
    """
    profile, scratch = asker.profile(), Path(tempfile.mkdtemp(dir=asker.folder))
    own_scripts = [script.parent for script in scripts if not script.is_relative_to(asker.root)]
    paths = _Paths(asker, [*_installed(), scratch, store, *own_scripts])
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if child := os.fork():
        theirs.close()
        _watch(child, ours, paths)
    ours.close()

    def stop(reason: str) -> NoReturn:
        theirs.send(reason.encode(errors="replace"))
        os._exit(1)

    try:
        listener = system_calls.listen()
    except OSError as error:
        stop(f"--on cannot run Python workloads on this controller ({error}); run the command there")
    socket.send_fds(theirs, [b"."], [listener])
    os.close(listener)
    sys.path[:0] = [asker.root + folder for folder in profile.import_path]
    tempfile.tempdir = None
    mirrored = {"HOME": asker.root + profile.home, "PWD": str(Path.cwd()), "TMPDIR": str(scratch)}
    os.environ.update(profile.variables | mirrored)
    visible = {*profile.variables, *mirrored, *_SEARCH_VARIABLES}
    users_code = (asker.root, *(f"{folder}/" for folder in own_scripts))
    for name, encode in (("environ", str), ("environb", os.fsencode)):
        setattr(os, name, _Variables(getattr(os, name), encode, profile, visible, users_code, stop))


def _installed() -> list[Path]:
    searched = [each for name in _SEARCH_VARIABLES for each in os.environ.get(name, "").split(os.pathsep)]
    named = map(
        Path, (*_SYSTEM, *sys.path, *searched, sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))
    )
    # A login's search paths may hold its whole home folder, which is no part of an installation.
    return [path for path in named if path.is_absolute() and not Path.home().is_relative_to(path)]


def _watch(child: int, channel: socket.socket, paths: _Paths) -> NoReturn:
    try:
        reason, listeners, _, _ = socket.recv_fds(channel, _MESSAGE_BYTES, 1)
        if listeners:
            reason = _serve(child, channel, listeners[0], paths)
        if reason:
            raise BuildFailed(reason.decode(errors="replace"))
    except (FarmError, OSError) as error:
        os.kill(child, signal.SIGKILL)
        raise BuildFailed(str(error)) from None
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL takes no handler.
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)


def _serve(child: int, channel: socket.socket, listener: int, paths: _Paths) -> bytes:
    """Return when the child ends, with its reason if it had to stop."""
    ended, events = os.pidfd_open(child), select.poll()
    for descriptor in (listener, channel.fileno(), ended):
        events.register(descriptor, select.POLLIN)
    while True:
        ready = dict(events.poll())
        if channel.fileno() in ready:
            if reason := channel.recv(_MESSAGE_BYTES):
                return reason
            events.unregister(channel)
        if ended in ready:
            return b""
        if ready.get(listener, 0) & select.POLLIN:
            with system_calls.next_use(listener) as use:
                if use:
                    paths.prepare(*use)


class _Paths:
    def __init__(self, asker: Asker, controllers: Iterable[Path]) -> None:
        self._asker = asker
        self._controllers = {each for path in controllers for each in (path, path.resolve())}
        self._ways = {parent for path in self._controllers for parent in path.parents}
        self._made: set[Path] = set()

    def prepare(self, name: str, use: Use) -> None:
        """Make the path hold what it holds for the user, or raise."""
        root, path = self._asker.root, Path(os.path.normpath(name))
        depth: Depth = "entry" if use in (Use.LOOK, Use.MAKE) else "content"
        if Path(name).is_relative_to(root):
            self._asker.fetch(name.removeprefix(root) or "/", depth)
            if not Path(os.path.realpath(name)).is_relative_to(root):
                self._compare(Path(os.path.realpath(name)), use, depth)
        else:
            self._compare(path, use, depth)

    def _compare(self, path: Path, use: Use, depth: Depth) -> None:
        within = {path, *path.parents}
        installed = within & self._controllers and not within & {Path("/dev/shm"), Path(self._asker.root)}
        if installed or within & self._made or (depth == "entry" and path in self._ways):
            return
        is_new = not os.path.lexists(path)
        if use is not Use.OVERWRITE and not self._asker.has_the_same(str(path), depth):
            raise BuildFailed(
                f"its Python uses {path}, which is not the same on the controller as on your machine; "
                "under --on, name your files relative to the working folder, to __file__ or to ~"
            )
        if (use is Use.OVERWRITE and not path.is_dir()) or (use is Use.MAKE and is_new):
            self._made.add(path)


class _Variables(MutableMapping[Any, Any]):
    """Stands in for `os.environ`. Libraries get the controller's variables, and the user's code its own."""

    def __init__(
        self,
        real: MutableMapping[Any, Any],
        encode: Callable[[str], object],
        profile: Profile,
        visible: set[str],
        users_code: tuple[str, ...],
        stop: Callable[[str], NoReturn],
    ) -> None:
        self._real, self._encode, self._withheld = real, encode, profile.withheld
        self._visible, self._users_code, self._stop = visible, users_code, stop

    def __getitem__(self, key: Any) -> Any:
        if (name := os.fsdecode(key)) not in self._visible and self._user_asks():
            if name in self._withheld:
                self._stop(
                    f"its Python reads your variable {name}, which --on does not send unless you set "
                    f"FARM_ON_VARIABLES={name}"
                )
            raise KeyError(key)
        return self._real[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._visible.add(os.fsdecode(key))
        self._real[key] = value

    def __delitem__(self, key: Any) -> None:
        self._visible.add(os.fsdecode(key))
        del self._real[key]

    def __iter__(self) -> Iterator[Any]:
        if not self._user_asks():
            return iter(self._real)
        unseen = [self._encode(name) for name in self._withheld if name not in self._visible]
        return iter([*(key for key in self._real if os.fsdecode(key) in self._visible), *unseen])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __or__(self, other: Any) -> dict[Any, Any]:
        return {**self, **other}

    def __ror__(self, other: Any) -> dict[Any, Any]:
        return {**other, **self}

    def copy(self) -> dict[Any, Any]:
        return dict(self)

    def _user_asks(self) -> bool:
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
            frame = frame.f_back
        return str(frame.f_globals.get("__file__")).startswith(self._users_code)
