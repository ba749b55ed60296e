"""The cross compiler: zig from PyPI links for any board, against an old glibc."""

from __future__ import annotations

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from farm.core.errors import BuildFailed, Unsupported
from farm.core.system import folders
from farm.toolchain.wheels import package_folder

NATIVE = Path(__file__).parent / "native"
TIME_LIMIT_SECONDS = 900

# glibc 2.27 is what TVM's own libraries need, so nothing of ours narrows the choice of boards.
_TRIPLES = {
    "x86_64": "x86_64-linux-gnu.2.27",
    "aarch64": "aarch64-linux-gnu.2.27",
    "armv7l": "arm-linux-gnueabihf.2.27",
    "riscv64": "riscv64-linux-gnu.2.27",
}


def run(tool: str, arch: str, arguments: Sequence[str | Path]) -> None:
    """Run `zig cc` or `zig c++` for `arch`."""
    if arch not in _TRIPLES:
        raise Unsupported(f"cannot link for {arch}; the farm links for {', '.join(_TRIPLES)}")
    command = [package_folder("ziglang") / "zig", tool, "-target", _TRIPLES[arch], *arguments]
    cache = str(folders.cache() / "zig")
    environment = {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache, **os.environ}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=TIME_LIMIT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise BuildFailed(f"zig {tool} for {arch} did not end within {TIME_LIMIT_SECONDS} s") from None
    if done.returncode:
        raise BuildFailed(f"zig {tool} for {arch} failed: {done.stderr.strip()[-2000:]}")


def link_library(output: Path, inputs: Sequence[str | Path], arch: str) -> None:
    """Link object files and C sources into a library that TVM's runtime can load."""
    run("cc", arch, ["-shared", "-fPIC", "-O2", "-s", "-o", output, *inputs, "-lm"])


def build_native(name: str, folder: Path, tool: str, arch: str, arguments: Sequence[str | Path]) -> Path:
    """Compile the farm's own sources into a file called `name`, once for each content of the sources."""
    digest = hashlib.sha256(repr((tool, arch, arguments, metadata.version("ziglang"))).encode())
    named = (each for each in arguments if isinstance(each, Path))
    for source in sorted(filter(Path.is_file, {*folder.rglob("*"), *named})):
        digest.update(source.read_bytes())
    output = folders.cache() / "native" / f"{arch}-{digest.hexdigest()[:16]}" / name
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
            run(tool, arch, [*arguments, "-o", Path(scratch, name)])
            Path(scratch, name).replace(output)
    return output
