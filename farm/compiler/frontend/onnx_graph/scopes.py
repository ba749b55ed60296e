"""The Relax function that is being written: its open sizes, its checks, and what it takes from outside."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import ir, relax, tirx

from farm.compiler import inspection, sizes
from farm.compiler.sizes import Size

Check = tuple[Any, str]
"""A condition on the symbols, and what a call is told if it does not hold."""


@dataclass(eq=False)
class Scope:
    symbols: list[ir.Var] = field(default_factory=list)
    """The variables of the open sizes that are known here."""
    weights: relax.Var | None = None
    own: set[relax.Var] = field(default_factory=set)
    captured: dict[relax.Var, relax.Var] = field(default_factory=dict)
    """The parameter that stands for each tensor of an enclosing function."""
    found: dict[object, Any] = field(default_factory=dict)
    """What has been worked out here already, and need not be again."""

    def has(self, value: relax.Expr | None) -> bool:
        return value is not None and (not isinstance(value, ir.Var) or value in self.own)

    def reach(self, value: relax.Expr) -> relax.Expr:
        """Return what stands for the value in this function."""
        if self.has(value):
            return value
        if value not in self.captured:
            self.captured[value] = relax.Var(f"outer_{len(self.captured)}", value.ty)
            self.own.add(self.captured[value])
        return self.captured[value]

    def knows(self, size: Size) -> bool:
        return set(sizes.symbols(size)) <= set(self.symbols)


def checker(name: str, symbols: Sequence[ir.Var], checks: Sequence[Check]) -> tirx.PrimFunc:
    """Return a function of symbols or buffers that raises for the first condition that does not hold.

    Call it by its name, as an external function. TVM drops a direct call, since nothing uses its result.
    """
    # The condition comes first, whatever the names of the parameters say.
    asserts = (
        tirx.AssertStmt(condition, ir.StringImm("ValueError"), [ir.StringImm(message)])
        for condition, message in checks
    )
    func = inspection.renewed(tirx.PrimFunc(symbols, tirx.stmt_seq(*asserts)))
    return func.with_attr({inspection.ON_HOST: True, "global_symbol": name})
