"""BatchNorm of a whole (N, C, ...) Var on a CPU, with batch splits and a fused ReLU."""

from __future__ import annotations

from collections.abc import Sequence

import jittor as jt

from ..calls.launch import FLOATS, Written, launch
from ..calls.operands import View
from ..cpu import batch_norm as cpu
from .group_norm import as_rows


def forward(
    x: jt.Var, state: Sequence[jt.Var], splits: int, eps: float, momentum: float, relu: bool
) -> tuple[jt.Var, ...]:
    """Return the output, the statistics saved for `backward`, and the new running statistics.

    `state` is the weight, bias, running mean and running variance. Each of the `splits` parts of
    the batch is normalised by its own statistics. With 0 splits, the running statistics are used.
    """
    rows, channels = as_rows(x), x.shape[1]
    y, saved = jt.empty(rows.var.shape, x.dtype), jt.empty([splits or 1, channels, 6], "float64")
    running = [jt.empty([channels], state[0].dtype) for _ in range(2)]
    settings = splits, float(eps), float(momentum), relu
    results = map(Written, (View.of(y), saved, *running))
    launch(cpu.FORWARD, "forward", rows.dtype, rows, *state, *settings, *results)
    return y.reshape(x.shape), saved, *running


def backward(x: jt.Var, dy: jt.Var, saved: jt.Var, splits: int, relu: bool) -> tuple[jt.Var, ...]:
    """Return the gradients of `x`, the weight and the bias."""
    rows = as_rows(x)
    dx = jt.empty(rows.var.shape, x.dtype)
    grads = [jt.empty([x.shape[1]], FLOATS[rows.dtype][1]) for _ in range(2)]
    results = map(Written, (View.of(dx), *grads))
    launch(cpu.BACKWARD, "backward", rows.dtype, rows, as_rows(dy), saved, splits, relu, *results)
    return dx.reshape(x.shape), *grads
