"""Streaming rules for indexing by a map of class numbers, done by comparing with every class."""

from __future__ import annotations

from typing import Any

import jittor as jt

from ..dispatch import rule
from ..proxy import is_map
from ..recording import UNKNOWN_REMEDY, recording, refuse

#: The most entries from which each pixel may choose.
MAX_ENTRIES = 1024


def _chosen(index: Any, dim: int, count: int) -> Any:
    """Return the one-hot mask of an index among `count` entries along `dim`."""
    if count > MAX_ENTRIES or index.shape[dim] != 1 or index.dtype.is_float():
        refuse(
            "indexes with values from the image. That streams for one integer a pixel, among at "
            f"most {MAX_ENTRIES} entries. {UNKNOWN_REMEDY}"
        )
    numbers = jt.arange(count).reshape([-1, *[1] * (index.ndim - 1 - dim)])
    return (index == numbers) | (index == numbers - count)


def _require_same_pixels(x: Any, dim: int, index: Any) -> None:
    others = [list(own.shape)[:dim] + list(own.shape)[dim + 1 :] for own in (x, index)]
    if others[0] != others[1] or (is_map(x) and dim in x.layout.dims):
        refuse(
            f"gathers or scatters along axis {dim} of shape {tuple(x.shape)} by an index of shape "
            f"{tuple(index.shape)}. That streams only within each pixel: deformable sampling has "
            f"no bound. {UNKNOWN_REMEDY}"
        )


def looked_up(table: Any, index: Any) -> Any:
    """Record `table[index]` for a map of indices, as in an embedding."""
    dtype = str(table.dtype) if table.dtype.is_float() else recording().dtype
    rows = table.reshape([table.shape[0], -1]).cast(dtype)
    found = _chosen(index.unsqueeze(-1), index.ndim, table.shape[0]).cast(dtype) @ rows
    return found.reshape([*index.shape, *list(table.shape)[1:]]).cast(table.dtype)


@rule(jt.gather)
def _gather(_: Any, x: Any, dim: int, index: Any) -> Any:
    _require_same_pixels(x, dim := dim % x.ndim, index)
    found = jt.ternary(_chosen(index, dim, x.shape[dim]), x, jt.zeros([1], x.dtype).stop_grad())
    return found.sum(dim, keepdims=True).cast(x.dtype)


@rule(jt.scatter)
def _scatter(_: Any, x: Any, dim: int, index: Any, src: Any, reduce: str = "void") -> Any:
    _require_same_pixels(x, dim := dim % x.ndim, index)
    src = src if src.numel() == 1 else src[tuple(slice(n) for n in index.shape)]
    src = src.cast(x.dtype) if reduce == "void" else jt.binary(x, src.cast(x.dtype), reduce)
    return jt.ternary(_chosen(index, dim, x.shape[dim]), src, x)
