"""Rules for views, copies, joins and padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jittor as jt
import torch

from ...stream.trace.origins import in_shape
from ...stream.trace.recording import refuse
from ...stream.trace.spread import aligned, map_layout, spread_to
from ..registry import VALUES, Call, is_map, rewrite, rule, var

aten = torch.ops.aten


@rule("clone alias detach lift_fresh_copy")
def _same(_: Call, x: torch.Tensor, **__: Any) -> Any:
    return var(x).clone()


@rule("view.default _unsafe_view _reshape_alias squeeze unsqueeze")
def _reshape(result: Call, x: torch.Tensor, *_: Any) -> Any:
    return var(x).reshape(result.shape)


@rule("permute")
def _permute(_: Call, x: torch.Tensor, dims: Sequence[int]) -> Any:
    return var(x).transpose(list(dims) or [0])


@rule("transpose t")
def _transpose(result: Call, x: torch.Tensor, first: int = 0, second: int = -1) -> Any:
    dims = list(range(x.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(result, x, dims)


@rule("expand", grows=True)
def _expand(result: Call, x: torch.Tensor, *_: Any, **__: Any) -> Any:
    if not is_map(x):
        layout = map_layout(tuple(result.shape), False)
        assert layout
        return spread_to(in_shape(var(x), aligned(var(x).shape, len(result.shape))), layout)
    return var(x).clone() if list(x.shape) == result.shape else var(x).broadcast(result.shape)


@rule("repeat", grows=True)
def _repeat(result: Call, x: torch.Tensor, times: Sequence[int]) -> Any:
    x = x.reshape(aligned(x.shape, len(times)))
    for dim, count in enumerate(times):
        x = torch.cat([x] * count, dim) if 1 not in (count, x.shape[dim]) else x
    return x.expand(result.shape)


@rewrite("split.Tensor split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(_: Any, x: torch.Tensor, sizes: Any, dim: int) -> Any:
    """Take each part as a slice, so that every view has one result."""
    length = x.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, length or 1, sizes or 1)]
    if sum(sizes) != length:
        raise ValueError(f"split sizes {list(sizes)} do not add up to the length, {length}")
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [aten.slice(x, dim, start, stop) for start, stop in ends]


@rewrite("unsafe_chunk")
def _chunk(_: Any, x: torch.Tensor, count: int, dim: int) -> Any:
    return x.chunk(count, dim)


@rewrite("as_strided")
def _as_strided(op: Any, x: torch.Tensor, *_: Any) -> Any:
    if VALUES.get().is_traced(x):
        refuse(f"calls {op}, and what comes from the image has no memory. Use view and permute.")
    return NotImplemented


@rewrite("unbind.int")
def _unbind(_: Any, x: torch.Tensor, dim: int) -> Any:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@rule("cat")
def _concatenate(result: Call, parts: Sequence[torch.Tensor], dim: int) -> Any:
    return jt.concat(
        [var(own.to(result.dtype)) for own in parts if own.numel()], dim % len(result.shape)
    )


@rule("stack")
def _stack(result: Call, parts: Sequence[torch.Tensor], dim: int) -> Any:
    dim %= len(result.shape)
    return torch.cat([own.unsqueeze(dim) for own in parts], dim)


@rule("pad")
def _pad(_: Call, x: torch.Tensor, sides: Sequence[int], mode: str, value: float | None) -> Any:
    sides = list(sides)
    for at in range(0, len(sides) if mode == "constant" and value else 0, 2):
        if (dim := x.ndim - 1 - at // 2) not in var(x).layout.dims and max(sides[at : at + 2]) > 0:
            # Jittor would round the value to float32 between the channels.
            filled = torch.full_like(x.narrow(dim, 0, 1), value)
            x = torch.cat([*[filled] * sides[at], x, *[filled] * sides[at + 1]], dim)
            sides[at : at + 2] = min(sides[at], 0), min(sides[at + 1], 0)
    return jt.nn.pad(var(x), sides, mode, value or 0)


@rule("constant_pad_nd")
def _constant_pad(result: Call, x: torch.Tensor, sides: Sequence[int], value: float) -> Any:
    return _pad(result, x, sides, "constant", value)


@rule("roll")
def _roll(_: Call, x: torch.Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Any:
    if not dims:
        refuse("rolls all elements of a map, which joins opposite edges. Name the channels' axis.")
    return jt.roll(var(x), tuple(shifts), tuple(dims))


@rule("pixel_shuffle")
def _pixel_shuffle(result: Call, x: torch.Tensor, factor: int) -> Any:
    *lead, channels, height, width = x.shape
    blocks = x.reshape(math.prod(lead), channels // factor**2, factor, factor, height, width)
    return blocks.permute(0, 1, 4, 2, 5, 3).reshape(result.shape)


@rule("pixel_unshuffle")
def _pixel_unshuffle(result: Call, x: torch.Tensor, factor: int) -> Any:
    *lead, channels, height, width = x.shape
    blocks = x.reshape(math.prod(lead), channels, height // factor, factor, width // factor, factor)
    return blocks.permute(0, 1, 3, 5, 2, 4).reshape(result.shape)


@rule("channel_shuffle")
def _channel_shuffle(result: Call, x: torch.Tensor, groups: int) -> Any:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).reshape(result.shape)
