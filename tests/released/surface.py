"""What a program can rely on, as JSON values. It imports only public names, so it runs on any release."""

import dataclasses
import enum
import importlib
import inspect
import json
import shutil
import typing
from pathlib import Path

import typer
from prometheus_client.parser import text_string_to_metric_families

import farm
from farm.cli.main import app
from farm.core.lab.device import Backend
from farm.core.lab.status import DeviceState, DeviceStatus, FarmStatus
from farm.core.lab.telemetry import Telemetry
from farm.results.report.metrics import metrics_text
from farm.web.routes import application
from tests.support.lab import cli, cli_json

HERE = Path(__file__).parent
PLACEHOLDER = "@LAB@"
"""Stands for the folder of the lab's files, wherever a kept file names it."""
_NOT_STABLE = ("workers",)
_READING_COMMANDS = (
    "runs",
    "show first",
    "show cut",
    "history mm-matmul",
    "history model",
    "history double",
    "compare first second",
    "compare second --baseline naive",
)


def copy_lab(folder):
    shutil.copytree(HERE / "lab", folder, ignore=shutil.ignore_patterns("__pycache__"))
    inventory = folder / "inventory.yaml"
    inventory.write_text(inventory.read_text().replace(PLACEHOLDER, str(folder)))
    return folder


def python_names():
    """By public name. A class that is only returned is named by the way to it, so that it may be renamed."""
    found, seen = {}, set()
    for module in map(importlib.import_module, ("farm", "farm.config", "farm.results")):
        for name in module.__all__:
            if not inspect.ismodule(getattr(module, name)):
                found[f"{module.__name__}.{name}"] = describe(f"{module.__name__}.{name}")
    for path in sorted(found):
        _add_reachable(path, find(path), found, seen)
    return found


def describe(path):
    """With a constructor's parameters, which only the exported classes promise."""
    value = find(path)
    constructed = inspect.isclass(value) and inspect.isfunction(value.__init__) and "/" not in path
    if constructed and value is not farm.Fleet and not issubclass(value, enum.Enum):
        return _describe(value) | {"parameters": _parameters(value.__init__)}
    return _describe(value)


def find(path):
    """`farm.Run/results/0` is the first of the farm's classes in the type of `Run.results`."""
    name, *steps = path.split("/")
    module, _, attribute = name.rpartition(".")
    value = getattr(importlib.import_module(module), attribute)
    for member, index in zip(steps[::2], steps[1::2], strict=True):
        value = _classes(_member_types(value)[member])[int(index)]
    return value


def commands():
    return {
        name: [
            {"names": sorted(each.opts), "required": each.required, "kind": each.param_type_name}
            for each in command.params
        ]
        for name, command in typer.main.get_command(app).commands.items()
    }


def routes():
    return sorted({resource.canonical for resource in application(FarmStatus).router.resources()})


def documents():
    """What the commands print from the store in FARM_HOME."""
    return {command: cli_json(*command.split()) for command in _READING_COMMANDS}


def metric_samples():
    """Of the store in FARM_HOME, and of a device that has every sensor."""
    sensors = {
        field.name: {"sensor": 1.0}
        for field in dataclasses.fields(Telemetry)
        if field.name.endswith(("_celsius", "_watts", "_hertz", "_ratio"))
    }
    telemetry = Telemetry(**sensors, throttled=False)

    device = DeviceStatus("here", Backend.CPU, None, {}, DeviceState.IDLE, up=True, telemetry=telemetry)
    with farm.Store() as store:
        text = metrics_text(store, FarmStatus((device,), taken_at=1.0)).decode()
    families = text_string_to_metric_families(text)
    return [[sample.name, sample.labels, sample.value] for family in families for sample in family.samples]


def key_paths(document, prefix=""):
    """Of a JSON document, leaving out the mappings whose keys depend on the machine."""
    if isinstance(document, list):
        return {path for item in document for path in key_paths(item, prefix)}
    if not isinstance(document, dict) or prefix.endswith(("target.", "telemetry.", "build_seconds.")):
        return set()
    return {
        path
        for key, value in document.items()
        for path in (prefix + key, *key_paths(value, f"{prefix}{key}."))
    }


def live_keys(lab):
    """Of the commands that read no results and start no farm."""
    inventory = ("-i", lab / "inventory.yaml", "-d", "here")
    return {
        "devices": sorted(key_paths(cli_json("devices", *inventory))),
        "probe": sorted(key_paths(cli_json("probe", *inventory))),
        "explain": sorted(key_paths(cli_json("explain", lab / "tuned.yaml", "--target", "llvm"))),
        **{
            kind: sorted(_schema_keys(json.loads(cli("schema", kind).stdout)))
            for kind in ("inventory", "suite")
        },
    }


def _schema_keys(schema):
    if isinstance(schema, list):
        return {key for item in schema for key in _schema_keys(item)}
    if not isinstance(schema, dict):
        return set()
    return {*schema.get("properties", ()), *_schema_keys(list(schema.values()))}


def _describe(value):
    if not inspect.isclass(value):
        return {"parameters": _parameters(value)}
    if issubclass(value, enum.Enum):
        return {"values": {member.name: member.value for member in value}}
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    own = {name: item for name, item in vars(value).items() if name[0] != "_" and name not in _NOT_STABLE}
    members = {name: _parameters(item) if inspect.isfunction(item) else None for name, item in own.items()}
    return {"members": dict.fromkeys(fields) | members}


def _parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name, "required": each.default is each.empty}
        for each in inspect.signature(function).parameters.values()
    ]


def _add_reachable(path, value, found, seen):
    if value in seen:
        return
    seen.add(value)
    found[path] = describe(path)
    for member, kind in _member_types(value).items():
        for index, inner in enumerate(_classes(kind)):
            _add_reachable(f"{path}/{member}/{index}", inner, found, seen)


def _member_types(value):
    """The types of its fields, and those that it or its methods return."""
    if inspect.isfunction(value):
        return {"return": typing.get_type_hints(value).get("return")}
    if not inspect.isclass(value):
        return {}
    types = typing.get_type_hints(value) if dataclasses.is_dataclass(value) else {}
    for name, item in vars(value).items():
        function = item.fget if isinstance(item, property) else item
        if inspect.isfunction(function) and name[0] != "_" and name not in _NOT_STABLE:
            types[name] = typing.get_type_hints(function).get("return")
    return types


def _classes(kind):
    if inspect.isclass(kind) and kind.__module__.startswith("farm."):
        return [kind]
    return [found for argument in typing.get_args(kind) for found in _classes(argument)]
