"""The tiled weight gradient of dense and grouped convolutions.

`dw[o, c, tap]` is the dot product, over pixels, of row `o` of the output gradient with what the
tap sees of channel `c`. Both are read where they lie.
"""

from __future__ import annotations

import jittor as jt

from ..calls.launch import Written, launch, on_gpu
from ..calls.operands import View, Window
from ..cpu import weight_grad as cpu
from ..cuda import weight_grad as cuda


def filter_grad(x: View, dy: View, window: Window, dw: jt.Var, db: jt.Var, add: bool) -> None:
    """Write, or with `add` add, the filter and bias gradients to the float64 `dw` and `db`."""
    groups = x.channels // dw.shape[1]
    arguments = (x, dy, groups, window, add, Written(dw), Written(db))
    launch((cuda if on_gpu() else cpu).FILTER_GRAD, "filter_grad", x.dtype, *arguments)
