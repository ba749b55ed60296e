"""Measures how far rounding alone moves a model's outputs, by running it with its roundings disturbed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx

from farm.core.runs.deviations import deviations
from farm.core.runs.workload import Compute
from farm.workloads import onnx_file, onnx_runtime
from farm.workloads.precision.editing import PRODUCTS, Editor, all_nodes
from farm.workloads.tensors import Array

Run = Callable[[Sequence[Array]], Sequence[Array]]
Limits = tuple[tuple[float, ...], ...]

_RUNS, _RUNS_FOR_FEW_VALUES, _FEW_VALUES = 8, 24, 256
# Of the most that any disturbed run showed. The typical error varies least from run to run.
_TYPICAL_MARGIN, _MARGIN = 2.0, 3.0
_STEP_SHARE = 1 / 8
"""Moving values by up to this much of a step makes one in 16 round the other way."""
_HALF_A_SIGNED_STEP = 0.5 / 127
_MOVES = ("Transpose", "Reshape", "Cast", "Identity")
_LAST_BITS = 2.0**-20
_RELATIVE_ROUNDING = {Compute.FLOAT16: 2.0**-11, Compute.BFLOAT16: 2.0**-8}
_BYTE_TYPES: dict[int, type[np.integer]] = {onnx.TensorProto.INT8: np.int8, onnx.TensorProto.UINT8: np.uint8}


def limits(disturbed: Run, inputs: Sequence[Array], expected: Sequence[Array]) -> Limits:
    runs = _RUNS if all(array.size >= _FEW_VALUES for array in expected) else _RUNS_FOR_FEW_VALUES
    seen = [np.zeros(len(deviations(array, array))) for array in expected]
    for _ in range(runs):
        for most, got, want in zip(seen, disturbed(inputs), expected, strict=True):
            if got.shape == want.shape:
                np.maximum(most, np.nan_to_num(deviations(got, want), posinf=0), out=most)
    return tuple(
        tuple(float(each) * (_TYPICAL_MARGIN if place == 1 else _MARGIN) for place, each in enumerate(most))
        for most in seen
    )


def rounds_to_integers(node: onnx.NodeProto) -> bool:
    return node.op_type == "QuantizeLinear" or _rounds_its_input(node) or _rounds_its_output(node)


def reference_error(node: onnx.NodeProto) -> float:
    return sum(float(each.value) for each in node.metadata_props if each.key == onnx_file.REFERENCE_ERROR)


def with_narrow_weights(graph: onnx.GraphProto) -> set[str]:
    """Return the results of the products that take a float tensor and quantised weights."""
    narrow, results = set(), set()
    for node in all_nodes(graph):
        if node.op_type == "DequantizeLinear" or (node.op_type in _MOVES and node.input[0] in narrow):
            narrow.add(node.output[0])
        elif node.op_type == "MatMulNBits" or (
            node.op_type in ("MatMul", "Gemm") and node.input[1] in narrow and node.input[0] not in narrow
        ):
            results.add(node.output[0])
    return results


def quantized_onnx(path: Path, engine_rounds: bool = False) -> Run:
    """`engine_rounds` is as in `Case`."""
    editor = Editor(path)
    coarse = with_narrow_weights(onnx.GraphProto(node=editor.nodes)) if engine_rounds else set()
    for node in editor.walk():
        varies = bool(node.input) and node.input[0] not in editor.weights
        if node.op_type == "QuantizeLinear" and varies and editor.is_float32(node.input[1]):
            step = (
                editor.add("ReduceMin", node.input[1], keepdims=0)
                if _has_axis(editor, node)
                else node.input[1]
            )
            node.input[0] = _moved(editor, node.input[0], step, _STEP_SHARE)
        elif _rounds_its_input(node) and varies:
            x = node.input[0]
            span = editor.add(
                "Sub", *(editor.add(kind, x, keepdims=0) for kind in ("ReduceMax", "ReduceMin"))
            )
            node.input[0] = _moved(editor, x, span, _STEP_SHARE / 255)
        elif not coarse.isdisjoint(node.output):
            largest = editor.largest_of_rows(editor.add("Abs", node.input[0]))
            node.input[0] = _moved(editor, node.input[0], largest, _HALF_A_SIGNED_STEP)
        if _rounds_its_output(node) and (
            kinds := [k for k in map(editor.types.get, node.input) if k in _BYTE_TYPES]
        ):
            result, node.output[0] = node.output[0], editor.name()
            editor.keep(node)
            _flip(editor, node.output[0], result, kinds[-1])  # The type of the output's zero point.
        elif share := reference_error(node):
            result, node.output[0] = node.output[0], editor.name()
            editor.keep(node)
            largest = editor.add("ReduceMax", editor.add("Abs", node.output[0]), keepdims=0)
            shifted = editor.add(
                "Add", node.output[0], editor.add("Mul", _uniform(editor, largest, share / 2), largest)
            )
            editor.add("Identity", _moved(editor, shifted, largest, share), output=result)
        else:
            editor.keep(node)
    return onnx_run(editor.saved())


def narrowed_onnx(path: Path, compute: Compute) -> Run:
    """Products round all that they take and give. Some engines hold other tensors in 16 bits too."""
    editor, share = Editor(path), _RELATIVE_ROUNDING[compute]
    for node in editor.walk():
        if node.op_type in PRODUCTS:
            for place, value in enumerate(node.input):
                if editor.is_float32(value):
                    fixed = value in editor.weights
                    node.input[place] = (
                        _rounded(editor, value, compute) if fixed else _moved(editor, value, value, share)
                    )
        if node.op_type in PRODUCTS | {"Add"} and editor.is_float32(result := node.output[0]):
            node.output[0] = editor.name()
            editor.keep(node)
            editor.add("Identity", _moved(editor, node.output[0], node.output[0], share), output=result)
        else:
            editor.keep(node)
    run, generator = onnx_run(editor.saved()), np.random.default_rng(0)

    def moved(arrays: Sequence[Array]) -> list[Array]:
        return [
            (each * generator.uniform(1 - share, 1 + share, each.shape)).astype(each.dtype)
            if each.dtype.kind == "f"
            else each
            for each in arrays
        ]

    return lambda inputs: moved(run(moved(inputs)))


def rounded_onnx(path: Path, compute: Compute) -> Run:
    """Return what runs a float32 model with all that its products take and give rounded to 16 bits."""
    editor = Editor(path)

    def rounded(value: str) -> str:
        if not editor.is_float32(value):
            return value
        # Only the cast overflows as float16 does.
        return (
            editor.rounded(value, compute) if compute == Compute.FLOAT16 else _rounded(editor, value, compute)
        )

    for node in editor.walk():
        if node.op_type not in PRODUCTS:
            editor.keep(node)
            continue
        node.input[:] = list(map(rounded, node.input))
        if not editor.is_float32(result := node.output[0]):
            editor.keep(node)
            continue
        node.output[0] = editor.name()
        editor.types[node.output[0]] = onnx.TensorProto.FLOAT
        editor.keep(node)
        editor.add("Identity", rounded(node.output[0]), output=result)
    return onnx_run(editor.saved())


def through_inputs(run: Run) -> Run:
    """For a quantised model that cannot be edited. Its first layer passes the disturbance on."""
    generator = np.random.default_rng(0)

    def moved(array: Array) -> Array:
        shift = generator.uniform(-1, 1, array.shape)
        if array.dtype.kind == "f" and array.size:
            return np.asarray(array + shift * np.ptp(array) * _STEP_SHARE / 255, array.dtype)
        if array.dtype not in _BYTE_TYPES.values():
            return array
        ends = np.iinfo(array.dtype)
        flips = np.sign(shift) * (np.abs(shift) < _STEP_SHARE / 2)
        return np.asarray(np.clip(array + flips, ends.min, ends.max), array.dtype)

    return lambda inputs: run(list(map(moved, inputs)))


def in_last_bits(run: Run) -> Run:
    """For a float model. All its roundings then fall otherwise, which a few models magnify a thousandfold."""
    generator = np.random.default_rng(0)

    def moved(array: Array) -> Array:
        factors = generator.uniform(1 - _LAST_BITS, 1 + _LAST_BITS, array.shape)
        return np.asarray(array * factors, array.dtype) if array.dtype == np.float32 else array

    return lambda inputs: run(list(map(moved, inputs)))


def onnx_run(path: Path) -> Run:
    session = onnx_runtime.session(path)
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: [
        np.asarray(each) for each in session.run(None, dict(zip(names, inputs, strict=True)))
    ]


def _rounds_its_input(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith("DynamicQuantize")


def _rounds_its_output(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith("QLinear") or (node.op_type == "QGemm" and any(node.input[7:]))


def _has_axis(editor: Editor, node: onnx.NodeProto) -> bool:
    return node.input[1] not in editor.weights or bool(editor.weights[node.input[1]].dims)


def _rounded(editor: Editor, value: str, compute: Compute) -> str:
    """By adding and taking away a large multiple, since old opsets have no cast to bfloat16."""
    large = editor.add("Mul", value, np.asarray(2.0**24 * _RELATIVE_ROUNDING[compute] + 1, np.float32))
    return editor.add("Sub", large, editor.add("Sub", large, value))


def _uniform(editor: Editor, like: str, reach: float) -> str:
    return editor.add("RandomUniformLike", like, low=-reach, high=reach, seed=float(next(editor.seeds)))


def _moved(editor: Editor, value: str, unit: str, share: float) -> str:
    return editor.add("Add", value, editor.add("Mul", _uniform(editor, value, share), unit))


def _flip(editor: Editor, value: str, result: str, kind: int) -> None:
    """Values at the ends of the range were clipped to there, and stay."""
    ends = np.iinfo(_BYTE_TYPES[kind])
    middle, reach = (np.asarray(each / 2, np.float32) for each in (ends.max + ends.min, ends.max - ends.min))
    wide = editor.add("Cast", value, to=onnx.TensorProto.FLOAT)
    inside = editor.add("Less", editor.add("Abs", editor.add("Sub", wide, middle)), reach)
    flips = editor.add("Cast", _uniform(editor, wide, 1 / (1 - _STEP_SHARE / 2)), to=onnx.TensorProto.INT32)
    factors = (editor.add("Cast", each, to=onnx.TensorProto.FLOAT) for each in (flips, inside))
    editor.add("Cast", editor.add("Add", wide, editor.add("Mul", *factors)), output=result, to=kind)
