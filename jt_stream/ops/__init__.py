"""Differentiable Jittor operations and layers that run on this package's kernels."""

from .depthwise import DepthwiseConv, depthwise_conv1d, depthwise_conv2d, depthwise_conv3d
from .max_pool import max_pool2d, max_pool3d
from .weight_grad import conv_weight_grad

__all__ = [
    "DepthwiseConv",
    "conv_weight_grad",
    "depthwise_conv1d",
    "depthwise_conv2d",
    "depthwise_conv3d",
    "max_pool2d",
    "max_pool3d",
]
