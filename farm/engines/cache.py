"""Artifacts on disk, named by all that they were built from. Imports neither tvm nor onnx."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from importlib import metadata, util
from pathlib import Path

from pydantic import TypeAdapter

from farm.compiler import records
from farm.core import folders
from farm.core.artifact import Artifact, BuildRequest
from farm.core.bundle import file_sha256
from farm.core.errors import BuildFailed, InputError
from farm.workloads import identity

MANIFEST = "artifact.json"
DEFAULT_LIMIT_GB = 10.0
# An entry this fresh may be waiting for a device, so it is evicted only at twice the limit.
RECENT_SECONDS = 3600

_SOURCES = ("compiler/**/*.py", "workloads/*.py", "engines/tvm.py", "core/artifact.py", "toolchain/zig.py")


@dataclasses.dataclass(frozen=True)
class _Stamp:
    size: int
    modified_ns: int
    sha256: str


@dataclasses.dataclass(frozen=True)
class _Manifest:
    artifact: Artifact
    files: dict[str, _Stamp]


_MANIFESTS = TypeAdapter(_Manifest)


def lookup(request: BuildRequest) -> Artifact | None:
    return _load(_root() / key(request))


def get_or_build(request: BuildRequest, make: Callable[[str, Path], Artifact]) -> Artifact:
    """`make` gets the key and an empty folder to fill. Of several processes, only one calls it."""
    folder = _root() / key(request)
    limit = _limit_bytes()
    with _locked(folder, wait=True):
        if found := _load(folder):
            return found
        draft = _draft(folder)
        _remove(folder)
        draft.mkdir()
        try:
            artifact = dataclasses.replace(make(folder.name, draft), folder=folder)
            known = {file.name: file.sha256 for file in artifact.bundle.files}
            files = {file.name: _stamp(file, known.get(file.name)) for file in draft.iterdir()}
            (draft / MANIFEST).write_bytes(_MANIFESTS.dump_json(_Manifest(artifact, files)))
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        _evict(limit)
    return artifact


def key(request: BuildRequest) -> str:
    platform = dataclasses.asdict(request.platform)
    parts = [identity.digest(request.workload), request.schedule, platform, tvm_build(), _our_source()]
    parts.append(records.fingerprint(request))
    parts += [
        str(request.per_kernel),
        os.environ.get("FARM_NVCC", "") if platform["backend"] == "cuda" else "",
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=dict).encode()).hexdigest()[:32]


def tvm_build() -> str:
    """TVM's version and a hash of the libraries that `import tvm` would load."""
    libraries = [_tvm_library(name) for name in ("libtvm_compiler.so", "libtvm_runtime.so")]
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in libraries]
    memo = folders.cache() / "tvm-builds" / hashlib.sha256(repr(stamps).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        if known := memo.read_text():
            return known
    content = hashlib.sha256("".join(map(file_sha256, libraries)).encode()).hexdigest()[:12]
    name = f"{metadata.version('apache-tvm')}+{content}"
    memo.parent.mkdir(parents=True, exist_ok=True)
    draft = memo.with_suffix(f".{os.getpid()}")
    draft.write_text(name)
    with contextlib.suppress(FileNotFoundError):  # Another thread moved it.
        draft.replace(memo)
    return name


def _tvm_library(name: str) -> Path:
    spec = util.find_spec("tvm")
    if spec is None or spec.origin is None:
        raise BuildFailed("TVM is not installed; run `pip install apache-tvm`")
    package = Path(spec.origin).parent
    places = [package / "lib", package.parent.parent / "build/lib", package.parent.parent / "lib"]
    if chosen := os.environ.get("TVM_LIBRARY_PATH"):
        places.insert(0, Path(chosen))
    for place in places:
        if (place / name).is_file():
            return (place / name).resolve()
    raise BuildFailed(f"TVM's {name} is in none of {', '.join(map(str, places))}; install TVM again")


@functools.cache
def _our_source() -> str:
    package = Path(__file__).parent.parent
    files = sorted(file for pattern in _SOURCES for file in package.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _root() -> Path:
    return folders.cache() / "artifacts"


def _draft(folder: Path) -> Path:
    return folder.with_suffix(".draft")


def _stamp(file: Path, sha256: str | None) -> _Stamp:
    return _Stamp(file.stat().st_size, file.stat().st_mtime_ns, sha256 or file_sha256(file))


def _load(folder: Path) -> Artifact | None:
    try:
        manifest = _MANIFESTS.validate_json((folder / MANIFEST).read_bytes())
        for name, stamp in manifest.files.items():
            status = (folder / name).stat()
            untouched = (status.st_size, status.st_mtime_ns) == (stamp.size, stamp.modified_ns)
            if not untouched and file_sha256(folder / name) != stamp.sha256:
                return None
        os.utime(folder)  # Marks it as used, for eviction.
    except (OSError, ValueError):
        return None
    return dataclasses.replace(manifest.artifact, folder=folder, cached=True)


@contextlib.contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[None]:
    """Raises BlockingIOError if it may not wait. The lock ends with its process, however that ends."""
    path = folder.with_suffix(".lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_nlink == 0:
                continue  # Its last holder removed this file, and others will lock a new one.
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.rmtree(_draft(folder), ignore_errors=True)


def _limit_bytes() -> float:
    text = os.environ.get("FARM_CACHE_LIMIT_GB") or DEFAULT_LIMIT_GB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f'FARM_CACHE_LIMIT_GB is "{text}"; set it to a number of gigabytes, such as 10')


def _evict(limit: float) -> None:
    entries = []
    for path in _root().iterdir():
        with contextlib.suppress(OSError):  # It is in use, or another process removed it.
            if not path.suffix:
                entries.append((path.stat().st_mtime, sum(f.stat().st_size for f in path.iterdir()), path))
            elif path.suffix == ".draft":  # Left by a build that was killed.
                with _locked(path, wait=False):
                    shutil.rmtree(path)
    total = sum(size for _, size, _ in entries)
    for used, size, folder in sorted(entries):
        if total <= (2 * limit if time.time() - used < RECENT_SECONDS else limit):
            return
        with contextlib.suppress(BlockingIOError), _locked(folder, wait=False):
            _remove(folder)
            total -= size
