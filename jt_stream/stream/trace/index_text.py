"""Evaluates the index expressions of `reindex`, which are C++, on NumPy arrays."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..ir.tables import Array

#: The most indices that an expression may give.
MAX_VALUES = 2**25


class Unreadable(Exception):
    """An expression is more than integer arithmetic, or gives too many indices."""


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b  # towards zero


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: np.fmod,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def parse(text: str, lengths: Mapping[str, int]) -> ast.expr:
    """Parse a C++ index expression as Python. `lengths` gives names such as xshape0 a value."""
    text = re.sub(r"[xy]shape\d+", lambda found: str(lengths.get(found[0], found[0])), text)
    try:  # `a ? b : c` is parsed as `a if b else c`, and `evaluate` reads it the C++ way
        return ast.parse(text.replace("?", " if ").replace(":", " else ").strip(), mode="eval").body
    except SyntaxError:
        raise Unreadable from None


def _split(node: ast.AST) -> tuple[str, int] | None:
    """Return the counter and the divisor of a node such as `i2 / 3` or `i2 % 3`."""
    match node:
        case ast.BinOp(ast.Name(id=name), ast.Div() | ast.Mod(), ast.Constant(value=int(divisor))):
            return name, divisor
    return None


def digits_of(trees: Sequence[ast.expr], shape: Sequence[int]) -> list[int]:
    """Split each dimension into an outer and an inner length, by the divisor of its counter."""
    splits = {found for tree in trees for node in ast.walk(tree) if (found := _split(node))}
    digits: list[int] = []
    for dim, length in enumerate(shape):
        own = (n for name, n in splits if name == f"i{dim}" and n > 0 and length % n == 0)
        digits += length // (inner := max(own, default=1)), inner
    return digits


def evaluate(tree: ast.expr, digits: Sequence[int]) -> Array:
    """Return an expression's indices, with one axis per digit, 1 long where it is not used."""

    def digit(number: int) -> Array:
        return np.arange(digits[number]).reshape(
            [-1 if i == number else 1 for i in range(len(digits))]
        )

    def combine(function: Callable[..., Any], *operands: Array) -> Array:
        if math.prod(np.broadcast_shapes(*(own.shape for own in operands))) > MAX_VALUES:
            raise Unreadable
        return np.asarray(function(*operands), np.int64)

    def value(node: ast.expr) -> Array:
        dims = {f"i{dim}": 2 * dim for dim in range(len(digits) // 2)}
        if (found := _split(node)) and found[0] in dims and digits[dims[found[0]] + 1] == found[1]:
            return digit(dims[found[0]] + isinstance(node.op, ast.Mod))  # type: ignore[attr-defined]
        match node:
            case ast.Constant(value=int(number)):
                return np.full([1] * len(digits), number)
            case ast.Name(id=name) if name in dims:
                at = dims[name]
                return combine(operator.add, digit(at) * digits[at + 1], digit(at + 1))
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                return combine(_OPERATORS[type(op)], value(a), value(b))
            case ast.UnaryOp(sign, a) if type(sign) in _OPERATORS:
                return combine(_OPERATORS[type(sign)], value(a))
            case ast.IfExp(then, condition, otherwise):
                return combine(np.where, value(condition), value(then), value(otherwise))
        raise Unreadable

    return value(tree)
