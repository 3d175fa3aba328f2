"""The streaming rule for `jt.Function`s, which bring a gradient of their own."""

from __future__ import annotations

import contextlib
from typing import Any

import jittor as jt
from jittor import nn
from jittor.depthwise_conv import DepthwiseConv

from ....ops.function import FirstOrder
from ....ops.threads import grad_is_off
from .. import bands
from ..dispatch import rule
from ..factors import Factors
from ..proxy import Proxy, is_map, is_proxy
from ..recording import UNKNOWN_REMEDY, recording, refuse
from ..spread import on_summaries, spread
from ..views import planar
from .pools import Resized


@rule(jt.Function.__call__, summaries=True)
def _function(call: Any, function: jt.Function, *args: Any) -> Any:
    if type(function) is DepthwiseConv and is_map(args[0]):
        x, weight = args
        settings = function.stride, function.padding, function.dilation, x.shape[1]
        return nn.conv2d(x, weight, None, *settings)
    known = len(recording().refusals)
    if not isinstance(function, FirstOrder | DepthwiseConv):
        with contextlib.suppress(Exception):  # it may hold any code
            if (result := _seen_into(function, *args)) is not None:
                return result
    del recording().refusals[known:]
    if not any(map(is_map, args)):
        return on_summaries(call, function, *args)
    refuse(
        f"calls {type(function).__name__}, a jt.Function or backward hook whose gradient cannot be "
        f"seen into. {UNKNOWN_REMEDY}"
    )


def _seen_into(function: jt.Function, x: Any, *settings: Any) -> Any:
    """Trace a Function that needs no gradient or whose gradient is a resize, or return None."""
    if grad_is_off() and any(map(is_map, (x, *settings))):
        return function.execute(x, *settings)
    if not (is_proxy(x) and x.ndim == 4) or any(isinstance(own, jt.Var) for own in settings):
        return None
    if not is_map(y := function.execute(x.detach(), *settings)):
        return None
    upstream = Proxy(planar(y.clone()))
    grad = function.grad(upstream.copy_handle())
    if not (isinstance(grad.note, Resized) and grad.note.source is upstream.value):
        return None
    if tuple(grad.shape) != tuple(x.shape) or y.dtype != x.dtype:
        return None
    source = planar(x if is_map(x) else spread(x, Factors.planar(x.shape)))
    # The carrier has the wanted gradient, and adds nothing to the result.
    carrier: Any = Proxy(
        bands.resampled(source, [own and own.transposed for own in grad.note.bands])
    )
    return y.detach() + (carrier - carrier.detach())
