"""The gradients of an expression's maps and constants, as further expressions."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from .functions import expanded, mean
from .tree import REDUCTIONS, Expr, Operand, call, nodes_of, number, reduced, where

#: Each takes a function's argument and its result, and gives its slope there.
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
    # The attribute of these two is their slope at 0. `normal(x)` is `erfc(-x) / 2`.
    "erf": lambda x, y: call("exp", -x * x) * number(y.value),
    "normal": lambda x, y: call("exp", -x * x) * number(y.value),
    # Its attribute is its slope at 0.
    "abs": lambda x, y: where(x > 0, 1, where(x < 0, -1, y.value)),
}
SMOOTH = tuple(_SLOPES)


class Gradients(NamedTuple):
    """Gradients by the position of each map or constant that has one."""

    maps: dict[int, Expr]
    #: Terms to be summed over all pixels, each with the channels that it is summed in.
    constants: dict[int, tuple[tuple[Expr, int], ...]]


def _chosen(node: Expr, grad: Expr) -> tuple[Expr, Expr]:
    """The gradients of the two operands of a maximum or a minimum."""
    a, b = node.args if node.op == "maximum" else node.args[::-1]
    if node.value == "share":
        first = where(a > b, grad, where(a < b, 0, grad * 0.5))
        return first, grad - first
    wins = a >= b if node.value == "first" else a > b
    return where(wins, grad, 0), where(wins, 0, grad)


def _passed_on(node: Expr, grad: Expr) -> tuple[Operand | None, ...]:
    """What each argument of a node gets of its gradient. Those left off get none."""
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
        case "pow":
            return grad * y * call("pow", x, y - 1), grad * node * call("log", x)
        case "maximum" | "minimum":
            return _chosen(node, grad)
        case "where":
            return None, where(x, grad, 0), where(x, 0, grad)
        case "sum" | "straight_through":  # the latter has its second argument's value
            return (grad,)
        case "max":
            return (where(call("equal", x, node), grad, 0),)
        case "standardised":  # x, the result, and the inverse deviation
            centred = grad - mean(grad, x.channels) - y * mean(grad * y, x.channels)
            return (centred * node.args[2],)
    return (grad * _SLOPES[node.op](x, node),) if node.op in _SLOPES else ()


@functools.lru_cache(4096)
def gradients(root: Expr, upstream: Expr) -> Gradients:
    """The gradients that follow from the `upstream` gradient of a tree's value."""
    root, found = expanded(root), Gradients({}, {})
    # By the channels of the node that passed them on, which a narrower node must sum over.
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
            for arg, term in zip(node.args, _passed_on(node, grad), strict=False):
                if isinstance(term, Expr):
                    terms[arg][channels].append(term)
    return found
