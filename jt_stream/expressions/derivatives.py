"""Reverse-mode differentiation: the gradients of an expression, as further expressions."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from .functions import expanded, mean
from .tree import REDUCTIONS, Expr, Operand, call, nodes_of, number, reduced, where

#: The derivative of each function of one argument, from its argument `x` and its result `y`.
_SLOPES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "exp": lambda x, y: y,
    "log": lambda x, y: 1 / x,
    "sqrt": lambda x, y: 0.5 / y,
    "sigmoid": lambda x, y: y * (1 - y),
    "tanh": lambda x, y: 1 - y * y,
    "sin": lambda x, y: call("cos", x),
    "cos": lambda x, y: -call("sin", x),
    "tan": lambda x, y: 1 + y * y,
    "sinh": lambda x, y: call("cosh", x),
    "cosh": lambda x, y: call("sinh", x),
    "asin": lambda x, y: 1 / call("sqrt", 1 - x * x),
    "acos": lambda x, y: -1 / call("sqrt", 1 - x * x),
    "atan": lambda x, y: 1 / (1 + x * x),
    "asinh": lambda x, y: 1 / call("sqrt", x * x + 1),
    "acosh": lambda x, y: 1 / call("sqrt", x * x - 1),
    "atanh": lambda x, y: 1 / (1 - x * x),
    # For erf, normal and abs, the node's `value` is the slope at 0. `normal(x)` is `erfc(-x) / 2`.
    "erf": lambda x, y: call("exp", -x * x) * number(y.value),
    "normal": lambda x, y: call("exp", -x * x) * number(y.value),
    "abs": lambda x, y: where(x > 0, 1, where(x < 0, -1, y.value)),
}
SMOOTH = tuple(_SLOPES)


class Gradients(NamedTuple):
    """The gradients of an expression's maps and constants, keyed by their input positions."""

    maps: dict[int, Expr]
    #: A constant's gradient is a sum over all pixels of these (term, number of channels) pairs.
    constants: dict[int, tuple[tuple[Expr, int], ...]]


def _extremum_grads(node: Expr, grad: Expr) -> tuple[Expr, Expr]:
    """Return the gradients of the two operands of a maximum or a minimum."""
    a, b = node.args if node.op == "maximum" else node.args[::-1]
    if node.value == "share":
        first = where(a > b, grad, where(a < b, 0, grad * 0.5))
        return first, grad - first
    wins = a >= b if node.value == "first" else a > b
    return where(wins, grad, 0), where(wins, 0, grad)


def _argument_grads(node: Expr, grad: Expr) -> tuple[Operand | None, ...]:
    """Return the gradient of each argument of a node. A missing entry or None means no gradient."""
    x, y, *_ = *node.args, node
    match node.op:
        case "add":
            return grad, grad
        case "subtract":
            return grad, -grad
        case "negative":
            return (-grad,)
        case "multiply":
            return grad * y, grad * x
        case "divide":
            return grad / y, -(grad / y) * node
        case "fmod":
            return grad, -grad * call("round", (x - node) / y)
        case "pow":
            return grad * y * call("pow", x, y - 1), grad * node * call("log", x)
        case "maximum" | "minimum":
            return _extremum_grads(node, grad)
        case "where":
            return None, where(x, grad, 0), where(x, 0, grad)
        case "sum" | "straight_through":  # straight_through(x, y) has y's value and x's gradient
            return (grad,)
        case "max":
            return (where(call("equal", x, node), grad, 0),)
        case "standardised":  # x, the result, and the inverse deviation
            centred = grad - mean(grad, x.channels) - y * mean(grad * y, x.channels)
            return (centred * node.args[2],)
    return (grad * _SLOPES[node.op](x, node),) if node.op in _SLOPES else ()


@functools.lru_cache(4096)
def gradients(root: Expr, upstream: Expr) -> Gradients:
    """Return the gradients of a tree's inputs, given the `upstream` gradient of its value."""
    root, found = expanded(root), Gradients({}, {})
    # Each node's gradient terms, keyed by their channel count: a broadcast node sums over channels.
    terms: dict[Expr, dict[int, list[Expr]]] = defaultdict(lambda: defaultdict(list))
    terms[root][root.channels].append(upstream)
    for node in reversed(nodes_of([root])):
        sums = [(functools.reduce(operator.add, own), n) for n, own in terms.pop(node, {}).items()]
        if not sums:
            continue
        if node.op == "constant":
            found.constants[node.value] = tuple(sums)
            continue
        narrowed = (reduced("sum", term, n // node.channels) for term, n in sums)
        grad = functools.reduce(operator.add, narrowed)
        if node.op == "map":
            found.maps[node.value] = grad
        elif node.args:
            channels = node.value if node.op in REDUCTIONS else node.channels
            for arg, term in zip(node.args, _argument_grads(node, grad), strict=False):
                if isinstance(term, Expr):
                    terms[arg][channels].append(term)
    return found
