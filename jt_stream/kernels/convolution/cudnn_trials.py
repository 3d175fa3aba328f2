"""Decides which convolutions use cuDNN. Each kind is first checked against our own kernels."""

from __future__ import annotations

import functools
import itertools
import math
import warnings

import jittor as jt
import numpy as np

from ..calls.launch import allocate, in_place_scope, is_enabled, on_gpu
from ..calls.operands import CHANNEL_STEP, UNBOUNDED, Epilogue, View, Window, padded, stored_as
from ..device.memory import download, upload, zeros
from ..movement.copy import convert
from . import cudnn, dense

SWITCH = "JT_STREAM_CUDNN"
#: The relative error that rounding explains, whether of the filters and the result or by TF32.
TOLERANCES = {"float32": 1e-5, "tf32": 2**-9, "float16": 2**-9, "bfloat16": 2**-6}
#: The test case for each kind of convolution: 3-D window, groups, input and output channels.
TRIALS = {
    "1 x 1": (Window((1, 1, 1), (1, 2, 1), (1, 1, 1), (0, 0, 0)), 1, 20, 12),
    "dense": (Window((3, 3, 2), (1, 1, 2), (1, 1, 1), (1, 0, 0)), 1, 20, 12),
    "dilated": (Window((3, 3, 3), (1, 1, 1), (1, 2, 3), (1, 2, 3)), 1, 20, 12),
    "grouped": (Window((1, 3, 3), (1, 2, 1), (1, 1, 1), (0, 1, 1)), 2, 16, 32),
}
TRIAL_SIZE = (3, 7, 9)


def is_loaded() -> bool:
    return jt.cudnn is not None


def kind_of(window: Window, groups: int) -> str:
    """Return the key of `TRIALS` that stands for a convolution."""
    if groups > 1 or math.prod(window.kernel) == 1:
        return "grouped" if groups > 1 else "1 x 1"
    return "dense" if max(window.dilation) == 1 else "dilated"


def suits(
    window: Window, groups: int, ins: int, outs: int, dtype: str, tf32: bool, channels_last: bool
) -> bool:
    """Return whether cuDNN should run a convolution from `ins` to `outs` channels."""
    if (
        not (on_gpu() and is_loaded() and is_enabled(SWITCH, "our own kernels"))
        or dtype not in cudnn.TYPES
    ):
        return False
    if ins == groups and (groups > 1 or outs == 1):  # depthwise
        return False
    if groups > 1 and (ins % CHANNEL_STEP or outs % CHANNEL_STEP):  # groups cannot be padded
        return False
    if not cudnn.padding_after(window, window.stride, (1,) * len(window.kernel)):
        return False
    form = len(window.kernel), channels_last, dtype, tf32 and dtype == "float32"
    return is_sound(kind_of(window, groups), *form)


@functools.cache
def is_sound(kind: str, axes: int, channels_last: bool, dtype: str, tf32: bool) -> bool:
    """Return whether cuDNN matches our kernels in all three passes of a trial, or else warn."""
    try:
        with in_place_scope():
            sides = [_trial(kind, axes, channels_last, dtype, tf32, own) for own in (False, True)]
        pairs = zip(*sides, strict=True)
        error = np.max([np.linalg.norm(b - a) / (np.linalg.norm(a) + 1e-30) for a, b in pairs])
        if error <= TOLERANCES["tf32" if tf32 else dtype]:
            return True
        fault = f"differs from our own kernel by {error:.0e}"
    except RuntimeError as failure:
        fault = f"failed ({str(failure).strip()[-300:]})"
    warnings.warn(
        f"a {kind} convolution in {dtype} through cuDNN {fault}. Our kernels are used instead, "
        "which are slower. Please report this with the output of `jt-stream doctor --gpu`.",
        stacklevel=1,
    )
    return False


def _trial(
    kind: str, axes: int, channels_last: bool, dtype: str, tf32: bool, use_cudnn: bool
) -> list[np.ndarray]:
    """Run every form of call that we make, on cuDNN or on our kernels, and return the results."""
    (solid, groups, ins, outs), rng = TRIALS[kind], np.random.default_rng(0)
    window, use = Window(*(own[-axes:] for own in solid)), cudnn.Use(groups, tf32, trial=True)
    small = TRIAL_SIZE[-axes:]
    large = [n * step for n, step in zip(small, window.stride, strict=True)]

    def noise(*shape: int) -> jt.Var:
        return upload(rng.standard_normal(shape), "float32")

    def as_map(values: jt.Var) -> View:
        (samples, channels, *size), stored = values.shape, stored_as(dtype)
        var = allocate((samples, padded(channels), 1, math.prod(size)), stored)
        view = (View.channels_last if channels_last else View.of)(var, values.shape)
        convert(View.of(values), Epilogue(view))
        return view

    def values_of(view: View) -> np.ndarray:
        planar = allocate((*view.planes, *view.size[-axes:]), "float32")
        convert(view, Epilogue(View.of(planar)))
        return download(planar).astype(float)

    x, dx, total = (as_map(noise(2, ins, *large)) for _ in range(3))
    dy, y, more, *fused = (as_map(noise(2, outs, *small)) for _ in range(7))
    weight, bias = noise(outs, ins // groups, *window.kernel), noise(outs)
    calls = [(x, False, Epilogue(y)), (dy, True, Epilogue(dx))]
    if channels_last:
        forms = itertools.product((None, dy), (UNBOUNDED, cudnn.RELU))
        for out, (add, bounds) in zip(fused, forms, strict=True):
            calls.append((x, False, Epilogue(out, bias, add, bounds=bounds)))
        calls += (x, False, Epilogue(more, add=more)), (dy, True, Epilogue(total, add=total))
        filters, biases = (cudnn.arrange(own, groups, dtype) for own in (weight, bias))
    else:
        filters, biases = as_map(weight).var, None
    for source, back, to in calls:
        if use_cudnn:
            arranged = filters, None if to.bias is None else biases
            cudnn.convolve(source, weight, arranged, window, back, to, use)
        else:
            dense.convolve(source, weight, groups, window, back, to)
    dw = zeros(tuple(weight.shape), "float64")
    if use_cudnn and cudnn.has_filter_grad(dtype, tf32):
        cudnn.filter_grad(x, dy, window, dw, True, use)
    else:
        dense.filter_grad(x, dy, window, dw, zeros((outs,), "float64"), True)
    return [*(values_of(to.out) for _, _, to in calls), download(dw)]
