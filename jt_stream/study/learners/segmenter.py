"""`Segmenter`: a network with one score for each class and pixel, under cross-entropy plus Dice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jittor as jt
import numpy as np
from jittor import nn
from numpy.typing import NDArray

from ...images.files.paged import scratch_array
from ...images.opened import slices_of, windows
from ...ops.function import from_numpy
from ...ops.pooling import spatial_dims
from ..data.legend import LEFT_OUT, Legend
from ..data.samples import Sample
from ..encoders.spec import ModelSpec
from .dense import DenseLearner, mean_map, require_finite
from .label_map import LabelMap

#: The pixels that are added to both sides of a soft Dice's fraction, to bound its logarithm.
SMOOTHING = 0.1


class Objective(NamedTuple):
    """Cross-entropy, plus the mean of minus the logarithm of each region's soft Dice.

    Cross-entropy soon drives a rare class's probability to nearly 0. The gradient of plain Dice
    falls with it, so the class is never found; that of its logarithm does not fall.
    """

    #: Each class's weight in the cross-entropy.
    weights: Sequence[float]
    #: A row for each region, with 1 for each class in it. Only regions that occur count.
    members: NDArray[np.float64]
    #: Whether to take one minus the Dice, in place of its logarithm.
    is_plain: bool = False

    def __call__(self, scores: jt.Var, labels: jt.Var) -> tuple[jt.Var, jt.Var]:
        """Return the loss and a confusion matrix. A label past the classes is left out.

        `scores` is (1, K, *size), and `labels` (1, 1, *size).
        """
        dims, count = spatial_dims(scores), scores.shape[1]
        classes = jt.arange(count).reshape([1, count, *[1] * len(dims)])
        truth = (labels == classes).cast(scores.dtype).stop_grad()
        shifted = scores - scores.max(1, keepdims=True).stop_grad()
        logarithms = shifted - shifted.exp().sum(1, keepdims=True).log()
        factors, members = (
            from_numpy(np.array([own]), str(scores.dtype)).stop_grad()
            for own in (self.weights, self.members)
        )
        total = (truth.sum(dims) * factors).sum().maximum(1e-6)
        entropy = -((logarithms * truth).sum(dims) * factors).sum() / total
        guesses = (scores.argmax(1, keepdims=True)[0] == classes).cast(scores.dtype).stop_grad()
        soft, counts = (
            truth.flatten(2) @ own.flatten(2).transpose(1, 2) for own in (logarithms.exp(), guesses)
        )
        return entropy + self._dice_loss(soft, counts.sum(2), members), counts

    def _dice_loss(self, soft: jt.Var, pixels: jt.Var, members: jt.Var) -> jt.Var:
        """`soft` sums each class's probability (columns) over each class's `pixels` (rows)."""
        sizes = (members * pixels.unsqueeze(1)).sum(2)
        both = sizes + (members * soft.sum(1, keepdims=True)).sum(2)
        inside = (members.unsqueeze(3) * soft.unsqueeze(1)).sum(2)
        overlaps, occurs = 2 * (inside * members).sum(2), sizes.minimum(1)
        if self.is_plain:
            misses = 1 - overlaps / both.maximum(1e-6)
        else:
            misses = ((both + SMOOTHING) / (overlaps + SMOOTHING)).log()
        return (misses * occurs).sum() / occurs.sum().maximum(1)


class Segmenter(DenseLearner):
    """Predicts a class for each pixel. `labels_of` opens a sample's labels as class numbers."""

    def __init__(
        self, spec: ModelSpec, legend: Legend, objective: Objective, labels_of: Any
    ) -> None:
        self._legend, self._objective, self._labels_of = legend, objective, labels_of
        super().__init__(spec, legend.classes)

    def assess(self, case: Sequence[Sample]) -> tuple[jt.Var, NDArray[np.float64]]:
        (sample,) = case
        return self._assessed(sample, self._labels_of(sample), LEFT_OUT, self._objective)

    def _likeliest(self, features: Any) -> tuple[jt.Var, jt.Var]:
        """Return the likeliest class, counted from 1, and a mean that is NaN if any score is."""
        scores = self._readout(features)
        return scores.argmax(1, keepdims=True)[0] + 1, scores.mean()

    def _probabilities(self, features: Any) -> jt.Var:
        return nn.softmax(self._readout(features), 1)

    @classmethod
    def predict(cls, ensemble: Sequence[Self], sample: Sample, probabilities: bool) -> LabelMap:
        first = ensemble[0]
        found, kept = scratch_array((1, 1, *sample.size), np.uint8, first.scratch), None
        if len(ensemble) == 1 and not probabilities:
            _, mean = first.encoder.write(sample, first._likeliest, (found, None))
            require_finite(mean.numpy(), sample)
        else:
            members = [(member, member._probabilities) for member in ensemble]
            chances = mean_map(members, sample, len(first._legend.names))
            for window in windows(sample.size):
                part = chances[0, :, *slices_of(window)]
                found[0, 0, *slices_of(window)] = (part.argmax(0) + 1) * part.any(0)
            kept = chances[0] if probabilities else None
        return LabelMap(first._legend, sample, found[0], kept, first.scratch)
