"""`DenseLearner`: a network with an output for each pixel, and the maps of an ensemble of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...images.files.paged import scratch_array
from ...images.opened import Opened, derived_labels, slices_of, windows
from ...models.decoder import Decoder
from ..data.samples import Sample
from ..encoders.base import Readout
from ..encoders.dense import DenseEncoder
from ..encoders.spec import ModelSpec
from .base import Learner


class DenseLearner(Learner):
    """Gives a map with one band for each of the `outputs`, which are named for messages."""

    encoder: DenseEncoder

    def __init__(self, spec: ModelSpec, outputs: Sequence[str]) -> None:
        encoder, head = DenseEncoder(spec, outputs), None
        if encoder.needs_decoder:
            head = Decoder(encoder.backbone, len(outputs), **spec.layout)
        super().__init__(spec, encoder, head)

    def _readout(self, features: Any) -> jt.Var:
        return self.model.head(features) if self.encoder.needs_decoder else features

    def _assessed(
        self, sample: Sample, labels: Opened, left_out: float, function: Any
    ) -> tuple[jt.Var, NDArray[np.float64]]:
        """Return the loss and the outcome that `function` gives, for scores and `labels`."""
        if (mask := sample.mask) and not mask.pixels.any():  # a window with nothing to learn from
            labels, mask = derived_labels([labels], lambda own: np.full_like(own, left_out)), None
        loss, outcome = self.encoder.loss(sample, labels, function, mask)
        return loss, outcome.numpy()[0].astype(float)

    @property
    def scratch(self) -> str | None:
        folder: str | None = self.encoder.resources["scratch"]
        return folder


def mean_map(members: Sequence[tuple[DenseLearner, Readout]], sample: Sample, bands: int) -> Any:
    """Average the members' readouts one at a time, so that memory is that of one."""
    shape, scratch = (1, bands, *sample.size), members[0][0].scratch
    mean, *others = (scratch_array(shape, np.float32, scratch) for _ in members[:2])
    for number, (member, readout) in enumerate(members):
        member.encoder.write(sample, readout, out := others[0] if number else mean)
        for window in windows(sample.size):
            require_finite(out[part := (..., *slices_of(window))], sample)
            if number:
                mean[part] = (mean[part] * number + out[part]) / (number + 1)
    return mean


def require_finite(values: NDArray[Any], sample: Sample) -> None:
    if not np.isfinite(values).all():
        raise ValueError(
            f"the scores of {sample.item.name} are not finite. Look in the image for a nodata "
            "value that its file does not state."
        )
