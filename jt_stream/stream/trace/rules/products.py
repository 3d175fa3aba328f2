"""Streaming rules for matrix products: per pixel, against a summary, or summed over all pixels."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import jittor as jt
import numpy as np
from jittor import nn

from ...ir import ops
from ...ir.tables import Array
from .. import views
from ..dispatch import rule
from ..origins import in_shape
from ..planes import (
    FLOATS,
    assembled,
    front_of,
    gathered,
    kernel_value,
    order_of,
    reordered,
    require_few_planes,
)
from ..pointwise import align, broadcast_shape
from ..proxy import Proxy, is_map
from ..record import as_var, rearranged, record_reducer, record_summary
from ..recording import Value, refuse
from ..spread import aligned
from .convolutions import convolved


class _Roles:
    """Sorts the dimensions of two factors: in both, in the first or second alone, or summed."""

    def __init__(self, a: Sequence[int], b: Sequence[int], summed: Collection[int]) -> None:
        self._lengths = np.maximum(a, b).tolist()
        others = [dim for dim in range(len(a)) if dim not in summed]
        self.inner = sorted(summed)
        self.both = [dim for dim in others if a[dim] == b[dim]]
        self.rows = [dim for dim in others if a[dim] > b[dim]]
        self.columns = [dim for dim in others if a[dim] < b[dim]]

    def count(self, *groups: Sequence[int]) -> int:
        return math.prod(self._lengths[dim] for dims in groups for dim in dims)

    @staticmethod
    def order(*groups: Sequence[int]) -> list[int]:
        return [dim for dims in groups for dim in dims]

    def result(self, *groups: Sequence[int]) -> Array:
        """Return the plane numbers of a result ordered by `groups`, in the factors' dimensions."""
        dims = self.order(*groups)
        numbers = np.arange(self.count(dims)).reshape(
            [self._lengths[d] for d in dims] + [1] * len(self.inner)
        )
        return numbers.transpose(np.argsort(dims + self.inner))


def _planes(x: Proxy, dims: Sequence[int], front: tuple[int, ...] | None = None) -> Value:
    """Return the planes of x with its dimensions permuted, split as `front` if that is given."""
    return gathered(x.value, order_of(x).transpose(dims), front)


def contracted(a: Any, b: Any, dims: Collection[int]) -> Any:
    """Record `(a * b).sum(dims, keepdims=True)` of floats, or return None if no kernel fits."""
    (a, b), layout = align([a, b])
    a, b = (a, b) if is_map(a) else (b, a)
    shapes = [x.layout.lead if is_map(x) else aligned(x.shape, a.ndim) for x in (a, b)]
    if any(shapes[0][dim] != shapes[1][dim] or shapes[0][dim] != layout.lead[dim] for dim in dims):
        return None
    roles, over_pixels = _Roles(shapes[0], shapes[1], dims), layout.dims.intersection(dims)
    if over_pixels and not (is_map(b) and over_pixels == layout.dims):
        return None
    shape = [1 if dim in dims else n for dim, n in enumerate(layout.shape)]
    require_few_planes(layout.with_lead(shape))
    if over_pixels:
        return _over_pixels(a, b, roles).broadcast(shape)
    value, order = _per_pixel(a, b, roles) if is_map(b) else _by_filters(a, b, roles)
    return views.expand(Proxy(value, layout.with_lead(order.shape), order), shape)


def _by_filters(x: Proxy, weight: Any, roles: _Roles) -> tuple[Value, Array]:
    """Record map times weights as a 1 x 1 convolution, grouped by the shared dimensions."""
    both, rows, columns, inner = roles.both, roles.rows, roles.columns, roles.inner
    front = roles.count(rows), roles.count(both, inner)
    shape = aligned(weight.shape, x.ndim)
    size = roles.count(both, columns), roles.count(inner), 1, 1
    order = [dim for dim in roles.order(both, columns, inner, rows) if shape[dim] > 1]

    def as_filters(v: jt.Var) -> jt.Var:
        axes = np.argsort(np.argsort(order)).tolist()
        return reordered(v, [n for n in shape if n > 1], axes, size).clone()

    value = _planes(x, roles.order(rows, both, inner, columns), front)
    result = convolved(value, rearranged(weight, as_filters), None, roles.count(both))
    return result, roles.result(rows, both, columns)


def _per_pixel(a: Proxy, b: Proxy, roles: _Roles) -> tuple[Value, Array]:
    """Record a matrix product of two maps within each pixel."""
    both, rows, columns, inner = roles.both, roles.rows, roles.columns, roles.inner
    factors = (
        _planes(a, roles.order(both, rows, inner, columns)),
        _planes(b, roles.order(both, inner, columns, rows)),
    )
    order = roles.result(both, rows, columns)
    result = kernel_value(ops.PixelProduct(*map(roles.count, (rows, inner, columns))), factors)
    result.spec = result.spec._replace(shape=(*front_of(order.shape), *result.size))
    return result, order


def _over_pixels(a: Proxy, b: Proxy, roles: _Roles) -> Any:
    """Record a matrix product of two maps that sums over all pixels, as a summary."""
    both, rows, columns, inner = roles.both, roles.rows, roles.columns, roles.inner
    factors = (
        _planes(a, roles.order(inner, both, rows, columns)),
        _planes(b, roles.order(inner, both, columns, rows)),
    )
    shape = roles.count(inner, both, rows), roles.count(columns)
    sums = record_reducer(ops.Product(roles.count(inner, both)), factors, shape, a.value.dtype)
    order = roles.result(both, rows, columns)
    count, dims = roles.count(inner), roles.order(both, rows, columns, inner)

    def arranged(v: jt.Var) -> jt.Var:
        v = v.reshape([count, -1]).sum(0) if count > 1 else v
        lengths = [order.shape[dim] for dim in dims]
        return reordered(v, lengths, np.argsort(dims).tolist(), order.shape)

    return record_summary(arranged, sums)


def _matrices(a: Any, b: Any, transposed: bool) -> Any:
    """Record `a @ b`, with the last two axes of b swapped if `transposed`."""
    a, b = as_var(a), as_var(b)
    inner = b.shape[-1 if transposed else -2]
    if a.shape[-1] != inner:
        refuse(
            f"multiplies shapes {tuple(a.shape)} and {tuple(b.shape)}, with {a.shape[-1]} values "
            f"against {inner}. A Linear layer streams on the channels, after permute(0, 2, 3, 1), "
            "and one after flattening needs the size of image that it was made for."
        )
    if (a.dtype.is_float() or b.dtype.is_float()) and a.dtype != b.dtype:
        wide = "float64" if "float64" in (str(a.dtype), str(b.dtype)) else "float32"
        a, b = (x if x.dtype == wide else x.cast(wide) for x in (a, b))
    a = _inserted(a, a.ndim - transposed)
    b = _inserted(b, b.ndim - 2)
    shape, dim = broadcast_shape([a, b]), -1 if transposed else -2
    if is_map(a) != is_map(b):
        x, weight = (a, b) if is_map(a) else (b, a)
        layout = views.lifted(x, len(shape)).layout
        if len(shape) + dim in layout.dims and weight.numel() >= x.numel():
            a, b = (
                assembled(own) if is_map(own) else own for own in (a, b)
            )  # the weight is as large
            return record_summary(_summed_product, a, b, dim)
    result = contracted(a, b, [len(shape) + dim]) if str(a.dtype) in FLOATS else None
    return _summed_product(a, b, dim) if result is None else result.squeeze(dim)


def _summed_product(a: Any, b: Any, dim: int) -> Any:
    return (a * b).sum(dim)


def _inserted(x: Any, dim: int) -> Any:
    shape = *list(x.shape)[:dim], 1, *list(x.shape)[dim:]
    return views.reshape(x, shape) if is_map(x) else in_shape(x, shape)


@rule(nn.matmul)
def _matmul(function: Any, a: Any, b: Any) -> Any:
    return function(a, b) if min(a.ndim, b.ndim) < 2 else _matrices(a, b, False)


@rule(nn.matmul_transpose, nn.bmm_transpose)
def _matmul_transpose(function: Any, a: Any, b: Any) -> Any:
    return function(a, b) if min(a.ndim, b.ndim) < 2 else _matrices(a, b, True)
