"""Takes the gradient of each sample's own loss with respect to the model's outputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jittor as jt
from jittor import nn

from ..intercept.nests import leaves
from ..ops.function import Grads
from .forward import ForwardPass, map_vars

Loss = Callable[[Any, Any], jt.Var]


def loss_gradients(loss_fn: Loss, forward: ForwardPass, y: Any) -> Grads:
    """Return the gradient of each sample's own loss with respect to each output.

    An unknown loss is called on one sample at a time, since no test can tell a plain mean from one
    whose weights depend on y.
    """
    output = map_vars(forward.output, lambda v: v.detach())
    parts = [part for part in leaves(output) if isinstance(part, jt.Var)]
    targets = [part for part in parts if part.dtype.is_float()]
    total = _known_sum(loss_fn, output, y, forward.count)
    if total is not None:
        grads = jt.grad(total, targets, False)
    else:
        with forward.forbidding_parameters("the loss function uses") as root:
            rows = [_sample_gradients(loss_fn, output, y, n, root) for n in range(forward.count)]
        grads = [jt.concat(column) for column in zip(*rows, strict=True)]
    found = iter(grads)
    return [next(found).stop_grad() if part.dtype.is_float() else None for part in parts]


def _sample_gradients(loss_fn: Loss, output: Any, y: Any, n: int, root: jt.Var) -> list[jt.Var]:
    output, y = map_vars((output, y), lambda v: v[n : n + 1].detach())
    targets = [v for v in leaves(output) if isinstance(v, jt.Var) and v.dtype.is_float()]
    loss = loss_fn(output, y).sum() + root.sum()  # or Jittor would warn that the root is unused
    return list(jt.grad(loss, [*targets, root], False))[:-1]


def _known_sum(loss_fn: Any, output: Any, y: Any, count: int) -> jt.Var | None:
    """Return the sum of the samples' losses if `loss_fn` is one of Jittor's plain means."""
    if not (isinstance(output, jt.Var) and isinstance(y, jt.Var)):
        return None
    layer = type(loss_fn) is nn.CrossEntropyLoss
    if loss_fn is nn.cross_entropy_loss or layer:
        settings = (loss_fn.weight, loss_fn.ignore_index) if layer else (None, None)
        suits = output.ndim == 2 and y.numel() == count and all(s is None for s in settings)
        return nn.cross_entropy_loss(output, y, reduction="sum") if suits else None
    if loss_fn in (nn.mse_loss, nn.l1_loss) and tuple(output.shape) == tuple(y.shape):
        return loss_fn(output, y) * count
    return None
