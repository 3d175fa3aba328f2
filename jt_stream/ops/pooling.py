"""Pooling over a whole map: by its maximum, and by gated attention (Ilse et al., 2018)."""

from __future__ import annotations

from collections.abc import Callable

import jittor as jt
from jittor import nn

from .arguments import check_var, integers


def spatial_dims(x: jt.Var) -> list[int]:
    return list(range(2, x.ndim))


def per_pixel(layer: Callable[[jt.Var], jt.Var], x: jt.Var) -> jt.Var:
    """Apply a 2-D layer that treats each pixel alone to a signal, an image or a volume."""
    if x.ndim == 4:
        return layer(x)
    batch, channels, *size = x.shape
    return layer(x.reshape([batch, channels, -1, size[-1]])).reshape([batch, -1, *size])


def shared_max(x: jt.Var) -> jt.Var:
    """Return each plane's maximum. Ties share its gradient, where Jittor gives each all of it."""
    dims = spatial_dims(x)
    ties = (x == x.max(dims, keepdims=True)).cast(x.dtype).stop_grad()
    return (x * ties).sum(dims) / ties.sum(dims)


def softmax_pool(x: jt.Var, scores: jt.Var) -> jt.Var:
    """Return each plane's mean, weighted by the softmax over all pixels of one-channel `scores`."""
    dims = spatial_dims(x)
    weights = (scores - scores.max(dims, keepdims=True).stop_grad()).exp()
    return (x * weights).sum(dims) / weights.sum(dims)


class AttentionPool(jt.Module):
    """Pools (N, C, *size) to (N, C), weighting each pixel by the softmax of its `scores`.

    Inside a `Stream` the softmax is taken online, so the map is never assembled.
    """

    def __init__(self, channels: int, hidden: int = 128) -> None:
        (channels,) = integers("channels", channels, (1,), least=1)
        (hidden,) = integers("hidden", hidden, (1,), least=1)
        self.value, self.gate = nn.Conv(channels, hidden, 1), nn.Conv(channels, hidden, 1)
        self.score = nn.Conv(hidden, 1, 1, bias=False)  # a softmax ignores a shift

    def scores(self, x: jt.Var) -> jt.Var:
        """Return `score(tanh(value(x)) * sigmoid(gate(x)))`, of shape (N, 1, *size)."""
        layouts = {3: "N, C, L", 5: "N, C, D, H, W"}
        check_var("x", x, layouts.get(getattr(x, "ndim", 4), "N, C, H, W"))
        return per_pixel(lambda v: self.score(self.value(v).tanh() * self.gate(v).sigmoid()), x)

    def execute(self, x: jt.Var) -> jt.Var:
        return softmax_pool(x, self.scores(x))
