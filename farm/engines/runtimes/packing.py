"""Makes a runtime's artifact: the model's file, its case, and the shim that makes a function of it."""

from __future__ import annotations

import math
import shutil
from dataclasses import replace
from pathlib import Path

import onnx

from farm.compiler.cpu.machine import machine_of
from farm.core.artifact import LIBRARY, Artifact, BuildRequest, EngineRuntime
from farm.core.device import Backend
from farm.core.errors import Unsupported
from farm.core.stages import Stages
from farm.core.workload import (
    Compute,
    Conv2d,
    Library,
    Matmul,
    ModelFile,
    Network,
    PythonKernel,
    Tensor,
    TfliteModel,
)
from farm.engines.runtimes.description import RuntimeDescription, Settings
from farm.toolchain import engines
from farm.workloads import (
    case_files,
    models,
    networks,
    onnx_runtime,
    operators,
    output_sizes,
    references,
    tensors,
)
from farm.workloads.case import Case


def pack(runtime: RuntimeDescription, request: BuildRequest, key: str, folder: Path) -> Artifact:
    _refuse_impossible(runtime, request)
    stages, arch, definition = Stages(), request.platform.arch, request.workload.definition
    case = _with_model(request, stages, folder)
    case.refuse_nan()
    assert case.model is not None
    outputs = _outputs(case)
    with stages("link"):
        shutil.copyfile(engines.shim(runtime.engine, arch), folder / LIBRARY)
    with stages("write"):
        settings = runtime.settings(_settings(runtime, request, case), request.platform.backend)
        lines = (case.model.name, len(case.args), *(f"{name}={value}" for name, value in settings.items()))
        (folder / "engine.txt").write_text("".join(f"{line}\n" for line in lines), "utf-8")
        bundle = case_files.write(folder, case)
    warnings = case.warnings
    if isinstance(definition, ModelFile):
        with stages("reference"):
            warnings += output_sizes.warnings(case, outputs, stages.seconds["reference"])
    if case.reference and case.reference.source.lower() == runtime.engine:
        warnings += (
            f"{runtime.engine} was checked against itself: its reference is the controller's own copy",
        )
    args, wheel = case.args + outputs, runtime.wheel(arch)
    return Artifact(
        key,
        folder,
        bundle,
        "function",
        "main",
        args,
        tuple(range(len(case.args), len(args))),
        reference=case.reference,
        flops=_flops(definition) if isinstance(definition, Matmul | Conv2d) else None,
        memory_bytes=bundle.size + sum(output.size_bytes for output in outputs),
        largest_tensor_bytes=max(arg.size_bytes for arg in args),
        build_seconds=stages.seconds,
        warnings=warnings,
        engine_version=wheel.requirement.partition("==")[2],
        runtime=EngineRuntime(runtime.engine, arch, wheel, runtime.pins_threads),
        settings=request.variant.settings,
    )


def _settings(runtime: RuntimeDescription, request: BuildRequest, case: Case) -> Settings:
    platform = request.platform
    if narrow := runtime.in_16_bits.get((request.variant.compute, platform.arch)):
        return {**request.variant.settings, **narrow}
    if not (case.reference and case.reference.noise):
        return request.variant.settings
    is_x86 = (platform.backend, platform.arch) == (Backend.CPU, "x86_64")
    saturates = is_x86 and not any(dot.left == "uint8" for dot in machine_of(platform).dots)
    return {
        **runtime.when_quantized,
        **(runtime.without_vnni if saturates else {}),
        **request.variant.settings,
    }


def _refuse_impossible(runtime: RuntimeDescription, request: BuildRequest) -> None:
    name, platform, definition = runtime.engine, request.platform, request.workload.definition
    if isinstance(definition, PythonKernel | Library):
        raise Unsupported(f"{name} runs models and the built-in operators, but not TVM's kernels")
    if (needed := "TFLite" if isinstance(definition, TfliteModel) else "ONNX") not in runtime.formats:
        raise Unsupported(
            f"{name} reads {' and '.join(runtime.formats)} files, and this model is in {needed}"
        )
    if platform.backend not in runtime.backends:
        raise Unsupported(
            f"{name} has no {platform.backend} back end here; list the board as a CPU device too"
        )
    if (compute := request.variant.compute) in (Compute.FLOAT16, Compute.BFLOAT16) and (
        platform.backend is not Backend.CPU or (compute, platform.arch) not in runtime.in_16_bits
    ):
        raise Unsupported(f"{name} has no setting that computes a float32 model in {compute} on this device")
    if platform.arch not in (known := runtime.wheel(platform.arch).sha256):
        raise Unsupported(f"{name} is published for {' and '.join(known)}, but the device is {platform.arch}")


def _with_model(request: BuildRequest, stages: Stages, folder: Path) -> Case:
    """The case, with its model in `folder`."""
    definition = request.workload.definition
    if isinstance(definition, Matmul | Conv2d):
        case = references.operator_case(definition, stages, with_reference=True)
        model = operators.as_onnx(definition, case.inputs[1])
        taken = Case.on([*case.inputs.values()][: len(model.graph.input)], onnx_runtime.save(model, folder))
        return replace(taken, expected=case.expected, reference=case.reference)
    with models.model_case(request.workload, stages, True, folder, request.variant.compute) as case:
        assert case.model is not None
        if isinstance(definition, TfliteModel):
            return replace(case, model=shutil.copyfile(case.model, folder / "model.tflite"))
        if isinstance(definition, Network) and definition.dtype == "float16":
            networks.to_float16(model := onnx.load(case.model))
            return replace(case, model=onnx_runtime.save(model, folder))
        for file in case.model.parent.glob(f"{case.model.stem}.*"):
            file.rename(folder / file.name)
        return replace(case, model=folder / case.model.name)


def _outputs(case: Case) -> tuple[Tensor, ...]:
    """The runtime writes into tensors that are made for it, so their shapes must be known."""
    if case.expected is not None:
        return tuple(map(tensors.describe, case.expected))
    assert case.model is not None
    graph = onnx.load(case.model, load_external_data=False).graph
    declared = [output.type.tensor_type for output in graph.output]
    if all(each.HasField("shape") and all(size.dim_value for size in each.shape.dim) for each in declared):
        dtypes = (onnx.helper.tensor_dtype_to_np_dtype(each.elem_type).name for each in declared)
        shapes = (tuple(size.dim_value for size in each.shape.dim) for each in declared)
        return tuple(map(Tensor, shapes, dtypes))
    inputs = {value.name: array for value, array in zip(graph.input, case.inputs.values(), strict=True)}
    try:
        return tuple(map(tensors.describe, onnx_runtime.outputs(case.model, inputs)))
    except onnx_runtime.CannotLoad as refusal:
        raise Unsupported(f"the model does not declare its outputs' sizes, and {refusal}") from None


def _flops(operator: Matmul | Conv2d) -> int:
    return 2 * operators.terms(operator) * math.prod(operators.output(operator).shape)
