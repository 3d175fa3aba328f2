"""Rules for norms. Running statistics move as PyTorch's do, with the unbiased variance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...expressions.tree import call, number, of_map
from ...kernels.statistics.norms import Grouping
from ...stream.ir import ops
from ...stream.trace import views
from ...stream.trace.planes import on_channels, planes, pointwise
from ...stream.trace.proxy import Proxy
from ...stream.trace.recording import Value, refuse
from ...stream.trace.rules.convolutions import affine
from ...stream.trace.rules.norms import normalise
from ..exchange import Spec
from ..registry import VALUES, Call, as_tensor, decomposed, is_map, rewrite, rule, var
from ..summaries import deferred
from .reductions import pixel_count


def _scale_and_shift(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Any, Any]:
    """Return a norm's parameters as Vars, with ones and zeros for those that it lacks."""
    ones = torch.ones(x.shape[1], dtype=x.dtype, device=x.device)
    return var(ones if weight is None else weight), var(ones * 0 if bias is None else bias)


def _by_channel(x: Tensor, record: Any) -> Proxy:
    if 1 in var(x).layout.dims:
        refuse(f"normalises {var(x).layout}, whose second axis is not the channels. Permute it.")
    return on_channels(views.settled(var(x)), 1, record)


def _move_statistics(
    x: Tensor, moments: Value, running: Sequence[Tensor], momentum: float, per_sample: bool
) -> None:
    """Move a running mean and variance towards the `moments` of the planes of x."""

    def moved(moments: Tensor, count: Any, mean: Tensor, variance: Tensor) -> list[Tensor]:
        means, variances = moments
        if per_sample:
            count = count / len(means)
        else:
            variances = variances + (means - means.mean(0)).square()
        unbiased = variances.mean(0) * count / (count - 1)
        pairs = (mean, means.mean(0)), (variance, unbiased)
        return [old.lerp(new.to(old.dtype), momentum) for old, new in pairs]

    count = pixel_count(x[:, :1], [0, *range(2, x.ndim)])
    count = count.reshape(()) if isinstance(count, Tensor) else count
    operands = as_tensor(Proxy(moments).clone().stop_grad(), torch.float64), count, *running
    found = deferred(moved, "move_running_statistics", operands, {}, list(map(Spec.of, running)))
    for tensor, new in zip(running, found, strict=True):
        tensor.copy_(as_tensor(new, tensor.dtype))


@rewrite("batch_norm")
def _batch_norm_of_summary(
    op: Any, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, is_live: bool, *rest: Any
) -> Any:
    """Move the running statistics apart from the norm, whose schema does not say that it does."""
    if not is_live or mean is None or is_map(x):
        return NotImplemented
    found = torch.var_mean(x.detach(), [0, *range(2, x.ndim)])
    for running, new in zip((variance, mean), found, strict=True):
        running.copy_(running.lerp(new.to(running.dtype), rest[0]))
    return op(x, weight, bias, None, None, True, *rest)


@rule("batch_norm")
def _batch_norm(
    _: Call | None,
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    is_live: bool,
    momentum: float,
    eps: float,
    uses_cudnn: bool,
) -> Any:
    if not is_live:
        scale = (variance + eps).rsqrt() if weight is None else weight * (variance + eps).rsqrt()
        shift = -mean * scale if bias is None else bias - mean * scale
        return _by_channel(x, lambda value: affine(value, var(scale), var(shift)))

    def record(value: Value) -> Value:
        grouping = Grouping(x.shape[1], across_samples=True)
        result, moments = normalise(value, grouping, *_scale_and_shift(x, weight, bias), eps)
        if mean is not None:
            _move_statistics(x, moments, (mean, variance), momentum, per_sample=False)
        return result

    return _by_channel(x, record)


def _in_groups(x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> tuple[Proxy, Value]:
    """Record a group norm, and return it with the moments of the planes."""
    own = views.settled(var(x))
    if not views.is_channels_first(own):
        refuse(f"normalises {own.layout}, which is not samples, channels and pixels. Permute it.")
    parameters = _scale_and_shift(x, weight, bias)
    result, moments = normalise(planes(own, x.shape[:2]), Grouping(groups), *parameters, eps)
    return Proxy(result, own.layout), moments


@rule("group_norm")
def _group_norm(
    _: Call, x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *__: Any
) -> Any:
    return _in_groups(x, groups, weight, bias, eps)[0]


@rewrite("instance_norm")
def _instance_norm_of_summary(op: Any, x: Tensor, *rest: Any) -> Any:
    """Decompose it, so that the change to its running statistics is seen."""
    return NotImplemented if is_map(x) else decomposed(op, x, *rest)


@rule("instance_norm")
def _instance_norm(
    _: Call,
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    is_live: bool,
    momentum: float,
    eps: float,
    uses_cudnn: bool,
) -> Any:
    if not is_live:
        return _batch_norm(None, x, weight, bias, mean, variance, False, momentum, eps, False)
    result, moments = _in_groups(x, x.shape[1], weight, bias, eps)
    if mean is not None:
        _move_statistics(x, moments, (mean, variance), momentum, per_sample=True)
    return result


@rewrite("native_batch_norm cudnn_batch_norm")
def _unseen_statistics(op: Any, x: Tensor, _: Any, __: Any, mean: Any, *rest: Any) -> Any:
    if mean is not None and rest[1] and VALUES.get().is_traced(x):
        refuse(f"calls {op} directly. Use torch.nn.functional.batch_norm.")
    return NotImplemented


@rule("layer_norm")
def _layer_norm(
    _: Call, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float, *__: Any
) -> Any:
    dims = list(range(x.ndim - len(shape), x.ndim))
    if len(dims) == 1 and dims[0] not in var(x).layout.dims:
        op = ops.Pointwise(call("layer_norm", of_map(0, math.prod(shape)), number(eps)))
        y = as_tensor(on_channels(var(x), dims[0], lambda own: pointwise(op, [own])), x.dtype, x)
    else:
        variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
        y = (x - mean) * (variance + eps).rsqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias
