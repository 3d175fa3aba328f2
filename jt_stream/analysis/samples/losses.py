"""The gradient of each sample's own loss by the model's outputs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...ops.function import Grads, from_numpy
from ...stream.symbol import leaves, substitute
from .forward import Forward

Loss = Callable[[Any, Any], jt.Var]
Arrays = Sequence[NDArray[Any]]

#: For each loss function seen: 0 if it has been a plain sum, 1 a plain mean, and None if neither.
_POWERS: weakref.WeakKeyDictionary[Loss, int | None] = weakref.WeakKeyDictionary()


def loss_gradients(loss_fn: Loss, forward: Forward, y: Any) -> Grads:
    """A function is taken sample by sample until that has shown it to be a plain sum or mean.

    From then on the whole batch serves, while a part of it agrees. A weighted mean does not.
    """
    count = forward.count

    def of(start: int, stop: int) -> list[jt.Var]:
        def part(value: Any) -> Any:
            if not isinstance(value, jt.Var):
                return value
            return (value if stop - start == count else value[start:stop]).detach()

        output = substitute(forward.output, part)
        targets = [v for v in leaves(output) if isinstance(v, jt.Var) and v.dtype.is_float()]
        return list(jt.grad(loss_fn(output, substitute(y, part)).sum(), targets, False))

    def scaled(size: int, power: int) -> Arrays:
        return [grad * size**power for grad in jt.fetch_sync(of(0, size))]

    power, half, grads = _POWERS.get(loss_fn), (count + 1) // 2, None
    if power is not None:
        grads = scaled(count, power)
        if not _agree(scaled(half, power), [grad[:half] for grad in grads]):
            grads = _POWERS[loss_fn] = None
    if grads is None:
        rows = [jt.fetch_sync(of(n, n + 1)) for n in range(count)]
        grads = [np.concatenate(column) for column in zip(*rows, strict=True)]
        if loss_fn not in _POWERS and count > 1 and any(grad.any() for grad in grads):
            _POWERS[loss_fn] = next((p for p in (0, 1) if _agree(scaled(count, p), grads)), None)
    found = iter(grads)
    return [
        from_numpy(next(found), str(v.dtype)) if v.dtype.is_float() else None
        for v in forward.outputs
    ]


def _agree(first: Arrays, second: Arrays) -> bool:
    pairs = zip(first, second, strict=True)
    return all(np.linalg.norm(a - b) <= 1e-5 * np.linalg.norm(b) for a, b in pairs)
