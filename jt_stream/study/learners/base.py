"""`Learner`: a run's model, with the streams that train and apply it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jittor as jt
import numpy as np
from jittor import nn
from numpy.typing import NDArray

from ...models.catalogue import backbone
from ...models.config import IMAGENET_MEAN, IMAGENET_STD, Config, config_of
from ...models.own import claim, from_file
from ...models.stages import Layers, split_after
from ...models.weights import load_weights, locate, read_weights
from ...ops.function import from_numpy, trainable
from ...stream.module import Stream, engine_of, keep_tile
from ..data.samples import Sample
from ..encoders.spec import CacheSpec, ModelSpec, is_user_model

#: The side of the image, or of the volume, on which a model's shapes are found.
PROBE_SIDES = {2: 256, 3: 64}


class Model(jt.Module):
    """The names of its two parts start those of a checkpoint's arrays."""

    def __init__(self, backbone: jt.Module) -> None:
        self.backbone = backbone
        self.head: Any = None


class Part(jt.Module):
    """A function of a model's layers, as a module that can be streamed."""

    def __init__(self, model: Model, function: Any) -> None:
        self.model, self._function = model, function

    def execute(self, x: jt.Var) -> Any:
        return self._function(x)


class Learner(ABC):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.model = Model(_own(spec) if is_user_model(spec.model) else self._backbone())
        self.model.head = self._head()
        #: The layers that do not learn, and those that follow them if that is known.
        self.frozen: Layers = ()
        self.thawed: Layers | None = None
        if spec.freeze == "all":
            self.frozen, self.thawed = [self.model.backbone], ()
        elif spec.freeze:
            self.frozen, self.thawed = split_after(self.model.backbone, spec.freeze)
        self._still = [
            m for layer in self.frozen if isinstance(layer, jt.Module) for m in layer.modules()
        ]
        for module in self._still:
            for parameter in module.parameters():
                parameter.stop_grad()
        self.learned = {name: p for name, p in self.model.named_parameters() if trainable(p)}
        if not self.learned:
            raise ValueError(f"all of {spec.model} is frozen, so there is nothing to learn")
        self.set_mode(training=False, live_norms=False)

    def _backbone(self) -> jt.Module:
        model, weights, config, channels, *_ = self.spec
        return backbone(model, weights or Config(**config), channels)

    @abstractmethod
    def _head(self) -> jt.Module | None: ...

    @property
    def _probe_shape(self) -> tuple[int, ...]:
        return 1, self.spec.channels, *[PROBE_SIDES[self.spec.ndim]] * self.spec.ndim

    def _probe(self, function: Any) -> tuple[int, ...]:
        """The shape of a function's result. One that cannot be streamed is refused here."""
        shapes = []

        def noting(x: jt.Var) -> jt.Var:
            if not isinstance(result := function(x), jt.Var):
                raise TypeError(
                    f"{self.spec.model} must return one Var, not a {type(result).__name__}"
                )
            shapes.append(tuple(result.shape))
            return result

        Stream(Part(self.model, noting)).plan(self._probe_shape)
        return shapes[0]

    @property
    def is_pretrained(self) -> bool:
        """Whether it was given weights, or is the user's own and has norms that have learned."""
        norms = (m for m in self.model.backbone.modules() if isinstance(m, nn.BatchNorm))
        return bool(self.spec.weights) or any(m.running_mean.numpy().any() for m in norms)

    @property
    def config(self) -> dict[str, Any]:
        """What a later `ModelSpec` needs to build this very backbone."""
        config = config_of(self.model.backbone)
        return {"norm_eps": config.norm_eps, "same_padding": config.same_padding}

    @property
    def normalisation(self) -> tuple[list[float], list[float]]:
        """The mean and std that the backbone expects of 8-bit RGB."""
        stated = [getattr(self.model.backbone, name, None) for name in ("mean", "std")]
        if all(isinstance(own, list | tuple) and len(own) == 3 for own in stated):
            return list(map(float, stated[0])), list(map(float, stated[1]))  # type: ignore[arg-type]
        return list(IMAGENET_MEAN), list(IMAGENET_STD)

    def set_mode(self, training: bool, live_norms: bool) -> None:
        """Jittor's `eval()` would also stop every gradient. Frozen layers never train."""
        still = set(map(id, self._still))
        for layer in self.model.modules():
            if hasattr(layer, "is_train"):
                mode = live_norms if isinstance(layer, nn.BatchNorm) else training
                layer.is_train = mode and id(layer) not in still

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: parameter.numpy() for name, parameter in self.model.named_parameters()}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        parameters = dict(self.model.named_parameters())
        for name in sorted(
            {*parameters, *(key for key in arrays if not key.startswith("optimizer."))}
        ):
            if (
                name not in arrays
                or name not in parameters
                or arrays[name].shape != tuple(parameters[name].shape)
            ):
                raise ValueError(
                    f"the checkpoint's {name} is missing or does not fit this run's model"
                )
            parameters[name].assign(from_numpy(arrays[name], str(parameters[name].dtype)))

    def bind(
        self, mean: Sequence[float], std: Sequence[float], cache: CacheSpec | None, **resources: Any
    ) -> None:
        """Once the weights are in place. `resources` are arguments of `Stream`."""
        jt.sync(self.model.parameters())
        self.mean, self._std, self._resources = mean, std, resources
        self.stream = self._stream(self._forward)

    def _stream(self, function: Any) -> Stream:
        return Stream(Part(self.model, function), **self._resources, mean=self.mean, std=self._std)

    @abstractmethod
    def _forward(self, x: jt.Var) -> Any:
        """The model, as a step runs it."""

    def settle(self, shape: tuple[int, ...], cache: int, share: float) -> int | list[int]:
        """Keep to the tile for training on this shape from now on, if such a step can be taken."""
        engine = engine_of(self.stream)
        schedule = engine.schedule((1, *shape), cache=cache)
        keep_tile(self.stream, schedule)
        engine.compiler.require_fit(schedule, True, share)
        self._resources = self._resources | {"tile": schedule.by_axis(schedule.tile)}
        return schedule.tile[0] if len(schedule.tile) == 2 else list(schedule.tile)

    @abstractmethod
    def assess(self, case: Sequence[Sample]) -> tuple[jt.Var, NDArray[np.float64]]:
        """The loss and the outcome of an item, or of a bag of them."""

    @classmethod
    @abstractmethod
    def predict(cls, ensemble: Sequence[Self], sample: Sample, probabilities: bool) -> Any:
        """The mean prediction. `probabilities` asks for them where they cost extra."""


def _own(spec: ModelSpec) -> jt.Module:
    claim(module := from_file(spec.model), spec.model)
    if spec.weights:
        arrays = read_weights(locate(spec.weights, with_config=False))
        load_weights(module, arrays, spec.weights, "", "", new_head=False)
    return module
