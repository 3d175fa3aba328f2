"""`Learner`: a run's model, which is an encoder and a head, with its loss and its predictions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jittor as jt
import numpy as np
from jittor import nn
from numpy.typing import NDArray

from ...ops.function import from_numpy, trainable
from ..data.samples import Sample
from ..encoders.base import Encoder, Model
from ..encoders.spec import CacheSpec, ModelSpec


class Learner(ABC):
    """Holds a model's parameters. Restore any checkpoint first, then `bind`, then use it."""

    def __init__(self, spec: ModelSpec, encoder: Encoder, head: jt.Module | None) -> None:
        self.spec, self.encoder, self.model = spec, encoder, Model(encoder.backbone, head)
        for module in encoder.frozen:
            for parameter in module.parameters():
                parameter.stop_grad()
        self.learned = {name: p for name, p in self.model.named_parameters() if trainable(p)}
        if not self.learned:
            raise ValueError(f"all of {spec.model} is frozen, so there is nothing to learn")
        self.set_mode(training=False, live_norms=False)

    @property
    def is_pretrained(self) -> bool:
        """Whether the backbone brings weights, as one does whose BatchNorms have statistics."""
        norms = (m for m in self.model.backbone.modules() if isinstance(m, nn.BatchNorm))
        return self.encoder.is_pretrained or any(norm.running_mean.numpy().any() for norm in norms)

    @property
    def live_norms(self) -> list[nn.BatchNorm]:
        """The BatchNorms that use each image's statistics in the present mode."""
        return [m for m in self.model.modules() if isinstance(m, nn.BatchNorm) and m.is_train]

    def set_mode(self, training: bool, live_norms: bool, live_in_head: bool = False) -> None:
        """Set the mode of all but frozen layers. Jittor's `eval()` would also stop gradients."""
        frozen = {id(layer) for module in self.encoder.frozen for layer in module.modules()}
        for part, is_live in ((self.model.backbone, live_norms), (self.model.head, live_in_head)):
            for layer in () if part is None else part.modules():
                if hasattr(layer, "is_train"):
                    mode = is_live if isinstance(layer, nn.BatchNorm) else training
                    layer.is_train = mode and id(layer) not in frozen

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: parameter.numpy() for name, parameter in self.model.named_parameters()}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Load a checkpoint's arrays, which must match the model's in name and shape."""
        parameters = dict(self.model.named_parameters())
        stored = {key: array for key, array in arrays.items() if not key.startswith("optimizer.")}
        for name in sorted({*parameters, *stored}):
            parameter, array = parameters.get(name), stored.get(name)
            if parameter is None or array is None or array.shape != tuple(parameter.shape):
                raise ValueError(
                    f"the checkpoint's {name} is missing or does not fit this run's model"
                )
            parameter.assign(from_numpy(array, str(parameter.dtype)))

    def bind(
        self, mean: Sequence[float], std: Sequence[float], cache: CacheSpec | None, **resources: Any
    ) -> None:
        """Connect the head to the encoder. `resources` are dtype, memory, tile and scratch."""
        jt.sync(self.model.parameters())
        self.encoder.bind(self.model, self._readout, cache, mean=mean, std=std, **resources)

    @abstractmethod
    def _readout(self, features: Any) -> Any:
        """Compute what a training step needs from the encoder's features."""

    @abstractmethod
    def assess(self, case: Sequence[Sample]) -> tuple[jt.Var, NDArray[np.float64]]:
        """Return the loss and the outcome of one sample, or of a patient's bag of samples."""

    @classmethod
    @abstractmethod
    def predict(cls, ensemble: Sequence[Self], sample: Sample, probabilities: bool) -> Any:
        """Return an ensemble's mean prediction, with `probabilities` even if they cost extra."""
