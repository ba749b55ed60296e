"""onnxruntime's own defaults are its settings for latency: every optimisation, and threads that spin."""

from __future__ import annotations

from farm.core.lab.device import Backend
from farm.core.runs.bundle import Wheel
from farm.core.runs.workload import Compute
from farm.engines.runtimes.shimmed import Settings, Shimmed

VERSION = "1.32.0"
_WHEEL = Wheel(
    f"onnxruntime=={VERSION}",
    (f"onnxruntime/capi/libonnxruntime.so.{VERSION}", "onnxruntime/capi/libonnxruntime_providers_shared.so"),
    {
        "aarch64": "e36c187006e7a7c8b8d6d57f1a209dd63f52430dca6c282b177718ad6b841054",
        "x86_64": "99e1074c4b2197accd5073052a465361be17b89c093b8ffb6e6bd8f986c52df8",
    },
    ("onnxruntime/LICENSE", "onnxruntime/ThirdPartyNotices.txt"),
)
# This fusion hides a quantised MatMul from its integer kernels, and a transformer takes four times as long.
_WHEN_QUANTIZED = {"optimization.disable_specified_optimizers": "MatMulAddFusion"}
_IN_16_BITS = {(Compute.BFLOAT16, "aarch64"): {"mlas.enable_gemm_fastmath_arm64_bfloat16": "1"}}


def _settings(given: Settings, backend: Backend) -> Settings:
    """One suite serves a lab's CPUs and its GPUs, so only the GPUs get what it says about a provider."""
    if backend is Backend.CUDA:
        return {"provider": "cuda", **given}
    return {key: value for key, value in given.items() if key.partition(".")[0] != "provider"}


ENGINE = Shimmed(
    "onnxruntime",
    VERSION,
    lambda _: _WHEEL,
    settings=_settings,
    backends=(Backend.CPU, Backend.CUDA),
    in_16_bits=_IN_16_BITS,
    when_quantized=_WHEN_QUANTIZED,
    saturates_without_vnni=True,
    rounds_results=True,
)
