"""Dense and grouped convolution through cuDNN, and 1 x 1 ones through cuBLAS. GPU only.

Each kind of call is compared with our own kernels before its first use.
"""

from __future__ import annotations

import functools
import os
import warnings

import jittor as jt
import numpy as np

from . import dense, weight_grad
from .cuda import libraries as cuda
from .launch import Written, allocate, in_place_scope, launch, on_gpu
from .operands import Epilogue, View, Window

SWITCH = "JT_STREAM_CUDNN"
#: Relative errors that rounding explains: that of the filters and of the result, or TF32's.
TOLERANCES = {"float32": 1e-5, "tf32": 2**-9, "float16": 2**-9, "bfloat16": 2**-6}
#: Each kind's trial: its window, its groups, and the channels read and written.
TRIALS = {
    "1 x 1": (Window((1, 1), (2, 1)), 1, 20, 12),
    "dense": (Window((3, 2), (1, 2), (1, 1), (1, 0)), 1, 20, 12),
    "dilated": (Window((3, 3), (1, 4), (2, 3), (2, 1)), 1, 20, 12),
    "grouped": (Window((3, 3), (2, 1), (1, 1), (1, 1)), 2, 16, 32),
}


def are_loaded() -> bool:
    return jt.cudnn is not None and jt.cublas is not None


def is_allowed() -> bool:
    setting = os.environ.get(SWITCH, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} must be 0, for our own kernels, or 1, not {setting!r}")
    return setting != "0"


def kind_of(window: Window, groups: int) -> str:
    if groups > 1 or window.kernel == (1, 1):
        return "grouped" if groups > 1 else "1 x 1"
    return "dense" if window.dilation == (1, 1) else "dilated"


def suits(window: Window, groups: int, ins: int, outs: int, dtype: str, tf32: bool) -> bool:
    """Whether a convolution of `ins` to `outs` channels goes to the libraries."""
    if not (on_gpu() and are_loaded() and is_allowed()) or dtype == "float64" or ins == groups:
        return False
    if groups > 1 and (ins % 8 or outs % 8):  # channels cannot be padded within groups
        return False
    return is_sound(kind_of(window, groups), dtype, tf32 and dtype == "float32")


def has_filter_grad(window: Window, groups: int, dtype: str) -> bool:
    """cuDNN gives sums in the maps' dtype, and those of a tile would overflow float16."""
    return dtype != "float16" or kind_of(window, groups) == "1 x 1"


def convolve(
    source: View,
    filters: jt.Var,
    groups: int,
    window: Window,
    back: bool,
    to: Epilogue,
    tf32: bool,
    trial: bool = False,
) -> None:
    """The forward pass, or going `back`, the input gradient."""
    arguments = source, filters, groups, window, back, tf32, trial, to
    launch(cuda.CONVOLVE, "library_convolve", source.dtype, *arguments)


def filter_grad(
    x: View,
    dy: View,
    window: Window,
    dw: jt.Var,
    db: jt.Var,
    add: bool,
    tf32: bool,
    trial: bool = False,
) -> None:
    """Write, or with `add` add, the filter and bias gradients to the float64 `dw` and `db`."""
    arguments = x, dy, x.channels // dw.shape[1], window, tf32, trial, add, Written(dw), Written(db)
    launch(cuda.FILTER_GRAD, "library_filter_grad", x.dtype, *arguments)


@functools.cache
def is_sound(kind: str, dtype: str, tf32: bool) -> bool:
    """Whether all three passes agree with ours on a small case. Warns if they do not."""
    try:
        error = _trial(kind, dtype, tf32)
        if error <= TOLERANCES["tf32" if tf32 else dtype]:
            return True
        fault = f"differs from our own kernel by {error:.0e}"
    except RuntimeError as failure:
        fault = f"failed ({str(failure).strip()[-300:]})"
    warnings.warn(
        f"a {kind} convolution in {dtype} through {'cuBLAS' if kind == '1 x 1' else 'cuDNN'} "
        f"{fault}. Our kernels are used instead, which are slower. Please report this with the "
        "output of `jt-stream doctor --gpu`.",
        stacklevel=1,
    )
    return False


def _trial(kind: str, dtype: str, tf32: bool) -> float:
    """The largest relative difference, or NaN."""
    (window, groups, ins, outs), rng = TRIALS[kind], np.random.default_rng(0)

    def noise(*shape: int) -> jt.Var:
        return jt.array(rng.standard_normal(shape, np.float32)).stop_grad()

    with in_place_scope(), jt.no_grad():
        x, dy = (View.of(noise(2, *s).cast(dtype)) for s in ((ins, 13, 18), (outs, 7, 9)))
        weight, sides = noise(outs, ins // groups, *window.kernel), []
        for theirs in (False, True):
            y, dx = (View.of(allocate(tuple(own.var.shape), dtype)) for own in (dy, x))
            sums = allocate(tuple(weight.shape), "float64"), allocate((outs,), "float64")
            for source, back, out in ((x, False, y), (dy, True, dx)):
                given = source, weight, groups, window, back, Epilogue(out)
                if theirs:
                    convolve(*given, tf32, trial=True)
                else:
                    dense.convolve(*given)
            if theirs and has_filter_grad(window, groups, dtype):
                filter_grad(x, dy, window, *sums, False, tf32, trial=True)
            else:
                weight_grad.filter_grad(x, dy, window, *sums, False)
            sides.append([var.float32().numpy().astype(float) for var in (y.var, dx.var, *sums)])
    pairs = zip(*sides, strict=True)
    return float(np.max([np.linalg.norm(b - a) / (np.linalg.norm(a) + 1e-30) for a, b in pairs]))
