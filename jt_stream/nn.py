"""Layers on our kernels, and a pooling head that streams."""

from .ops.layers import DepthwiseConv2d, MaxPool2d
from .ops.pooling import AttentionPool

__all__ = ["AttentionPool", "DepthwiseConv2d", "MaxPool2d"]
