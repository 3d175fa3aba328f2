"""`PixelRegressor`: a network with one number for each pixel, under the squared error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...images.opened import derived_labels
from ...ops.pooling import spatial_dims
from ..data.samples import Sample
from ..encoders.spec import ModelSpec
from .dense import DenseLearner, mean_map
from .value_map import ValueMap

#: The target of a pixel without a label, since compiled kernels need not keep NaN. No label lies
#: half as many deviations from the mean.
MISSING = 2.0**30


def loss_and_sums(scores: jt.Var, labels: jt.Var) -> tuple[jt.Var, jt.Var]:
    """Return the mean squared error of the labelled pixels, and `PixelRegression`'s sums."""
    known = (labels < MISSING / 2).cast(scores.dtype).stop_grad()
    truth = labels.cast(scores.dtype) * known
    errors = (scores - truth) * known
    terms = known, errors, errors.abs(), errors * errors, truth, truth * truth
    sums = [term.sum(spatial_dims(scores)) for term in terms]
    return sums[3].sum() / sums[0].sum().maximum(1), jt.concat(sums, 1)


class PixelRegressor(DenseLearner):
    """Predicts `(value - centre) / spread`. `labels_of` opens a sample's values."""

    def __init__(self, spec: ModelSpec, centre: float, spread: float, labels_of: Any) -> None:
        self._centre, self._spread, self._labels_of = centre, spread, labels_of
        super().__init__(spec, ["the number"])

    def assess(self, case: Sequence[Sample]) -> tuple[jt.Var, NDArray[np.float64]]:
        def standardised(values: NDArray[Any]) -> NDArray[Any]:
            return np.nan_to_num((values - self._centre) / self._spread, nan=MISSING).astype("f")

        (sample,) = case
        labels = derived_labels([self._labels_of(sample)], standardised)
        return self._assessed(sample, labels, MISSING, loss_and_sums)

    def _values(self, features: Any) -> jt.Var:
        """Return the numbers, and a band of ones that shows which pixels were computed."""
        scores = self._readout(features)
        return jt.concat([scores * self._spread + self._centre, scores * 0 + 1], 1)

    @classmethod
    def predict(cls, ensemble: Sequence[Self], sample: Sample, probabilities: bool) -> ValueMap:
        found = mean_map([(member, member._values) for member in ensemble], sample, 2)
        return ValueMap(sample, found[0], ensemble[0].scratch)
