"""`Head`: pools features over an item or a bag, and applies a linear layer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jittor as jt
from jittor import nn

from ...ops.pooling import AttentionPool, per_pixel, shared_max, softmax_pool, spatial_dims


class Head(jt.Module):
    """Pools by `kind`: "mean", "max" or "attention", or None if the model pools by itself."""

    def __init__(self, kind: str | None, features: int, outputs: int) -> None:
        self.kind = kind
        self.linear: Any = nn.Linear(features, outputs) if kind or features != outputs else None
        self.attention = AttentionPool(features) if kind == "attention" else None
        if self.linear:
            jt.init.gauss_(self.linear.weight, 0, 0.01 / features**0.5)
            jt.init.zero_(self.linear.bias)

    def pool(self, x: jt.Var, bagged: bool = False, mapped: bool = False) -> dict[str, Any]:
        """Pool a map of features to an "embedding".

        `bagged` adds the "mass", the logarithm of the item's weight in a bag. `mapped` adds a "map"
        of attention scores, or of each output's activation.
        """
        if not self.kind:
            return {"embedding": x}
        dims, result = spatial_dims(x), {}
        if self.attention:
            scores = self.attention.scores(x)
            result["embedding"] = softmax_pool(x, scores)
            if bagged:
                top = scores.max(dims, keepdims=True).stop_grad()
                result["mass"] = (scores - top).exp().sum(dims).log() + top.reshape([-1, 1])
        else:
            result["embedding"] = shared_max(x) if self.kind == "max" else x.mean(dims)
            if bagged:  # the positions that a mask keeps
                result["mass"] = (x[:, :1].stop_grad() * 0 + 1).sum(dims).log()
        if mapped:
            result["map"] = scores if self.attention else self._activation(x)
        return result

    def _activation(self, x: jt.Var) -> jt.Var:
        filters = self.linear.weight.reshape([*self.linear.weight.shape, 1, 1])
        return per_pixel(functools.partial(nn.conv2d, weight=filters, bias=self.linear.bias), x)

    def merge(self, items: Sequence[dict[str, Any]]) -> jt.Var:
        """Return the embedding that `pool` would give for all these items' positions at once."""
        if len(items) == 1:
            return items[0]["embedding"]
        embeddings = jt.stack([item["embedding"] for item in items], 2)
        if self.kind == "max":
            return shared_max(embeddings)
        return softmax_pool(embeddings, jt.stack([item["mass"] for item in items], 2))

    def execute(self, embedding: jt.Var) -> jt.Var:
        return self.linear(embedding) if self.linear else embedding
