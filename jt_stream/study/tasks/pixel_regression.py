"""Pixel regression: one number for each pixel, such as the height of a canopy."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...analysis.thumbnails import colour_maps
from ...images.opened import Opened, derived_labels, windows
from ..data.class_counts import with_classes
from ..data.intensity import pooled_moments
from ..data.label_files import ValueCount
from ..data.labels import Item, Labels
from ..data.legend import Legend
from ..data.samples import Sample
from ..data.statistics import Infos, ItemInfo
from ..data.table import Problems
from ..data.value_files import count_values, open_values
from ..encoders.spec import ModelSpec
from ..learners.value_map import ValueMap
from . import figures
from .base import Array, Splits, TaskOptions
from .dense import DenseTask
from .measures import confusion, ratio

#: The one class of the pixels that have a number.
LABELLED = Legend(["1"], None, [], False)
#: The number of sums in an outcome, and of the bins along each side of its histogram.
SUMS, BINS = 6, 40
#: The histogram and the thumbnails span this many deviations on each side of the mean.
REACH = 3


@dataclass(frozen=True)
class PixelRegression(DenseTask):
    """Learns `(value - centre) / spread` at each pixel, by the squared error.

    An outcome has, in those units, the sums over the pixels of 1, the error, its size, its square,
    the label and its square. An evaluation adds a histogram of labels against predictions.
    """

    name = "pixel-regression"
    takes = ("crop", "by_class", "ignore", "out")
    needs = "it needs pixels whose numbers differ"
    headline = ("mae", "rmse")
    shown = (*headline, "bias", "r2")
    goal = "a number at each pixel"
    scoring = "Errors are over all pixels that have a number, in the labels' unit."
    map_names = ("values",)
    counted = LABELLED

    centre: float
    spread: float
    ignored: Sequence[str]

    @classmethod
    def count_classes(
        cls, options: TaskOptions, item: Item, image: Opened, info: ItemInfo
    ) -> list[ValueCount]:
        if not item.label_file:  # which is reported already
            return []
        return count_values(open_values(item.label_file, image, options.ignore), info)

    @classmethod
    def completed(
        cls, labels: Labels, infos: Infos, options: TaskOptions, problems: Problems
    ) -> Labels:
        items = tuple(with_classes(LABELLED, item, infos.get(item.row)) for item in labels.slides)
        return dataclasses.replace(labels, slides=items, legend=LABELLED)

    @classmethod
    def of(cls, labels: Labels, splits: Splits, infos: Infos, options: TaskOptions) -> Self:
        counts = (infos[item.row].class_counts[0] for item in splits["train"])
        mean, variance = pooled_moments([(own.cells.sum(), *own.moments) for own in counts])
        return cls([], mean, math.sqrt(variance) or 1.0, list(options.ignore))

    @classmethod
    def example(cls) -> Self:
        return cls([], 0, 1, [])

    def learner(self, spec: ModelSpec) -> Any:
        from ..learners.pixel_regressor import PixelRegressor  # starts Jittor

        return PixelRegressor(spec, self.centre, self.spread, self.labels_of)

    def labels_of(self, sample: Sample) -> Opened:
        """Open a sample's numbers, with NaN for missing ones, cropped and moved as its image is."""
        item, valid = sample.item, sample.info.valid
        if "labels" not in sample.kept:
            assert item.label_file
            sources = [open_values(item.label_file, sample.open(), self.ignored)]
            sources += [valid.open(item.path)] if valid else []
            sample.kept["labels"] = derived_labels(
                sources, lambda values, kept=1: np.where(kept > 0, values, np.float32("nan"))
            )
        return sample.transformed(sample.kept["labels"])

    def check_labels(self, item: Item, image: Opened, info: ItemInfo) -> None:
        self.count_classes(TaskOptions(ignore=tuple(self.ignored)), item, image, info)

    def outcome(self, prediction: ValueMap, sample: Sample) -> Array:
        maps, total = (self.labels_of(sample), prediction.values), np.zeros(SUMS + BINS**2)
        for corner, size in windows(maps[0].shape[1:]):
            pairs = np.array([own.read(*corner, *size).ravel() for own in maps], float)
            true, found = pairs = (pairs[:, np.isfinite(pairs).all(0)] - self.centre) / self.spread
            errors = found - true
            terms = np.ones(len(true)), errors, np.abs(errors), errors**2, true, true**2
            bins = ((pairs + REACH) * BINS / (2 * REACH)).clip(0, BINS - 1).astype(int)
            total += [*map(np.sum, terms), *confusion(bins[0], bins[1], BINS).ravel()]
        return total

    def measures(self, outcomes: Array, targets: Array) -> dict[str, float]:
        count, *sums = outcomes[:, :SUMS].sum(0)
        bias, size, square, mean, label_square = ratio(np.array(sums), count).tolist()
        variance = label_square - mean**2
        return {
            "mae": size * self.spread,
            "rmse": square**0.5 * self.spread,
            "bias": bias * self.spread,
            "r2": 1 - square / variance if variance > 1e-9 * label_square else math.nan,
        }

    def error(self, outcome: Array, target: Array) -> float:
        return float(np.nan_to_num(self.outcome_cells(outcome)["mae"]))

    def outcome_cells(self, outcome: Array) -> dict[str, Any]:
        return self.measures(outcome[None], outcome[None])

    @property
    def _range(self) -> tuple[float, float]:
        return self.centre - REACH * self.spread, self.centre + REACH * self.spread

    def figures(self, outcomes: Array, targets: Array) -> dict[str, Any]:
        counts = outcomes[:, SUMS:].sum(0).reshape(BINS, BINS)
        return {"Predicted against true, by pixel": figures.density(counts, *self._range)}

    def thumbnail(self, prediction: ValueMap, sample: Sample) -> NDArray[np.uint8]:
        maps = self.labels_of(sample), prediction.values
        return colour_maps(sample.transformed(sample.open()), maps, *self._range)

    def key(self) -> tuple[str, dict[str, Sequence[int]]]:
        colours = "dark at {:.4g} and yellow at {:.4g}".format(*self._range)
        return f"Each shows the image, its labels and the prediction, {colours}.", {}

    @property
    def headings(self) -> list[str]:
        return ["map", "mean"]

    def write(self, prediction: ValueMap, maps: Sequence[Path]) -> list[Any]:
        prediction.write(maps[0])
        return [maps[0].name, prediction.mean]
