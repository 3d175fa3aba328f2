"""Rules for convolutions, Linear and norms, whose per-sample gradients come from our kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jittor as jt
from jittor import nn

from ..kernels.calls.launch import on_gpu
from ..kernels.calls.operands import View, Window
from ..kernels.movement.copy import narrow
from ..kernels.statistics import group_norm
from ..ops import convolution, max_pool
from ..ops.arguments import Geometry, Size, check_var, geometry
from ..ops.function import FirstOrder, Grads, cast, float32_value
from ..ops.weight_grad import conv_weight_grad
from .tracked import NoRule, Tracked, is_tracked, plain, refuse, rule


class _LayerParameters:
    """The parameters of one call of a layer, and where their per-sample gradients go.

    A plain parameter's gradient goes straight to the accumulator. That of a value computed from
    parameters, such as a normalised weight, flows back through its per-sample copies.
    """

    def __init__(self, x: jt.Var, *parameters: Any) -> None:
        self._parameters = parameters
        tracked = list(filter(is_tracked, parameters))
        if any(x.shape[0] != p.count for p in tracked):
            raise NoRule(
                f"meets a Var of shape {tuple(x.shape)}, whose first axis is not the batch", tracked
            )

    def inputs(self) -> list[jt.Var | None]:
        """Return the extra inputs of the layer's Function, whose gradients `route` returns."""

        def one(parameter: Tracked) -> jt.Var:
            return parameter.hooks.use(*parameter.names) if parameter.hooks else parameter.copies()

        return [one(p) if is_tracked(p) else None for p in self._parameters]

    @property
    def sums(self) -> bool:
        """Whether only sums over the samples are needed, which are cheaper to compute."""
        return all(p.hooks and p.hooks.accumulator.sums for p in self._parameters if is_tracked(p))

    def route(self, grads: Sequence[jt.Var]) -> list[jt.Var | None]:
        """Accumulate the plain parameters' gradients, and return those that flow further back."""
        passed: list[jt.Var | None] = [None] * len(grads)
        for i, (parameter, grad) in enumerate(zip(self._parameters, grads, strict=True)):
            if is_tracked(parameter) and parameter.hooks:
                parameter.hooks.accumulator.add(*parameter.names, grad)
            elif is_tracked(parameter):
                passed[i] = cast(grad, parameter.dtype).reshape([-1, *parameter.shape])
        return passed


class _GradSampleHook(FirstOrder):
    """Passes a layer's output on, and computes its per-sample gradients in the backward pass."""

    def __init__(
        self, params: _LayerParameters, gradients: Callable[[jt.Var, bool], Sequence[jt.Var]]
    ) -> None:
        self.params, self.gradients = params, gradients

    def execute(self, y: jt.Var, *_: Any) -> jt.Var:
        return y

    def backward(self, upstream: Grads) -> Grads:
        with jt.no_grad():
            grads = self.gradients(upstream[0], not self.params.sums)
            return [upstream[0], *self.params.route(grads)]


def _hooked(x: Any, y: jt.Var, parameters: Sequence[Any], gradients: Any) -> jt.Var:
    """Hook a layer's output y. `gradients(x, dy, per_sample)` returns one Var per parameter."""
    if not any(map(is_tracked, parameters)):
        return y
    params, held = _LayerParameters(x, *parameters), x.detach().stop_grad()
    hook = _GradSampleHook(params, lambda dy, each: gradients(held, cast(dy, held.dtype), each))
    return hook(y, *params.inputs())


def _window_gradients(
    window: Window, groups: int, x: jt.Var, dy: jt.Var, per_sample: bool
) -> list[jt.Var]:
    compute = convolution.per_sample_filter_grad if per_sample else convolution.filter_grad
    grads = (narrow(g, str(x.dtype)) for g in compute(View.of(x), View.of(dy), window, groups))
    return [grad if per_sample else grad.unsqueeze(0) for grad in grads]


@rule(convolution.convolve)
def _convolve(
    function: Any, x: Any, weight: Any, bias: Any, groups: int, shape: Geometry
) -> jt.Var:
    if is_tracked(x):
        refuse("a convolution as its input", x)
    y = function(x, plain(weight), plain(bias), groups, shape)
    return _hooked(x, y, (weight, bias), partial(_window_gradients, shape.window, groups))


@rule(nn.conv2d)
def _conv2d(
    _: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> jt.Var:
    check_var("x", x, "N, C, H, W")
    check_var("weight", weight, "O, C / groups, KH, KW")
    convolution.require_filters(x, weight, bias, groups)
    x = cast(x, "float64") if weight.dtype == "float64" else x
    shape = geometry(x, tuple(weight.shape)[2:], stride, padding, dilation)
    return convolution.convolve(x, weight, bias, groups, shape)


@rule(nn.Conv.execute, always=True)
def _conv_layer(_: Any, layer: nn.Conv, x: jt.Var) -> Any:
    settings = layer.stride, layer.padding, layer.dilation, layer.groups
    return _conv2d(None, x, layer.weight, layer.bias, *settings)


@rule(nn.Conv1d.execute, always=True)
def _conv1d_layer(_: Any, layer: nn.Conv1d, x: jt.Var) -> Any:
    check_var("x", x, "N, C, L")
    weight = layer.weight.unsqueeze(2)
    settings = (pair[::-1] for pair in (layer.stride, layer.padding, layer.dilation))
    return _conv2d(None, x.unsqueeze(2), weight, layer.bias, *settings, layer.groups).squeeze(2)


@rule(nn.conv3d)
def _conv3d(
    function: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> jt.Var:
    def gradients(x: jt.Var, dy: jt.Var, per_sample: bool) -> list[jt.Var]:
        kernel = tuple(weight.shape)[2:]
        dw = conv_weight_grad(
            x, dy, kernel, stride, padding, dilation, groups, per_sample=per_sample
        )
        return [dw if per_sample else dw.unsqueeze(0), dy.sum([2, 3, 4])]

    y = function(x, plain(weight), plain(bias), stride, padding, dilation, groups)
    return _hooked(x, y, (weight, bias), gradients)


@rule(nn.matmul_transpose, nn.matmul)
def _matmul(function: Any, x: Any, weight: Any) -> jt.Var:
    if is_tracked(x) or weight.ndim != 2 or x.ndim < 2:
        refuse(function, x, weight)

    def gradients(x: jt.Var, dy: jt.Var, per_sample: bool) -> list[jt.Var]:
        left, right = (dy, x) if function.__name__ == "matmul_transpose" else (x, dy)
        if per_sample and x.ndim == 2:
            return [left.unsqueeze(2) * right.unsqueeze(1)]
        rows, columns = (
            v.reshape([v.shape[0], -1, v.shape[-1]]).transpose(0, 2, 1) for v in (left, right)
        )
        dw = conv_weight_grad(columns, rows, 1, per_sample=per_sample)
        return [dw if per_sample else dw.unsqueeze(0)]

    return _hooked(x, function(x, weight.value), (weight,), gradients)


@rule(nn.Pool.execute, always=True)
def _pool(execute: Any, layer: nn.Pool, x: jt.Var) -> Any:
    if layer.op != "maximum" or x.ndim != 4 or str(x.dtype) not in ("float32", "float64"):
        return execute(layer, x)
    return max_pool.pool(x, max_pool.stock_geometry(layer, x), bool(layer.return_indices))


class _GroupNorm(FirstOrder):
    def __init__(
        self, params: _LayerParameters, groups: int, eps: float, affine: Sequence[jt.Var]
    ) -> None:
        self.params, self.groups, self.eps = params, groups, eps
        self.weight, self.bias = affine

    def execute(self, x: jt.Var, *_: Any) -> jt.Var:
        self.x = x
        y, self.statistics = group_norm.forward(x, self.weight, self.bias, self.groups, self.eps)
        return y

    def backward(self, upstream: Grads) -> Grads:
        dy = cast(upstream[0], self.x.dtype)
        dx, *grads = group_norm.backward(self.x, dy, self.weight, self.statistics)
        return [dx, *self.params.route(grads)]


@rule(nn.GroupNorm.execute, nn.InstanceNorm.execute, always=True)
def _group_norm(execute: Any, layer: Any, x: jt.Var) -> Any:
    """Run a group norm on our CPU kernel. Otherwise the elementwise rules serve, more slowly."""
    channels, parts = x.shape[1], (layer.weight, layer.bias)
    groups = getattr(layer, "num_groups", channels)
    forms = {(tuple(p.shape), str(p.dtype)) if isinstance(p, jt.Var) else None for p in parts}
    suits = forms == {((channels,), str(x.dtype))} and str(x.dtype) in ("float32", "float64")
    if on_gpu() or not suits or x.ndim < 3 or channels % groups or not x.numel():
        return execute(layer, x)
    params, affine = _LayerParameters(x, *parts), list(map(plain, parts))
    return _GroupNorm(params, groups, float32_value(layer.eps), affine)(x, *params.inputs())
