"""Gives a model's case its precision, the noise that its rounding allows, and its samples for accuracy."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from farm.core.errors import Unsupported
from farm.core.runs.artifact import Reference
from farm.core.runs.model_file import formats
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Compute
from farm.workloads import onnx_file, tolerance
from farm.workloads.case import Case
from farm.workloads.precision import noise, quantizing
from farm.workloads.precision.editing import PRODUCTS, all_nodes
from farm.workloads.precision.quantizing import Recipe
from farm.workloads.tensors import Array

Samples = Sequence[Sequence[Array]]

_UNCALIBRATED = "it was calibrated on one input, so the values of others may be clipped"
_TELLING_SHARE = 1 / 16


def input_names(case: Case) -> list[str]:
    assert case.model is not None
    return [value.name for value in graph_of(case.model).input]


def computed_in(
    case: Case, compute: Compute, calibrating: Samples, lacking: str, recipe: Recipe, stages: Stages
) -> Case:
    """`lacking` is what the user must give before the accuracy of a lower precision can be measured."""
    assert case.model is not None
    if compute != Compute.FLOAT32:
        case.require_graph()
        require_float(case.model)
        case = _lowered(case, compute, calibrating, lacking, recipe, stages)
    with stages("reference"):
        return with_noise(case, compute)


def _lowered(
    case: Case, compute: Compute, calibrating: Samples, lacking: str, recipe: Recipe, stages: Stages
) -> Case:
    if recipe.keep_float and compute != Compute.INT8:
        raise Unsupported(
            f"`keep_float` works in int8 alone, since engines choose for themselves in {compute}"
        )
    if lacking:
        warnings = (_UNCALIBRATED,) if compute == Compute.INT8 and len(calibrating) == 1 else ()
        case = replace(case, warnings=(*case.warnings, *warnings, f"its accuracy is not measured: {lacking}"))
    if case.reference:
        case = replace(case, reference=replace(case.reference, from_float=True, lacking=lacking))
    if compute == Compute.INT8:
        with stages("quantize"):
            case = _quantized(case, calibrating, recipe)
    return case


def require_float(model: Path) -> None:
    graph = graph_of(model)
    operators = {node.op_type for node in all_nodes(graph)}
    if "float16" in onnx_file.dtypes(graph):
        raise Unsupported("it is in float16 already; --compute takes a float32 model")
    if operators & {"DequantizeLinear", "MatMulNBits"} or any(
        map(noise.rounds_to_integers, all_nodes(graph))
    ):
        raise Unsupported("it is quantised already; --compute takes a float32 model")
    if not operators & PRODUCTS:
        raise Unsupported("it has no convolution or matrix product to compute in another precision")


def _quantized(case: Case, samples: Samples, recipe: Recipe) -> Case:
    assert case.model is not None
    model = quantizing.quantized(quantizing.prepared(case.model), samples, recipe)
    case = replace(case, original=None)
    if case.reference is None:
        return replace(case, model=model)
    reference: Reference = replace(
        case.reference, source="onnxruntime", tolerance=tolerance.for_user_code(())
    )
    return replace(case, model=model).expecting(noise.onnx_run(model)([*case.inputs.values()]), reference)


def with_noise(case: Case, compute: Compute) -> Case:
    """Return the case with the limits that its rounding allows on its inputs, if it rounds coarsely."""
    assert case.model is not None
    if case.reference is None or case.expected is None:
        return case
    if compute in (Compute.FLOAT16, Compute.BFLOAT16):
        disturbed = noise.narrowed_onnx(case.model, compute)
    elif case.original:
        return _with_noise_of_original(case)
    elif case.reference.source == "onnxruntime" and _rounds(case):
        disturbed = noise.quantized_onnx(case.model, case.engine_rounds)
    else:
        return case
    limits = noise.limits(disturbed, [*case.inputs.values()], case.expected)
    return replace(case, reference=replace(case.reference, noise=limits))


def _rounds(case: Case) -> bool:
    assert case.model is not None
    graph = graph_of(case.model)
    by_engine = case.engine_rounds and bool(noise.with_narrow_weights(graph))
    return by_engine or any(map(noise.rounds_to_integers, all_nodes(graph)))


def _with_noise_of_original(case: Case) -> Case:
    """The noise is measured on the translation alone, so that a fault in it cannot widen the limits."""
    assert case.model is not None and case.reference is not None and case.expected is not None
    model, inputs = onnx.load(case.model, load_external_data=False), [*case.inputs.values()]
    if case.untranslated and any(each.key == onnx_file.REFERENCE_ERROR for each in model.metadata_props):
        limits = noise.limits(noise.through_inputs(runner(case)), inputs, case.expected)
    elif _rounds(case) or any(map(noise.reference_error, all_nodes(model.graph))):
        try:
            undisturbed = noise.onnx_run(case.model)(inputs)
        except Exception:  # onnxruntime's errors share no narrower base. Another engine may still run it.
            limits = noise.limits(noise.through_inputs(runner(case)), inputs, case.expected)
        else:
            limits = noise.limits(noise.quantized_onnx(case.model, case.engine_rounds), inputs, undisturbed)
    elif _strays(case, disturbed := noise.in_last_bits(runner(case))):
        limits = noise.limits(disturbed, inputs, case.expected)
    else:
        return case
    return replace(case, reference=replace(case.reference, noise=limits))


def _strays(case: Case, disturbed: noise.Run) -> bool:
    """Say whether a disturbed run uses up a good part of the tolerance."""
    assert case.reference is not None and case.expected is not None
    share = case.reference.tolerance * _TELLING_SHARE
    return any(
        want.dtype.kind == "f"
        and got.shape == want.shape
        and not np.allclose(got, want, share, share * np.abs(want).max(initial=0, where=np.isfinite(want)))
        for got, want in zip(disturbed([*case.inputs.values()]), case.expected, strict=True)
    )


def runner(case: Case) -> noise.Run:
    """Return what runs the case's model on this machine, in the types of the case's own tensors."""
    assert case.model is not None
    # A random model's own runtime may be seeded, and would then seem to give outputs that can be compared.
    if case.original and not onnx_file.draws_numbers(graph_of(case.model)):
        return functools.partial(formats()[case.original.suffix].run, case.original.read_bytes())
    run = noise.onnx_run(case.model)
    if all(arg.dtype != "float16" for arg in case.args):
        return run
    # A built-in network's model is in float32, whatever the network's own type.
    kinds = (value.type.tensor_type.elem_type for value in graph_of(case.model).input)
    dtypes = list(map(onnx.helper.tensor_dtype_to_np_dtype, kinds))

    def converting(inputs: Sequence[Array]) -> Sequence[Array]:
        outputs = run([array.astype(dtype) for array, dtype in zip(inputs, dtypes, strict=True)])
        return [got.astype(like.dtype) for got, like in zip(outputs, case.expected or outputs, strict=True)]

    return converting


def graph_of(model: Path) -> onnx.GraphProto:
    """Return the graph of a case's model, without its external data."""
    return onnx.load(model, load_external_data=False).graph
