"""Streaming rules for norms: on running statistics, on the image's own, and over channels."""

from __future__ import annotations

from typing import Any

import jittor as jt
from jittor import nn

from ....expressions.tree import call, number, of_constant, of_map
from ....kernels.calls.launch import on_gpu
from ....kernels.statistics.norms import Grouping, follow
from ....ops.function import cast, derived, float32_value
from ....ops.normalise import Coefficients
from ...ir import ops
from .. import views
from ..dispatch import rule
from ..planes import FLOATS, on_channels, planes, pointwise
from ..proxy import Proxy, is_map
from ..record import Invocation, constant, parts_of, record_reducer, record_summary, summary
from ..recording import UNKNOWN_REMEDY, Value, recording, refuse
from .convolutions import affine


def normalise(
    x: Value, grouping: Grouping, weight: Any, bias: Any, eps: float
) -> tuple[Value, Value]:
    """Return a normalised map and its moments. `weight` and `bias` are numbers or per channel."""
    planes, dtype = x.shape[:2], x.dtype
    if planes[1] % grouping.groups:
        refuse(f"cannot split {planes[1]} channels into {grouping.groups} groups.")
    parameters = []
    for part in (weight, bias):
        if not isinstance(part, jt.Var):
            part = jt.full(planes[1:], part).stop_grad()
        if is_map(part):
            refuse(f"takes its scale or shift from a map. {UNKNOWN_REMEDY}")
        if part.numel() != planes[1]:
            refuse(f"normalises {part.numel()} channels, but its input has {planes[1]}.")
        parameters.append(constant(part))
    moments = record_reducer(ops.Moments(), [x], (2, *planes), "float64").value
    coefficients = Invocation(
        lambda _, given: Coefficients(grouping, eps, dtype)(*given),
        f"norm_coefficients(<constant 0>, <constant 1>, <constant 2>, groups={grouping.groups})",
        (moments, *parameters),
    )
    scale, shift, centre = parts_of(summary(coefficients), [(planes, dtype)] * 3)
    constants = scale.value, shift.value, centre.stop_grad().value
    gain, level, middle = (of_constant(position, planes[1]) for position in range(3))
    op = ops.Pointwise((of_map(0, planes[1]) - middle) * gain + level)
    return pointwise(op, [x], constants), moments


@rule(nn.BatchNorm.execute, summaries=True)
def _batch_norm(execute: Any, layer: nn.BatchNorm, x: Proxy) -> Any:
    if not is_map(x):
        result = record_summary(execute, layer, x)
        recording().effects.append(result.value)
        return result
    if 1 in x.layout.dims:
        return execute(layer, x)
    if x.shape[1] != layer.running_mean.shape[0]:
        refuse(
            f"normalises {layer.running_mean.shape[0]} channels, but its input has {x.shape[1]}."
        )
    record = _on_batch_statistics if layer.is_train else _on_running_statistics
    return on_channels(views.settled(x), 1, lambda value: record(layer, value))


def _on_batch_statistics(layer: nn.BatchNorm, x: Value) -> Value:
    grouping = Grouping(x.shape[1], across_samples=True)
    result, moments = normalise(x, grouping, layer.weight, layer.bias, float32_value(layer.eps))

    def move_running_statistics(_: Any, given: Any) -> None:
        held = layer.running_mean, layer.running_var
        moved = follow(given[0].detach(), held[0], cast(held[1], held[0].dtype), layer.momentum)
        jt.sync([own.stop_grad() for own in moved], False, False)
        for running, new in zip(held, moved, strict=True):
            running.update(cast(new, running.dtype))

    moving = Invocation(
        move_running_statistics, "move_running_statistics(<constant 0>)", (moments,)
    )
    recording().effects.append(summary(moving).value)
    return result


def _on_running_statistics(layer: nn.BatchNorm, x: Value) -> Value:
    variance = layer.running_var + layer.eps
    deviation = jt.sqrt(variance)
    if on_gpu() and variance.dtype == "float64":  # Jittor's root is float32 there; refine it
        deviation = (deviation + variance / deviation) * 0.5
    scale = layer.weight / deviation
    shift = layer.bias - layer.running_mean * scale
    sources = layer.weight, layer.running_var, layer.running_mean
    path = layer.running_mean.name().removesuffix("running_mean")
    scale = derived(scale, *sources).name(f"{path}scale")
    return affine(x, scale, derived(shift, layer.bias, *sources).name(f"{path}shift"))


def _in_groups(x: Proxy, groups: int, weight: Any, bias: Any, eps: float) -> Proxy | None:
    """Record a group norm on our kernels, or return None unless x is (N, C, *pixels) of floats."""
    x = views.settled(x)
    if x.value.dtype not in FLOATS or not views.is_channels_first(x):
        return None
    value = planes(x, x.layout.shape[:2])
    return Proxy(normalise(value, Grouping(groups), weight, bias, float32_value(eps))[0], x.layout)


@rule(nn.group_norm)
def _group_norm(
    function: Any, x: Proxy, num_groups: int, weight: Any = 1, bias: Any = 0, eps: float = 1e-5
) -> Any:
    result = _in_groups(x, num_groups, weight, bias, eps)
    return function(x, num_groups, weight, bias, eps) if result is None else result


@rule(nn.GroupNorm.execute, nn.InstanceNorm.execute)
def _group_norm_layer(execute: Any, layer: Any, x: Proxy) -> Any:
    groups = getattr(layer, "num_groups", x.shape[1])
    result = _in_groups(x, groups, layer.weight, layer.bias, layer.eps)
    return execute(layer, x) if result is None else result


@rule(nn.instance_norm)
def _instance_norm(
    function: Any,
    x: Proxy,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = 1,
    bias: Any = 0,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    result = _in_groups(x, x.shape[1], weight, bias, eps)
    return function(x, None, None, weight, bias, momentum, eps) if result is None else result


def _over_channels(x: Proxy, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    """Record a LayerNorm over a last, non-spatial dimension on our kernel, or return None."""
    if x.value.dtype not in FLOATS or x.ndim - 1 in x.layout.dims or tuple(shape) != (x.shape[-1],):
        return None
    op = ops.Pointwise(call("layer_norm", of_map(0, x.shape[-1]), number(float32_value(eps))))
    result: Any = on_channels(x, x.ndim - 1, lambda value: pointwise(op, [value]))
    if isinstance(weight, jt.Var) or weight != 1:
        result = result * weight
    return result + bias if isinstance(bias, jt.Var) or bias != 0 else result


@rule(nn.layer_norm)
def _layer_norm(
    function: Any,
    x: Proxy,
    normalized_shape: Any,
    weight: Any = 1,
    bias: Any = 0,
    eps: float = 1e-5,
    elementwise_affine: bool = True,
) -> Any:
    result = _over_channels(x, normalized_shape, weight, bias, eps)
    return function(x, normalized_shape, weight, bias, eps) if result is None else result


@rule(nn.LayerNorm.execute)
def _layer_norm_layer(execute: Any, layer: nn.LayerNorm, x: Proxy) -> Any:
    result = _over_channels(x, layer.normalized_shape, layer.weight, layer.bias, layer.eps)
    return execute(layer, x) if result is None else result
