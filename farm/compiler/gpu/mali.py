"""Matrix products, convolutions and small windows on Mali, after Arm's OpenCL developer guides.

Mali's local memory is ordinary cached memory, so staging there only adds copies and barriers. Instead
each thread sums a small tile of the output in registers, and loads 128 bits at a time.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import ir, s_tir, tirx
from tvm.s_tir.dlight import normalize_prim_func

from farm.compiler import inspection
from farm.compiler.gpu import half_sums, threads
from farm.compiler.quantized import words

# A kernel that needs many registers is allowed smaller work groups than the device's largest.
WORK_GROUP = 64

_VECTOR_BYTES = 16
_MOST_LANES = 8
# A thread has 64 registers, so a tile of at most 4 by 8 sums leaves room for its operands.
_ROWS = (4, 3, 2, 1)
_SCALAR_COLUMNS = (7, 6, 5, 3, 2, 1)
_LONGEST_UNROLLED = 7
_MOST_LOADED = 32
_LARGEST_DEPTHWISE = 25
_LARGEST_PATCH = 48
# One thread does a pooling window by itself. Longer reductions are better shared among threads.
_LARGEST_WINDOW = 64


@dataclass(frozen=True)
class _Axis:
    loop: Any
    variable: ir.Var
    extent: int


@dataclass(frozen=True)
class _Reduction:
    block: Any
    spatial: list[_Axis]
    reduced: list[_Axis]
    operands: list[Any]
    """The regions that it reads, in the block's order."""
    is_product: bool


def schedule(func: tirx.PrimFunc, group: int, in_float16: bool = False) -> tuple[tirx.PrimFunc, str] | None:
    """The function and its rule's name, or None if TVM's general rules suit it better.

    With `in_float16`, short runs of float16 products are summed in float16.
    """
    sch = s_tir.Schedule(func)
    stages = normalize_prim_func(sch) or []
    axes = [axis for stage in stages for axis in stage.iters]
    if not all(axis.kind in "SR" and isinstance(axis.dom, int) for axis in axes):
        return None
    sums = [stage for stage in stages if stage.is_reduction()]
    if not sums or not all(_suits(_describe(sch, stage)) for stage in sums):
        return None
    if any(_is_statistic(sch, _describe(sch, stage)) for stage in sums):
        return None
    name = _rule_name(sch, [_describe(sch, stage) for stage in sums])

    for stage in stages:
        if not stage.is_reduction():
            _inline(sch, stage.block_rv)
    for stage in sums:
        reduction = _describe(sch, stage)
        unrolled = (_tile_depthwise if _is_depthwise(reduction) else _tile)(sch, reduction, group)
        for loop in unrolled if in_float16 else ():
            sch.annotate(loop, half_sums.MARK, 1)
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        threads.bind_block(sch, block, group)
    return half_sums.apply(sch.mod["main"]) if in_float16 else sch.mod["main"], name


def _describe(sch: s_tir.Schedule, stage: Any) -> _Reduction:
    block = sch.get(stage.block_rv)
    axes: dict[str, list[_Axis]] = {"S": [], "R": []}
    for axis, variable in zip(stage.iters, block.iter_vars, strict=True):
        axes[axis.kind].append(_Axis(axis.loop_rv, variable.var, axis.dom))
    update = block.body.value if isinstance(block.body, tirx.BufferStore) else None
    term = update.b if isinstance(update, tirx.Add) else None
    is_product = (isinstance(term, tirx.Mul) or words.factors(term) is not None) and len(block.reads) == 2
    return _Reduction(stage.block_rv, axes["S"], axes["R"], list(block.reads), is_product)


def _suits(reduction: _Reduction) -> bool:
    terms = math.prod(axis.extent for axis in reduction.reduced)
    return bool(reduction.spatial and reduction.reduced) and (
        reduction.is_product or terms <= _LARGEST_WINDOW
    )


def _is_statistic(sch: s_tir.Schedule, reduction: _Reduction) -> bool:
    """Return whether it is spread over its row again, as in softmax. TVM's rules make that one kernel."""
    consumers = sch.get_consumers(reduction.block)
    return not reduction.is_product and any(_broadcasts(sch, each, reduction.block) for each in consumers)


def _broadcasts(sch: s_tir.Schedule, consumer: Any, producer: Any) -> bool:
    """Return whether the consumer reads the producer's result without regard to one of its own axes."""
    block, written = sch.get(consumer), {region.source for region in sch.get(producer).writes}
    places = [load.indices for load in inspection.find(block.body, ir.TensorLoad) if load.source in written]
    axes = {axis.var for axis in block.iter_vars if int(axis.dom.extent) > 1}
    return any(axes - set(inspection.find(place, ir.Var)) for place in places)


def _rule_name(sch: s_tir.Schedule, reductions: list[_Reduction]) -> str:
    products = [reduction for reduction in reductions if reduction.is_product]
    if not products:
        return "mali-window"
    if all(map(_is_depthwise, products)):
        return "mali-depthwise"
    # By its axes alone, a 1x1 convolution is a matrix product.
    if any(len(each.reduced) > 1 or "conv" in sch.get(each.block).name_hint for each in products):
        return "mali-conv"
    return "mali-matmul"


def _inline(sch: s_tir.Schedule, block: Any) -> None:
    """Padding stays a kernel of its own, so that the inner loop has no branch and can load vectors."""
    body = sch.get(block).body
    is_copy = isinstance(body, tirx.BufferStore) and isinstance(body.value, ir.TensorLoad)
    if is_copy or all(sch.get(consumer).init is None for consumer in sch.get_consumers(block)):
        with contextlib.suppress(s_tir.ScheduleError):  # It writes an output.
            sch.compute_inline(block)


def _split(sch: s_tir.Schedule, reduction: _Reduction, sizes: list[int]) -> tuple[Any, list[Any], list[Any]]:
    """The block that stores a tile of these sizes, the loops over tiles, and those within one."""
    store = sch.cache_write(reduction.block, 0, "local")
    for epilogue in sch.get_consumers(store):
        if _broadcasts(sch, epilogue, store):
            continue  # It stays a kernel. TVM would fail inside, and not refuse.
        with contextlib.suppress(s_tir.ScheduleError):  # It sums or skips elements, so it stays a kernel.
            sch.reverse_compute_inline(epilogue)
    outer: list[Any] = []
    tile: list[Any] = []
    for axis, size in zip(reduction.spatial, sizes, strict=True):
        outside, *inside = sch.split(axis.loop, [None, size]) if size > 1 else [axis.loop]
        outer.append(outside)
        tile += inside
    return store, outer, tile


def _is_depthwise(reduction: _Reduction) -> bool:
    """A small window that slides over the last two axes of one operand, with weights for each channel."""
    if not reduction.is_product or len(reduction.spatial) < 3 or len(reduction.reduced) != 2:
        return False
    *_, channel, rows, columns = reduction.spatial
    image, weights = (operand.region for operand in reduction.operands)
    slides = all(
        _indexes(axis, [span]) and _indexes(tap, [span])
        for axis, tap, span in zip((rows, columns), reduction.reduced, list(image)[-2:], strict=False)
    )
    is_small = math.prod(axis.extent for axis in reduction.reduced) <= _LARGEST_DEPTHWISE
    return slides and is_small and _indexes(channel, image) and not _indexes(columns, weights)


def _tile_depthwise(sch: s_tir.Schedule, reduction: _Reduction, group: int) -> list[Any]:
    """Memory limits it, so a thread loads the patch under its tile once, and pads it as it does so."""
    block, window = reduction.block, [axis.loop for axis in reduction.reduced]
    *others, rows, columns = reduction.spatial
    sizes = [2 if rows.extent % 2 == 0 else 1, next(n for n in (4, 7, 3, 2, 1) if columns.extent % n == 0)]
    paddings = [each for each in sch.get_producers(block) if sch.get(each).init is None]
    store, outer, tile = _split(sch, reduction, [1] * len(others) + sizes)
    sch.reorder(*outer, *window, *tile)
    sch.reverse_compute_at(store, outer[-1])
    patch = sch.cache_read(block, 0, "local", [block])
    sch.compute_at(patch, outer[-1])
    for padding in paddings:
        with contextlib.suppress(s_tir.ScheduleError):  # It writes an output.
            sch.compute_inline(padding)
    loops = _loops_under(sch, patch, outer[-1])
    if not _fit(sch, loops, _LARGEST_PATCH):
        sch.compute_inline(patch)
    else:
        for loop in loops:
            sch.unroll(loop)
    _flatten(sch, block, tile)
    _flatten(sch, store, _loops_under(sch, store, outer[-1]))
    for loop in window:
        sch.unroll(loop)
    threads.bind_loops(sch, outer, group)
    sch.decompose_reduction(block, window[0])
    return window


def _tile(sch: s_tir.Schedule, reduction: _Reduction, group: int) -> list[Any]:
    """Returns the unrolled loops of the sum."""
    block, lanes = reduction.block, _lanes(reduction)
    store, outer, tile = _split(
        sch, reduction, [_tile_size(reduction, axis, lanes) for axis in reduction.spatial]
    )
    *long_loops, last = (axis.loop for axis in reduction.reduced)
    last_extent = reduction.reduced[-1].extent
    if last_extent % lanes == 0:
        steps, step = sch.split(last, [None, lanes])
        long_loops, short_loops = [*long_loops, steps], [step]
    elif last_extent <= _LONGEST_UNROLLED:
        short_loops = [last]
    else:
        long_loops, short_loops = [*long_loops, last], []
    sch.reorder(*outer, *long_loops, *short_loops, *tile)

    sch.reverse_compute_at(store, outer[-1])
    is_stepped = reduction.is_product and long_loops and short_loops
    loads = _load_along_sum(sch, reduction, long_loops[-1]) if is_stepped else []
    _flatten(sch, block, tile)
    _flatten(sch, store, _loops_under(sch, store, outer[-1]))
    for loop in short_loops:
        sch.unroll(loop)
    threads.bind_loops(sch, outer, group)
    sch.decompose_reduction(block, [*long_loops, *short_loops][0])
    for load in loads:
        _load_as_vectors(sch, load, _loops_under(sch, load, long_loops[-1]), lanes)
    return short_loops


def _lanes(reduction: _Reduction) -> int:
    widest = max((tvm.DataType(str(each.source.dtype)).itemsize for each in reduction.operands), default=1)
    return int(min(_MOST_LANES, _VECTOR_BYTES // widest))


def _tile_size(reduction: _Reduction, axis: _Axis, lanes: int) -> int:
    """Sizes divide their axis, so that no thread needs a bounds check."""
    if not reduction.is_product:
        return 1
    choices: tuple[int, ...] = (1,)
    if axis is reduction.spatial[-1]:
        choices = (lanes, lanes // 2 if lanes == _MOST_LANES else lanes, *_SCALAR_COLUMNS)
    elif axis is _row_axis(reduction):
        choices = _ROWS
    return next(size for size in choices if axis.extent % size == 0)


def _row_axis(reduction: _Reduction) -> _Axis | None:
    """The axis along which a loaded vector is used again: a product's rows, a convolution's filters."""
    *others, columns = reduction.spatial
    streamed = [operand for operand in reduction.operands if _indexes(columns, operand.region)]
    reusing = [axis for axis in others if not any(_indexes(axis, operand.region) for operand in streamed)]
    # A large depthwise convolution has none, but its neighbouring rows share their weights.
    return next((axis for axis in reversed(reusing or others) if axis.extent > 1), None)


def _fit(sch: s_tir.Schedule, loops: list[Any], most: int) -> bool:
    """Return whether the loops have a fixed number of rounds, and `most` or fewer together."""
    extents = [sch.get(loop).extent for loop in loops]
    return all(isinstance(each, tirx.IntImm) for each in extents) and math.prod(map(int, extents)) <= most


def _indexes(axis: _Axis, region: Any) -> bool:
    used = [variable for span in region for variable in tirx.analysis.undefined_vars(span.min)]
    return any(variable.same_as(axis.variable) for variable in used)


def _load_along_sum(sch: s_tir.Schedule, reduction: _Reduction, steps: Any) -> list[Any]:
    """At each of `steps`, copy into registers the operands that lie in memory along the innermost sum."""
    loads = []
    for index, operand in enumerate(reduction.operands):
        varying = [span for span in operand.region if not isinstance(span.min, tirx.IntImm)]
        if not _indexes(reduction.reduced[-1], varying[-1:]):
            continue
        load = sch.cache_read(reduction.block, index, "local", [reduction.block])
        sch.compute_at(load, steps)
        if not _fit(sch, _loops_under(sch, load, steps), _MOST_LOADED):
            sch.compute_inline(load)
            continue
        for padding in sch.get_producers(load) if len(operand.region) > 1 else ():
            # TVM emits a vector load only where it can prove that the address is aligned.
            sch.storage_align(padding, 0, axis=-2, factor=_lanes(reduction), offset=0)
        loads.append(load)
    return loads


def _loops_under(sch: s_tir.Schedule, block: Any, outer: Any) -> list[Any]:
    loops = sch.get_loops(block)
    depth = next(depth for depth, loop in enumerate(loops) if sch.get(loop).same_as(sch.get(outer)))
    return list(loops[depth + 1 :])


def _load_as_vectors(sch: s_tir.Schedule, load: Any, loops: list[Any], lanes: int) -> None:
    """A row of six, say, is loaded as a vector of four and one of two."""
    extent = int(sch.get(loops[-1]).extent) if loops else 0
    if extent <= lanes or not _is_arithmetic(sch.get(load)):
        _flatten(sch, load, loops)
        return
    for loop in loops[:-1]:
        sch.unroll(loop)
    whole_vectors = (extent - 1) // lanes
    for piece in sch.loop_partition(loops[-1], [*[lanes] * whole_vectors, None]):
        _flatten(sch, sch.get_child_blocks(piece)[0], [piece])


def _flatten(sch: s_tir.Schedule, block: Any, loops: list[Any]) -> None:
    """Leave no loop over a tile, since an array that a variable indexes cannot live in registers."""
    for loop in loops:
        if loop is loops[-1] and int(sch.get(loop).extent) in (2, 4, 8) and _is_arithmetic(sch.get(block)):
            sch.vectorize(loop)
        else:
            sch.unroll(loop)


def _is_arithmetic(block: s_tir.SBlock) -> bool:
    """TVM's OpenCL for vectors of conditions, integers and calls does not always compile."""
    if inspection.find(block.body, (ir.Call, tirx.Select)):
        return False
    types = {str(region.source.dtype) for region in [*block.reads, *block.writes]}
    is_copy = isinstance(block.body, tirx.BufferStore) and isinstance(block.body.value, ir.TensorLoad)
    return all(each.startswith("float") for each in types) or (is_copy and types == {"int32"})
