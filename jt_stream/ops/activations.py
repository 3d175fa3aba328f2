"""Activations that Jittor lacks."""

from __future__ import annotations

import jittor as jt


def hard_sigmoid(x: jt.Var) -> jt.Var:
    return jt.nn.relu6(x + 3) / 6


def hard_swish(x: jt.Var) -> jt.Var:
    return x * hard_sigmoid(x)
