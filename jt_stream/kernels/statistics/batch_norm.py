"""BatchNorm of a whole (N, C, ...) Var, over splits of the batch, with a ReLU. CPU only."""

from __future__ import annotations

from collections.abc import Sequence

import jittor as jt

from ..calls.launch import FLOATS, Written, launch
from ..calls.operands import View
from ..cpu import batch_norm as cpu
from .group_norm import as_rows


def forward(
    x: jt.Var, held: Sequence[jt.Var], splits: int, eps: float, momentum: float, relu: bool
) -> tuple[jt.Var, ...]:
    """The result, the figures that `backward` takes, and the next running mean and variance.

    `held` is the weight, bias, running mean and running variance. With 0 splits, those two are
    used.
    """
    rows, channels = as_rows(x), x.shape[1]
    y, figures = jt.empty(rows.var.shape, x.dtype), jt.empty([splits or 1, channels, 6], "float64")
    running = [jt.empty([channels], held[0].dtype) for _ in range(2)]
    settings = splits, float(eps), float(momentum), relu
    results = map(Written, (View.of(y), figures, *running))
    launch(cpu.FORWARD, "forward", rows.dtype, rows, *held, *settings, *results)
    return y.reshape(x.shape), figures, *running


def backward(x: jt.Var, dy: jt.Var, figures: jt.Var, splits: int, relu: bool) -> tuple[jt.Var, ...]:
    """The gradients of x, the weight and the bias."""
    rows = as_rows(x)
    dx = jt.empty(rows.var.shape, x.dtype)
    grads = [jt.empty([x.shape[1]], FLOATS[rows.dtype][1]) for _ in range(2)]
    results = map(Written, (View.of(dx), *grads))
    launch(cpu.BACKWARD, "backward", rows.dtype, rows, as_rows(dy), figures, splits, relu, *results)
    return dx.reshape(x.shape), *grads
