"""Links a GPU module into a library that a device can load with nothing but its driver."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path

import tvm

from farm.compiler.gpu import blob, cubin
from farm.core.errors import BuildFailed
from farm.core.lab.device import Backend
from farm.core.lab.platform import Platform
from farm.toolchain import zig

_ASSEMBLY = """\
.section .rodata
.globl {symbol}
.type {symbol}, %object
.balign 8
{symbol}:
.incbin "{file}"
.section .note.GNU-stack, "", %progbits
"""


def export_library(module: tvm.runtime.Module, output: Path, platform: Platform) -> None:
    if not _has_module(module, platform.backend):
        raise BuildFailed(
            f"the build holds no {platform.backend} code, so it would run on the CPU; "
            "it needs a kernel whose loops are bound to GPU threads"
        )
    module.export_library(
        output,
        fcompile=lambda _, inputs: zig.link_library(output, inputs, platform.arch),
        fpack_imports=functools.partial(_pack_with_cubins, platform)
        if platform.backend is Backend.CUDA
        else None,
    )


def _has_module(module: tvm.runtime.Module, kind: str) -> bool:
    return module.kind == kind or any(_has_module(imported, kind) for imported in module.imports)


def _pack_with_cubins(
    platform: Platform, module: tvm.runtime.Module, _system: bool, _prefix: str, folder: str
) -> str:
    """Writes the imports as an assembly file, with CUDA source replaced: a device cannot compile it."""

    def compiled(code: blob.DeviceCode) -> blob.DeviceCode:
        if code.format != "cuda":
            return code
        return dataclasses.replace(
            code, format="cubin", code=cubin.compile_source(code.code.decode(), platform).content
        )

    imports = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
    data, source = Path(folder, "imports.bin"), Path(folder, "imports.s")
    data.write_bytes(blob.replace_code(imports, Backend.CUDA, compiled))
    symbol = tvm.get_global_func("runtime.ModuleImportsBlobName")()
    escaped = "".join(f"\\{byte:03o}" for byte in bytes(data))
    source.write_text(_ASSEMBLY.format(symbol=symbol, file=escaped))
    return str(source)
