"""The fast recipe's steps for a `Loop`: forward, log, backward and moving average."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..intercept.nests import substitute
from ..loop.loop import Batch, OptimiserStep, Step, restoring
from ..ops.arguments import integers
from ..ops.function import cast, derived, substituted, trainable
from .network import Network
from .norms import in_mode
from .optimisers import Schedule, value_at
from .precision import HALVES, in_half


def _detached(nest: Any) -> Any:
    return substitute(nest, lambda v: v.detach().stop_grad() if isinstance(v, jt.Var) else v)


class Forward(Step):
    """Runs the model, and sets the batch's `output` and its `loss`, which is `loss(output, y)`.

    With `training=False`, the model runs in evaluation mode with no gradient. The output is the
    mean over `views`, which are functions of x. `activations` names nodes of a `Network` for `Log`.
    With `dtype` "float16" or "bfloat16", gradients inside the model are multiplied by `loss_scale`.
    Its default suits a mean loss, and a summed loss needs 1.
    """

    def __init__(
        self,
        model: jt.Module,
        loss: Callable[[Any, Any], jt.Var],
        *,
        training: bool = True,
        views: Sequence[Callable[[Any], Any]] = (),
        dtype: str = "float32",
        loss_scale: float | None = None,
        activations: Sequence[str] = (),
    ) -> None:
        if dtype not in ("float32", *HALVES):
            raise ValueError(f"dtype must be float32, float16 or bfloat16, not {dtype!r}")
        if activations and not isinstance(model, Network):
            raise TypeError(
                "activations are named by the nodes of a Network, and this model is not one"
            )
        self._names = list(model._find(activations)) if activations else []
        self._model, self._loss, self._training, self._dtype = model, loss, training, dtype
        if loss_scale is not None and not 0 < loss_scale < math.inf:
            raise ValueError(f"loss_scale must be positive, not {loss_scale}")
        self._scale = loss_scale
        self._views = list(views) or [lambda x: x]

    def __call__(self, batch: Batch) -> None:
        with in_mode(self._model, self._training):
            (first, activations), *others = [self._run(view(batch.x)) for view in self._views]
            total = sum((output for output, _ in others), first)
            batch.output = total / len(self._views) if others else first
            batch.activations = _detached(activations)
            batch.loss = self._loss(batch.output, batch.y)

    def _run(self, x: Any) -> Any:
        if self._dtype == "float32":
            return self._call(x)
        return in_half(self._model, self._call, x, self._dtype, self._scale)

    def _call(self, x: Any) -> tuple[Any, dict[str, jt.Var]]:
        if not self._names:
            return self._model(x), {}
        output = self._model._output
        own = list(self._model._find(output))
        values = self._model(x, own + self._names)
        result = values[output] if isinstance(output, str) else {name: values[name] for name in own}
        return result, {name: values[name] for name in self._names}

    def preserved(self) -> contextlib.AbstractContextManager[Any]:
        return restoring(list({id(p): p for p in self._model.parameters()}.values()))


class Log(Step):
    """Measures the loss, the accuracy of class scores, and the mean and deviation of activations.

    `weights` gives more Vars to measure, by name. Values stay on the device until the pass ends.
    Then `history` has the values of every batch so far, and `summary` returns the pass's means.
    """

    def __init__(self, weights: Mapping[str, jt.Var] | None = None) -> None:
        self.history: dict[str, NDArray[np.float64]] = {}
        self._weights = dict(weights or {})
        self._waiting: dict[str, list[jt.Var]] = defaultdict(list)
        self._sizes: list[int] = []

    def __call__(self, batch: Batch) -> None:
        output, y, loss = _detached((batch.output, batch.y, batch.loss))
        found = {"loss": loss.mean()}
        has_labels = isinstance(y, jt.Var) and y.ndim == 1 and not y.dtype.is_float()
        if has_labels and isinstance(output, jt.Var) and output.ndim == 2:
            guesses = output.argmax(1)[0] if output.shape[1] > 1 else (output[:, 0] > 0).int32()
            found["accuracy"] = (guesses == y).float32().mean()
        for name, var in _detached(batch.activations | self._weights).items():
            flat = cast(var, "float32").reshape([-1])
            mean = found[f"{name} mean"] = flat.mean()
            found[f"{name} std"] = (flat - mean).sqr().mean().sqrt()
        for name, value in found.items():
            self._waiting[name].append(value.stop_grad())
        self._sizes.append(len(y) if hasattr(y, "__len__") else 1)

    def summary(self) -> dict[str, float]:
        waiting, sizes, means = self._waiting, self._sizes, {}
        self._waiting, self._sizes = defaultdict(list), []
        for name, values in waiting.items():
            numbers = np.concatenate(jt.fetch_sync(values)).astype(float)
            self.history[name] = np.concatenate([self.history.get(name, []), numbers])
            means[name] = float(np.average(numbers, weights=sizes))
        if not math.isfinite(means.get("loss", 0)):
            raise FloatingPointError(
                "the loss is not finite. Check the labels against the classes, or lower the rate."
            )
        return means

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        with restoring([], self, "history"):
            self.history = {}
            yield


class Backward(OptimiserStep):
    """Adds the loss's gradients to those that the optimisers hold."""

    def __call__(self, batch: Batch) -> None:
        for number, optimizer in enumerate(self.optimizers, 1):
            if not any(trainable(p) for group in optimizer.param_groups for p in group["params"]):
                raise ValueError("no parameter is trainable. After eval(), call model.train().")
            optimizer.backward(batch.loss, number < len(self.optimizers))
        batch.output, batch.loss = _detached((batch.output, batch.loss))


class MovingAverage(Step):
    """An exponential moving average of a model's parameters and running statistics, as `values`.

    Call it after each optimiser step. Every `every`-th call moves the average as far as that many
    steps of `decay` would. The average is bias-corrected, so the initial values have no part in it.
    """

    def __init__(self, model: jt.Module, decay: Schedule = 0.99, every: int = 1) -> None:
        (self._every,) = integers("every", every, (1,), least=1)
        value_at("decay", decay, 0, 1)
        named = {id(p): (name, p) for name, p in model.named_parameters() if p.dtype.is_float()}
        self._parameters, self._decay, self.steps = dict(named.values()), decay, 0
        self._weight = 0.0
        self.values: dict[str, jt.Var] = _detached(self._parameters)

    def __call__(self, batch: Batch | None = None) -> None:
        self.steps += 1
        if self.steps % self._every == 0 or (batch and batch.warming):
            share = 1 - value_at("decay", self._decay, self.steps - 1, 1) ** self._every
            self._weight += (1 - self._weight) * share
            share /= self._weight or 1
            for name, average in self.values.items():
                average.update(average + (self._parameters[name] - average) * share)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averages for a block. Changes, such as new statistics, go to them."""
        held = self._parameters
        averages = [derived(self.values[name].detach(), p) for name, p in held.items()]
        with substituted(list(held.values()), averages):
            yield
            for name, p in held.items():
                self.values[name].update(p.detach())

    def preserved(self) -> contextlib.AbstractContextManager[Any]:
        return restoring(list(self.values.values()), self, "steps", "_weight")
