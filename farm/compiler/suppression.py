"""Non-maximum suppression as one kernel, which needs no sort and takes its limits from the device."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import relax, tirx

from farm.compiler import rewrite
from farm.compiler import statements as s
from farm.compiler.inspection import shape_of
from farm.compiler.sizes import Size
from farm.compiler.statements import Expr


def call(builder: relax.BlockBuilder, operands: Sequence[relax.Expr], slots: Size) -> relax.Expr:
    """Give the numbers of the boxes that are kept, by item, class and slot, and -1 in the unused slots.

    Each class has as many further slots as there are boxes, in which the kernel lists those that are left.
    The operands are the boxes as their low and high corners, the scores, whether each score takes part, the
    most boxes to keep of a class, and the overlap above which a box is dropped.
    """
    buffers = [s.buffer("given", shape_of(each), str(each.ty.dtype), "global") for each in operands]
    corners, scores, takes_part, most, limit = buffers
    items, classes, boxes = shape_of(scores)
    kept = s.buffer("kept", [items, classes, slots + boxes], "int32", "global")
    state = s.buffer("state", [3], "int32", "local")
    count, best, remaining = (state[place] for place in range(3))

    def one_class(item: Expr, kind: Expr) -> tirx.Stmt:
        def left(place: Expr) -> tuple[Expr, ...]:
            return item, kind, s.index(place).astype("int64") + slots

        def each_left(body: s.Body) -> tirx.Stmt:
            place = tirx.Var("place", "int32")
            return tirx.For(place, 0, remaining, tirx.ForKind.SERIAL, body(kept[left(place)]))

        def keep_if(condition: Expr, box: Expr) -> tirx.Stmt:
            return s.when(
                [condition], s.together(s.store(kept, left(count), box), s.store(state, [0], count + 1))
            )

        def better(box: Expr) -> tirx.Stmt:
            return s.when([scores[item, kind, box] > scores[item, kind, best]], s.store(state, [1], box))

        def survives(box: Expr) -> tirx.Stmt:
            mine, theirs = ([corners[item, each, n] for n in range(4)] for each in (box, best))
            shared = _area([*map(tirx.max, mine[:2], theirs[:2]), *map(tirx.min, mine[2:], theirs[2:])])
            overlap = tirx.Select(shared > 0, shared / (_area(mine) + _area(theirs) - shared), shared)
            return keep_if(tirx.all(box != best, tirx.Not(overlap > limit[0])), box)

        def choose(slot: Expr) -> tirx.Stmt:
            turn = s.together(
                s.store(state, [2], count),
                s.store(state, [1], kept[left(0)]),
                each_left(better),
                s.store(kept, [item, kind, slot], best),
                s.store(state, [0], tirx.const(0, "int32")),
                each_left(survives),
            )
            unused = s.store(kept, [item, kind, slot], tirx.const(-1, "int32"))
            return tirx.IfThenElse(tirx.all(count > 0, slot < most[0]), turn, unused)

        gather = s.loop(boxes, lambda box: keep_if(takes_part[item, kind, box] > 0, box.astype("int32")))
        return s.together(s.store(state, [0], tirx.const(0, "int32")), gather, s.loop(slots, choose))

    body = s.together(state, s.loop(items, lambda item: s.loop(classes, lambda kind: one_class(item, kind))))
    return rewrite.written(builder, "suppression", [*buffers, kept], body, operands)


def _area(corners: Sequence[Expr]) -> Expr:
    height, width = (tirx.max(corners[n + 2] - corners[n], tirx.const(0, "float32")) for n in (0, 1))
    return height * width
