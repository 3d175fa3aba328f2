"""Max-pooling."""

from __future__ import annotations

import jittor as jt

from ..kernels.calls.launch import on_gpu
from ..kernels.calls.operands import Epilogue, View, Window
from ..kernels.pooling import max_pool
from .arguments import Geometry, Padding, Size, check_var, geometry
from .function import FirstOrder, Grads, are_plain, cast


def max_pool2d(
    x: jt.Var,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> jt.Var | tuple[jt.Var, jt.Var]:
    """Return the maximum of each window of `x` (N, C, H, W). `stride` defaults to the kernel size.

    Padding never wins: a window that holds nothing else gives minus infinity and no gradient. The
    first maximum in raster order takes the gradient, and NaN counts as the greatest value. With
    `ceil_mode`, a last window that overhangs is kept if it starts before the end of the map.
    `return_indices` adds each winner's `row * W + column`, or -1 where there is none.
    """
    check_var("x", x, "N, C, H, W")
    stride = kernel_size if stride is None else stride
    return pool(x, geometry(x, kernel_size, stride, padding, dilation, ceil_mode), return_indices)


def max_pool3d(
    x: jt.Var,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> jt.Var:
    """Return the maximum of each window of `x` (N, C, D, H, W), by the rules of `max_pool2d`."""
    check_var("x", x, "N, C, D, H, W")
    stride = kernel_size if stride is None else stride
    return pool_volume(x, geometry(x, kernel_size, stride, padding, dilation, ceil_mode))


def pool_volume(x: jt.Var, shape: Geometry) -> jt.Var:
    """Max-pool a checked volume. A CPU pools each slice first, and then along the depth."""
    if on_gpu() and are_plain(x):
        return pool(x, shape, False)
    (batch, channels, depth, height, width), (count, rows, columns) = x.shape, shape.size
    slices = x.reshape([batch, channels * depth, height, width])
    y: jt.Var = pool(slices, Geometry(shape.window.flat, (rows, columns)), False)
    along = Window(*((own[0], rest) for own, rest in zip(shape.window, (1, 1, 1, 0), strict=True)))
    y = y.reshape([batch, channels, depth, rows * columns])
    y = pool(y, Geometry(along, (count, rows * columns)), False)
    return y.reshape([batch, channels, *shape.size])


def stock_geometry(layer: jt.nn.Pool, x: jt.Var) -> Geometry:
    """Return a `jt.nn.Pool`'s geometry. Its ceil mode keeps even a window outside the map."""
    (top, left), (down, across) = layer.padding, layer.stride
    below, beyond = (down - 1, across - 1) if layer.ceil_mode else (0, 0)
    return geometry(x, layer.kernel_size, layer.stride, (left, left + beyond, top, top + below), 1)


def pool(x: jt.Var, geometry: Geometry, return_indices: bool) -> jt.Var | tuple[jt.Var, jt.Var]:
    """Max-pool `x`. The caller has checked the arguments."""
    y, indices = _MaxPool(geometry, return_indices)(x)
    return (y, indices.stop_grad()) if return_indices else y


class _MaxPool(FirstOrder):
    def __init__(self, geometry: Geometry, return_indices: bool) -> None:
        (self.window, self.size), self.return_indices = geometry, return_indices

    def execute(self, x: jt.Var) -> tuple[jt.Var, jt.Var | None]:
        self.shape, self.dtype = tuple(x.shape), x.dtype
        y = jt.empty([*self.shape[:2], *self.size], x.dtype)
        coded = self.return_indices or self.wanted[0]
        self.codes = jt.empty(y.shape if coded else [1] * y.ndim, max_pool.code_dtype(self.window))
        if y.numel():
            to = Epilogue(View.of(y))
            max_pool.forward(View.of(x), self.window, to, View.of(self.codes), coded)
        if not self.return_indices:
            return y, None
        return y, max_pool.locate(self.codes, self.window, (x.shape[2], x.shape[3]))

    def backward(self, upstream: Grads) -> Grads:
        dx = jt.empty(self.shape, self.dtype)
        if dx.numel():
            dy = View.of(cast(upstream[0], self.dtype))
            max_pool.input_grad(dy, View.of(self.codes), self.window, Epilogue(View.of(dx)))
        return [dx]
