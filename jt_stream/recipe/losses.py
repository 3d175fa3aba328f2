"""Losses that Jittor lacks."""

from __future__ import annotations

import jittor as jt


def cross_entropy(scores: jt.Var, labels: jt.Var, smoothing: float = 0.0) -> jt.Var:
    """Return the mean cross-entropy, with a share `smoothing` of each label spread evenly.

    `scores` is (N, classes) and `labels` (N,). A label that names no class makes the loss infinite.
    """
    if scores.ndim != 2 or tuple(labels.shape) != (scores.shape[0],) or labels.dtype.is_float():
        raise ValueError(
            "cross_entropy takes scores (N, classes) and whole-number labels (N,), not "
            f"{tuple(scores.shape)} and {labels.dtype} {tuple(labels.shape)}"
        )
    if not 0 <= smoothing <= 1:
        raise ValueError(f"smoothing must be from 0 to 1, not {smoothing}")
    chosen = (scores.index(1) == labels.unsqueeze(1)).cast(scores.dtype).stop_grad()
    shifted = scores - scores.max(1, keepdims=True).stop_grad()
    wanted = chosen * (1 - smoothing) + smoothing / scores.shape[1]
    losses = shifted.exp().sum(1).log() - (shifted * wanted).sum(1)
    return (losses / chosen.sum(1)).mean()
