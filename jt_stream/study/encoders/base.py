"""`Encoder`: all that depends on how an item's features are computed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...images.opened import Opened
from ..data.samples import Sample
from .spec import CacheSpec

#: What a learner computes from features, such as a pooling. It may use the head's parameters.
Readout = Callable[[Any], Any]


class Model(jt.Module):
    """A run's parameters. In a checkpoint their names start with "backbone." or "head."."""

    def __init__(self, backbone: jt.Module, head: Any = None) -> None:
        self.backbone, self.head = backbone, head


class StepPlan(NamedTuple):
    """What a training step on one image would take."""

    summary: str
    peak_bytes: float
    #: For each axis, where one tile ends and the next begins.
    edges: Sequence[NDArray[Any]]


class Encoder(ABC):
    """Turns samples into features. It owns the backbone, the tiles, the memory and any cache.

    A slide's features may not fit in memory, so an encoder takes the readout and applies it.
    """

    backbone: jt.Module
    #: The modules of the backbone that never learn.
    frozen: list[jt.Module]
    #: What a later `ModelSpec` needs to build this very backbone without its weights.
    config: dict[str, Any]
    #: The mean and std that the backbone expects of 8-bit RGB.
    normalisation: tuple[list[float], list[float]]
    #: Whether the backbone has trained weights even without a run's `weights`.
    is_pretrained = False
    #: Whether `add_saliency` has a gradient for each pixel to add.
    has_saliency = True

    @property
    @abstractmethod
    def takes_statistics(self) -> bool:
        """Whether, in the present mode, the features depend on statistics of the whole input."""

    @abstractmethod
    def feature_shape(self) -> tuple[int, bool]:
        """Return the number of features, and whether they are a map that is yet to be pooled."""

    @abstractmethod
    def bind(self, model: Model, readout: Readout, cache: CacheSpec | None, **options: Any) -> None:
        """Get ready to encode. `options` are a run's mean, std, dtype, memory, tile and scratch."""

    @abstractmethod
    def reserve(self, shape: tuple[int, ...], held: int, share: float) -> int | list[int]:
        """Fix and return the tile for training on images up to `shape`, or refuse for memory.

        Readers hold `held` bytes meanwhile, and a step computes `share` times such an image.
        """

    @abstractmethod
    def encode(self, sample: Sample) -> Any:
        """Return the bound readout of a sample's features, with gradients for all that learns."""

    @abstractmethod
    def add_saliency(
        self, sample: Sample, readout: Readout, score: Callable[[Any], jt.Var], total: Any
    ) -> None:
        """Add the gradient of `score(readout(features))` at each pixel to the array `total`."""

    def on_image(self, sample: Sample, values: NDArray[Any]) -> NDArray[Any]:
        """Return a readout's map so that it covers the image evenly, with NaN where none counts."""
        return (
            np.where(sample.mask.over(values.shape[1:]), values, np.nan) if sample.mask else values
        )

    def patch_features(self, sample: Sample) -> tuple[NDArray[Any], NDArray[Any], int]:
        """Return each patch's features and its top and left, and the patches' side."""
        raise NotImplementedError

    def plan(self, image: Opened, size: Sequence[int]) -> StepPlan:
        """Plan a step on this `size` of an image, and keep to that plan's tile."""
        raise NotImplementedError

    def time_step(self, image: Opened) -> tuple[float, float]:
        """Estimate the seconds of a prediction and of a training step, by a trial on a part."""
        raise NotImplementedError
