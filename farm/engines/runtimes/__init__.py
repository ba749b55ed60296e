"""The engines besides TVM. Each has a file here, and a shim in `toolchain/native/engines`."""

from __future__ import annotations

from pathlib import Path

from farm.core.artifact import Artifact, BuildRequest
from farm.engines.runtimes import litert, onnxruntime, openvino, packing

RUNTIMES = {each.engine: each for each in (litert.RUNTIME, onnxruntime.RUNTIME, openvino.RUNTIME)}


def make(request: BuildRequest, key: str, folder: Path) -> Artifact:
    return packing.pack(RUNTIMES[request.variant.engine], request, key, folder)
