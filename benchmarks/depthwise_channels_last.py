"""Depthwise convolution as a Stream runs it on a GPU: channels last, in bfloat16, in 2-D or 3-D."""

import math

from harness import Job, differentiate, noise

# isort: split
import jittor as jt

from jt_stream.kernels.calls.operands import Epilogue, View, Window, padded
from jt_stream.kernels.convolution import depthwise
from jt_stream.kernels.movement.copy import convert

DTYPE = "bfloat16"


def blank(shape):
    var = jt.empty([shape[0], math.prod(shape[2:]), 1, padded(shape[1])], DTYPE)
    return View.channels_last(var, shape)


def channels_last(var):
    convert(View.of(var), Epilogue(view := blank(tuple(var.shape))))
    view.var.sync()
    return view


def planar(view, shape):
    convert(view, Epilogue(View.of(var := jt.empty(shape, "float32"))))
    return var


def make_job(shape, side, stride):
    """Make the job for a filter that is `side` long on every axis."""
    (batch, channels, *size), axes = shape, len(shape) - 2
    out = batch, channels, *((n - 1) // stride + 1 for n in size)
    arrays = noise(*shape), noise(channels, 1, *[side] * axes), noise(*out)
    x, weight, upstream = (jt.array(a).sync() for a in arrays)
    source, dy = channels_last(x), channels_last(upstream)
    window = Window(*((n,) * axes for n in (side, stride, 1, side // 2)))

    def three_passes():
        filters, y, dx = depthwise.arrange(weight), blank(out), blank(shape)
        dw, db = jt.empty(weight.shape, "float64"), jt.empty([channels], "float64")
        depthwise.convolve(source, filters, window, False, Epilogue(y))
        depthwise.convolve(dy, filters, window, True, Epilogue(dx))
        depthwise.filter_grad(source, dy, window, dw, db, False)
        return y, dx, dw

    def ours():
        y, dx, dw = three_passes()
        return [y.var, dx.var, dw]

    def checked():
        y, dx, dw = three_passes()
        return [planar(y, out), planar(dx, shape), dw]

    def stock():
        return [y := layer(x), *differentiate(y, upstream, [x, weight])]

    layer = jt.nn.Conv(channels, channels, side, stride, side // 2, groups=channels, bias=False)
    layer.weight = weight
    return Job(
        ours,
        stock if axes == 2 else None,  # in float32
        ("depthwise", arrays, {"stride": stride, "padding": side // 2, "dtype": DTYPE}),
        bytes=3 * 2 * (x.numel() + upstream.numel()),
        operations=3 * 2 * upstream.numel() * side**axes,
        checked=checked,
        tolerance=2**-6,
    )
