"""Hands gradients that were computed elsewhere to a Jittor optimiser."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jittor as jt

from .function import trainable


def accumulate(optimizer: Any, grads: Mapping[int, jt.Var]) -> None:
    """Add gradients, keyed by their parameter's `id`, through the optimiser's own `backward`."""
    held = [p for group in optimizer.param_groups for p in group["params"] if trainable(p)]
    if not any(id(p) in grads for p in held):
        raise ValueError("the optimizer holds none of the module's trainable parameters")
    # Adam's bias correction counts every `backward` as a step. Adding to pending gradients is none.
    continues, steps = not optimizer._Optimizer__zero_grad, optimizer.n_step
    optimizer.backward(sum((p * grads.get(id(p), jt.zeros_like(p))).sum() for p in held))
    if continues:
        optimizer.n_step = steps
