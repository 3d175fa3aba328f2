"""BatchNorm with frozen parameters, ghost batches and a fused ReLU, and fresh statistics."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jittor as jt
from jittor import nn

from ..kernels.calls.launch import FLOATS, on_gpu
from ..kernels.statistics import batch_norm
from ..ops.arguments import integers
from ..ops.function import FirstOrder, Grads, cast, float32_value


class BatchNorm(nn.BatchNorm):
    """BatchNorm whose weight and bias start at `scale` and `shift`, and can be frozen there.

    With `relu`, a ReLU follows. On a CPU the layer is one kernel in each direction. Under MPI, each
    rank has its own statistics.
    """

    ghost_size: int | None = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        *,
        scale: float = 1.0,
        shift: float = 0.0,
        freeze_scale: bool = False,
        freeze_shift: bool = False,
        relu: bool = False,
    ) -> None:
        (channels,) = integers("num_features", num_features, (1,), least=1)
        super().__init__(channels, eps, momentum, sync=False)
        self.weight, self.bias = (jt.array([float(value)] * channels) for value in (scale, shift))
        self.weight.requires_grad, self.bias.requires_grad = not freeze_scale, not freeze_shift
        self.relu = relu

    def execute(self, x: jt.Var) -> jt.Var:
        if x.ndim < 2 or x.shape[1] != self.num_features or not min(x.shape):
            raise ValueError(f"this norm takes (N, {self.num_features}, ...), not {tuple(x.shape)}")
        splits = self._splits(x.shape[0]) if self.is_train else 0
        held = self.weight, self.bias, self.running_mean, self.running_var
        if any(type(var) is not jt.Var for var in (x, *held)):  # streamed, or taken per sample
            if splits > 1:
                raise ValueError(f"a batch of more than ghost_size={self.ghost_size} cannot stream")
            y = super().execute(x)
        elif on_gpu() or not self._suits_kernel(x, held):
            y = self._by_jittor(x, splits)
        else:
            return _FusedBatchNorm(self, splits)(x, self.weight, self.bias)
        return nn.relu(y) if self.relu else y

    def _splits(self, count: int) -> int:
        size = min(self.ghost_size or count, count)
        if count % size:
            raise ValueError(f"a batch of {count} does not divide into ghost batches of {size}")
        return count // size

    def _suits_kernel(self, x: jt.Var, held: Sequence[jt.Var]) -> bool:
        forms = {(tuple(var.shape), str(var.dtype)) for var in held}
        return str(x.dtype) in FLOATS and forms == {((x.shape[1],), FLOATS[str(x.dtype)][1])}

    def _by_jittor(self, x: jt.Var, splits: int) -> jt.Var:
        channels, groups = self.num_features, splits or 1
        parts = cast(x, self.weight.dtype).reshape([groups, x.shape[0] // groups, channels, -1])
        weight, bias, mean, variance = (
            var.reshape([1, 1, channels, 1])
            for var in (self.weight, self.bias, self.running_mean, self.running_var)
        )
        if splits:
            mean = parts.mean([1, 3], keepdims=True)
            variance = (parts - mean).sqr().mean([1, 3], keepdims=True)
            for running, seen in ((self.running_mean, mean), (self.running_var, variance)):
                running.update(running + (seen.mean([0, 1, 3]) - running) * self.momentum)
        y = (parts - mean) * (weight / (variance + self.eps).sqrt()) + bias
        return cast(y.reshape(x.shape), x.dtype)


class GhostBatchNorm(BatchNorm):
    """BatchNorm that normalises each group of `ghost_size` samples by its own statistics.

    The running statistics follow the mean of the ghost batches' means and variances, so a
    checkpoint is that of a plain BatchNorm.
    """

    def __init__(self, num_features: int, ghost_size: int, *args: Any, **settings: Any) -> None:
        super().__init__(num_features, *args, **settings)
        (self.ghost_size,) = integers("ghost_size", ghost_size, (1,), least=1)


class _FusedBatchNorm(FirstOrder):
    """BatchNorm's fused CPU kernel. `splits` counts the ghost batches, and is 0 in evaluation."""

    def __init__(self, layer: BatchNorm, splits: int) -> None:
        self.layer, self.splits, self.relu = layer, splits, layer.relu

    def execute(self, x: jt.Var, weight: jt.Var, bias: jt.Var) -> jt.Var:
        self.x, layer = x, self.layer
        running = layer.running_mean, layer.running_var
        settings = self.splits, float32_value(layer.eps), layer.momentum, self.relu
        y, self.statistics, *moved = batch_norm.forward(x, (weight, bias, *running), *settings)
        for var, value in zip(running, moved, strict=True) if self.splits else ():
            var.update(value)
        return y

    def backward(self, upstream: Grads) -> Grads:
        dy = cast(upstream[0], self.x.dtype)
        grads = batch_norm.backward(self.x, dy, self.statistics, self.splits, self.relu)
        return [grad if wanted else None for grad, wanted in zip(grads, self.wanted, strict=True)]


@contextlib.contextmanager
def in_mode(model: jt.Module, training: bool) -> Iterator[None]:
    """Set training or evaluation mode for a block. Unlike `eval()`, this freezes no parameter."""
    modes = [(layer, getattr(layer, "is_train", True)) for layer in model.modules()]
    try:
        for layer, _ in modes:
            layer.is_train = training
        with contextlib.nullcontext() if training else jt.no_grad():
            yield
    finally:
        for layer, mode in modes:
            layer.is_train = mode


def recompute_norm_stats(model: jt.Module, batches: Iterable[Any]) -> None:
    """Set each BatchNorm's running statistics to their mean over the batches, weighted by size.

    `batches` gives inputs, or pairs of input and target. Frozen norms stay as they are.
    """
    norms = [(m, m.momentum) for m in model.modules() if isinstance(m, nn.BatchNorm)]
    seen = 0
    try:
        with in_mode(model, training=False):
            for batch in batches:
                x = batch[0] if isinstance(batch, tuple | list) else batch
                count = x.shape[0] if hasattr(x, "ndim") else 1
                seen += count
                for norm, _ in norms:
                    norm.is_train, norm.momentum = True, count / seen
                model(x)
                jt.sync_all()
    finally:
        for norm, momentum in norms:
            norm.momentum = momentum
    if not seen:
        raise ValueError("there are no batches to take statistics from")
