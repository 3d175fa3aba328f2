"""What scores mean for each task: the loss, the prediction and the measures of quality."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..data.labels import NUMBER, Labels

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Objective:
    """A task with its loss and measures. A regression learns `(value - centre) / spread`."""

    task: str
    classes: Sequence[str]
    #: The loss weight of each class's slides, or for multi-label, of each label's positives.
    weights: Sequence[float]
    centre: float = 0.0
    spread: float = 1.0

    @classmethod
    def of(cls, labels: Labels, targets: Array, balanced: bool) -> Objective:
        """The objective that suits the training slides' targets."""
        if labels.task == "regression":
            return cls(labels.task, [], [], float(targets.mean()), float(targets.std()) or 1.0)
        counts = targets.sum(0)
        if labels.task == "classes":
            weights = counts.mean() / counts
        else:
            weights = np.maximum(len(targets) - counts, 1) / counts
        return cls(
            labels.task, list(labels.classes), (weights if balanced else weights**0).tolist()
        )

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    def values(self, scores: Array) -> Array:
        """Probabilities, or the number predicted."""
        if self.task == "regression":
            return scores * self.spread + self.centre
        if self.task == "multilabel":
            return np.exp(-np.logaddexp(0, -scores))
        return np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True))

    def label(self, values: Array) -> str | float:
        if self.task == "regression":
            return float(values[0])
        if self.task == "multilabel":
            return (
                ";".join(n for n, p in zip(self.classes, values, strict=True) if p > 0.5) or "none"
            )
        return self.classes[int(values.argmax())]

    def loss(self, scores: Array, target: Array) -> tuple[float, Array]:
        """The loss of one slide, and its gradient by the scores."""
        weights = np.array(self.weights)
        if self.task == "regression":
            error = scores - (target - self.centre) / self.spread
            return float(error @ error), 2 * error
        if self.task == "multilabel":
            shares = np.where(target > 0, weights, 1) / len(scores)
            losses = np.logaddexp(0, np.where(target > 0, -scores, scores))
            return float(shares @ losses), shares * (self.values(scores) - target)
        weight = weights @ target
        surprise = np.logaddexp.reduce(scores) - scores @ target
        return float(weight * surprise), weight * (self.values(scores) - target)

    def measures(self, scores: Array, targets: Array) -> dict[str, float]:
        """The measures over several slides. One that these slides leave undefined is NaN."""
        from sklearn import metrics  # slow to import, and only training needs it

        values = self.values(scores)
        if self.task == "regression":
            defined = targets.std() > 0
            r2 = metrics.r2_score(targets, values) if defined else math.nan
            return {"mae": float(np.abs(values - targets).mean()), "r2": float(r2)}
        mixed = np.flatnonzero(targets.std(0) > 0)
        aucs = [metrics.roc_auc_score(targets[:, i], values[:, i]) for i in mixed]
        if self.task == "multilabel":
            guesses, truth = values > 0.5, targets > 0
            kappas = [metrics.cohen_kappa_score(truth[:, i], guesses[:, i]) for i in mixed]
        else:
            guesses, truth = values.argmax(1), targets.argmax(1)
            graded = "quadratic" if all(map(NUMBER.fullmatch, self.classes)) else None
            settings = {"labels": range(self.outputs), "weights": graded}
            kappas = [metrics.cohen_kappa_score(truth, guesses, **settings)] if len(mixed) else []
        return {
            "accuracy": float((guesses == truth).mean()),
            "auc": float(np.mean(aucs or math.nan)),
            "kappa": float(np.mean(kappas or math.nan)),
        }
