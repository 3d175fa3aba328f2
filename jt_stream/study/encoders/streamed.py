"""`StreamedEncoder`: a convolutional backbone that runs tile by tile."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jittor as jt

from ...analysis.saliency import add_saliency
from ...images.opened import Opened, cache_bytes, read_middle
from ...models.catalogue import backbone
from ...models.config import IMAGENET_MEAN, IMAGENET_STD, Config, config_of
from ...models.own import claim, from_file
from ...models.stages import Layers, split_after
from ...models.weights import load_weights, locate, read_weights, unwrapped
from ...ops.foreign import Foreign
from ...ops.function import trainable
from ...stream.module import Stream, engine_of, keep_tile
from ..data.samples import Sample
from .base import Encoder, Model, Readout, StepPlan
from .spec import STATE_KEYS, CacheSpec, ModelSpec, is_user_model

#: By `ndim`, the side of the input on which a model's shapes are found.
PROBE_SIDES = {2: 256, 3: 64}
#: By `ndim`, the sides of two trial steps. The first compiles, and the second is timed.
TRIAL_SIDES = {2: (128, 1024), 3: (32, 96)}


class ModelFunction(jt.Module):
    """Wraps a function of a model's layers as a module, so that it can be streamed."""

    def __init__(self, model: Model, function: Callable[[jt.Var], Any]) -> None:
        self.model, self._function = model, function

    def execute(self, x: jt.Var) -> Any:
        return self._function(x)


class StreamedEncoder(Encoder):
    """Streams a backbone and the readout as one network, so that the features are never whole."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self._probe_shape = 1, spec.channels, *[PROBE_SIDES[spec.ndim]] * spec.ndim
        self.backbone = _user_model(spec) if is_user_model(spec.model) else self._named_model()
        config = config_of(self.backbone)
        self.config = {"norm_eps": config.norm_eps, "same_padding": config.same_padding}
        if isinstance(self.backbone, Foreign):
            self.config[STATE_KEYS] = _unusual_keys(self.backbone)
        stated: Any = [getattr(self.backbone, name, None) for name in ("mean", "std")]
        if not all(isinstance(values, list | tuple) and len(values) == 3 for values in stated):
            stated = IMAGENET_MEAN, IMAGENET_STD
        self.normalisation = list(map(float, stated[0])), list(map(float, stated[1]))
        self._frozen_layers: Layers = [self.backbone] if spec.freeze else ()
        #: The layers after the frozen ones, or None if the order of a user's layers is unknown.
        self._later_layers: Layers | None = ()
        if spec.freeze and spec.freeze != "all":
            self._frozen_layers, self._later_layers = split_after(self.backbone, spec.freeze)
        self.frozen = [layer for layer in self._frozen_layers if isinstance(layer, jt.Module)]

    def _named_model(self) -> jt.Module:
        spec = self.spec
        config = Config(**{key: own for key, own in spec.config.items() if key in Config._fields})
        return backbone(spec.model, spec.weights or config, spec.channels)

    def _features(self, x: jt.Var) -> Any:
        return getattr(self.backbone, "forward_features", self.backbone)(x)

    def _probe(self, function: Callable[[jt.Var], Any]) -> tuple[int, ...]:
        """Return the shape of a function's result. Refuses a function that cannot be streamed."""
        shapes = []

        def noting(x: jt.Var) -> jt.Var:
            if not isinstance(y := function(x), jt.Var):
                raise TypeError(f"{self.spec.model} must return one Var, not a {type(y).__name__}")
            shapes.append(tuple(y.shape))
            return y

        Stream(ModelFunction(Model(self.backbone), noting)).plan(self._probe_shape)
        return shapes[0]

    @property
    def takes_statistics(self) -> bool:
        features = Stream(ModelFunction(Model(self.backbone), self._features))
        return bool(features.plan(self._probe_shape).phases > 1)

    def feature_shape(self) -> tuple[int, bool]:
        if not (is_user_model((spec := self.spec).model) or isinstance(self.backbone, Foreign)):
            return self.backbone.num_features, True
        is_map = len(shape := self._probe(self._features)) == 2 + spec.ndim
        if not is_map and (len(shape) != 2 or spec.head == "max" or spec.bagged):
            raise ValueError(
                f"{spec.model} gives {shape} for an input of {self._probe_shape}. It must give a "
                "map of features, as forward_features does, or a vector, but not for max or bags."
            )
        return shape[1], is_map

    def bind(self, model: Model, readout: Readout, cache: CacheSpec | None, **options: Any) -> None:
        self._model, self._readout, self._cache_spec = model, readout, cache
        self._mean, self._std, self.resources = options.pop("mean"), options.pop("std"), options
        self._stream = self._stream_with(readout)

    def _stream_with(self, readout: Readout) -> Stream:
        return self._stream_of(lambda x: readout(self._features(x)))

    def _stream_of(self, function: Callable[[jt.Var], Any]) -> Stream:
        module = ModelFunction(self._model, function)
        return Stream(module, **self.resources, mean=self._mean, std=self._std)

    def reserve(self, shape: tuple[int, ...], held: int, share: float) -> int | list[int]:
        engine = engine_of(self._stream)
        schedule = engine.schedule((1, *shape), cache=held)
        keep_tile(self._stream, schedule)
        engine.compiler.require_fit(schedule, True, share)
        self.resources["tile"] = schedule.by_axis(schedule.tile)
        return schedule.tile[0] if len(schedule.tile) == 2 else list(schedule.tile)

    def encode(self, sample: Sample) -> Any:
        return self._stream(sample.image(self._mean), mask=sample.mask)

    def add_saliency(
        self, sample: Sample, readout: Readout, score: Callable[[Any], jt.Var], total: Any
    ) -> None:
        stream = self._stream_with(readout)
        add_saliency(stream, sample.image(self._mean), score, total, mask=sample.mask)

    def plan(self, image: Opened, size: Sequence[int]) -> StepPlan:
        engine = engine_of(self._stream)
        schedule = engine.schedule((1, image.shape[0], *size), cache=cache_bytes(image))
        keep_tile(self._stream, schedule)
        edges = [axis.cells[0, :-1, 1] for axis in schedule.grid.axes]
        return StepPlan(str(schedule), engine.compiler.step_bytes(schedule), edges)

    def time_step(self, image: Opened) -> tuple[float, float]:
        learned = list(filter(trainable, self._stream.parameters()))
        for side in TRIAL_SIDES[self.spec.ndim]:
            start, pixels = time.perf_counter(), read_middle(image, side)
            result = self._stream(pixels[None])
            result = (result["embedding"] if isinstance(result, dict) else result).sync()
            forward = time.perf_counter() - start
            jt.sync(jt.grad(result.sum(), learned, False))
        share = pixels.size / math.prod(image.shape)
        return forward / share, (time.perf_counter() - start) / share


def _user_model(spec: ModelSpec) -> jt.Module:
    claim(module := from_file(spec.model), spec.model)
    if spec.weights:
        arrays = read_weights(locate(spec.weights, with_config=False))
        arrays = unwrapped(arrays, module, spec.weights)
        load_weights(module, arrays, spec.weights, "", "", new_head=False)
    return module


def _unusual_keys(module: Foreign) -> dict[str, list[str]]:
    """Return the keys in PyTorch's `state_dict` of each Var that has others than its name."""
    keys: dict[str, list[str]] = {name: [] for name, _ in module.named_parameters()}
    for key, name in module.state_names().items():
        keys[name].append(key)
    return {name: own for name, own in keys.items() if own != [name]}
