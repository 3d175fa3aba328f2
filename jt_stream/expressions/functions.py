"""Activations and other composite functions, written in terms of the primitive operations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from .tree import Expr, Operand, call, channel, number, of_map, reduced, rewritten, where


def maximum(a: Operand, b: Operand, ties: str = "second") -> Expr:
    """Return the larger operand. `ties` gives a tie's gradient to "first", "second" or "share"."""
    return call("maximum", a, b, value=ties)


def minimum(a: Operand, b: Operand, ties: str = "second") -> Expr:
    return call("minimum", a, b, value=ties)


def clamped(x: Expr, low: float, high: float) -> Expr:
    """Clamp `x` to [low, high]. No gradient passes where `x` equals a bound."""
    x = maximum(x, number(low)) if low > -math.inf else x
    return minimum(x, number(high)) if high < math.inf else x


def stopped(x: Expr) -> Expr:
    """Return `x` with its gradient stopped."""
    return call("stop_grad", x)


def is_true(x: Expr) -> Expr:
    return call("not_equal", x, 0)


def mean(x: Expr, channels: int) -> Expr:
    return reduced("sum", x, channels) * number(1 / channels)


def argmax(x: Expr, channels: int) -> Expr:
    """Return the index of the first channel that holds the maximum."""
    others = where(x < reduced("max", x, channels), -math.inf, -channel(channels))
    return 0 - reduced("max", others, channels)


def dropout(channels: int, share: float) -> Expr:
    """Return input map 0 with `share` of its elements dropped, and the rest scaled up.

    The mask is a hash of the element's position and of two uniform numbers in constant 0.
    """
    gain = number(1 / (1 - share) if share < 1 else 0)
    return of_map(0, channels) * Expr("kept", (), (0, share), channels) * gain


def _gelu(node: Expr) -> Expr:
    """Expand GELU. The node's `value` is sqrt(2) and 1 / sqrt(pi), as its framework rounds them."""
    (x,), (root, slope) = node.args, node.value
    return x * call("normal", x * number(1 / root), value=slope)


def _hard_swish(node: Expr) -> Expr:
    (x,) = node.args
    return where(x <= -3, 0, where(x >= 3, x, x * (x + 3) * (1 / 6)))


def _layer_norm(node: Expr) -> Expr:
    x, eps = node.args
    centred = x - mean(x, x.channels)
    inverse = 1 / call("sqrt", mean(centred * centred, x.channels) + eps)
    return call("standardised", x, centred * inverse, inverse)


#: The composite functions. Each definition takes the node, whose operands are `node.args`.
_DEFINITIONS: dict[str, Callable[[Expr], Expr]] = {
    "gelu": _gelu,
    "silu": lambda node: node.args[0] * call("sigmoid", node.args[0]),
    "hard_swish": _hard_swish,
    "leaky_relu": lambda node: where(node.args[0] > 0, node.args[0], node.args[0] * node.args[1]),
    "layer_norm": _layer_norm,
}


@functools.lru_cache(4096)
def expanded(root: Expr) -> Expr:
    """Return the tree with each composite function replaced by its definition."""
    return rewritten(root, lambda n: _DEFINITIONS[n.op](n) if n.op in _DEFINITIONS else n)
