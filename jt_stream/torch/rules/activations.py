"""Rules for activations and dropout. At each kink, the gradient is the one that PyTorch gives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ...expressions.functions import minimum
from ...expressions.tree import Expr, call, number, where
from ...ops.function import float32_value
from ...stream.trace.rules.elementwise import on_planes, suits_kernels
from ...stream.trace.rules.pixels import dropped
from ..registry import Call, as_tensor, is_map, rewrite, rule, var
from .elementwise import absolute, formula, log1p, per_pixel


def log_sigmoid(x: Expr) -> Expr:
    return minimum(x, 0, "share") - log1p(call("exp", -absolute(x)))


def _softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    is_linear = x * beta > threshold
    return where(is_linear, x, log1p(call("exp", where(is_linear, 0, x * beta))) / beta)


def _elu(x: Expr, alpha: Expr, scale: Any = 1, input_scale: Any = 1) -> Expr:
    below = (call("exp", where(x > 0, 0, x) * input_scale) - 1) * alpha
    return where(x > 0, x, below) * scale


def _hard_sigmoid(x: Expr) -> Expr:
    """PyTorch has this function's slope in float32, whatever the dtype."""
    line = call("straight_through", x * float32_value(1 / 6), (x + 3) * (1 / 6))
    return where(x <= -3, 0, where(x >= 3, 1, line))


#: A key is one or more of ATen's names. A formula gets each argument as an expression, or None.
_FORMULAS: dict[str, Callable[..., Expr]] = {
    "silu": lambda x: call("silu", x),
    "hardswish": lambda x: call("hard_swish", x),
    "hardsigmoid": _hard_sigmoid,
    "leaky_relu _prelu_kernel": lambda x, slope: call("leaky_relu", x, slope),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "mish": lambda x: x * call("tanh", _softplus(x, number(1), number(40))),
    "log_sigmoid": log_sigmoid,
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "hardshrink": lambda x, width: where(absolute(x) <= width, 0, x),
    "softshrink": lambda x, width: where(x > width, x - width, where(x < -width, x + width, 0)),
}
for _names, _build in _FORMULAS.items():
    formula(_names)(_build)


@rule("relu hardtanh")
def _clamp(result: Call, x: torch.Tensor, low: float = 0.0, high: float = math.inf) -> Any:
    """Record a clamp with no gradient at its bounds, which the kernel before it can apply."""
    if suits_kernels(var(x)):
        return on_planes(var(x), lambda same: same, (float(low), float(high)))
    return x.clamp(int(low), None if high == math.inf else int(high))


@rule("gelu")
def _gelu(result: Call, x: torch.Tensor, approximate: str = "none") -> Any:
    def exact(x: Expr) -> Expr:
        return call("gelu", x, value=(math.sqrt(2), 1 / math.sqrt(math.pi)))

    def by_tanh(x: Expr) -> Expr:
        return 0.5 * x * (1 + call("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    return per_pixel(result, exact if approximate == "none" else by_tanh, x)


@rule("glu")
def _glu(_: Call, x: torch.Tensor, dim: int) -> Any:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


@rewrite("dropout")
def _dropout(_: Any, x: torch.Tensor, share: float, is_training: bool) -> Any:
    """Drop elements of a map by a hash of their place, seeded from PyTorch's generator."""
    if not (is_training and share and is_map(x)):
        return NotImplemented
    draw = var(torch.rand(2, dtype=torch.float32))
    return as_tensor(dropped(var(x), share, draw), x.dtype, x)


@rewrite("dropout_")
def _dropout_in_place(_: Any, x: torch.Tensor, share: float, is_training: bool) -> Any:
    if not (is_training and share and is_map(x)):
        return NotImplemented
    return x.copy_(torch.dropout(x, share, True))
