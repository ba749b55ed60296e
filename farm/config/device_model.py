"""The keys of a device, or of `defaults`. All are optional here, since either may supply them."""

from __future__ import annotations

import re
import shlex
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, create_model, model_validator

from farm import registry
from farm.config import limits
from farm.config.addresses import MAX_PORT, split_address, split_login
from farm.config.targets import normalize_target
from farm.config.validation import Model, Text, check_name, describe, one_of
from farm.core.lab.device import Backend

_BACKENDS = {"nvidia": "cuda", "mali": "opencl", "x86": "cpu", "x86_64": "cpu", "arm": "cpu", "llvm": "cpu"}
_ARCHES = ("x86_64", "aarch64", "armv7l", "armv6l", "riscv64", "i686", "ppc64le", "s390x", "loongarch64")
_ARCH_ALIASES = {
    "amd64": "x86_64",
    "x86-64": "x86_64",
    "x64": "x86_64",
    "arm64": "aarch64",
    "armhf": "armv7l",
    "armv7": "armv7l",
}
_CORE_SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})|\.0)?")


def check_key(name: str) -> str:
    """Check a device's name or pool, which TVM clients send as a tracker key."""
    if re.search(r"[\s:]", name):
        mended = re.sub(r"[\s:]+", "-", name)
        raise ValueError(f'a tracker key holds no colon or white space; write "{mended}"')
    return check_name(name)


def _with_address(value: Any, login: bool) -> Any:
    """Spread `user@host:port`, alone or under `host`, over its keys."""
    if isinstance(value, str):
        value = {"host": value}
    if not isinstance(value, dict) or not isinstance(value.get("host"), str):
        return value
    parts = split_login(value["host"]) if login else split_address(value["host"].strip())
    found = {key: part for key, part in zip(("host", "port", "user"), parts, strict=False) if part}
    for key in ("port", "user"):
        if key in found and value.get(key) not in (None, str(found[key])):
            raise ValueError(f'the {key} is given twice, in "host" and in "{key}"; remove one')
    return {**value, **found}


def _login(value: Any) -> Any:
    return _with_address(value, login=True)


def _address(value: Any) -> Any:
    return _with_address(value, login=False)


def _hops(value: Any) -> Any:
    if isinstance(value, str):
        return [] if value.lower() == "none" else value.split(",")
    return [value] if isinstance(value, dict) else value


def _cores(value: Any) -> tuple[int, ...] | str:
    if isinstance(value, str) and value.lower() in ("big", "little"):
        return value.lower()
    cores: set[int] = set()
    for item in value if isinstance(value, list) and value else [value]:
        for word in re.split(r"\s*,\s*|\s+", re.sub(r"\s*[-\u2013]\s*", "-", str(item).strip())):
            span = _CORE_SPAN.fullmatch(word)
            if span is None:
                raise ValueError(
                    f"expected numbers such as 4-7 or [0, 2], big or little, not {describe(item)}"
                )
            first, last = int(span[1]), int(span[2] or span[1])
            if not first <= last < limits.CORES:
                raise ValueError(f'"{word}" must run upwards and stay below {limits.CORES}')
            cores.update(range(first, last + 1))
    return tuple(sorted(cores))


def _command(value: Any) -> Any:
    try:
        return shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(f"a quote in {describe(value)} is never closed") from None


def _command_line(value: Any) -> Any:
    words = isinstance(value, list) and all(isinstance(word, str) for word in value)
    return shlex.join(value) if words else value


def _assignments(value: Any) -> Any:
    """Read a list of `NAME=value`, as Compose files have, as a mapping."""
    if not (isinstance(value, list) and all(isinstance(item, str) and "=" in item for item in value)):
        return value
    pairs = {name.strip(): text for name, text in (item.split("=", 1) for item in value)}
    if len(pairs) < len(value):
        raise ValueError("a name is given twice; remove one")
    return pairs


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(
            'not a variable\'s name; write "NAME: value", with letters, digits and _ in the name'
        )
    return name


def _label(name: str) -> str:
    if re.search("[=,]|:.", name):
        raise ValueError('write "name: value", with no =, comma or colon in the name')
    return check_name(name)


Port = Annotated[int, Field(ge=1, le=MAX_PORT)]
_Scalars = dict[str, str | float | bool | None] | list[str]


class Login(Model):
    host: str | None = Field(None, description="A host name, an address, or an alias from ~/.ssh/config.")
    port: Port | None = None
    user: Text | None = None
    identity_file: Text | None = Field(None, description="The private key.")
    known_hosts: Text | None = Field(None, description="The file that holds the host's key.")


class Hop(Login):
    host: str


class SshModel(Login):
    jump: Annotated[
        list[Annotated[Hop, BeforeValidator(_login)]] | None,
        BeforeValidator(_hops, json_schema_input_type=str | Hop | list[str | Hop]),
    ] = Field(None, description="Jump hosts, nearest first.")


class Server(Model):
    host: str | None = None
    port: Port | None = None
    key: Text | None = None


_Server = Annotated[Server | None, BeforeValidator(_address, json_schema_input_type=str | Server)]
_Key = Annotated[str, AfterValidator(check_key)]


class _DeviceKeys(Model):
    local: bool | None = Field(None, description="This machine.")
    ssh: Annotated[SshModel | None, BeforeValidator(_login, json_schema_input_type=str | SshModel)] = Field(
        None, description="user@host:port, an alias from ~/.ssh/config, or a mapping."
    )
    rpc: _Server = Field(None, description="A TVM RPC server that someone else started.")
    tracker: _Server = Field(None, description="A key on an existing TVM tracker.")
    backend: Annotated[Backend, one_of("backend", list(Backend), _BACKENDS)] | None = None
    index: Annotated[int, Field(ge=0, le=1023)] | None = Field(None, description="Which GPU.")
    allow_cpu_opencl: bool | None = Field(None, description="Accept an OpenCL device that is no GPU.")
    target: Annotated[Any, PlainValidator(normalize_target, json_schema_input_type=str | dict[str, Any])] = (
        Field(None, description="A TVM tag, mapping or old-style string, in place of the probed target.")
    )
    threads: Annotated[int, Field(ge=1, le=limits.CORES)] | None = None
    cores: Annotated[
        Any,
        PlainValidator(_cores, json_schema_input_type=Literal["big", "little"] | str | int | list[int | str]),
    ] = Field(None, description="The cores to pin to: 4-7, a list, big or little.")
    pool: _Key | None = Field(None, description="A second tracker key, shared by like devices.")
    labels: Annotated[
        dict[Annotated[str, AfterValidator(_label)], Annotated[Text, AfterValidator(str.strip)] | None]
        | None,
        BeforeValidator(_assignments, json_schema_input_type=_Scalars),
    ] = Field(None, description="Free labels to select by.")
    arch: Annotated[str, one_of("architecture", _ARCHES, _ARCH_ALIASES)] | None = None
    emulator: Annotated[
        list[Text] | None, BeforeValidator(_command, json_schema_input_type=str | list[str])
    ] = Field(None, description="A command prefix that runs programs of the architecture in `arch`.")
    workdir: Text | None = Field(None, description="The farm's folder on the device.")
    env: Annotated[
        dict[Annotated[str, AfterValidator(_variable)], Text | None] | None,
        BeforeValidator(_assignments, json_schema_input_type=_Scalars),
    ] = Field(None, description="Environment variables on the device.")
    runtime_dir: Text | None = Field(None, description="The folder of the device's own TVM libraries.")
    site: _Key | None = Field(None, description="The Ray node that can reach the device.")
    exclusive: bool | None = Field(None, description="Take turns with other work on its machine.")
    enabled: bool | None = None
    power_cycle: Annotated[
        Text | None, BeforeValidator(_command_line, json_schema_input_type=str | list[str])
    ] = Field(None, description="A command that the controller runs to reboot the device.")

    @model_validator(mode="before")
    @classmethod
    def _not_an_address(cls, value: Any) -> Any:
        if isinstance(value, str) and re.fullmatch(r"\S*[@.]\S*", value) and not value.startswith("ssh:"):
            raise ValueError(f'expected its keys; did you mean "{{ssh: {value}}}"?')
        return value


ENGINE_DIRS = {f"{engine}_dir": engine for engine in registry.engines()}
"""Each of these keys names the folder of a device's own copy of an engine."""
_DIR_KEYS: dict[str, Any] = dict.fromkeys(ENGINE_DIRS, (Text, None))
DeviceModel = create_model("DeviceModel", __base__=_DeviceKeys, **_DIR_KEYS)
