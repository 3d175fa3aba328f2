"""Max-pool: forward and input gradient.

An index is `row * width + column` in the input view, or -1 for a window that holds only padding.
"""

from __future__ import annotations

import jittor as jt

from .cpu import max_pool as cpu
from .cuda import max_pool as cuda
from .launch import Written, launch, on_gpu
from .operands import Sink, View, Window


def index_dtype(height: int, width: int) -> str:
    """The narrowest dtype for indices into a map of this size, with room for its padding."""
    return "int32" if height * width < 2**30 else "int64"


def forward(x: View, window: Window, sink: Sink, indices: jt.Var, indexed: bool) -> None:
    """`indices` has the output's shape if `indexed`; otherwise it is any 4-d Var and left alone."""
    launch(
        (cuda if on_gpu() else cpu).FORWARD,
        "forward",
        x.dtype,
        x,
        window,
        sink,
        indexed,
        Written(indices),
    )


def input_grad(dy: View, indices: jt.Var, window: Window, sink: Sink) -> None:
    launch(
        (cuda if on_gpu() else cpu).INPUT_GRAD, "input_grad", dy.dtype, dy, indices, window, sink
    )
