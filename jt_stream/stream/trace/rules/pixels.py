"""Streaming rules for layers that treat each pixel alone: activations and dropout."""

from __future__ import annotations

import math
from typing import Any

import jittor as jt
import numpy as np
from jittor import nn
from jittor.other import code_softmax

from ....expressions.functions import dropout
from ....expressions.tree import call, number
from ....intercept.interceptor import primitives
from ....ops.activations import hard_swish
from ....ops.function import float32_value, from_numpy
from ...ir import ops
from .. import views
from ..dispatch import rule
from ..planes import floats, planes, pointwise
from ..pointwise import record_pointwise
from ..proxy import Proxy
from ..record import constant
from .elementwise import on_planes, suits_kernels


def _activation_rule(kind: str, *functions: Any, value: Any = None) -> None:
    """Record these functions of one map as the expression that is named `kind`."""

    @rule(*functions)
    def _activate(function: Any, *args: Any, **kwargs: Any) -> Any:
        x = (*args, *kwargs.values())[-1]  # in a layer's `execute`, `self` comes first
        if suits_kernels(x):
            return on_planes(x, lambda own: call(kind, own, value=value))
        return record_pointwise(function, *args, **kwargs)


#: Jittor has these two in float32, whatever the dtype.
_GELU_CONSTANTS = float32_value(math.sqrt(2)), float32_value(1 / math.sqrt(math.pi))
_activation_rule("gelu", nn.gelu, nn.GELU.execute, value=_GELU_CONSTANTS)
_activation_rule("silu", nn.silu, nn.SiLU.execute)
_activation_rule("sigmoid", *primitives("sigmoid"))
_activation_rule("tanh", *primitives("tanh"))
_activation_rule("hard_swish", hard_swish)


@rule(nn.leaky_relu)
def _leaky_relu(function: Any, x: Any, scale: Any = 0.01) -> Any:
    if suits_kernels(x) and type(scale) in (int, float):
        return on_planes(x, lambda own: call("leaky_relu", own, number(float32_value(scale))))
    return function(x, scale)


@rule(nn.LeakyReLU.execute)
def _leaky_relu_layer(_: Any, layer: Any, *args: Any) -> Any:
    return nn.leaky_relu(*args, *layer.args, **layer.kw)


@rule(code_softmax.can_softmax_v1, summaries=True)
def _no_inline_softmax(*_: Any) -> bool:
    """Keep Jittor from its GPU softmax over the last axis, a `jt.Function` that is not traced."""
    return False


@rule(nn.Dropout.execute)
def _dropout(_: Any, layer: nn.Dropout, x: Proxy) -> Any:
    if not _drops(layer):
        return x.copy_handle()  # as in Jittor, `+=` on it leaves x alone
    return dropped(x, float(layer.p), jt.random([2]).stop_grad())


def dropped(x: Proxy, share: float, draw: jt.Var) -> Proxy:
    """Record dropout whose mask follows from `draw`, two uniform numbers, alike in both passes."""
    value = floats(planes(x))
    op = ops.Pointwise(dropout(value.shape[1], share))
    return Proxy(pointwise(op, [value], [constant(draw, "random")]), x.layout)


@rule(nn.Dropout2d.execute, nn.DropPath.execute)
def _drop_planes(execute: Any, layer: Any, x: Any) -> Any:
    """Run the layer on one pixel to get its mask, so that it draws its usual random numbers."""
    if not _drops(layer):
        return x
    per_sample = isinstance(layer, nn.DropPath)
    x = views.settled(x)
    shape = [x.shape[0], *[1] * (x.ndim - 1)] if per_sample else [*list(x.shape)[:-2], 1, 1]
    kept = (execute(layer, jt.ones(shape)) != 0).cast(x.dtype)
    gain = np.full((1, 1), 1 / (1 - layer.p) if layer.p < 1 else 0)
    return x * (kept * from_numpy(gain, str(x.dtype))).stop_grad()


def chance_layers(module: jt.Module) -> list[Any]:
    """Return the layers of a module that currently drop something at random."""
    kinds = nn.Dropout | nn.Dropout2d | nn.DropPath
    return [layer for layer in module.modules() if isinstance(layer, kinds) and _drops(layer)]


def _drops(layer: Any) -> bool:
    return bool(layer.is_train and layer.p > 0)
