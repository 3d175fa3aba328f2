"""`accelerate`, which switches an existing model's layers to this package's kernels."""

from __future__ import annotations

from typing import Any, TypeVar

import jittor as jt

from ..kernels.calls.launch import FLOATS, on_gpu
from .arguments import geometry
from .convolution import convolve
from .max_pool import pool, stock_geometry
from .retrofit import retrofit

Model = TypeVar("Model", bound=jt.Module)


def accelerate(model: Model, *, tf32: bool = True) -> Model:
    """Make the model's `nn.Conv` layers and max-pools use our kernels, and return it.

    The change is in place. Parameters, checkpoint keys and, up to rounding, results stay the same.
    A layer runs its stock code for any call that our kernels do not cover, such as one with
    mixed dtypes. On a GPU, dense float32 convolutions stay on Jittor's own calls, which round
    their inputs to 11 bits. With `tf32=False` they go to cuDNN in true float32.
    """
    retrofit(model, AcceleratedConv)
    for layer in model.modules():
        if isinstance(layer, AcceleratedConv):
            layer.tf32 = tf32
    retrofit(model, AcceleratedPool)
    return model


def _is_supported(x: jt.Var) -> bool:
    plain = not jt.flags.amp_reg
    return plain and x.ndim == 4 and str(x.dtype) in FLOATS and min(tuple(x.shape)[1:]) > 0


class AcceleratedConv(jt.nn.Conv):
    """An `nn.Conv` that uses our kernels for every call that they support."""

    tf32 = False

    def execute(self, x: jt.Var) -> jt.Var:
        rounds = self.tf32 and on_gpu() and x.dtype == "float32" and self.groups != self.in_channels
        if rounds or not (_is_supported(x) and self._fits(x)):
            return super().execute(x)
        shape = geometry(x, self.kernel_size, self.stride, self.padding, self.dilation)
        return convolve(x, self.weight, self.bias, self.groups, shape)

    def _fits(self, x: jt.Var) -> bool:
        """Return whether the parameters, which users may replace, match the settings and `x`."""
        shapes = [(self.weight, (self.out_channels, x.shape[1] / self.groups, *self.kernel_size))]
        if self.bias is not None:
            shapes.append((self.bias, (self.out_channels,)))
        dtype = str(x.dtype)
        return all(tuple(p.shape) == shape and str(p.dtype) == dtype for p, shape in shapes)


class AcceleratedPool(jt.nn.Pool):
    """An `nn.Pool` that uses our kernels for max-pooling."""

    def execute(self, x: jt.Var) -> Any:
        if self.op != "maximum" or not _is_supported(x):
            return super().execute(x)
        return pool(x, stock_geometry(self, x), bool(self.return_indices))
