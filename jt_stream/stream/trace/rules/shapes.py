"""Streaming rules for reshaping, permuting, broadcasting and padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jittor as jt
import numpy as np
from jittor import nn

from ....intercept.interceptor import primitives
from ...ir import ops
from .. import views
from ..dispatch import rule
from ..factors import Factors, Place
from ..origins import in_shape
from ..planes import assembled, kernel_value, moved, planes, view
from ..pointwise import align, as_map
from ..proxy import Proxy, is_map
from ..recording import GLOBAL_REMEDY, recording, refuse
from ..spread import broadcast, on_summaries, spread_to


@rule(*primitives("clone", "copy"))
def _clone(_: Any, x: Proxy) -> Proxy:
    return view(x, x.layout, x.order)


@rule(*primitives("reshape"))
def _reshape(_: Any, x: Proxy, shape: Sequence[int]) -> Proxy:
    old, shape = x.layout.shape, [int(length) for length in shape]
    known = math.prod(length for length in shape if length != -1)
    new = [math.prod(old) // max(known, 1) if length == -1 else length for length in shape] or [1]
    if math.prod(new) != math.prod(old):
        refuse(f"reshapes {old} to {tuple(shape)}, which has another number of elements.")
    return views.reshape(x, new)


@rule(*primitives("transpose", "fuse_transpose"))
def _transpose(_: Any, x: Proxy, axes: Sequence[int] = ()) -> Proxy:
    dims = [axis % x.ndim for axis in axes] or list(range(x.ndim))[::-1]
    if sorted(dims) != list(range(x.ndim)):
        refuse(f"permutes a map of shape {x.layout.shape} by {tuple(axes)}. Name each axis once.")
    return views.permute(x, dims)


@rule(*primitives("broadcast", "broadcast_var"))
def _broadcast(_: Any, x: Any, shape: Any = None, dims: Sequence[int] = (), y: Any = None) -> Proxy:
    like = y if shape is None else shape
    own, whole = broadcast(x, tuple(like.shape if isinstance(like, jt.Var) else like), dims)
    x = views.reshape(x, own) if is_map(x) else in_shape(x, own)
    if not is_map(x):
        return spread_to(x, views.lifted(like, len(whole)).layout.with_lead(whole))
    is_thin = len(x.layout.places) < recording().spatial_ndim
    if is_thin and is_map(like):
        x = as_map(x, align([x, like])[1])
    elif is_thin and max(np.divide(whole, own)[2:], default=1) > views.MAX_BLOCK:
        return assembled(x).broadcast(whole)  # its pixels are what is repeated
    return views.expand(x, whole)


@rule(jt.repeat, summaries=True)
def _repeat(function: Any, x: Any, *times: Any) -> Any:
    counts = list(times[0]) if len(times) == 1 and hasattr(times[0], "__len__") else list(times)
    if x.ndim == len(counts):
        if all(1 in pair for pair in zip(x.shape, counts, strict=True)):
            return x.broadcast([n * k for n, k in zip(x.shape, counts, strict=True)])
        if not is_map(x):
            return on_summaries(function, x, *times)
    return function(x, *times)


@rule(jt.roll)
def _roll(function: Any, x: Proxy, shifts: Any, dims: Any = None) -> Any:
    steps = (shifts,) if isinstance(shifts, int) else tuple(shifts)
    axes = range(len(steps)) if dims is None else (dims,) if isinstance(dims, int) else dims
    axes = [axis % x.ndim for axis in axes]
    rolled = {a: step for a, step in zip(axes, steps, strict=True) if step % x.shape[a]}
    for place in x.layout.places:
        if place.dim in rolled:
            x = _shifted(x, place, rolled.pop(place.dim))
    return function(x, tuple(rolled.values()), tuple(rolled)) if rolled else x.clone()


def _shifted(x: Proxy, place: Place, step: int) -> Proxy:
    """Record a roll that wraps only padding around as a shift, and refuse any other."""
    root, step = x.value.root, step % place.size
    if isinstance(op := root.op, ops.ConstantPad) and x.layout.is_apart(place.dim):
        before = op.pad[place.axis]
        after = place.size - before - root.inputs[0].size[place.axis]
        if step <= after or (step := step - place.size) >= -before:
            pad = tuple(step * (axis == place.axis) for axis in range(len(op.pad)))
            return Proxy(kernel_value(ops.ConstantPad(pad, op.fill), [x.value]), x.layout, x.order)
    refuse(
        "calls roll on the rows or columns, as shifted windows do, which joins opposite edges "
        f"of the image. Pad and crop to shift. Otherwise: {GLOBAL_REMEDY}"
    )


@rule(nn.pad)
def _pad(
    function: Any, x: Proxy, padding: Sequence[int], mode: str = "constant", value: float = 0
) -> Any:
    if len(padding) % 2 or len(padding) > 2 * x.ndim:
        refuse(f"pads a map of shape {x.layout.shape} by {tuple(padding)}. Give two sides an axis.")
    x, sides = views.settled(x), [int(n) for n in padding] + [0] * (2 * x.ndim - len(padding))
    dims = {p.axis: p.dim for p in x.layout.places if x.layout.is_apart(p.dim)}
    if is_planar := views.is_planar(x):
        dims = {dim - 2: dim for dim in range(2, x.ndim)}  # also where they are 1 long
    spatial = [[0, 0] for _ in x.value.size]
    for axis, dim in dims.items():
        at = 2 * (x.ndim - 1 - dim)
        spatial[axis], sides[at : at + 2] = sides[at : at + 2], [0, 0]
    x = function(x, sides, mode, value) if any(sides) else x.clone()
    if not any(map(any, spatial)):
        return x
    size = [n + sum(pair) for n, pair in zip(x.value.size, spatial, strict=True)]
    result = moved(_padding(x.value.size, spatial, mode, value), planes(x), size)
    layout = Factors.planar([*x.layout.shape[:2], *size]) if is_planar else None
    return Proxy(result, layout or views.resized(x.layout, size))


def _padding(size: ops.Sizes, sides: Sequence[Sequence[int]], mode: str, value: float) -> ops.Op:
    if mode not in ("constant", "reflect", "replicate"):
        refuse(f"pads in {mode} mode, which is not local. Use constant, reflect or replicate.")
    given, before = tuple(n for pair in sides[::-1] for n in pair), tuple(a for a, _ in sides)
    told = f"a {' x '.join(map(str, size))} map by {given}"
    if any(n + sum(pair) < 1 for n, pair in zip(size, sides, strict=True)):
        refuse(f"pads {told}, which leaves nothing of it.")
    if mode == "constant":
        return ops.ConstantPad(before, float(value))
    if mode == "reflect" and any(max(pair) >= n for n, pair in zip(size, sides, strict=True)):
        refuse(f"reflects {told}, which is more than it has. Use a larger image or less padding.")
    return ops.BorderPad(before, size, mode == "reflect")


def _pad_layer_rule(layer_class: type, mode: str) -> None:
    @rule(vars(layer_class)["execute"])
    def _pad_layer(_: Any, layer: Any, x: Proxy) -> Any:
        sides = layer.pl, layer.pr, layer.pt, layer.pb
        return nn.pad(x, sides, mode, getattr(layer, "value", 0))


_pad_layer_rule(nn.ZeroPad2d, "constant")
_pad_layer_rule(nn.ConstantPad2d, "constant")
_pad_layer_rule(nn.ReflectionPad2d, "reflect")
_pad_layer_rule(nn.ReplicationPad2d, "replicate")
