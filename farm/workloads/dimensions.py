"""Dimensions that a file writes as arithmetic on others, such as `past + 1`."""

from __future__ import annotations

import ast
import itertools
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}


def names_in(text: str) -> set[str]:
    """Return the names that a dimension is computed from. One that is no arithmetic has only its own."""
    try:
        return _names(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError):
        return {text}


def evaluate(text: str, sizes: Mapping[str, Any]) -> Any:
    """Return a dimension's size. The `sizes` are numbers, or anything else that does arithmetic."""
    return sizes[text] if text in sizes else _value(ast.parse(text.strip(), mode="eval").body, sizes)


def bounds(text: str, ranges: Mapping[str, tuple[int, int]]) -> tuple[int, int]:
    """Return the least and the most that a dimension is at the ends of the ranges."""
    names = [text] if text in ranges else sorted(names_in(text))
    corners = itertools.product(*(ranges[name] for name in names))
    sizes = [evaluate(text, dict(zip(names, corner, strict=True))) for corner in corners]
    return min(sizes), max(sizes)


def as_sum(text: str, names: Collection[str]) -> tuple[int, dict[str, int]] | None:
    """Return a dimension as a constant and a factor for each of these names, or None if it is no such sum."""
    zeros = dict.fromkeys(names, 0)
    if text not in names and "/" in text:
        return None
    constant = evaluate(text, zeros)
    factors = {name: evaluate(text, zeros | {name: 1}) - constant for name in names}
    if evaluate(text, dict.fromkeys(names, 3)) != constant + 3 * sum(factors.values()):
        return None
    return constant, {name: factor for name, factor in factors.items() if factor}


def with_sizes(text: str, sizes: Mapping[str, int]) -> str:
    """Return the arithmetic with numbers in place of those of its names that have `sizes`."""

    class Filled(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.Constant(sizes[node.id]) if node.id in sizes else node

    return ast.unparse(Filled().visit(ast.parse(text.strip(), mode="eval")))


def _names(node: ast.expr) -> set[str]:
    match node:
        case ast.Name(name):
            return {name}
        case ast.Constant(int()):
            return set()
        case ast.BinOp(_, ast.Div() | ast.FloorDiv(), ast.Constant(0)):
            pass
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _names(left) | _names(right)
        case ast.Call(ast.Name("floor"), [inner]):
            return _names(inner)
    raise ValueError("it is no arithmetic")


def _value(node: ast.expr, sizes: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name(name):
            return sizes[name]
        case ast.BinOp(left, sign, right):
            return _OPERATORS[type(sign)](_value(left, sizes), _value(right, sizes))
        case ast.Call(_, [inner]):
            return _value(inner, sizes)
    return ast.literal_eval(node)
