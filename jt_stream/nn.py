"""Layers on our kernels."""

from .ops.layers import DepthwiseConv2d, MaxPool2d

__all__ = ["DepthwiseConv2d", "MaxPool2d"]
