"""Finds a layer through which one sample's output depends on another sample."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..intercept.interceptor import layer_calls
from ..intercept.nests import leaves, substitute
from ..ops.function import Grads, from_numpy, trainable
from ..stream.module import Stream
from .accumulators import Norms
from .forward import ForwardPass, map_vars

#: For each model, the batch sizes, layers and modes with which it has passed the check.
_CHECKED: weakref.WeakKeyDictionary[jt.Module, set[Any]] = weakref.WeakKeyDictionary()


def weighted(grads: Grads, weights: NDArray[Any]) -> Grads:
    """Multiply each sample's gradients by that sample's weight."""
    return [
        g if g is None else g * from_numpy(weights.reshape(-1, *[1] * (g.ndim - 1)), str(g.dtype))
        for g in grads
    ]


def require_separate_samples(model: jt.Module, inputs: Sequence[Any], count: int) -> None:
    """Refuse a model whose samples affect each other, and name the layer. A pass is cached."""
    layers = model.named_modules()
    for name, layer in layers:
        if isinstance(layer, jt.nn.BatchNorm) and layer.is_train:
            raise _mixing_error(name, layer, "Call js.freeze_norm_stats(model), or use GroupNorm.")
    # The count matters, since a constant whose first axis is as long is taken for the batch.
    form = count, *((id(layer), getattr(layer, "is_train", None)) for _, layer in layers)
    if count == 1 or isinstance(model, Stream) or form in _CHECKED.setdefault(model, set()):
        return  # a Stream takes each sample alone
    if _mixes_samples(model, inputs, count):
        calls = _layer_inputs(model, inputs)
        culprits = ((n, layer) for n, layer, given in calls if _mixes_samples(layer, given, count))
        remedy = "Keep each sample's computation to its own row of the first axis."
        raise _mixing_error(*next(culprits, ("", model)), remedy)
    _CHECKED[model].add(form)


def _mixing_error(name: str, layer: jt.Module, remedy: str) -> ValueError:
    where = f"layer '{name}' ({type(layer).__name__})" if name else type(layer).__name__
    return ValueError(f"No per-sample gradient: {where} mixes the samples of a batch. {remedy}")


def _mixes_samples(model: jt.Module, inputs: Sequence[Any], count: int) -> bool:
    """Whether one sample's output gives the others a gradient, or changes with their values."""
    inputs = map_vars(inputs, lambda v: v.detach())
    targets = [v for v in leaves(inputs) if trainable(v) and v.shape[0] == count]
    forward, rng = ForwardPass(model, inputs, count), np.random.default_rng(0)
    upstream = [
        from_numpy(rng.normal(size=tuple(y.shape)), str(y.dtype)) if y.dtype.is_float() else None
        for y in forward.outputs
    ]
    accumulator, grads = forward.backward(Norms, weighted(upstream, np.arange(count) == 0), targets)
    others = accumulator.norms()[1:], *(grad.numpy()[1:] for grad in grads)
    return any((np.abs(part) > 0).any() for part in others) or _outputs_mix(model, inputs, count)


def _outputs_mix(model: jt.Module, inputs: Sequence[Any], count: int) -> bool:
    """Whether the first or last sample's output changes when the others become copies of it.

    This sees mixing that has no gradient. It cannot judge a model that draws random numbers.
    """

    def outputs(rows: NDArray[Any]) -> list[NDArray[Any]]:
        def chosen(v: jt.Var) -> jt.Var:
            return from_numpy(v.numpy()[rows], str(v.dtype)) if v.shape[0] == count else v

        results = ForwardPass(model, map_vars(inputs, chosen), count).outputs
        return [y.numpy().astype(float) for y in results]

    def differ(first: Sequence[NDArray[Any]], second: Sequence[NDArray[Any]], row: Any) -> bool:
        pairs = [(a[row], b[row]) for a, b in zip(first, second, strict=True)]
        return not all(np.linalg.norm(a - b) <= 1e-4 * np.linalg.norm(a) for a, b in pairs)

    usual = outputs(np.arange(count))
    return not differ(usual, outputs(np.arange(count)), ...) and any(
        differ(usual, outputs(np.full(count, row)), row) for row in (0, count - 1)
    )


def _layer_inputs(model: jt.Module, inputs: Sequence[Any]) -> list[tuple[str, jt.Module, Any]]:
    """Return (name, layer, inputs) of each call that keeps the batch axis, inner layers first."""
    names = {id(layer): name for name, layer in model.named_modules()}
    found = []

    def watched(call: Any, layer: jt.Module, *args: Any, **kwargs: Any) -> Any:
        given = substitute(args, lambda v: v.clone() if type(v) is jt.Var else v)
        result = call(layer, *args, **kwargs)
        parts = leaves((args, result))
        whole = all(type(v) is jt.Var for v in parts) and len({v.shape[0] for v in parts}) == 1
        if whole and not kwargs and id(layer) in names:
            found.append((names[id(layer)], layer, given))
        return result

    with layer_calls(watched):
        model(*inputs)
    return found
