"""GroupNorm of a whole (N, C, ...) Var, with its parameters' gradients per sample. CPU only."""

from __future__ import annotations

import jittor as jt

from ..calls.launch import Written, launch
from ..calls.operands import View
from ..cpu import group_norm as cpu


def as_rows(x: jt.Var) -> View:
    """With each plane as one row."""
    return View.of(x.reshape([x.shape[0], x.shape[1], 1, -1]))


def forward(
    x: jt.Var, weight: jt.Var, bias: jt.Var, groups: int, eps: float
) -> tuple[jt.Var, jt.Var]:
    """The result, and the figures that `backward` takes."""
    rows = as_rows(x)
    y, figures = jt.empty(rows.var.shape, x.dtype), jt.empty([x.shape[0], groups, 3], "float64")
    results = Written(View.of(y)), Written(figures)
    launch(cpu.FORWARD, "forward", rows.dtype, rows, weight, bias, groups, float(eps), *results)
    return y.reshape(x.shape), figures


def backward(x: jt.Var, dy: jt.Var, weight: jt.Var, figures: jt.Var) -> tuple[jt.Var, ...]:
    """The gradient of x, and those of the weight and the bias as (N, C)."""
    rows = as_rows(x)
    dx = jt.empty(rows.var.shape, x.dtype)
    grads = [jt.empty([x.shape[0], x.shape[1]], x.dtype) for _ in range(2)]
    results = map(Written, (View.of(dx), *grads))
    launch(
        cpu.BACKWARD,
        "backward",
        rows.dtype,
        rows,
        as_rows(dy),
        weight,
        figures,
        figures.shape[1],
        *results,
    )
    return dx.reshape(x.shape), *grads
