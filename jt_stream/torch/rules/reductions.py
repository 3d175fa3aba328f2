"""Rules for sums, means and extremes, and for what is made of them: variance, norms and softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from jittor import nn

from ...stream.ir import ops
from ...stream.trace import views
from ...stream.trace.recording import GLOBAL_REMEDY, recording, refuse
from ...stream.trace.rules.reductions import along_some_axes, over_image
from ..registry import Call, as_tensor, learns, rule, var
from .indexing import chosen

Dims = int | Sequence[int] | None
_NO_INDICES = f"uses aten.max's or aten.min's place along the rows or columns. {GLOBAL_REMEDY}"


def _dims(x: torch.Tensor, dims: Dims) -> list[int]:
    """Return the dimensions of a reduction in order. None and [] stand for all."""
    given = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(dim % x.ndim for dim in given)


def _is_spatial(x: torch.Tensor, dims: Sequence[int]) -> bool:
    return not var(x).layout.dims.isdisjoint(dims)


def _floats(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_floating_point() else x.to(getattr(torch, recording().dtype))


def _shaped(result: Call, x: torch.Tensor) -> torch.Tensor:
    return x.to(result.dtype).reshape(result.results[0].shape)


@rule("sum mean")
def _sum(result: Call, x: torch.Tensor, dims: Dims = None, *_: Any, **__: Any) -> Any:
    x, dims = x.to(result.dtype), _dims(x, dims)
    if result.op.overloadpacket is torch.ops.aten.mean:
        total = var(x).mean(dims, keepdims=True)
    elif x.is_floating_point() or _is_spatial(x, dims):
        total = var(x).sum(dims, keepdims=True)
    else:  # the kernels sum floats
        return _shaped(result, _floats(x).sum(dims))
    return _shaped(result, as_tensor(total, result.dtype, x))


def pixel_count(x: torch.Tensor, dims: Sequence[int]) -> Any:
    """Return the number of elements in a reduction, less those that a mask leaves out."""
    if recording().masked and _is_spatial(x, dims):
        return torch.ones_like(x).sum(list(dims), keepdim=True)
    return math.prod(x.shape[dim] for dim in dims)


def maximum(x: torch.Tensor, dims: Sequence[int], ties: str) -> torch.Tensor:
    """Return a maximum with its dimensions kept. Its `ties` "share", or the "first" wins."""
    if not _is_spatial(x, dims):
        peak = as_tensor(var(x.detach()).max(list(dims), keepdims=True), x.dtype)
        if not learns(x):
            return peak
        wins = (
            x == peak if ties == "share" else chosen(_argmax(x, dims[0]), dims[0], x.shape[dims[0]])
        )
        total = torch.where(wins, x, 0).sum(list(dims), keepdim=True)
        return total if ties == "first" else total / _floats(wins).sum(list(dims), keepdim=True)
    value = views.settled(var(x))
    # The spatial axis of each factor that is reduced, or -1 where it counts planes.
    factors = (own for own in value.layout.factors if own.dim in dims and own.size > 1)
    order = [-1 if own.axis is None else own.axis for own in factors]
    if learns(x) and ties == "first" and order != sorted(order):
        refuse("takes the first maximum of pixels that are not in raster order. Use amax.")
    if value.layout.dims <= set(dims) and ties == "first" and -1 in order:
        by_plane = as_tensor(over_image(ops.Max, value, (), value.layout.lead, ties), x.dtype, x)
        return by_plane.max(dims[0], keepdim=True).values
    if value.layout.dims <= set(dims):
        shape = [1 if dim in dims else n for dim, n in enumerate(x.shape)]
        return as_tensor(over_image(ops.Max, value, dims, shape, ties), x.dtype, x)
    if -1 in order:
        refuse("takes one maximum over channels and part of the image's axes. Take them in turn.")
    return as_tensor(along_some_axes("maximum", value, dims, ties), x.dtype, x)


def _argmax(x: torch.Tensor, dim: int) -> torch.Tensor:
    return as_tensor(var(x.detach()).argmax(dim, keepdims=True)[0], torch.int64)


def _sign(result: Call) -> int:
    return -1 if "min" in result.op.__name__ else 1


def _extreme(result: Call, x: torch.Tensor, dims: Sequence[int], ties: str) -> torch.Tensor:
    x = _floats(x)
    return _shaped(
        result, maximum(x, dims, ties) if _sign(result) > 0 else -maximum(-x, dims, ties)
    )


@rule("amax amin max.default min.default")
def _shared_extreme(result: Call, x: torch.Tensor, dims: Dims = None, *_: Any) -> Any:
    return _extreme(result, x, _dims(x, dims), "share")


@rule("max.dim min.dim")
def _first_extreme(result: Call, x: torch.Tensor, dim: int, keepdim: bool) -> Any:
    dims = _dims(x, dim)
    if _is_spatial(x, dims):
        return _extreme(result, x, dims, "first"), _NO_INDICES
    place = x.argmax(dim, keepdim) if _sign(result) > 0 else x.argmin(dim, keepdim)
    return _extreme(result, x, dims, "first"), place


@rule("argmax argmin")
def _place_of_extreme(result: Call, x: torch.Tensor, dim: int | None, _: bool) -> Any:
    if dim is None or _is_spatial(x, _dims(x, dim)):
        refuse(f"asks where along the rows or columns an extreme is. {GLOBAL_REMEDY}")
    return _shaped(result, _argmax(_floats(x) if _sign(result) > 0 else -_floats(x), dim % x.ndim))


@rule("any all")
def _any(result: Call, x: torch.Tensor, dims: Dims = None, *_: Any) -> Any:
    is_all = result.op.overloadpacket is torch.ops.aten.all
    count = _floats(x == 0 if is_all else x != 0).sum(_dims(x, dims))
    return _shaped(result, count == 0 if is_all else count > 0)


def _root(x: torch.Tensor, degree: float = 2) -> torch.Tensor:
    """Return a root that has no gradient at 0, as PyTorch's norms and deviations have none."""
    is_zero = x == 0
    return torch.where(is_zero, 0, torch.where(is_zero, 1, x) ** (1 / degree))


@rule("var.correction std.correction var_mean.correction std_mean.correction")
def _variance(
    result: Call, x: torch.Tensor, dims: Dims, correction: Any = None, keepdim: bool = False
) -> Any:
    dims, name = _dims(x, dims), result.op.overloadpacket.__name__
    mean = x.mean(dims, keepdim=True)
    squares = (x - mean).square().sum(dims, keepdim=True)
    variance = squares / (pixel_count(x, dims) - (1 if correction is None else correction))
    spread = _shaped(result, _root(variance) if name.startswith("std") else variance)
    return (spread, _shaped(result, mean)) if name.endswith("mean") else spread


@rule("linalg_vector_norm")
def _norm(result: Call, x: torch.Tensor, order: float, dims: Dims, *_: Any, **__: Any) -> Any:
    dims = _dims(x, dims)
    if math.isinf(order):
        return _shaped(result, x.abs().amax(dims) if order > 0 else x.abs().amin(dims))
    if order < 1:
        refuse(f"takes a norm of order {order}. Write it as a sum of powers.")
    total = (x * x if order == 2 else x.abs() ** order).sum(dims)
    return _shaped(result, total if order == 1 else _root(total, order))


@rule("logsumexp")
def _log_sum_exp(result: Call, x: torch.Tensor, dims: Dims, _: bool) -> Any:
    dims = _dims(x, dims)
    peak = x.detach().amax(dims, keepdim=True).nan_to_num(0, 0, 0)
    # What a mask leaves out may lie above the peak, and must not overflow.
    shifted = (x - peak).clamp(max=30) if recording().masked else x - peak
    return _shaped(result, shifted.exp().sum(dims, keepdim=True).log() + peak)


@rule("_softmax _log_softmax")
def _softmax(result: Call, x: torch.Tensor, dim: int, _: bool) -> Any:
    is_log, dims = result.op.overloadpacket is torch.ops.aten._log_softmax, _dims(x, dim)
    if var(x).layout.places and var(x).layout.dims <= set(dims):
        return nn.softmax(var(x), dims[0], is_log)
    shifted = x - x.detach().amax(dims, keepdim=True)
    total = shifted.exp().sum(dims, keepdim=True)
    return shifted - total.log() if is_log else shifted.exp() / total
