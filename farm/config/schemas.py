"""JSON Schemas for editors, generated from the models.

`python -m farm.config.schemas` writes the copies beside this file again.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Literal

from pydantic.json_schema import models_json_schema

from farm.config.device_model import DeviceModel
from farm.config.run_keys import RunKeys
from farm.config.sweeps import NEVER_SWEPT
from farm.config.validation import Model
from farm.config.workload_models import MODELS, Conv2dModel

Kind = Literal["inventory", "suite"]
Schema = dict[str, Any]
_EMPTY = {"type": "null"}
_TEXT = {"type": "string"}


def schema(kind: Kind) -> Schema:
    """The usual spelling of a file. The loaders accept more, such as quoted numbers."""
    properties, definitions = {"inventory": _inventory, "suite": _suite}[kind]()
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"farm {kind}",
        "type": "object",
        "properties": {"$schema": _TEXT, **properties},
        "patternProperties": {"^(x-|[._])": {"description": "Ignored: a place for anchors."}},
        "additionalProperties": False,
        "$defs": definitions,
    }


def schema_file(kind: Kind) -> Path:
    return Path(__file__).with_name(f"{kind}.schema.json")


def _inventory() -> tuple[Schema, Schema]:
    definitions = _definitions(DeviceModel)
    device = definitions["DeviceModel"]
    device["properties"]["name"] = {"type": ["string", "number"], "description": "In a list of devices."}
    for model, key in (("DeviceModel", "index"), ("SshModel", "port"), ("Server", "port")):
        definitions[model]["properties"][key]["anyOf"].append({"type": "string", "pattern": r"\[\d+:\d+\]"})
    entry = {"anyOf": [{"$ref": "#/$defs/DeviceModel"}, _EMPTY]}
    return {"defaults": entry, "devices": _named(entry)}, definitions


def _suite() -> tuple[Schema, Schema]:
    models: list[type[Model]] = [*MODELS.values(), Conv2dModel]
    definitions = _definitions(*models, RunKeys)
    for model in models:
        definition = definitions[model.__name__]
        properties = definition["properties"]
        for key, one in properties.items():
            if key not in NEVER_SWEPT:
                properties[key] = {"anyOf": [one, {"type": "array", "items": one, "description": "A sweep."}]}
        properties["name"] = {"type": ["string", "number"], "description": "In a list of workloads."}
        # A built-in workload's name can stand for these.
        definition["required"] = [key for key in definition["required"] if key not in ("op", "model")]
    entry = {"anyOf": [*({"$ref": f"#/$defs/{model.__name__}"} for model in models), _TEXT, _EMPTY]}
    return {"workloads": _named(entry), **definitions.pop("RunKeys")["properties"]}, definitions


def _definitions(*models: type[Model]) -> Schema:
    return dict(models_json_schema([(model, "validation") for model in models])[1]["$defs"])


def _named(entry: Schema) -> Schema:
    return {
        "type": ["object", "array", "null"],
        "additionalProperties": entry,
        "items": {**entry, "required": ["name"]},
    }


if __name__ == "__main__":
    for each in ("inventory", "suite"):
        schema_file(each).write_text(json.dumps(schema(each), indent=2) + "\n")
