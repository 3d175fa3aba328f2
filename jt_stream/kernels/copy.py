"""Kernels that move maps: a shifted copy, and conversions between dtypes."""

from __future__ import annotations

import jittor as jt

from .cpu import copy as cpu
from .launch import Written, launch
from .operands import Pair, Sink, View


def copy(x: View, sink: Sink, at: Pair = (0, 0), fill: float = 0.0) -> None:
    """Put `x` with its corner `at` a position of the sink, and `fill` where it does not reach."""
    launch(cpu.COPY, "copy", x.dtype, x, *at, float(fill), sink)


def normalise(pixels: View, affine: jt.Var, out: View) -> None:
    """`out = pixels * affine[channel, 0] + affine[channel, 1]`, computed in float64."""
    launch(cpu.NORMALISE, "normalise", out.dtype, pixels, affine, Written(out))


def narrow(sums: jt.Var, dtype: str) -> jt.Var:
    """Float64 sums, rounded to the nearest `dtype`. Jittor's own cast to bfloat16 truncates."""
    if dtype == "float64":
        return sums
    out = jt.empty(sums.shape, dtype)
    launch(cpu.NARROW, "narrow", dtype, sums, sums.numel(), Written(out))
    return out
