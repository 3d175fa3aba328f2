"""`PoolingLearner`: a backbone and a head that pools it over an item or a bag."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...ops.function import from_numpy
from ...ops.threads import inferring
from ...stream.module import Stream
from ...stream.plan.mask import Mask
from ..data.samples import Sample
from ..encoders.cache import FeatureCache
from ..encoders.spec import CacheSpec, ModelSpec, is_user_model
from .base import Learner, Part
from .head import Head

#: A head on cached features takes tiles this wide, with this many values for each pixel of the
#: backbone's tile, as a stem's map has. At the backbone's own tile it takes twice as long.
HEAD_WIDTH, HEAD_VALUES = 256, 16


class PoolingLearner(Learner):
    """`task` is a `ImageLevelTask`."""

    def __init__(self, spec: ModelSpec, task: Any) -> None:
        self.task = task
        super().__init__(spec)

    def _features(self, x: jt.Var) -> jt.Var:
        return getattr(self.model.backbone, "forward_features", self.model.backbone)(x)

    def _head(self) -> Head:
        model, kind = self.spec.model, self.spec.head
        if not is_user_model(model):
            return Head(kind, self.model.backbone.num_features, self.task.outputs)
        shape = self._probe(self._features)
        if len(shape) == 2 + self.spec.ndim:
            return Head(kind, shape[1], self.task.outputs)
        if len(shape) != 2 or kind != "mean" or self.spec.bagged:
            raise ValueError(
                f"{model} gives {shape} for an input of {self._probe_shape}. It must give a map of "
                "features, as forward_features does, or a vector without --head and --bag."
            )
        return Head(None, shape[1], self.task.outputs)

    def _forward(self, x: jt.Var) -> dict[str, Any]:
        return self.model.head.pool(self._features(x), self.spec.bagged)

    def mapped_stream(self) -> Stream:
        """Its result also has the head's map."""
        return self._stream(lambda x: self.model.head.pool(self._features(x), mapped=True))

    # The frozen stages, and the rest.

    @property
    def _pools_frozen(self) -> bool:
        """Whether nothing learns before the embedding, which is then all that need be kept."""
        return self.spec.freeze == "all" and not self.model.head.attention

    def _prefix(self, x: jt.Var) -> jt.Var:
        if self.spec.freeze != "all":
            return functools.reduce(lambda y, layer: layer(y), self.frozen, x)
        return self._features(x)

    def _suffix(self, x: jt.Var) -> dict[str, Any]:
        x = functools.reduce(lambda y, layer: layer(y), self.thawed or (), x)
        return self.model.head.pool(x, self.spec.bagged)

    def bind(
        self, mean: Sequence[float], std: Sequence[float], cache: CacheSpec | None, **resources: Any
    ) -> None:
        super().bind(mean, std, cache, **resources)
        self._cache = None
        if cache and self.thawed is not None:
            spec, modules = (
                self.spec,
                [m for m in self.frozen if isinstance(m, jt.Module)],
            )
            function = self._forward if self._pools_frozen else self._prefix
            graph = Stream(Part(self.model, function)).plan(self._probe_shape).graph
            source = is_user_model(spec.model) and Path(spec.model.rpartition(":")[0]).read_bytes()
            facts = str(graph), source, self.config, list(mean), list(std), resources["dtype"]
            weights = (p.numpy() for module in modules for p in module.parameters())
            self._cache = FeatureCache(cache, weights, facts)

    @functools.cached_property
    def _halves(self) -> tuple[Stream, Stream]:
        """The second's tile is in positions of the first's output."""
        prefix = self._stream(self._prefix)
        plan = prefix.plan(self._probe_shape)
        tile = self._resources["tile"] or plan.tile
        sides = np.maximum(np.floor_divide(tile, plan.stride), 1).astype(int).tolist()
        if not self.thawed and len(sides) == 2:
            area = HEAD_VALUES * np.broadcast_to(tile, 2).prod() // plan.output_shape[1]
            sides = [max(int(area) // HEAD_WIDTH, 1), HEAD_WIDTH]
        return prefix, Stream(Part(self.model, self._suffix), **self._resources | {"tile": sides})

    def _fill_cache(self, cache: FeatureCache, sample: Sample) -> None:
        image, mask = sample.image(self.mean), sample.mask
        if self._pools_frozen:
            values = np.hstack([own.numpy() for own in self.stream(image, mask=mask).values()])
            cache.write(sample, values.shape, lambda array: array.__setitem__(..., values))
            return
        prefix, shape = self._halves[0], (1, *image.shape)
        plan = prefix.plan(shape)
        if len(plan.output_shape) != len(shape):
            return
        if mask and self.thawed:
            # Later stages see the glass around what is kept, and statistics must not.
            if plan.phases > 1:
                return
            whole = self.stream.plan(shape)
            mask = _grown(mask, np.add(whole.receptive_field, whole.stride) / shape[2:])
        cache.write(sample, plan.output_shape, lambda array: prefix(image, out=array, mask=mask))

    def embed(self, sample: Sample) -> dict[str, Any]:
        """What the head's `pool` gives for an item."""
        cache = self._cache
        kept = cache.read(sample) if cache else None
        if cache and kept is None and cache.takes(sample):
            with inferring():
                self._fill_cache(cache, sample)
            kept = cache.read(sample)
        if kept is None:
            return self.stream(sample.image(self.mean), mask=sample.mask)
        if not self._pools_frozen:
            return self._halves[1](kept, mask=sample.mask)
        if not self.spec.bagged:
            return {"embedding": _var(kept)}
        return {"embedding": _var(kept[:, :-1]), "mass": _var(kept[:, -1:])}

    def _scores(self, items: Sequence[dict[str, Any]]) -> jt.Var:
        return self.model.head(self.model.head.merge(items)).reshape([-1])

    def _values(self, scores: jt.Var) -> NDArray[np.float64]:
        """NaN, unless all scores are finite."""
        numbers = scores.numpy().astype(float)
        return self.task.values(numbers) if np.isfinite(numbers).all() else numbers * np.nan

    def assess(self, case: Sequence[Sample]) -> tuple[jt.Var, NDArray[np.float64]]:
        scores = self._scores(list(map(self.embed, case)))
        return self.task.loss(scores, np.array(case[0].item.target)), self._values(scores)

    @classmethod
    def predict(cls, ensemble: Sequence[Self], sample: Sample, probabilities: bool) -> Any:
        with inferring():
            return cls.prediction_of(
                ensemble, [[own.embed(sample)] for own in ensemble], sample.item.name
            )

    @classmethod
    def pool(cls, ensemble: Sequence[Self], predictions: Sequence[Any]) -> Any:
        """One prediction for a bag, from those for its items."""
        bags = [
            [
                {
                    "embedding": _var(np.split(own.embedding, len(ensemble))[fold][None]),
                    "mass": _var(np.array([[own.masses[fold]]])),
                }
                for own in predictions
            ]
            for fold in range(len(ensemble))
        ]
        with inferring():
            return cls.prediction_of(ensemble, bags, "the bag")

    @classmethod
    def prediction_of(
        cls, ensemble: Sequence[Self], bags: Sequence[Sequence[dict[str, Any]]], name: str
    ) -> Any:
        """From what each member's head has pooled of each item."""
        pairs = list(zip(ensemble, bags, strict=True))
        values = np.mean([own._values(own._scores(bag)) for own, bag in pairs], 0)
        if not np.isfinite(values).all():
            raise ValueError(f"the scores of {name} are not finite. Look for NaN in the image.")
        embedding = np.concatenate([own.model.head.merge(bag).numpy()[0] for own, bag in pairs])
        masses = [
            float(np.logaddexp.reduce([item["mass"].item() for item in bag]))
            for bag in bags
            if "mass" in bag[0]
        ]
        return ensemble[0].task.prediction(values, embedding, masses)


def _var(array: NDArray[Any]) -> jt.Var:
    return from_numpy(np.array(array), "float32").stop_grad()


def _grown(mask: Mask, shares: NDArray[np.float64]) -> Mask:
    """By these shares of each side."""
    from scipy import ndimage  # slow to import

    reach = np.ceil(np.minimum(shares, 1) * mask.pixels.shape).astype(int) + 1
    return Mask(ndimage.maximum_filter(mask.pixels, 2 * reach + 1, mode="constant"))
