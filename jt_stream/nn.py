"""Layers on our kernels, and a pooling head that streams."""

from .ops.attention import AttentionPool
from .ops.layers import DepthwiseConv2d, MaxPool2d

__all__ = ["AttentionPool", "DepthwiseConv2d", "MaxPool2d"]
