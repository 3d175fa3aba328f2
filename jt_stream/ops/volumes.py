"""Convolutions of whole volumes, with groups."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jittor as jt
import numpy as np

from ..kernels import convolution, slices, stacks
from ..kernels.copy import convert
from ..kernels.launch import FLOATS, allocate, in_place_scope, on_gpu
from ..kernels.memory import zeros
from ..kernels.operands import Epilogue, View, Window, padded
from .arguments import Geometry, Size, check_var
from .convolution import (
    Convolution,
    as_plain_convolution,
    convolve_checked,
    filter_grad,
    require_filters,
)
from .function import are_plain, cast, from_numpy
from .windows import Windows, sliding_window


def conv3d(
    x: jt.Var,
    weight: jt.Var,
    bias: jt.Var | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> jt.Var:
    """The arguments are those of `jt.nn.conv3d`."""
    check_var("x", x, "N, C, D, H, W")
    check_var("weight", weight, "O, C / groups, KD, KH, KW")
    kernel = tuple(weight.shape)[2:]
    shape = sliding_window(tuple(x.shape)[2:], kernel, stride, padding, dilation)
    return convolve_volume(x, weight, bias, groups, shape)


def convolve_volume(
    x: jt.Var, weight: jt.Var, bias: jt.Var | None, groups: int, shape: Windows | Geometry
) -> jt.Var:
    """A convolution of (N, C, D, H, W) by a checked window."""
    require_filters(x, weight, bias, groups)
    whole = Geometry(Window(*shape.window), shape.size)
    if not are_plain(x, weight, bias):
        return _of_stand_ins(x, weight, bias, groups, whole)
    x = cast(x, "float64") if weight.dtype == "float64" else x
    if on_gpu():
        is_depthwise = x.shape[1] == weight.shape[0] == groups > 1
        return (_ChannelsLast if is_depthwise else Convolution)(groups, whole)(x, weight, bias)
    wide = cast(x, FLOATS[str(x.dtype)][1])  # or each depth tap's sum would be rounded
    return cast(_BySlices(groups, whole)(wide, weight, bias), x.dtype)


def _of_stand_ins(
    x: jt.Var, weight: jt.Var, bias: jt.Var | None, groups: int, shape: Geometry
) -> jt.Var:
    """A sum of convolutions of images, which the tracer and per-sample gradients have rules for."""
    (batch, channels, _, height, width), (depth, rows, columns) = x.shape, shape.size
    taps, step, gap, pad = (own[0] for own in shape.window)
    flat = Geometry(shape.window.flat, (rows, columns))

    def term(tap: int) -> jt.Var:
        places = [f"i0 / {depth}", "i1", f"i0 % {depth} * {step} + {tap * gap} - {pad}", "i2", "i3"]
        images = x.reindex([batch * depth, channels, height, width], places)
        return convolve_checked(images, weight[:, :, tap], None if tap else bias, groups, flat)

    y = sum(map(term, range(1, taps)), term(0))
    return y.reshape([batch, depth, weight.shape[0], rows, columns]).transpose(0, 2, 1, 3, 4)


def conv_transpose3d(
    input: jt.Var,
    weight: jt.Var,
    bias: jt.Var | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> jt.Var:
    """The arguments are those of `jt.nn.conv_transpose3d`."""
    check_var("x", input, "N, C, D, H, W")
    check_var("weight", weight, "C, O / groups, KD, KH, KW")
    settings = stride, padding, output_padding, dilation
    spread, turned, shape = as_plain_convolution(input, weight, groups, *settings)
    return convolve_volume(spread, turned, bias, groups, shape)


def volume_filter_grad(x: View, dy: View, window: Window, groups: int) -> tuple[jt.Var, jt.Var]:
    """The gradients of a 3-D convolution's weight and bias, in float64."""
    if on_gpu() or not x.samples:
        return filter_grad(x, dy, window, groups)
    depth, flat = slices.Depth(*(own[0] for own in window)), window.flat
    shape = dy.channels, x.channels // groups, *flat.kernel
    method = convolution.method_for(window, groups, x.channels, (*dy.planes, *dy.size), x.dtype)
    with in_place_scope():
        taps = [zeros(shape, "float64") for _ in range(depth.kernel)]
        unused, db = (zeros(shape[:1], "float64") for _ in range(2))

        def by_tap(tap: int, view: View, grad: View, with_bias: bool) -> None:
            totals = taps[tap], db if with_bias else unused
            convolution.filter_grad(view, grad, flat, *totals, True, method)

        for stack, grad in stacks.of_samples(x, dy, always=True):
            slices.filter_grad(stack, grad, depth, by_tap)
    return from_numpy(np.stack([own.data for own in taps], 2), "float64"), db


class _BySlices(Convolution):
    """On a CPU, each tap along the depth adds a convolution of slices to the result."""

    def apply(self, source: View, shape: Sequence[int], back: bool, bias: jt.Var | None) -> jt.Var:
        depth = slices.Depth(*(own[0] for own in self.window))
        taps = [self.weight[:, :, tap] for tap in range(depth.kernel)]

        def by_tap(tap: int, view: View, to: Epilogue) -> None:
            filters = convolution.Filters(taps[tap], self.groups, self.method)
            filters.apply(view, self.window.flat, back, to)

        with in_place_scope():
            out = allocate(tuple(shape), self.dtype)
            for stack, to in stacks.of_samples(source, Epilogue(View.of(out), bias), always=True):
                slices.convolve(stack, depth, back, to, by_tap)
        return out

    def sums(self, dy: View) -> tuple[jt.Var, jt.Var]:
        return volume_filter_grad(self.x, dy, self.window, self.groups)


class _ChannelsLast(Convolution):
    """On a GPU, the fast depthwise kernels for volumes run along the channels."""

    def _blank(self, shape: Sequence[int]) -> View:
        var = jt.empty([shape[0], math.prod(shape[2:]), 1, padded(shape[1])], self.dtype)
        return View.channels_last(var, shape)

    def read(self, var: jt.Var) -> View:
        if (view := self._blank(tuple(var.shape))).samples:
            convert(View.of(var), Epilogue(view))
        return view

    def apply(self, source: View, shape: Sequence[int], back: bool, bias: jt.Var | None) -> jt.Var:
        view, out = self._blank(shape), jt.empty(shape, self.dtype)
        filters = convolution.Filters(self.weight, self.groups)
        filters.apply(source, self.window, back, Epilogue(view, bias))
        convert(view, Epilogue(View.of(out)))
        return out
