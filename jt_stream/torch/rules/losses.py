"""Rules for PyTorch's losses on maps."""

from __future__ import annotations

from typing import Any

import torch

from ...expressions.functions import maximum, stopped
from ...expressions.tree import Expr, call, where
from ...stream.trace.rules.losses import note_classes
from ..exchange import Spec
from ..registry import Call, as_tensor, is_map, rewrite, rule, var
from .activations import log_sigmoid
from .elementwise import absolute, log1p, per_pixel
from .indexing import chosen

#: ATen's codes for a loss's `reduction`.
NONE, MEAN, SUM = range(3)
#: The least logarithm and the least variance in PyTorch's binary cross-entropy.
LEAST_LOG, LEAST_VARIANCE = -100.0, 1e-12


def _reduced(loss: torch.Tensor, reduction: int) -> torch.Tensor:
    return loss if reduction == NONE else loss.mean() if reduction == MEAN else loss.sum()


def _each_pixel(result: Call, build: Any, *operands: Any) -> torch.Tensor:
    """Return a loss before its reduction."""
    tensors = [own for own in operands if isinstance(own, torch.Tensor)]
    spec = Spec.contiguous(torch.broadcast_shapes(*(own.shape for own in tensors)), result.dtype)
    return as_tensor(per_pixel(Call(result.op, [spec]), build, *operands), result.dtype, *tensors)


@rule("mse_loss")
def _squared_error(_: Call, x: torch.Tensor, target: torch.Tensor, reduction: int) -> Any:
    return _reduced((x - target).square(), reduction)


@rule("huber_loss smooth_l1_loss")
def _huber(result: Call, x: Any, target: Any, reduction: int, width: float) -> Any:
    def build(error: Expr, width: Expr) -> Expr:
        size = absolute(error)
        return where(size < width, 0.5 * error * error, width * (size - 0.5 * width))

    if not width:
        return _reduced((x - target).abs(), reduction)
    loss = _each_pixel(result, build, x - target, width)
    is_huber = result.op.overloadpacket is torch.ops.aten.huber_loss
    return _reduced(loss if is_huber else loss / width, reduction)


@rule("binary_cross_entropy_with_logits")
def _logistic(result: Call, x: Any, target: Any, weight: Any, positive: Any, reduction: int) -> Any:
    def build(x: Expr, target: Expr, positive: Expr | None) -> Expr:
        present = target if positive is None else target * positive
        return -(present * log_sigmoid(x) + (1 - target) * log_sigmoid(-x))

    loss = _each_pixel(result, build, x, target, positive)
    return _reduced(loss if weight is None else loss * weight, reduction)


@rule("binary_cross_entropy")
def _binary(result: Call, x: Any, target: Any, weight: Any, reduction: int) -> Any:
    def build(x: Expr, target: Expr) -> Expr:
        """PyTorch bounds the value and the gradient apart, so that both are finite at 0 and 1."""
        yes, no = (stopped(maximum(own, LEAST_LOG)) for own in (call("log", x), log1p(-x)))
        loss = -(target * yes + (1 - target) * no)
        slope = stopped((x - target) / maximum(x * (1 - x), LEAST_VARIANCE))
        return call("straight_through", loss + x * slope, loss)

    loss = _each_pixel(result, build, x, target)
    return _reduced(loss if weight is None else loss * weight, reduction)


@rewrite("cross_entropy_loss nll_loss_nd")
def _with_one_channel(op: Any, x: torch.Tensor, target: torch.Tensor, *rest: Any) -> Any:
    """Take labels of shape (N, 1, *size) too, as an opened image has it."""
    if not is_map(target) or target.ndim != x.ndim or target.shape[1] != 1 or x.shape[1] == 1:
        return NotImplemented
    return op(x, target[:, 0].long(), *rest)


@rule("nll_loss_nd")
def _likelihood(
    _: Call | None,
    logs: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: float = 0.0,
) -> Any:
    """A label that names no class is left out, as the missing pixels of a target are."""
    classes, labels = logs.shape[1], target.unsqueeze(1)
    if is_map(labels):
        named = None if ignored == -100 else ignored  # that is PyTorch's default
        note_classes(var(labels), classes, named, divides=reduction == MEAN)
    is_class = chosen(labels, 1, classes, ignored)
    counts = is_class.to(logs.dtype)
    if weight is not None:
        weight = weight.reshape(-1, *[1] * (logs.ndim - 2))
        logs = logs * weight
    loss = -torch.where(is_class, logs, 0).sum(1)
    if smoothing:
        loss = (1 - smoothing) * loss - smoothing * logs.mean(1) * counts.sum(1)
    if reduction != MEAN:
        return _reduced(loss, reduction)
    return loss.sum() / (counts if weight is None else counts * weight).sum(1).sum()


@rule("cross_entropy_loss")
def _cross_entropy(
    _: Call, x: Any, target: Any, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Any:
    logs = x.log_softmax(1)
    if not target.is_floating_point():
        return _likelihood(None, logs, target, weight, reduction, ignored, smoothing)
    shares = target * (1 - smoothing) + smoothing / x.shape[1] if smoothing else target
    if weight is not None:
        shares = shares * weight.reshape(-1, *[1] * (x.ndim - 2))
    return _reduced(-(logs * shares).sum(1), reduction)


@rule("kl_div")
def _divergence(_: Call, logs: Any, target: Any, reduction: int, log_target: bool = False) -> Any:
    loss = target.exp() * (target - logs) if log_target else target.xlogy(target) - target * logs
    return _reduced(loss, reduction)
