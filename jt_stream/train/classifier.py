"""The model of a run: a backbone, a pooling over the whole slide, and a linear layer."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Mapping
from typing import Any

import jittor as jt
import numpy as np
from jittor import nn
from numpy.typing import NDArray

from ..images.base import MAX_SIDE, Image
from ..images.resample import resized
from ..models.catalogue import backbone
from ..ops.function import from_numpy
from ..ops.pooling import AttentionPool, shared_max, softmax_pool
from ..stream.module import Stream
from ..stream.resources import require_resources

#: What a masked position's feature or score becomes. It fits in float16.
LEFT_OUT = -60_000.0


class Head(jt.Module):
    def __init__(self, kind: str, features: int, outputs: int) -> None:
        self.kind, self.linear = kind, nn.Linear(features, outputs)
        self.attention = AttentionPool(features) if kind == "attention" else None
        jt.init.gauss_(self.linear.weight, 0, 0.01 / features**0.5)
        jt.init.zero_(self.linear.bias)

    def pool(self, x: jt.Var, mask: jt.Var | None) -> tuple[jt.Var, jt.Var | None]:
        """The slide's embedding, and the attention scores if there are any."""

        def masked(values: jt.Var) -> jt.Var:
            return values if mask is None else values * mask + (1 - mask) * LEFT_OUT

        if self.attention:
            scores = masked(self.attention.scores(x))
            return softmax_pool(x, scores), scores
        if self.kind == "max":
            return shared_max(masked(x)), None
        if mask is None:
            return x.mean([2, 3]), None
        return (x * mask).sum([2, 3]) / mask.sum([2, 3]), None

    def execute(
        self, x: jt.Var, mask: jt.Var | None = None, mapped: bool = False
    ) -> dict[str, Any]:
        """With `mapped`, also a map of attention scores, or of each output's activation."""
        embedding, scores = self.pool(x, mask)
        result = {"scores": self.linear(embedding), "embedding": embedding}
        if mapped:
            weight = self.linear.weight
            filters = weight.reshape([*weight.shape, 1, 1])
            result["map"] = nn.conv2d(x, filters, self.linear.bias) if scores is None else scores
        return result


class Classifier(jt.Module):
    """Called on its own it gives the backbone's features, so that a mask can join them."""

    def __init__(
        self, model: str, weights: str | None, channels: int, head: str, outputs: int
    ) -> None:
        self.backbone = backbone(model, weights, channels)
        self.head = Head(head, self.backbone.num_features, outputs)

    def execute(self, x: jt.Var) -> jt.Var:
        return self.backbone.forward_features(x)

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


class Whole(jt.Module):
    """The classifier with its head, for slides without a mask."""

    def __init__(self, classifier: Classifier, mapped: bool) -> None:
        self.classifier, self.mapped = classifier, mapped

    def execute(self, x: jt.Var) -> dict[str, Any]:
        return self.classifier.head(self.classifier(x), None, self.mapped)


class Streamed:
    """Runs a classifier on slides. The `settings` are those of `Stream`."""

    def __init__(self, classifier: Classifier, mapped: bool = False, **settings: Any) -> None:
        self.whole = Stream(Whole(classifier, mapped), **settings)
        self._features = Stream(classifier, **settings)
        self._features._budget = self.whole._budget
        self._head = functools.partial(classifier.head.execute, mapped=mapped)
        self._sizer = Stream(classifier, MAX_SIDE)

    def settle(self, shape: tuple[int, ...], cache: int) -> int:
        """Keep to the tile for training on this shape from now on, if such a step can be taken."""
        plan = self.whole._plan_for((1, *shape), cache)
        require_resources(plan, True, self.whole._scratch or tempfile.gettempdir())
        self.whole._tile = self._features._tile = plan.tile
        return plan.tile[0]

    def call(self, image: Image, mask: Image | None) -> tuple[Stream, dict[str, Any]]:
        """The stream for this slide, and the arguments that it takes besides the image."""
        if mask is None:
            return self.whole, {}
        height, width = self._sizer.plan(image.shape).output_shape[2:]
        # A position counts if the mask covers at least half as much of it as of the best one.
        covered = resized(mask, (height, width)).read(0, 0, height, width)[None]
        kept = (covered >= covered.max() / 2).astype(np.float32)
        return self._features, {"target": kept, "loss": self._head}

    def __call__(self, image: Image, mask: Image | None = None) -> dict[str, Any]:
        stream, arguments = self.call(image, mask)
        result: dict[str, Any] = stream(image, **arguments)
        return result
