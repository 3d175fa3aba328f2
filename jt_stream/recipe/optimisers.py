"""Optimisers whose every hyperparameter is a number or a function of the step."""

from __future__ import annotations

import fnmatch
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jittor as jt
import numpy as np

from .network import unknown_name

Schedule = float | Callable[[int], float]


def value_at(name: str, schedule: Schedule, step: int, most: float = math.inf) -> float:
    """Evaluate a schedule at a step, and check that the value is between 0 and `most`."""
    value = float(schedule(step) if callable(schedule) else schedule)
    if not (0 <= value <= most and math.isfinite(value)):
        raise ValueError(f"{name} must be from 0 to {most}, and is {value} at step {step}")
    return value


class PiecewiseLinear:
    """A schedule that is linear between `values` at `steps`, and constant beyond them."""

    def __init__(self, steps: Sequence[float], values: Sequence[float]) -> None:
        self.steps, self.values = tuple(map(float, steps)), tuple(map(float, values))
        rising = all(a < b for a, b in itertools.pairwise(self.steps))
        if not (rising and 0 < len(self.steps) == len(self.values)):
            raise ValueError(f"give one value for each of rising steps, not {values} at {steps}")

    def __call__(self, step: float) -> float:
        return float(np.interp(step, self.steps, self.values))


class SGD(jt.optim.Optimizer):
    """Stochastic gradient descent with momentum, where each hyperparameter may be a schedule.

    With `d = grad + weight_decay * p` and `v = momentum * v + d`, a step is `p -= lr * (d +
    momentum * v)`, or `p -= lr * v` without `nesterov`. A parameter group may override each
    setting. A schedule gets the number of `steps` taken, from 0, however many `backward` calls went
    into each.
    """

    def __init__(
        self,
        params: Sequence[Any],
        lr: Schedule,
        momentum: Schedule = 0.9,
        weight_decay: Schedule = 0.0,
        nesterov: bool = True,
    ) -> None:
        self.momentum, self.weight_decay, self.nesterov = momentum, weight_decay, nesterov
        self.steps = 0
        super().__init__(list(params), lr)
        groups = self.param_groups.copy()
        self.param_groups.clear()
        for group in groups:
            self.add_param_group(group)

    _SCHEDULED: tuple[str, ...] = ("lr", "momentum", "weight_decay")

    def add_param_group(self, group: dict[str, Any]) -> None:
        known = "params", "nesterov", *self._SCHEDULED
        for key in group.keys() - set(known):
            raise unknown_name("a group's setting", key, known)
        self._settings(group)
        values = [jt.zeros_like(p).stop_grad() for p in group["params"]]
        self.param_groups.append(group | {"values": values})

    def _settings(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {
            name: value_at(name, group.get(name, getattr(self, name)), self.steps)
            for name in self._SCHEDULED
        }

    def step(self, loss: jt.Var | None = None, retain_graph: bool = False) -> None:
        if loss is None and self._Optimizer__zero_grad:
            raise RuntimeError("there is no gradient to step on. Pass a loss, or call backward.")
        settings = list(map(self._settings, self.param_groups))
        self.pre_step(loss, retain_graph)
        for group, now in zip(self.param_groups, settings, strict=True):
            nesterov, momentum = group.get("nesterov", self.nesterov), now["momentum"]
            for p, grad, v in zip(group["params"], group["grads"], group["values"], strict=True):
                if not p.is_stop_grad():
                    direction = self._direction(p, grad, now)
                    v.update(v * momentum + direction)
                    p.update(p - (direction + v * momentum if nesterov else v) * now["lr"])
        self.steps += 1
        self.post_step()

    def _direction(self, p: jt.Var, grad: jt.Var, now: Mapping[str, float]) -> jt.Var:
        return grad + p * now["weight_decay"]


class LARS(SGD):
    """SGD with each `d` times `trust * |p| / (|grad| + weight_decay * |p|)` (You et al., 2017).

    Parameters with one axis, such as biases, are not scaled. Nor is one whose |p| or |grad| is
    zero.
    """

    _SCHEDULED = (*SGD._SCHEDULED, "trust")

    def __init__(
        self,
        params: Sequence[Any],
        lr: Schedule,
        momentum: Schedule = 0.9,
        weight_decay: Schedule = 0.0,
        nesterov: bool = False,
        trust: Schedule = 1e-3,
    ) -> None:
        self.trust = trust
        super().__init__(params, lr, momentum, weight_decay, nesterov)

    def _direction(self, p: jt.Var, grad: jt.Var, now: Mapping[str, float]) -> jt.Var:
        direction = super()._direction(p, grad, now)
        if p.ndim == 1:
            return direction
        p_norm, grad_norm = (var.reshape([-1]).sqr().sum().sqrt() for var in (p, grad))
        ratio = p_norm * now["trust"] / (grad_norm + p_norm * now["weight_decay"]).maximum(1e-30)
        return direction * jt.ternary((p_norm > 0) & (grad_norm > 0), ratio, jt.ones_like(ratio))


def parameter_groups(model: jt.Module, **settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Group parameters by name for any optimiser: `parameter_groups(model, lr={"head": 0.1})`.

    Each key is a prefix of parameter names that ends at a dot or is the whole name, and `*` matches
    anything. The longest matching prefix wins. A prefix that sets no parameter is an error.
    """
    named = {id(p): (name, p) for name, p in model.named_parameters()}.values()
    groups: dict[tuple[str | None, ...], dict[str, Any]] = {}
    for name, p in named:
        chosen = {key: _longest_prefix(name, prefixes) for key, prefixes in settings.items()}
        own = {key: settings[key][prefix] for key, prefix in chosen.items() if prefix is not None}
        groups.setdefault(tuple(chosen.values()), {"params": [], **own})["params"].append(p)
    paths = {
        name.rsplit(".", cut)[0]: None for name, _ in named for cut in range(name.count(".") + 1)
    }
    for position, (key, prefixes) in enumerate(settings.items()):
        for prefix in prefixes.keys() - {chosen[position] for chosen in groups}:
            raise unknown_name(
                f"{key} is set for no parameter, as", prefix, paths.keys() - {prefix}
            )
    return list(groups.values())


def _longest_prefix(name: str, prefixes: Mapping[str, Any]) -> str | None:
    matching = (key for key in prefixes if fnmatch.fnmatchcase(f"{name}.", f"{key.rstrip('.')}.*"))
    return max(matching, key=len, default=None)
