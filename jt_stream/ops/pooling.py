"""Pooling over a whole map: by its maximum, and by gated attention (Ilse et al., 2018)."""

from __future__ import annotations

import jittor as jt
from jittor import nn

from .arguments import check_var, integers


def shared_max(x: jt.Var) -> jt.Var:
    """Each plane's maximum. Jittor's counts its gradient once for every pixel of blank glass."""
    ties = (x == x.max([2, 3], keepdims=True)).cast(x.dtype).stop_grad()
    return (x * ties).sum([2, 3]) / ties.sum([2, 3])


def softmax_pool(x: jt.Var, scores: jt.Var) -> jt.Var:
    """The mean of NCHW `x` under the softmax, over all pixels, of one channel of `scores`."""
    weights = (scores - scores.max([2, 3], keepdims=True).stop_grad()).exp()
    return (x * weights).sum([2, 3]) / weights.sum([2, 3])


class AttentionPool(jt.Module):
    """Pools (N, C, H, W) to (N, C), weighting each pixel by the softmax of its `scores`.

    Inside a `Stream` the softmax is taken online, so the map is never assembled.
    """

    def __init__(self, channels: int, hidden: int = 128) -> None:
        (channels,) = integers("channels", channels, (1,), least=1)
        (hidden,) = integers("hidden", hidden, (1,), least=1)
        self.value, self.gate = nn.Conv(channels, hidden, 1), nn.Conv(channels, hidden, 1)
        self.score = nn.Conv(hidden, 1, 1, bias=False)  # a softmax ignores a shift

    def scores(self, x: jt.Var) -> jt.Var:
        """`score(tanh(value(x)) * sigmoid(gate(x)))`, of shape (N, 1, H, W)."""
        check_var("x", x, "N, C, H, W")
        return self.score(self.value(x).tanh() * self.gate(x).sigmoid())

    def execute(self, x: jt.Var) -> jt.Var:
        return softmax_pool(x, self.scores(x))
