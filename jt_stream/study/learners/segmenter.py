"""`Segmenter`: a network with one score for each class and pixel, under cross-entropy plus Dice."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Self

import jittor as jt
import numpy as np
from jittor import nn
from numpy.typing import NDArray

from ...images.files.paged import scratch_array
from ...images.opened import derived_labels, slices_of, windows
from ...models.decoder import Decoder
from ...ops.function import from_numpy
from ...ops.pooling import spatial_dims
from ..data.legend import LEFT_OUT, Legend
from ..data.samples import Sample
from ..encoders.dense import DenseEncoder
from ..encoders.spec import ModelSpec
from .base import Learner
from .label_map import LabelMap


def loss_and_counts(
    weights: Sequence[float], scores: jt.Var, labels: jt.Var
) -> tuple[jt.Var, jt.Var]:
    """Return cross-entropy plus soft Dice loss over classes that occur, and a confusion matrix.

    `scores` is (1, K, *size), and `labels` (1, 1, *size). A label past the classes is left out.
    """
    dims, count = spatial_dims(scores), scores.shape[1]
    classes = jt.arange(count).reshape([1, count, *[1] * len(dims)])
    truth = (labels == classes).cast(scores.dtype).stop_grad()
    shifted = scores - scores.max(1, keepdims=True).stop_grad()
    logarithms = shifted - shifted.exp().sum(1, keepdims=True).log()
    chances = logarithms.exp() * truth.sum(1, keepdims=True)
    sizes, factors = truth.sum(dims), from_numpy(np.array([weights]), str(scores.dtype)).stop_grad()
    total = (sizes * factors).sum().maximum(1e-6)
    entropy = -((logarithms * truth).sum(dims) * factors).sum() / total
    occurs = sizes.minimum(1)
    overlaps = 2 * (chances * truth).sum(dims) / (chances.sum(dims) + sizes).maximum(1e-6)
    misses = ((1 - overlaps) * occurs).sum() / occurs.sum().maximum(1)
    guesses = (scores.argmax(1, keepdims=True)[0] == classes).cast(scores.dtype).stop_grad()
    return entropy + misses, truth.flatten(2) @ guesses.flatten(2).transpose(1, 2)


class Segmenter(Learner):
    """Predicts a class for each pixel. `labels_of` opens a sample's labels as class numbers."""

    encoder: DenseEncoder

    def __init__(
        self, spec: ModelSpec, legend: Legend, weights: Sequence[float], labels_of: Any
    ) -> None:
        self._legend, self._labels_of = legend, labels_of
        self._count, self._loss = len(legend.names), functools.partial(loss_and_counts, weights)
        encoder = DenseEncoder(spec, legend.names)
        head = Decoder(encoder.backbone, self._count) if encoder.needs_decoder else None
        super().__init__(spec, encoder, head)

    def _readout(self, features: Any) -> jt.Var:
        return self.model.head(features) if self.encoder.needs_decoder else features

    def assess(self, case: Sequence[Sample]) -> tuple[jt.Var, NDArray[np.float64]]:
        (sample,) = case
        labels, mask = self._labels_of(sample), sample.mask
        if mask and not mask.pixels.any():  # a window that has nothing to learn from
            labels, mask = (
                derived_labels([labels], lambda values: np.full_like(values, LEFT_OUT)),
                None,
            )
        loss, counts = self.encoder.loss(sample, labels, self._loss, mask)
        return loss, counts.numpy()[0].astype(float)

    def _likeliest(self, features: Any) -> tuple[jt.Var, jt.Var]:
        """Return the likeliest class, counted from 1, and a mean that is NaN if any score is."""
        scores = self._readout(features)
        return scores.argmax(1, keepdims=True)[0] + 1, scores.mean()

    def _probabilities(self, features: Any) -> jt.Var:
        return nn.softmax(self._readout(features), 1)

    @classmethod
    def predict(cls, ensemble: Sequence[Self], sample: Sample, probabilities: bool) -> LabelMap:
        first, scratch = ensemble[0], ensemble[0].encoder.resources["scratch"]
        size = sample.window[1] if sample.window else sample.info.shape[1:]
        found, chances = scratch_array((1, 1, *size), np.uint8, scratch), None
        if len(ensemble) == 1 and not probabilities:
            _, mean = first.encoder.write(sample, first._likeliest, (found, None))
            _require_finite(mean.numpy(), sample)
        else:
            chances = cls._mean_chances(ensemble, sample, size)
            for window in windows(size):
                _require_finite(part := chances[0, :, *slices_of(window)], sample)
                found[0, 0, *slices_of(window)] = (part.argmax(0) + 1) * part.any(0)
        kept = chances[0] if probabilities and chances is not None else None
        return LabelMap(first._legend, sample, found[0], kept, scratch)

    @staticmethod
    def _mean_chances(ensemble: Sequence[Segmenter], sample: Sample, size: Sequence[int]) -> Any:
        """Average the members' probabilities one at a time, so that memory is that of one."""
        shape, scratch = (1, ensemble[0]._count, *size), ensemble[0].encoder.resources["scratch"]
        mean, *others = (scratch_array(shape, np.float32, scratch) for _ in ensemble[:2])
        for number, member in enumerate(ensemble):
            out = others[0] if number else mean
            member.encoder.write(sample, member._probabilities, out)
            for window in windows(size) if number else ():
                part = ..., *slices_of(window)
                mean[part] = (mean[part] * number + out[part]) / (number + 1)
        return mean


def _require_finite(values: NDArray[Any], sample: Sample) -> None:
    if not np.isfinite(values).all():
        raise ValueError(
            f"the scores of {sample.item.name} are not finite. Look in the image for a nodata "
            "value that its file does not state."
        )
