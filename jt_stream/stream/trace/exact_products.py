"""GPU replacements for the Jittor functions that would lose precision on summaries.

Jittor hands convolutions to cuDNN with TF32 allowed, and float64 to cuDNN and cuBLAS as float32.
"""

from __future__ import annotations

from typing import Any

import jittor as jt
from jittor import nn

from ...kernels.calls.launch import on_gpu
from ...ops.arguments import Size, geometry
from ...ops.convolution import as_plain_convolution, convolve_checked
from ...ops.volumes import conv3d, conv_transpose3d


def conv2d(
    x: jt.Var,
    weight: jt.Var,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> jt.Var:
    shape = geometry(x, tuple(weight.shape)[2:], stride, padding, dilation)
    return convolve_checked(x, weight, bias, groups, shape)


def conv_transpose(
    input: jt.Var,
    weight: jt.Var,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> jt.Var:
    settings = stride, padding, output_padding, dilation
    spread, turned, shape = as_plain_convolution(input, weight, groups, *settings)
    return convolve_checked(spread, turned, bias, groups, shape)


def _conv_layer(layer: nn.Conv, x: jt.Var) -> jt.Var:
    settings = layer.stride, layer.padding, layer.dilation, layer.groups
    return conv2d(x, layer.weight, layer.bias, *settings)


def _conv_transpose_layer(layer: nn.ConvTranspose, x: jt.Var) -> jt.Var:
    settings = layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation
    return conv_transpose(x, layer.weight, layer.bias, *settings)


def matmul(a: jt.Var, b: jt.Var) -> jt.Var:
    """Multiply matrices. Float64 is broadcast to three axes, which Jittor keeps from cuBLAS."""
    if "float64" not in (str(a.dtype), str(b.dtype)) or min(a.ndim, b.ndim) < 2:
        return _STOCK["matmul"](a, b)
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply matrices of {tuple(a.shape)} and {tuple(b.shape)}")
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def matmul_transpose(a: jt.Var, b: jt.Var) -> jt.Var:
    if "float64" not in (str(a.dtype), str(b.dtype)):
        return _STOCK["matmul_transpose" if b.ndim == 2 else "bmm_transpose"](a, b)
    if a.ndim == 1:
        return matmul_transpose(a.unsqueeze(0), b).squeeze(0)
    return matmul(a, b.transpose(*range(b.ndim - 2), b.ndim - 1, b.ndim - 2))


_STOCK = {name: getattr(nn, name) for name in ("matmul", "matmul_transpose", "bmm_transpose")}
_EXACT = {
    id(nn.conv2d): conv2d,
    id(nn.conv_transpose): conv_transpose,
    id(nn.Conv.execute): _conv_layer,
    id(nn.ConvTranspose.execute): _conv_transpose_layer,
    id(nn.conv3d): conv3d,
    id(nn.conv_transpose3d): conv_transpose3d,
    id(nn.matmul): matmul,
    id(nn.matmul_transpose): matmul_transpose,
    id(nn.bmm_transpose): matmul_transpose,
}


def exact(function: Any) -> Any:
    """Return the full-precision replacement of a function on a GPU, or the function itself."""
    return _EXACT.get(id(function), function) if on_gpu() else function
