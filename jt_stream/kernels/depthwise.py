"""Depthwise convolution: forward, input gradient and filter gradient.

Filters are `(C * multiplier, 1, KH, KW)`.
"""

from __future__ import annotations

import jittor as jt

from .cpu import depthwise as cpu
from .cpu.depthwise_filter import FILTER_GRAD
from .launch import Written, launch
from .operands import Sink, View, Window


def by_channels(x: View, y: View, window: Window) -> bool:
    """Whether a window operation from `x` to `y`, or its gradient, is staged by channels.

    Depthwise forward plus both gradients on 2 Zen 3 cores, by channels against by rows: 7 x 7 maps,
    6.8 against 14.4 ms; 28 x 28 at stride 2, 5.0 against 10.2; 32 x 32 with a 13 x 13 filter, 7.9
    against 12.2; 14 x 14 to 28 x 28 at stride 1, within 20%. Larger maps leave the cache.
    """
    small = max(view.height * view.var.shape[3] for view in (x, y)) <= 1024
    return small and x.channels == y.channels >= 8 and max(map(window.extent, (0, 1))) <= 64


def forward(x: View, filters: jt.Var, window: Window, sink: Sink) -> None:
    launch(
        cpu.FORWARD, "forward", x.dtype, x, filters, window, by_channels(x, sink.out, window), sink
    )


def input_grad(dy: View, filters: jt.Var, window: Window, sink: Sink) -> None:
    launch(
        cpu.INPUT_GRAD,
        "input_grad",
        dy.dtype,
        dy,
        filters,
        window,
        by_channels(sink.out, dy, window),
        sink,
    )


def filter_grad(x: View, dy: View, window: Window, dw: jt.Var, db: jt.Var, add: bool) -> None:
    """Write, or with `add` add, the filter and bias gradients to the float64 `dw` and `db`."""
    arguments = (x, dy, window, by_channels(x, dy, window), add, Written(dw), Written(db))
    launch(FILTER_GRAD, "filter_grad", x.dtype, *arguments)
