"""`Segmenter`: a network with one score for each class and pixel, under cross-entropy plus Dice."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jittor as jt
import numpy as np
from jittor import nn
from numpy.typing import NDArray

from ...images.files.paged import scratch_array
from ...images.opened import Opened, derived_labels, slices_of, windows
from ...images.regions.gaps import complete
from ...models.catalogue import create
from ...models.decoder import Decoder, levels_of
from ...ops.function import from_numpy
from ...ops.layers_nd import Upsample
from ...ops.pooling import spatial_dims
from ...stream.module import Stream
from ..data.legend import LEFT_OUT, Legend
from ..data.samples import Sample
from ..encoders.spec import ModelSpec, is_user_model
from .base import Learner
from .label_map import LabelMap

#: The user's own network gets sides that are multiples of these, as most U-Nets need.
MULTIPLES = {2: 32, 3: 16}


def loss_and_counts(
    weights: Sequence[float], scores: jt.Var, labels: jt.Var
) -> tuple[jt.Var, jt.Var]:
    """Cross-entropy plus one less the soft Dice of the classes that occur; and the confusion.

    `scores` is (1, K, *size), and `labels` (1, 1, *size). A label past the classes is left out.
    """
    dims, count = spatial_dims(scores), scores.shape[1]
    classes = jt.arange(count).reshape([1, count, *[1] * len(dims)])
    truth = (labels == classes).cast(scores.dtype).stop_grad()
    shifted = scores - scores.max(1, keepdims=True).stop_grad()
    logarithms = shifted - shifted.exp().sum(1, keepdims=True).log()
    chances = logarithms.exp() * truth.sum(1, keepdims=True)
    sizes, factors = truth.sum(dims), from_numpy(np.array([weights]), str(scores.dtype)).stop_grad()
    entropy = -((logarithms * truth).sum(dims) * factors).sum() / (sizes * factors).sum().maximum(
        1e-6
    )
    occurs = sizes.minimum(1)
    overlaps = 2 * (chances * truth).sum(dims) / (chances.sum(dims) + sizes).maximum(1e-6)
    misses = ((1 - overlaps) * occurs).sum() / occurs.sum().maximum(1)
    guesses = (scores.argmax(1, keepdims=True)[0] == classes).cast(scores.dtype).stop_grad()
    return entropy + misses, truth.flatten(2) @ guesses.flatten(2).transpose(1, 2)


class Segmenter(Learner):
    def __init__(
        self,
        spec: ModelSpec,
        legend: Legend,
        weights: Sequence[float],
        labels_of: Callable[[Sample], Opened],
        has_decoder: bool,
    ) -> None:
        self._legend, self._labels_of, self._has_decoder = legend, labels_of, has_decoder
        self._count, self._loss = len(legend.names), functools.partial(loss_and_counts, weights)
        super().__init__(spec)

    def _backbone(self) -> jt.Module:
        if self._has_decoder:
            return super()._backbone()
        model, weights, _, channels, *_ = self.spec
        return create(model, weights, num_classes=self._count, in_channels=channels, new_head=True)

    def _head(self) -> jt.Module | None:
        if is_user_model(self.spec.model):
            shape, wanted = (
                self._probe(self.model.backbone),
                (self._count, *[1] * (self._count == 2)),
            )
            if len(shape) != len(self._probe_shape) or shape[1] not in wanted:
                raise ValueError(
                    f"{self.spec.model} gives {shape} for an input of {self._probe_shape}. It "
                    f"must give a map with one score for each of the {self._count} classes: "
                    f"{', '.join(self._legend.names)}"
                )
        return Decoder(self.model.backbone, self._count) if self._has_decoder else None

    def _forward(self, x: jt.Var) -> jt.Var:
        if self._has_decoder:
            return self.model.head(levels_of(self.model.backbone, x))
        return self._own_scores(x) if is_user_model(self.spec.model) else self.model.backbone(x)

    def _own_scores(self, x: jt.Var) -> jt.Var:
        size = tuple(x.shape)[2:]
        added = [-n % MULTIPLES[len(size)] for n in size]
        padded = nn.pad(x, [side for n in added[::-1] for side in (0, n)]) if any(added) else x
        scores = self.model.backbone(padded)
        if scores.shape[2:] != padded.shape[2:]:
            scores = Upsample(
                tuple(padded.shape)[2:], mode=("bilinear", "trilinear")[len(size) - 2]
            )(scores)
        if any(added):
            scores = scores[(slice(None), slice(None), *map(slice, size))]
        return jt.concat([scores * 0, scores], 1) if scores.shape[1] == 1 else scores

    def assess(self, case: Sequence[Sample]) -> tuple[jt.Var, NDArray[np.float64]]:
        (sample,) = case
        labels, mask = self._labels_of(sample), sample.mask
        if mask and not mask.pixels.any():  # a window that has nothing to learn from
            labels, mask = derived_labels([labels], lambda own: np.full_like(own, LEFT_OUT)), None
        loss, counts = self.stream(
            sample.image(self.mean), target=complete(labels), loss=self._loss, mask=mask
        )
        return loss, counts.numpy()[0].astype(float)

    @functools.cached_property
    def _labelling(self) -> Stream:
        """It gives the likeliest class, counted from 1, and a sum that is NaN if a score is."""

        def label(x: jt.Var) -> tuple[jt.Var, jt.Var]:
            scores = self._forward(x)
            return scores.argmax(1, keepdims=True)[0] + 1, scores.mean()

        return self._stream(label)

    @functools.cached_property
    def _weighing(self) -> Stream:
        return self._stream(lambda x: nn.softmax(self._forward(x), 1))

    @classmethod
    def predict(cls, ensemble: Sequence[Self], sample: Sample, probabilities: bool) -> LabelMap:
        first, scratch = ensemble[0], ensemble[0]._resources["scratch"]
        size = sample.window[1] if sample.window else sample.info.shape[1:]
        found, chances = scratch_array((1, 1, *size), np.uint8, scratch), None
        if len(ensemble) == 1 and not probabilities:
            _, mean = first._labelling(
                sample.image(first.mean), out=(found, None), mask=sample.mask
            )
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
        """One member at a time, so that an ensemble takes no more memory than one."""
        shape, scratch = (1, ensemble[0]._count, *size), ensemble[0]._resources["scratch"]
        mean, *others = (scratch_array(shape, np.float32, scratch) for _ in ensemble[:2])
        for number, member in enumerate(ensemble):
            own = others[0] if number else mean
            member._weighing(sample.image(member.mean), out=own, mask=sample.mask)
            for window in windows(size) if number else ():
                part = ..., *slices_of(window)
                mean[part] = (mean[part] * number + own[part]) / (number + 1)
        return mean


def _require_finite(values: NDArray[Any], sample: Sample) -> None:
    if not np.isfinite(values).all():
        raise ValueError(
            f"the scores of {sample.item.name} are not finite. Look in the image for a nodata "
            "value that its file does not state."
        )
