"""GroupNorm of a whole (N, C, ...) Var on a CPU, with per-sample parameter gradients."""

from __future__ import annotations

import jittor as jt

from ..calls.launch import Written, launch
from ..calls.operands import View
from ..cpu import group_norm as cpu


def as_rows(x: jt.Var) -> View:
    """View `x` with each plane flattened to one row."""
    return View.of(x.reshape([x.shape[0], x.shape[1], 1, -1]))


def forward(
    x: jt.Var, weight: jt.Var, bias: jt.Var, groups: int, eps: float
) -> tuple[jt.Var, jt.Var]:
    """Return the output, and the statistics saved for `backward`."""
    rows = as_rows(x)
    y, saved = jt.empty(rows.var.shape, x.dtype), jt.empty([x.shape[0], groups, 3], "float64")
    results = Written(View.of(y)), Written(saved)
    launch(cpu.FORWARD, "forward", rows.dtype, rows, weight, bias, groups, float(eps), *results)
    return y.reshape(x.shape), saved


def backward(x: jt.Var, dy: jt.Var, weight: jt.Var, saved: jt.Var) -> tuple[jt.Var, ...]:
    """Return the gradient of `x`, and the (N, C) gradients of the weight and the bias."""
    rows = as_rows(x)
    dx = jt.empty(rows.var.shape, x.dtype)
    grads = [jt.empty([x.shape[0], x.shape[1]], x.dtype) for _ in range(2)]
    results = map(Written, (View.of(dx), *grads))
    given = rows, as_rows(dy), weight, saved, saved.shape[1]
    launch(cpu.BACKWARD, "backward", rows.dtype, *given, *results)
    return dx.reshape(x.shape), *grads
