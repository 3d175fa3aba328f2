"""Kernels that move maps: a shifted copy, and conversions between dtypes."""

from __future__ import annotations

import jittor as jt

from .cpu import copy as cpu
from .cuda import copy as cuda
from .launch import Written, launch, on_gpu
from .operands import Pair, Sink, View


def copy(x: View, sink: Sink, at: Pair = (0, 0), fill: float = 0.0) -> None:
    """Put `x` with its corner `at` a position of the sink, and `fill` where it does not reach."""
    launch((cuda if on_gpu() else cpu).COPY, "copy", x.dtype, x, *at, float(fill), sink)


def unpack(flat: jt.Var, offset: int, sink: Sink) -> None:
    """On a GPU, `copy` for a map of the sink's shape that lies at an offset of a flat Var."""
    launch(cuda.UNPACK, "unpack", sink.out.dtype, flat, offset, sink)


def normalise(pixels: View, affine: jt.Var, out: View) -> None:
    """`out = pixels * affine[channel, 0] + affine[channel, 1]`, computed in float64."""
    launch(
        (cuda if on_gpu() else cpu).NORMALISE, "normalise", out.dtype, pixels, affine, Written(out)
    )


def narrow(sums: jt.Var, dtype: str) -> jt.Var:
    """Float64 sums, rounded to the nearest `dtype`. Jittor's own cast to bfloat16 truncates."""
    if dtype == "float64":
        return sums
    out = jt.empty(sums.shape, dtype)
    launch((cuda if on_gpu() else cpu).NARROW, "narrow", dtype, sums, sums.numel(), Written(out))
    return out
