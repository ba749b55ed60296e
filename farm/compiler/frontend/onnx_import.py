"""TVM's ONNX importer, with failures named and with a few operators imported so that they can fuse."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from tvm import IRModule, relax
from tvm.relax.frontend.onnx import onnx_frontend

from farm.compiler import rewrite
from farm.compiler.inspection import tensor_of
from farm.core.errors import Unsupported
from farm.core.stages import sentence
from farm.workloads import onnx_file

_STANDARD_DOMAINS = ("", "ai.onnx")
_PAD_MODES = {b"constant": "constant", b"reflect": "reflect", b"edge": "replicate"}


def to_relax(model: onnx.ModelProto) -> IRModule:
    known = {*onnx_frontend._get_convert_map(), "If"}
    used = {node.op_type for graph in onnx_file.graphs(model.graph) for node in graph.node}
    if unknown := sorted(used - known):
        plural = "s" if len(unknown) > 1 else ""
        raise Unsupported(f"TVM cannot import the ONNX operator{plural} {', '.join(unknown)}")
    opset = next((used.version for used in model.opset_import if used.domain in _STANDARD_DOMAINS), 1)
    return _Importer({}, {}).from_onnx(model.graph, opset)


class _Importer(onnx_frontend.ONNXGraphImporter):
    def _convert_operator(self, name: str, inputs: Any, attrs: dict[str, Any], opset: int) -> relax.Expr:
        try:
            own = _OWN[name](self.bb, inputs, attrs) if name in _OWN else None
            return (
                super()._convert_operator(name, inputs, attrs, opset)
                if own is None
                else self.bb.normalize(own)
            )
        except Exception as error:
            raise Unsupported(
                f"TVM cannot import the ONNX operator {name} as it is used here: {sentence(error)}"
            ) from error


def _clip(builder: relax.BlockBuilder, inputs: Sequence[Any], attrs: dict[str, Any]) -> relax.Expr | None:
    """TVM's version is a finished kernel, which no layout passes through, with bounds folded one by one."""
    result = inputs[0]
    for bound, limit in ((inputs[1], relax.op.maximum), (inputs[2], relax.op.minimum)):
        known = None if bound is None else rewrite.constant(builder, bound)
        if bound is not None and (known is None or known.size != 1 or math.isnan(known.item())):
            return None
        result = result if known is None else limit(result, rewrite.as_constant(known.reshape(())))
    return None if result is inputs[0] else result


def _gather(builder: relax.BlockBuilder, inputs: Sequence[Any], attrs: dict[str, Any]) -> relax.Expr | None:
    """TVM's version compiles four kernels to make known indices positive."""
    data, indices, axis = tensor_of(inputs[0].ty), rewrite.constant(builder, inputs[1]), attrs.get("axis", 0)
    if data is None or indices is None or rewrite.constant(builder, inputs[0]) is not None:
        return None
    positive = np.where(indices < 0, indices + data.shape[axis], indices)
    return relax.op.take(inputs[0], rewrite.as_constant(positive), axis)


def _prelu(builder: relax.BlockBuilder, inputs: Sequence[Any], attrs: dict[str, Any]) -> relax.Expr:
    x, slope = inputs[0], inputs[1]
    return relax.op.where(relax.op.less(x, relax.const(0, x.ty.dtype)), relax.op.multiply(x, slope), x)


def _pad(builder: relax.BlockBuilder, inputs: Sequence[Any], attrs: dict[str, Any]) -> relax.Expr | None:
    """TVM's version is a finished kernel too."""
    mode = _PAD_MODES.get(attrs.get("mode", b"constant"))
    pads = None if inputs[1] is None else rewrite.constant(builder, inputs[1])
    value = np.zeros(()) if inputs[2] is None else rewrite.constant(builder, inputs[2])
    if mode is None or pads is None or value is None or inputs[3] is not None or (pads < 0).any():
        return None
    return relax.op.nn.pad(inputs[0], pads.reshape(2, -1).T.ravel().tolist(), mode, float(value.item()))


def _pairwise(
    operator: Any, builder: relax.BlockBuilder, inputs: Sequence[Any], attrs: dict[str, Any]
) -> relax.Expr | None:
    """TVM's version stacks the operands and reduces the stack."""
    operands = list(inputs)
    if len(operands) < 2 or all(rewrite.constant(builder, operand) is not None for operand in operands):
        return None
    return (
        functools.reduce(operator, operands)
        if all(isinstance(o.ty, relax.TensorType) for o in operands)
        else None
    )


_OWN: dict[str, Any] = {
    "Clip": _clip,
    "Gather": _gather,
    "Max": functools.partial(_pairwise, relax.op.maximum),
    "Min": functools.partial(_pairwise, relax.op.minimum),
    "Pad": _pad,
    "PRelu": _prelu,
    "Sum": functools.partial(_pairwise, relax.op.add),
}
