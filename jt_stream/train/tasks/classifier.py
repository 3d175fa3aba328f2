"""The model of a run: a backbone, a pooling over the whole slide, and a linear layer."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jittor as jt
from jittor import nn
from numpy.typing import NDArray

from ...models.catalogue import backbone
from ...models.config import Config
from ...ops.function import from_numpy
from ...ops.pooling import AttentionPool, per_pixel, shared_max, softmax_pool, spatial_dims
from ...stream.module import Stream, engine_of, keep_tile


class Head(jt.Module):
    def __init__(self, kind: str, features: int, outputs: int) -> None:
        self.kind, self.linear = kind, nn.Linear(features, outputs)
        self.attention = AttentionPool(features) if kind == "attention" else None
        jt.init.gauss_(self.linear.weight, 0, 0.01 / features**0.5)
        jt.init.zero_(self.linear.bias)

    def pool(self, x: jt.Var) -> tuple[jt.Var, jt.Var | None]:
        """The slide's embedding, and the attention scores if there are any."""
        if self.attention:
            scores = self.attention.scores(x)
            return softmax_pool(x, scores), scores
        return shared_max(x) if self.kind == "max" else x.mean(spatial_dims(x)), None

    def execute(self, x: jt.Var, mapped: bool) -> dict[str, Any]:
        """With `mapped`, also a map of attention scores, or of each output's activation."""
        embedding, scores = self.pool(x)
        result = {"scores": self.linear(embedding), "embedding": embedding}
        if mapped:
            weight = self.linear.weight
            filters = weight.reshape([*weight.shape, 1, 1])
            activate = functools.partial(nn.conv2d, weight=filters, bias=self.linear.bias)
            result["map"] = per_pixel(activate, x) if scores is None else scores
        return result


class Classifier(jt.Module):
    #: Whether the result has the head's map.
    mapped = False

    def __init__(
        self, model: str, source: str | Config, channels: int, head: str, outputs: int
    ) -> None:
        self.backbone = backbone(model, source, channels)
        self.head = Head(head, self.backbone.num_features, outputs)

    def execute(self, x: jt.Var) -> dict[str, Any]:
        return self.head.execute(self.backbone.forward_features(x), self.mapped)

    def set_live_norms(self, live: bool) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm):
                layer.is_train = live

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: parameter.numpy() for name, parameter in self.named_parameters()}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for name, parameter in self.named_parameters():
            if name not in arrays or arrays[name].shape != tuple(parameter.shape):
                raise ValueError(
                    f"the checkpoint's {name} is missing or does not fit this run's model"
                )
            parameter.assign(from_numpy(arrays[name], "float32"))


def settle(stream: Stream, shape: tuple[int, ...], cache: int, share: float) -> int | list[int]:
    """Keep to the tile for training on this shape from now on, if such a step can be taken."""
    engine = engine_of(stream)
    schedule = engine.schedule((1, *shape), cache=cache)
    keep_tile(stream, schedule)
    engine.require_fit(schedule, True, share)
    return schedule.tile[0] if len(schedule.tile) == 2 else list(schedule.tile)
