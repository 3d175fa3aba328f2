"""Regression: one number for each item."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..data.labels import Item, LabelFormat, Labels, Targets
from ..data.statistics import Infos
from ..data.table import Problems, Row, numbers_in
from . import figures
from .base import LABEL_HEADINGS, Array, Splits, TaskOptions
from .image_level import ImageLevelTask, constant

#: Folds are stratified by this many quantiles.
BINS = 4


@dataclass(frozen=True)
class Regression(ImageLevelTask):
    """Learns `(value - centre) / spread` by the squared error."""

    name = "regression"
    needs = "it needs numbers that differ"
    headline = ("mae", "r2")
    goal = "a number"

    centre: float
    spread: float

    @classmethod
    def label_format(cls, known: Sequence[str] | None = None) -> LabelFormat:
        def parse(rows: Sequence[Row], problems: Problems) -> Targets:
            """Return the classes, of which there are none, and each row's target."""
            return (), {row: (value,) for row, value in numbers_in(rows, "label", problems).items()}

        return LabelFormat(cls.name, {"label": LABEL_HEADINGS}, parse)

    @classmethod
    def strata(cls, targets: Array) -> Array:
        edges = np.quantile(targets, np.arange(1, BINS) / BINS)
        return np.eye(BINS)[np.searchsorted(edges, targets[:, 0])]

    @classmethod
    def of(cls, labels: Labels, splits: Splits, _: Infos, options: TaskOptions) -> Self:
        targets = np.array([item.target for item in splits["train"]])
        return cls(classes=[], centre=float(targets.mean()), spread=float(targets.std()) or 1.0)

    @classmethod
    def example(cls) -> Self:
        return cls([], 0, 1)

    def truth(self, item: Item) -> dict[str, Any]:
        return {"label": item.target[0]}

    def loss(self, scores: Any, target: Array) -> Any:
        error = scores - constant(scores, (target - self.centre) / self.spread)
        return (error * error).sum()

    def values(self, scores: Array) -> Array:
        return scores * self.spread + self.centre

    def label(self, values: Array) -> float:
        return float(values[0])

    def measures(self, outcomes: Array, targets: Array) -> dict[str, float]:
        errors, varies = outcomes - targets, np.ptp(targets) > 0
        both_vary = varies and np.ptp(outcomes) > 0
        return {
            "mae": float(np.abs(errors).mean()),
            "r2": float(1 - (errors**2).mean() / targets.var()) if varies else math.nan,
            "rmse": float(np.sqrt((errors**2).mean())),
            "pearson": float(np.corrcoef(outcomes.T, targets.T)[0, 1]) if both_vary else math.nan,
        }

    def error(self, outcome: Array, target: Array) -> float:
        return float(abs(outcome[0] - target[0]))

    def figures(self, outcomes: Array, targets: Array) -> dict[str, Any]:
        return {"Predicted against true": figures.scatter(targets[:, 0], outcomes[:, 0])}
