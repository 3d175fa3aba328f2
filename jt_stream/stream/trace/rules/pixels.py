"""Streaming rules for layers that treat each pixel alone: activations, Linear and dropout."""

from __future__ import annotations

from typing import Any

import jittor as jt
import numpy as np
from jittor import nn
from jittor.other import code_softmax

from ....intercept.interceptor import primitives
from ....ops.activations import hard_swish
from ....ops.arguments import Geometry
from ....ops.function import derived, from_numpy
from ...ir import ops
from ..proxy import Proxy, is_map, is_proxy
from ..record import (
    constant,
    record_node,
    record_pointwise,
    rule,
)
from ..recording import GLOBAL_MEND, refuse
from .layers import POINT, record_convolution
from .layout import Packing, on_planes, planar


def _activation_rule(kind: str, *functions: Any) -> None:
    @rule(*functions)
    def _activate(function: Any, *args: Any) -> Any:
        x = args[-1]  # a layer comes before it
        if planar(x) is None:
            return record_pointwise(function, *args)
        return on_planes(x, lambda y: record_node(ops.Activation(kind), [y]))


_activation_rule("gelu", nn.gelu, nn.GELU.execute)
_activation_rule("silu", nn.silu, nn.SiLU.execute)
_activation_rule("sigmoid", *primitives("sigmoid"))
_activation_rule("tanh", *primitives("tanh"))
_activation_rule("hard_swish", hard_swish)


@rule(nn.matmul_transpose, nn.matmul)
def _matmul(function: Any, a: Any, b: Any) -> Any:
    if is_map(b) or not is_map(a) or b.ndim != 2 or a.ndim - 1 in a.value.spatial:
        refuse(
            "multiplies matrices across pixels. A Linear layer streams when it acts on the "
            f"channels, after permute(0, 2, 3, 1). Otherwise: {GLOBAL_MEND}"
        )
    if planar(a) is None or is_proxy(b) or b.dtype != a.dtype:
        return record_pointwise(function, a, b)
    rows = b if function.__name__ == "matmul_transpose" else b.transpose()
    weight = derived(rows.reshape([*rows.shape, 1, 1]), b).name(b.name())
    shape = Geometry(POINT, a.value.size)
    return on_planes(a, lambda y: record_convolution(y, weight, None, 1, shape))


@rule(code_softmax.can_softmax_v1, summaries=True)
def _no_inline_softmax(*_: Any) -> bool:
    """On a GPU, Jittor would take a `jt.Function` for the last axis."""
    return False


@rule(nn.Dropout.execute)
def _dropout(_: Any, layer: nn.Dropout, x: Proxy) -> Any:
    if not _drops(layer):
        return Proxy(x.value)  # as in Jittor, `+=` on it leaves x alone
    op, draw = ops.Dropout(float(layer.p)), [constant(jt.random([2]).stop_grad(), "random")]
    if planar(x) is not None:
        return on_planes(x, lambda y: record_node(op, [y], draw))
    packing = Packing.of(x.value)
    return record_pointwise(packing.unpack, record_node(op, [packing.pack(x, "float32")], draw))


@rule(nn.Dropout2d.execute, nn.DropPath.execute)
def _drop_planes(execute: Any, layer: Any, x: Any) -> Any:
    """The layer itself decides, on one pixel, and so draws the numbers that it would have drawn."""
    if not _drops(layer):
        return x
    per_sample = isinstance(layer, nn.DropPath)
    if 0 in x.value.spatial or not (per_sample or x.value.spatial == (x.ndim - 2, x.ndim - 1)):
        refuse("drops whole rows or columns of this map. Permute it back to NCHW first.")
    shape = [x.shape[0], *[1] * (x.ndim - 1)] if per_sample else [*list(x.shape)[:-2], 1, 1]
    kept = (execute(layer, jt.ones(shape)) != 0).cast(x.dtype)
    gain = np.full((1, 1), 1 / (1 - layer.p) if layer.p < 1 else 0)
    return x * (kept * from_numpy(gain, str(x.dtype))).stop_grad()


def chance_layers(module: jt.Module) -> list[Any]:
    """Those that drop something at random when called."""
    kinds = nn.Dropout | nn.Dropout2d | nn.DropPath
    return [layer for layer in module.modules() if isinstance(layer, kinds) and _drops(layer)]


def _drops(layer: Any) -> bool:
    return bool(layer.is_train and layer.p > 0)
