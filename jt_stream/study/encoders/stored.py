"""`StoredEncoder`: features that another program has computed for each patch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...images.features import FeatureFile
from ...ops.threads import inferring
from ...stream.module import Stream
from ..data.samples import Sample
from .base import Encoder, Model, Readout
from .spec import CacheSpec, ModelSpec
from .streamed import ModelFunction

#: A head takes this many patches at a time.
HEAD_PATCHES = 1024


class StoredEncoder(Encoder):
    """Streams the head over an item's features, as a map with one row of patches."""

    is_pretrained, has_saliency = True, False

    def __init__(self, spec: ModelSpec) -> None:
        self.backbone, self.frozen, self.config = jt.Module(), [], {}
        self.normalisation, self._width = ([0.0], [1.0]), spec.channels

    @property
    def takes_statistics(self) -> bool:
        return False

    def feature_shape(self) -> tuple[int, bool]:
        return self._width, True

    def bind(self, model: Model, readout: Readout, cache: CacheSpec | None, **options: Any) -> None:
        self._head, self._scratch = Model(jt.Module(), model.head), options["scratch"]
        self._stream = self._stream_with(readout)

    def _stream_with(self, readout: Readout) -> Stream:
        return Stream(ModelFunction(self._head, readout), (1, HEAD_PATCHES), scratch=self._scratch)

    def _features(self, sample: Sample) -> Any:
        """Return an array or a Var of shape (1, features, 1, patches)."""
        return np.ascontiguousarray(_file_of(sample).features().T)[None, :, None]

    def reserve(self, shape: tuple[int, ...], held: int, share: float) -> int | list[int]:
        return HEAD_PATCHES

    def encode(self, sample: Sample) -> Any:
        return self._stream(self._features(sample))

    def add_saliency(
        self, sample: Sample, readout: Readout, score: Callable[[Any], jt.Var], total: Any
    ) -> None:
        with inferring():
            score(self._stream_with(readout)(self._features(sample)))

    def on_image(self, sample: Sample, values: NDArray[Any]) -> NDArray[Any]:
        return _file_of(sample).layout.painted(values[:, 0])


def _file_of(sample: Sample) -> FeatureFile:
    file = sample.open()
    assert isinstance(file, FeatureFile)
    return file
