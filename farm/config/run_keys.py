"""The keys of a suite that say how its workloads are run. Each has an option of `farm run` too."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from farm import registry
from farm.config import limits
from farm.config.validation import Model, describe, one_of, sentence
from farm.core.errors import InputError
from farm.core.runs.workload import Compute, ScenarioSettings, Schedule, Suite
from farm.core.system.parsing import seconds_of
from farm.registry import Engine

SLOWEST_RATE_HZ, FASTEST_RATE_HZ = 0.01, 10_000
_COMPUTE_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_MOST_SETTINGS = 200


def _words(value: Any) -> Any:
    """`1,2` stands for a list, alone or in one."""
    if isinstance(value, dict):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    return [word for item in items for word in (item.split(",") if isinstance(item, str) else [item])]


def _by_engine(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: settings or {} for name, settings in value.items()}
    found: dict[Any, Any] = {}
    for item in _words(value):
        if isinstance(item, list):
            raise ValueError("expected an engine's name, not a list")
        found |= _by_engine(item) if isinstance(item, dict) else {item: {}}
    return found


def _settings(engines: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    if engines.get(Engine.TVM):
        raise ValueError("tvm takes no settings; choose its `schedules`, or a device's `target`")
    for engine, settings in engines.items():
        if len(settings) > _MOST_SETTINGS:
            raise ValueError(f"{engine} has more settings than the limit of {_MOST_SETTINGS}")
        for key, value in settings.items():
            if not re.fullmatch(r"[\w.-]+", key) or not value.isprintable():
                raise ValueError(f'{engine}: write {describe(key)} as "key: value", on one line')
    return engines


def _hertz(value: Any) -> float:
    try:
        rate = float(str(value).lower().removesuffix("hz"))
    except ValueError:
        rate = math.nan
    if not SLOWEST_RATE_HZ <= rate <= FASTEST_RATE_HZ:
        raise ValueError(
            f"expected {SLOWEST_RATE_HZ} to {FASTEST_RATE_HZ:,} calls a second, not {describe(value)}"
        )
    return rate


_Engine = Annotated[str, one_of("engine", list(registry.engines()), registry.ENGINE_ALIASES)]
_Settings = dict[Engine, dict[str, str | float | bool] | None]


class RunKeys(Model):
    schedules: Annotated[
        list[Annotated[Schedule, one_of("schedule", list(Schedule))]],
        BeforeValidator(_words, json_schema_input_type=Schedule | list[Schedule]),
    ] = Field(default_factory=list)
    engines: Annotated[
        dict[_Engine, dict[str, str]],
        AfterValidator(_settings),
        BeforeValidator(_by_engine, json_schema_input_type=Engine | list[Engine | _Settings] | _Settings),
    ] = Field(default_factory=dict, description="Names, or each name with its settings.")
    computes: Annotated[
        list[Annotated[Compute, one_of("precision", list(Compute), _COMPUTE_ALIASES)]],
        BeforeValidator(_words, json_schema_input_type=Compute | list[Compute]),
    ] = Field(default_factory=list, description="The precisions to run each float model in.")
    threads: Annotated[
        list[Annotated[int, Field(ge=1, le=limits.CORES)]],
        BeforeValidator(_words, json_schema_input_type=int | str | list[int]),
    ] = Field(default_factory=list, description="The numbers of threads to time on each CPU.")
    rate: Annotated[float | None, BeforeValidator(_hertz, json_schema_input_type=float | str)] = Field(
        default=None, description="Calls a second."
    )
    duration: Annotated[float | None, BeforeValidator(seconds_of, json_schema_input_type=float | str)] = (
        Field(default=None, description="How long one process goes on, in seconds or as 10m.")
    )
    copies: bool | None = Field(
        default=None, description="Copy inputs and outputs to and from the GPU in each call."
    )


def given_keys(**options: object) -> RunKeys:
    """Check the options of a command or a function, where what is left out is empty."""
    given = {
        name: value for name, value in options.items() if value not in (None, (), []) and value is not False
    }
    try:
        return RunKeys.model_validate(given)
    except ValidationError as error:
        raise InputError("\n".join(sentence(RunKeys, detail) for detail in error.errors())) from None


def merged(suite: Suite, files: Sequence[RunKeys], given: RunKeys) -> Suite:
    """Return the suite with all that its files ask for, unless `given` has that key."""
    for key in ("rate", "duration", "copies"):
        if getattr(given, key) is None and len({getattr(each, key) for each in files} - {None}) > 1:
            raise InputError(f"the suites differ in `{key}`; run them apart")
    settings: dict[str, dict[str, str]] = {}
    for engine, its_settings in (item for each in files for item in each.engines.items() if item[1]):
        if settings.setdefault(engine, its_settings) != its_settings:
            raise InputError(f"the suites give {engine} different settings; run them apart")
    for each in files:
        suite = replace(suite, scenario=_scenario(suite, each))
    asked = {
        key: tuple(dict.fromkeys(item for each in files for item in getattr(each, key)))
        for key in ("schedules", "engines", "computes", "threads")
    }
    chosen: dict[str, Any] = {key: items for key, items in asked.items() if items}
    return overridden(replace(suite, engine_settings=settings, **chosen), given)


def overridden(suite: Suite, given: RunKeys) -> Suite:
    suite = replace(
        suite,
        schedules=tuple(dict.fromkeys(given.schedules)) or suite.schedules,
        engines=tuple(given.engines) or suite.engines,
        computes=tuple(dict.fromkeys(given.computes)) or suite.computes,
        threads=tuple(dict.fromkeys(given.threads)) or suite.threads,
        engine_settings={**suite.engine_settings, **{e: own for e, own in given.engines.items() if own}},
        scenario=_scenario(suite, given),
    )
    if given.schedules and Engine.TVM not in suite.engines:
        raise InputError("schedules are TVM's, and it is not among the engines; add --engine tvm")
    return suite


def _scenario(suite: Suite, keys: RunKeys) -> ScenarioSettings:
    given = {"rate_hz": keys.rate, "duration_seconds": keys.duration, "copies": keys.copies}
    return {**suite.scenario, **{name: value for name, value in given.items() if value}}
