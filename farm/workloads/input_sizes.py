"""Gives each dimension of a model's inputs its size or its range, from `shapes` and the given arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from farm.core.errors import InputError, suggestion
from farm.core.runs.model_file import ModelFile
from farm.core.runs.sizes import Point, Size, SizeRange, with_ranges
from farm.core.runs.workload import size_text
from farm.workloads import dimensions

Declared = Mapping[str, list[int | str | None] | None]
"""Each dimension is a size, a symbol, or neither. An input may not even have a rank."""
Shape = tuple[int, ...]


@dataclass(frozen=True)
class InputSizes:
    dimensions: Mapping[str, tuple[int | str, ...]]
    """By input, each is a number, the name of a range, or arithmetic on such names."""
    ranges: Mapping[str, tuple[int, int]]
    own: Mapping[str, int]
    """The size that each range has in the given arrays, or else the one between its ends."""


def shape_of(sizes: Sequence[int | str], at: Mapping[str, int]) -> Shape:
    return tuple(size if isinstance(size, int) else dimensions.evaluate(size, at) for size in sizes)


def declared_in(value: onnx.ValueInfoProto) -> list[int | str | None] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        dimension.dim_value if dimension.dim_value > 0 else dimension.dim_param.strip("?") or None
        for dimension in value.type.tensor_type.shape.dim
    ]


def resolve(graph: onnx.GraphProto, definition: ModelFile, given: Mapping[str, Shape]) -> InputSizes:
    model = definition.file.name
    declared = {value.name: declared_in(value) for value in graph.input}
    sizes, whole = _split_shapes(definition, declared)
    for name, shape in given.items():
        if name in whole and not _holds(whole[name], shape):
            said = f"[{', '.join(map(str, whole[name]))}]"
            raise InputError(f'{definition.inputs}: "{name}" is {list(shape)}, but shapes says {said}')
    ranged = with_ranges(whole)
    given = {
        name: tuple(_ends(size)[0] for size in whole[name]) for name in whole if name not in ranged
    } | dict(given)
    for name in ranged:
        declared[name] = _bound(f'input "{name}" of {model}', name, declared[name], whole[name], sizes, False)
    for name, shape in given.items():
        declared[name] = _bound(f'input "{name}" of {model}', name, declared[name], shape, sizes, True)
    found = _completed(model, declared, sizes)
    named = {size for shape in found.values() for size in shape}
    ranges = {name: size for name, size in sizes.items() if isinstance(size, SizeRange) and name in named}
    own = {name: size.at(Point.BETWEEN) for name, size in ranges.items()}
    for name, shape in given.items():
        own |= {str(size): had for size, had in zip(found[name], shape, strict=True) if size in ranges}
    for name, shape in given.items():
        if (wanted := shape_of(found[name], own)) != shape:
            raise InputError(f'input "{name}" of {model} has the shape {list(wanted)}, not {list(shape)}')
    for point in Point:
        at = {name: size.at(point) for name, size in ranges.items()}
        for name in (name for name in found if min(shape_of(found[name], at), default=0) < 0):
            raise InputError(f'shapes: input "{name}" of {model} would be {list(shape_of(found[name], at))}')
    return InputSizes(found, {name: (size.least, size.most) for name, size in ranges.items()}, own)


def _symbols(declared: Declared) -> set[str]:
    return {size for shape in declared.values() for size in shape or () if isinstance(size, str)}


def _split_shapes(
    definition: ModelFile, declared: Declared
) -> tuple[dict[str, Size], dict[str, tuple[Size, ...]]]:
    symbols = _symbols(declared)
    inner = {name for symbol in symbols for name in dimensions.names_in(symbol)}
    sizes, whole = {}, {}
    for name, value in definition.shapes.items():
        if isinstance(value, Size) and name in symbols | inner:
            sizes[name] = value
        elif not isinstance(value, Size) and name in declared:
            whole[name] = tuple(value)
        elif name in symbols or name in declared:
            wanted = "a dimension: give one number" if name in symbols else "an input: give a list of sizes"
            raise InputError(f'shapes: "{name}" is {wanted}')
        else:
            hint = suggestion(name, [*sorted(symbols), *declared])
            raise InputError(f'shapes: {definition.file.name} has no dimension or input "{name}"; {hint}')
    for name in (name for name in sizes if isinstance(sizes[name], SizeRange) and name not in symbols):
        whole_name = min(symbol for symbol in symbols if name in dimensions.names_in(symbol))
        raise InputError(f'shapes: "{name}" is no dimension by itself; give the range of "{whole_name}"')
    return sizes, whole


def _ends(size: Size) -> tuple[int, int]:
    return (size.least, size.most) if isinstance(size, SizeRange) else (size, size)


def _holds(allowed: Sequence[Size], shape: Sequence[Size]) -> bool:
    pairs = zip(map(_ends, allowed), map(_ends, shape), strict=False)
    return len(allowed) == len(shape) and all(a[0] <= b[0] and b[1] <= a[1] for a, b in pairs)


def _bound(
    what: str,
    name: str,
    declared: list[int | str | None] | None,
    shape: Sequence[Size],
    sizes: dict[str, Size],
    is_array: bool,
) -> list[int | str | None]:
    """Learn the symbols' sizes from a whole shape, and return the input's dimensions with none unknown.

    An array, or a shape without a range, is one input among those that a range allows, and says
    nothing of a dimension that follows one.
    """
    found: list[int | str | None] = []
    wanted: list[Size] = []
    for axis, (dimension, size) in enumerate(zip(declared or [None] * len(shape), shape, strict=False)):
        if dimension is None:
            dimension = f"{name}[{axis}]" if isinstance(size, SizeRange) else size
        if isinstance(dimension, int):
            wanted.append(dimension)
        elif is_array and dimension not in sizes and _follows_a_range(dimension, sizes):
            wanted.append(size)
        else:
            wanted.append(sizes.setdefault(dimension, size))
        found.append(dimension)
    fits = _holds(wanted, shape) if is_array else wanted == list(shape)
    if declared is not None and (len(declared) != len(shape) or not fits):
        shown = [f"{size}={sizes[size]}" if size in sizes else size or "?" for size in declared]
        raise InputError(
            f"{what} has the shape [{', '.join(map(str, shown))}], not [{', '.join(map(size_text, shape))}]"
        )
    return found


def _follows_a_range(symbol: str, sizes: Mapping[str, Size]) -> bool:
    return any(isinstance(sizes.get(name), SizeRange) for name in dimensions.names_in(symbol))


def _completed(model: str, declared: Declared, sizes: dict[str, Size]) -> dict[str, tuple[int | str, ...]]:
    """Return each input's dimensions as `InputSizes` has them, or ask for those that nothing gives."""
    symbols = _symbols(declared)
    computed = {
        symbol
        for symbol in symbols - sizes.keys()
        if dimensions.names_in(symbol) <= (symbols | sizes.keys()) - {symbol}
    }
    firsts = {shape[0] for shape in declared.values() if shape}
    batches = {symbol: 1 for symbol in (symbols & firsts) - computed if _is_batch(symbol, declared)}
    known = {**batches, **sizes}
    fixed = {name: size for name, size in known.items() if isinstance(size, int)}

    def completed(size: int | str) -> int | str:
        if size not in computed:
            return fixed.get(str(size), size) if isinstance(size, str) else size
        is_fixed = dimensions.names_in(str(size)) <= fixed.keys()
        return (
            int(dimensions.evaluate(str(size), fixed))
            if is_fixed
            else dimensions.with_sizes(str(size), fixed)
        )

    found, missing = {}, {}
    for name, shape in declared.items():
        stated = [1 if size is None and axis == 0 else size for axis, size in enumerate(shape or ())]
        each = [size if size is None else completed(size) for size in stated]
        if shape is None or None in each:
            missing[name] = f"[{', '.join(str(s) if isinstance(s, int) else 'N' for s in each or '??')}]"
        else:
            missing |= {
                size: "N" for size in stated if isinstance(size, str) and size not in {*known, *computed}
            }
        found[name] = tuple(size for size in each if size is not None)
    if missing:
        example = ", ".join(f"{name}: {form}" for name, form in missing.items())
        raise InputError(
            f"{model} leaves the size of {', '.join(missing)} open; give shapes: {{{example}}} in a suite, "
            f"or pass --shape {next(iter(missing))}=N. N can be a range, as in 8..256"
        )
    return found


def _is_batch(symbol: str, declared: Declared) -> bool:
    """Say whether an input's open first dimension is no other input's length or width."""
    elsewhere = any(symbol in shape[1:] for shape in declared.values() if shape)
    return not elsewhere and not any(word in symbol.lower() for word in ("seq", "len", "time"))
