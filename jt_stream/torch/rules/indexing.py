"""Rules for slices, for indexing by lists or by class numbers, and for assignment to parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...stream.trace.recording import GLOBAL_REMEDY, refuse
from ...stream.trace.rules.losses import note_classes
from ..registry import VALUES, Call, is_map, rewrite, rule, var

ALL = slice(None)
Indices = Sequence[torch.Tensor | None]


def _along(x: torch.Tensor, dim: int, entry: Any) -> tuple[Any, ...]:
    """Return the index that applies an entry to one dimension, with no negative number."""
    every = range(x.shape[dim])
    if isinstance(entry, slice):
        entry = slice(every[entry].start, every[entry].stop, every[entry].step)
    return *[ALL] * (dim % x.ndim), entry if isinstance(entry, slice) else every[entry]


@rule("slice")
def _slice(_: Call, x: torch.Tensor, dim: int, *ends: Any) -> Any:
    return var(x)[_along(x, dim, slice(*ends))]


@rule("select")
def _select(_: Call, x: torch.Tensor, dim: int, index: int) -> Any:
    return var(x)[_along(x, dim, index)]


@rule("slice_scatter")
def _slice_scatter(_: Call, x: torch.Tensor, part: torch.Tensor, dim: int, *ends: Any) -> Any:
    if part.shape == x.shape:
        return part
    return var(x).setitem(_along(x, dim, slice(*ends)), var(part))


@rule("select_scatter")
def _select_scatter(_: Call, x: torch.Tensor, part: torch.Tensor, dim: int, index: int) -> Any:
    index %= x.shape[dim]
    return x.slice_scatter(part.unsqueeze(dim % x.ndim), dim, index, index + 1)


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@rewrite("index.Tensor")
def _index_by_mask(_: Any, x: torch.Tensor, indices: Indices) -> Any:
    """Turn known masks into lists of places. A mask from the image has an unknown count."""
    is_traced = VALUES.get().is_traced
    masks = [own for own in indices if own is not None and _is_mask(own)]
    if any(map(is_traced, masks)):
        refuse(
            "calls aten.index with a mask that comes from the image, so the result's shape is "
            "unknown. Multiply by the mask, as in `(loss * mask).sum() / mask.sum()`."
        )
    if not (masks and is_traced(x)):
        return NotImplemented
    lists = (
        own.nonzero().unbind(1) if own is not None and _is_mask(own) else [own] for own in indices
    )
    return torch.ops.aten.index(x, [own for group in lists for own in group])


def _entries(indices: Indices) -> tuple[Any, ...]:
    if any(own is not None and VALUES.get().is_traced(own) for own in indices):
        refuse("indexes a map by values from the image. Use gather along the channels.")
    return tuple(ALL if own is None else np.array(own.tolist()) for own in indices)


@rule("index.Tensor")
def _index(_: Call, x: torch.Tensor, indices: Indices) -> Any:
    if len(indices) == 1 and not is_map(x):  # a table, with a row for each class of a map
        return var(x)[var(indices[0])]
    return var(x)[_entries(indices)]


@rule("embedding")
def _embedding(
    _: Call, table: torch.Tensor, index: torch.Tensor, padding: int, *options: bool
) -> Any:
    if any(options):
        refuse("scales an embedding's gradient by counts, or makes it sparse. Turn that off.")
    is_padding = (torch.arange(len(table), device=table.device) == padding)[:, None]
    return torch.where(is_padding, table.detach(), table)[index]


@rule("index_select")
def _index_select(_: Call, x: torch.Tensor, dim: int, index: torch.Tensor) -> Any:
    return torch.ops.aten.index(x, [None] * (dim % x.ndim) + [index.reshape(-1)])


@rule("flip")
def _flip(_: Call, x: torch.Tensor, dims: Sequence[int]) -> Any:
    if var(x).layout.dims & {dim % x.ndim for dim in dims}:
        refuse(f"flips the rows or columns. Flip the image before the call. {GLOBAL_REMEDY}")
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x


@rewrite("index_put")
def _put_by_mask(_: Any, x: torch.Tensor, indices: Indices, new: Any, adds: bool) -> Any:
    """Write `x[mask] = number` as a choice at each element."""
    *skipped, mask = indices
    if mask is None or not _is_mask(mask) or any(own is not None for own in skipped):
        return NotImplemented
    if not any(map(VALUES.get().is_traced, (x, mask))) or new.numel() != 1:
        return NotImplemented
    mask = mask.bool().reshape(*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim))
    new = new.reshape(()).to(x.dtype)
    return torch.where(mask, x + new if adds else new, x)


@rule("index_put")
def _index_put(_: Call, x: torch.Tensor, indices: Indices, new: torch.Tensor, adds: bool) -> Any:
    if adds or any(map(_is_mask, indices)):
        refuse("assigns several values by a mask, or accumulates. Use torch.where.")
    return var(x).setitem(_entries(indices), var(new))


def chosen(index: torch.Tensor, dim: int, count: int, skipped: int | None = None) -> torch.Tensor:
    """Return whether each of `count` entries along `dim` is the one that an index names there.

    The index is 1 long in that dimension. No pixel chooses the entry `skipped`.
    """
    numbers = torch.tensor([-(2**24) if own == skipped else own for own in range(count)])
    return index == numbers.to(index.device).reshape(-1, *[1] * (index.ndim - 1 - dim))


def _within_pixels(x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """Check that a gather or scatter stays within each pixel, and return what its index chooses."""
    shape = [1 if own == dim else n for own, n in enumerate(x.shape)]
    if list(index.shape) != shape or (is_map(x) and dim in var(x).layout.dims):
        refuse(
            f"gathers or scatters along axis {dim} of shape {tuple(x.shape)} by an index of shape "
            f"{tuple(index.shape)}. That streams for one channel of each pixel. {GLOBAL_REMEDY}"
        )
    if is_map(index):
        note_classes(var(index), x.shape[dim], None, divides=False)
    return chosen(index, dim, x.shape[dim])


@rule("gather")
def _gather(_: Call, x: torch.Tensor, dim: int, index: torch.Tensor, **__: Any) -> Any:
    picked = torch.where(_within_pixels(x, dim % x.ndim, index), x, 0)
    return picked.sum(dim, keepdim=True).to(x.dtype)


@rule("scatter.value scatter.src")
def _scatter(_: Call, x: torch.Tensor, dim: int, index: torch.Tensor, new: Any) -> Any:
    if isinstance(new, torch.Tensor):
        new = new[tuple(map(slice, index.shape))]
    return torch.where(_within_pixels(x, dim % x.ndim, index), new, x).to(x.dtype)


@rewrite("one_hot")
def _one_hot(_: Any, labels: torch.Tensor, count: int) -> Any:
    if not VALUES.get().is_traced(labels):
        return NotImplemented
    if count < 1:
        refuse(
            "calls aten.one_hot to count classes in labels that do not exist yet. Pass num_classes."
        )
    if is_map(labels):
        note_classes(var(labels), count, None, divides=False)
    return chosen(labels.unsqueeze(-1), labels.ndim, count).long()
