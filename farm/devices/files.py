"""Bundles on a device: each in a folder named by its content, the least recently used removed first."""

from __future__ import annotations

import hashlib
import posixpath
import secrets
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from farm.core.errors import ArtifactLost, Unreachable
from farm.core.lab.channel import Delivery
from farm.core.runs.bundle import Bundle, BundleFile
from farm.devices.console import Console, ScriptFailed
from farm.devices.shell import ANSWER_SECONDS, quote_path

BLOCK_BYTES = 1024 * 1024
SLOWEST_BYTES_PER_SECOND = 2 * 1024 * 1024
"""No device hashes, or writes out to an SD card, more slowly than this."""
_IN_USE = ".in-use"
_BY_HASH = ".by-hash"
_WORTH_SHARING_BYTES = 256 * 1024


async def deliver(
    console: Console,
    bundle: Bundle,
    sources: Mapping[str, Path],
    cache: str,
    limit_bytes: int,
    user: str,
    rehash: bool = True,
    beside: Sequence[str] = (),
) -> Delivery:
    """Send what the device lacks. Without `rehash`, a file of the right size is taken to be right.

    The bundle, and those whose digests are `beside` it, are safe from eviction until the same `user`, a
    file's name, is sent another.
    """
    folder = posixpath.join(cache, bundle.digest)
    patience = ANSWER_SECONDS + bundle.size / SLOWEST_BYTES_PER_SECOND
    try:
        listing = await console.run(_list(bundle, cache, user, rehash, beside), patience)
        found = {tuple(line.split(maxsplit=1)) for line in listing.decode(errors="replace").splitlines()}
        missing = [f for f in bundle.files if (f.sha256 if rehash else str(f.size), f.name) not in found]
        if missing:
            await console.run(_make_room(cache, bundle, limit_bytes), patience)
            linked = (await console.run(_link_known(cache, bundle, missing), patience)).decode().split()
            missing = [file for file in missing if file.sha256 not in linked]
        for file in missing:
            await _upload(console, file, sources[file.name], folder, patience)
    except ScriptFailed as error:
        if beside:  # On a disk that is too small for all of them, they have to take turns.
            return await deliver(console, bundle, sources, cache, limit_bytes, user, rehash)
        raise Unreachable("disk", f"cannot store {bundle.size / 1e6:.1f} MB in {cache}: {error}") from None
    return Delivery(folder, sum(file.size for file in missing))


def pruning_script(workdir: str, older_than: float, dry_run: bool) -> str:
    """Return a script that prints the KiB in the `workdir`, and those freed."""
    # A bundle's folder has the time of its last use.
    return f"""
        cd {quote_path(workdir)} || exit
        set -- $(du -sk .)
        before=$1
        old=$(find artifacts engines -maxdepth 2 -type d -mmin +{int(older_than // 60)} 2>/dev/null |
            grep '^[a-z/]*/[0-9a-f]\\{{32\\}}$')
        set -- $([ -z "$old" ] || du -skc $old | tail -n 1) 0
        {"true" if dry_run else "rm -rf $old"} && echo $before $1"""


def _list(bundle: Bundle, cache: str, user: str, rehash: bool, beside: Sequence[str]) -> str:
    names = shlex.join(file.name for file in bundle.files)
    return f"""
        cache={shlex.quote(cache)}
        folder=$cache/{bundle.digest}
        [ -d "$cache/{_IN_USE}" ] || mkdir -p "$cache/{_IN_USE}" || exit
        [ -O "$cache" ] || {{ echo "another account owns it" >&2; exit 1; }}
        # On a full disk this fails, and making room must still be tried.
        echo {shlex.join([bundle.digest, *beside])} >"$cache/{_IN_USE}/{user}"
        [ -d "$folder" ] || mkdir -p "$folder" && cd "$folder" && touch . || exit
        set --
        for file in {names}; do [ ! -f "$file" ] || set -- "$@" "$file"; done
        [ $# = 0 ] || {"sha256sum" if rehash else "wc -c"} "$@\""""


def _link_known(cache: str, bundle: Bundle, files: Sequence[BundleFile]) -> str:
    """Return a script that links the files which another bundle has, and prints their hashes."""
    calls = "\n".join(
        f"take {f.sha256} {shlex.quote(f.name)}" for f in files if f.size >= _WORTH_SHARING_BYTES
    )
    return f"""
        cd {shlex.quote(cache)} && mkdir -p {_BY_HASH} || exit
        for link in {_BY_HASH}/*; do [ -e "$link" ] || rm -f "$link"; done
        take() {{
            known=$(readlink -f {_BY_HASH}/$1)
            if [ -f "$known" ] && [ "$(sha256sum <"$known")" = "$1  -" ]; then
                ln -f "$known" {bundle.digest}/"$2" && echo "$1"
            fi
            ln -sf ../{bundle.digest}/"$2" {_BY_HASH}/$1
        }}
        {calls}
        true"""


def _make_room(cache: str, bundle: Bundle, limit_bytes: int) -> str:
    # Only names that we could have made are touched, should `workdir` hold someone's own files.
    return f"""
        cd {shlex.quote(cache)} || exit
        used={bundle.size // 1024}
        find . \\( -name '*.part-*' -o -path './{_IN_USE}/*' \\) -mmin +60 \\
            -prune -exec rm -rf {{}} + 2>/dev/null
        in_use() {{ grep -qs "$1" {_IN_USE}/*; }}
        for folder in $(ls -t | grep '^[0-9a-f]\\{{32\\}}$'); do
            [ "$folder" = {bundle.digest} ] && continue
            set -- $(du -sk "$folder" 2>/dev/null) 0
            used=$((used + $1))
            [ "$used" -le {limit_bytes // 1024} ] || in_use "$folder" || {{
                # A neighbour may have asked for it just now, so it is set aside and looked up again.
                mv "$folder" "$folder.part-$$" || continue
                if in_use "$folder" && [ ! -e "$folder" ]; then
                    mv "$folder.part-$$" "$folder"
                else
                    rm -rf "$folder.part-$$"
                fi
            }}
        done
        true"""


async def _upload(console: Console, file: BundleFile, source: Path, folder: str, patience: float) -> None:
    # SSH vouches for the bytes that arrive, so their count shows whether the file is whole.
    name = shlex.quote(file.name)
    part = f"{name}.part-{secrets.token_hex(4)}"
    text = f"""
        cd {shlex.quote(folder)} || exit
        cat >{part} && [ $(wc -c <{part}) -eq {file.size} ] && chmod 700 {part} && mv -f {part} {name} && exit
        rm -f {part}
        df -Pk . | {{ read -r _; read -r disk _ _ free _ && echo "($disk has $free kB free)"; }} >&2
        exit 1"""
    await console.feed(text, _blocks(file, source), patience)


def _blocks(file: BundleFile, source: Path) -> Iterator[bytes]:
    """The last block is held back unless all were right, so that the device keeps no wrong file."""
    digest = hashlib.sha256()
    try:
        with source.open("rb") as content:
            block = content.read(BLOCK_BYTES)
            while following := content.read(BLOCK_BYTES):
                digest.update(block)
                yield block
                block = following
    except OSError as error:
        raise ArtifactLost(f"{source} has left the cache ({error.strerror})") from None
    digest.update(block)
    if digest.hexdigest() != file.sha256:
        raise ArtifactLost(f"{source} has changed since it was built")
    yield block
