"""Sizes that are known only when a model runs, with arithmetic that lets rules treat them as numbers.

An open size is a polynomial of symbols, quotients, minima and maxima. It is kept in one form, so that equal
sizes are seen to be equal. `==` asks whether two sizes are always equal. An order is answered only where it
holds for every value, and raises `NotFixed` otherwise, as does any use that needs a Python number.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NoReturn, TypeAlias

import tvm_ffi
from tvm import ir, tirx

UNBOUNDED = 1 << 48
"""No tensor is this long. It is below the numbers that ONNX's slices give for "to the end"."""
_USUAL = 128
"""What a size is taken for, in choosing code, where nothing is known of it."""
_DEEPEST_PROOF = 6


class NotFixed(Exception):
    """A rule needs a number where the size is open."""


@dataclass(frozen=True)
class _Factor:
    kind: str
    """It is "symbol", "//", "min" or "max"."""
    operands: tuple[Any, ...]
    text: str = field(compare=False)
    low: int = field(compare=False)
    high: int = field(compare=False)
    usual: int = field(compare=False)
    expr: Any = field(compare=False)


_Product: TypeAlias = tuple[_Factor, ...]
_symbols: dict[ir.Var, Open] = {}


class Open(tvm_ffi.ObjectConvertible):
    def __init__(self, terms: Mapping[_Product, int], expr: Any = None) -> None:
        self.terms, self._expr = dict(sorted(terms.items(), key=lambda term: _order(term[0]))), expr
        self._hash = hash(frozenset(terms.items()))

    def asobject(self) -> Any:
        """Return it as TVM's expression. One that came from TVM keeps its form, which TVM's types compare."""
        if self._expr is None:
            parts = (
                functools.reduce(operator.mul, [*(each.expr for each in product), tirx.const(times, "int64")])
                for product, times in self.terms.items()
            )
            self._expr = functools.reduce(operator.add, parts)
        return self._expr

    def __repr__(self) -> str:
        parts = (
            "*".join([str(times)] * (times != 1 or not product) + [each.text for each in product])
            for product, times in self.terms.items()
        )
        return " + ".join(parts).replace("+ -1*", "- ").replace("+ -", "- ")

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Open) and self.terms == other.terms

    def __index__(self) -> NoReturn:
        raise NotFixed(f"it needs a fixed size where the model has {self}")

    __int__ = __float__ = __index__

    def __add__(self, other: Any) -> Any:
        if not _is_size(other):
            return self._with_other(operator.add, other)
        terms = Counter(self.terms)
        terms.update(_terms(other))
        return _size(terms)

    def __mul__(self, other: Any) -> Any:
        if not _is_size(other):
            return self._with_other(operator.mul, other)
        terms: Counter[_Product] = Counter()
        for left, first in self.terms.items():
            for right, second in _terms(other).items():
                terms[tuple(sorted(left + right, key=lambda each: each.text))] += first * second
        return _size(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _quotient(self, other) if _is_size(other) else self._with_other(operator.floordiv, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(other, self) if _is_size(other) else other // self.asobject()

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self if _is_size(other) else other % self.asobject()

    def __truediv__(self, other: Any) -> NoReturn:
        self.__index__()

    __rtruediv__ = __truediv__

    def __ge__(self, other: Any) -> Any:
        if not _is_size(other):
            return self._with_other(operator.ge, other)
        if never_negative(self - other) or never_negative(other - self - 1):
            return never_negative(self - other)
        raise NotFixed(f"it must be known whether {self} is below {other}")

    def __gt__(self, other: Any) -> Any:
        return self - 1 >= other

    def __le__(self, other: Any) -> Any:
        return -self >= -other if _is_size(other) else self._with_other(operator.le, other)

    def __lt__(self, other: Any) -> Any:
        return self + 1 <= other

    def _with_other(self, operation: Callable[[Any, Any], Any], other: Any) -> Any:
        if isinstance(other, float):
            self.__index__()
        return operation(self.asobject(), other) if isinstance(other, ir.Expr) else NotImplemented


Size: TypeAlias = Any
"""An `int` or an `Open`."""


def symbol(name: str, low: int = 0, high: int = UNBOUNDED) -> Open:
    """Make a new size, which the code must make sure lies between `low` and `high`."""
    variable = tirx.Var(name, "int64")
    usual = max(low, _USUAL) if high == UNBOUNDED else math.isqrt(max(low, 1) * high)
    return _symbols.setdefault(variable, _symbol(variable, low, high, usual))


def of(expr: Any) -> Size:
    """Read a size out of TVM's expression."""
    size = _read(expr)
    return Open(size.terms, expr) if is_open(size) else size


def expression(size: Size) -> Any:
    return size.asobject() if is_open(size) else tirx.const(int(size), "int64")


def is_open(*some: Size) -> bool:
    return any(isinstance(size, Open) for size in some)


def is_symbol(variable: ir.Var) -> bool:
    return variable in _symbols


def symbols(*some: Size) -> list[ir.Var]:
    """Return the variables that the sizes depend on, each once."""
    found: dict[ir.Var, None] = {}
    for factor in (each for size in some for product in _terms(size) for each in product):
        found |= dict.fromkeys([factor.expr] if factor.kind == "symbol" else symbols(*factor.operands))
    return list(found)


def usual(size: Size) -> int:
    """Return the value that the code should be fastest for. It must be right for all others too."""
    if not is_open(size):
        return int(size)
    terms = (times * math.prod(each.usual for each in product) for product, times in size.terms.items())
    return max(sum(terms), 1)


def bounds(size: Size) -> tuple[int, int]:
    low = high = 0
    for product, times in _terms(size).items():
        ends = [times]
        for factor in product:
            ends = [end * other for end in (min(ends), max(ends)) for other in (factor.low, factor.high)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def never_negative(size: Size, depth: int = _DEEPEST_PROOF) -> bool:
    """Return whether that can be shown. False means that it cannot."""
    low, high = bounds(size)
    if low >= 0 or high < 0 or not depth:
        return low >= 0
    for factor, weight, rest in _linear_parts(size):
        first, second = factor.operands[0], factor.operands[-1]
        if not (is_positive := bounds(weight)[0] >= 0) and bounds(weight)[1] > 0:
            continue
        if factor.kind in ("min", "max"):
            needed = all if (factor.kind == "min") == is_positive else any
            return needed(never_negative(rest + weight * each, depth - 1) for each in (first, second))
        if factor.kind == "//" and not is_open(second):  # A whole number above -1 is not negative.
            least = first - (second - 1) * is_positive
            return never_negative(rest * second + weight * least + second - 1, depth - 1)
        if factor.kind == "symbol" and is_open(weight):
            return never_negative(rest + weight * (factor.low if is_positive else factor.high), depth - 1)
    return False


def smaller(first: Size, second: Size) -> Size:
    return _extreme(min, first, second)


def larger(first: Size, second: Size) -> Size:
    return _extreme(max, first, second)


def is_less(first: Size, second: Size) -> Size:
    """Return 1 or 0, or an open size that is one of them."""
    return smaller(larger(second - first, 0), 1)


def is_equal(first: Size, second: Size) -> Size:
    """Return 1 or 0, or an open size that is one of them."""
    return 1 - is_less(first, second) - is_less(second, first)


def chosen(flag: Size, first: Size, second: Size) -> Size:
    return second + flag * (first - second)


def _extreme(pick: Any, first: Size, second: Size) -> Size:
    for low, high in ((first, second), (second, first)):
        if never_negative(high - low):
            return low if pick is min else high
    operands = tuple(sorted((first, second), key=repr))
    ends = map(pick, *map(bounds, operands))
    expr = (tirx.min if pick is min else tirx.max)(*map(expression, operands))
    return _of_factor(
        pick.__name__, operands, f"{pick.__name__}{operands}", *ends, pick(map(usual, operands)), expr
    )


def _quotient(top: Size, bottom: Size) -> Size:
    if not is_open(bottom) and bottom < 0:
        return _quotient(-top, -bottom)
    if (exact := _exactly(top, bottom)) is not None:
        return exact
    low, high = bounds(top)
    if is_open(bottom):
        # Where it is 0, so is the size of the tensor that it is asked for, and the device must not trap.
        if not never_negative(bottom):
            raise NotFixed(f"it divides by {bottom}, which may be negative")
        expr = expression(top) // tirx.max(expression(bottom), expression(1))
        ends = (min(low, 0), max(high, 0))
        return _of_factor(
            "//", (top, bottom), f"({top})//({bottom})", *ends, usual(top) // usual(bottom), expr
        )
    if next(iter(top.terms.values())) < 0:
        return -((bottom - 1 - top) // bottom)
    whole = _size({key: n // bottom for key, n in _terms(top).items() if not key or not n % bottom})
    if whole != 0:
        return whole + (top - whole * bottom) // bottom
    for factor, weight, rest in _linear_parts(top):
        if factor.kind == "//" and weight == 1 and not is_open(rest, factor.operands[1]):
            return (factor.operands[0] + rest * factor.operands[1]) // (factor.operands[1] * bottom)
    if (common := math.gcd(bottom, *(n for key, n in _terms(top).items() if key))) > 1:
        return _size({key: n // common for key, n in _terms(top).items()}) // (bottom // common)
    ends = (low // bottom, high // bottom)
    expr = expression(top) // expression(bottom)
    return _of_factor("//", (top, bottom), f"({top})//{bottom}", *ends, usual(top) // bottom, expr)


def _exactly(top: Size, bottom: Size) -> Size | None:
    """Divide polynomials, if nothing remains."""
    (leading, divisor), result = next(iter(_terms(bottom).items())), 0
    while top != 0:
        product, times = next(iter(_terms(top).items()))
        if times % divisor or Counter(leading) - Counter(product):
            return None
        step = _size({tuple((Counter(product) - Counter(leading)).elements()): times // divisor})
        result, top = result + step, top - step * bottom
    return result


def _linear_parts(size: Size) -> Iterator[tuple[_Factor, Size, Size]]:
    """Give each factor, the longest first, with what makes the size `factor * weight + rest`."""
    terms = _terms(size)
    for factor in sorted({each: None for product in terms for each in product}, key=lambda f: -len(f.text)):
        having = {key: times for key, times in terms.items() if factor in key}
        weight = {key[: (at := key.index(factor))] + key[at + 1 :]: times for key, times in having.items()}
        yield factor, _size(weight), size - _size(having)


def _read(expr: Any) -> Size:
    if isinstance(expr, int | tirx.IntImm):
        return int(expr)
    if isinstance(expr, ir.Var):  # A kernel has copies of the symbols, of which nothing is known.
        return _symbols.get(expr) or _symbol(expr, -UNBOUNDED, UNBOUNDED, _USUAL)
    if isinstance(expr, tirx.Cast):
        return _read(expr.value)
    if operation := _OPERATIONS.get(type(expr)):
        return operation(_read(expr.a), _read(expr.b))
    raise NotFixed(f"TVM gives its result a size of {expr}")


def _symbol(variable: ir.Var, low: int, high: int, likely: int) -> Open:
    return Open({(_Factor("symbol", (hash(variable),), variable.name, low, high, likely, variable),): 1})


def _of_factor(*fields: Any) -> Size:
    factor = _Factor(*fields)
    return factor.low if factor.low == factor.high else Open({(factor,): 1})


def _size(terms: Mapping[_Product, int]) -> Size:
    kept = {product: times for product, times in terms.items() if times}
    return Open(kept) if any(kept) else kept.get((), 0)


def _terms(size: Size) -> Mapping[_Product, int]:
    return size.terms if isinstance(size, Open) else {(): int(size)}


def _order(product: _Product) -> tuple[int, list[str]]:
    return -len(product), [each.text for each in product]


def _is_size(value: Any) -> bool:
    return isinstance(value, Open | Integral)


_OPERATIONS: dict[type, Callable[[Size, Size], Size]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: smaller,
    tirx.Max: larger,
}
