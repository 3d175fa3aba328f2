"""Maps whose axes are not in NCHW order, as our kernels need them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jittor as jt
import numpy as np

from ...ir import ops
from ..proxy import Proxy, is_map
from ..record import (
    record_node,
    record_pointwise,
)
from ..recording import Value

CHANNELS_LAST = (0, 2, 3, 1)


def planar(x: Any) -> Any:
    """The float map as an NCHW Proxy if that costs nothing, and otherwise None."""
    if not is_map(x) or x.value.dtype not in ("float32", "float64"):
        return None
    if x.value.is_nchw:
        return x
    return Proxy(x.value.twin) if x.value.twin else None


def transposed(v: jt.Var, order: tuple[int, ...]) -> jt.Var:
    return v if list(order) == sorted(order) else v.transpose(order)


def channels_last(x: Proxy) -> Proxy:
    """The permutation is carried out only if a replayed operation reads it."""
    result: Proxy = record_pointwise(transposed, x, CHANNELS_LAST)
    result.value.twin = record_node(ops.Clamp(), [x]).value
    return result


def on_planes(x: Proxy, record: Callable[[Proxy], Proxy]) -> Proxy:
    """Apply `record` to the `planar` form of x, and give the result x's order of axes."""
    result = record(planar(x))
    return result if x.value.is_nchw else channels_last(result)


class Packing(NamedTuple):
    """Turns any map into NCHW, by moving its rows and columns last and merging the other axes."""

    order: tuple[int, ...]
    lead: tuple[int, ...]

    @classmethod
    def of(cls, value: Value) -> Packing:
        others = [axis for axis in range(len(value.shape)) if axis not in value.spatial]
        order = (*others, *value.spatial)
        return cls(order, value.layout.permute(order).shape[: len(others)])

    def pack(self, x: Proxy, dtype: str) -> Proxy:
        """As a float map; in `dtype` if x is not one."""
        if (planes := planar(x)) is not None:
            return planes
        front = [self.lead[0], math.prod(self.lead[1:])] if self.lead else [1, 1]
        dtype = x.value.dtype if x.value.dtype in ("float32", "float64") else dtype

        def packed(v: jt.Var) -> jt.Var:
            v = transposed(v, self.order)
            return v.reshape([*front, v.shape[-2], v.shape[-1]]).cast(dtype)

        result: Proxy = record_pointwise(packed, x)
        return result

    def unpack(self, v: jt.Var) -> jt.Var:
        if len(self.lead) != 2:
            v = v.reshape([*self.lead, v.shape[2], v.shape[3]])
        return transposed(v, tuple(np.argsort(self.order).tolist()))
