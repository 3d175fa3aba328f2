"""Layers that run on our kernels, a pooling head that streams, and 1-D and 3-D layers."""

from .ops.layers import DepthwiseConv2d, MaxPool2d
from .ops.layers_nd import (
    AvgPool1d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose3d,
    Dropout3d,
    MaxPool1d,
    Upsample,
)
from .ops.pooling import AttentionPool

__all__ = [
    "AttentionPool",
    "AvgPool1d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose3d",
    "DepthwiseConv2d",
    "Dropout3d",
    "MaxPool1d",
    "MaxPool2d",
    "Upsample",
]
