"""Measures of quality, in plain NumPy.

A bootstrap takes each a thousand times. On 200 cases a call of scikit-learn's takes 1.4 to 2.7 ms,
and one of these 0.03 ms at most, which saves 10 s or more for each report.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def ratio(part: Any, whole: Any) -> Array:
    """Divide, with NaN where `whole` is 0."""
    return np.divide(
        part, whole, out=np.full(np.shape(part), math.nan), where=np.not_equal(whole, 0)
    )


def mean_of_defined(values: Iterable[float]) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return float(np.mean(defined)) if defined else math.nan


def auc(truth: Array, scores: Array) -> float:
    """Return the chance that a positive scores above a negative, with ties counted as a half."""
    positives, negatives = scores[truth > 0], np.sort(scores[truth <= 0])
    below = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    return float(ratio(below / 2, len(positives) * len(negatives)))


def confusion(truth: Array, guesses: Array, count: int) -> Array:
    """Return counts with the true class in rows, and the predicted class in columns."""
    pairs = truth.astype(np.intp).ravel() * count + guesses.ravel()
    return np.bincount(pairs, minlength=count**2).reshape(count, count)


def kappa(counts: Array, quadratic: bool = False) -> float:
    """Return Cohen's kappa of a confusion matrix, or NaN unless two or more classes occur."""
    if np.count_nonzero(counts.sum(1)) < 2:
        return math.nan
    apart = np.subtract.outer(*[np.arange(len(counts))] * 2)
    costs = apart**2 if quadratic else apart != 0
    by_chance = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    return float(1 - (costs * counts).sum() / (costs * by_chance).sum())


def dice(counts: Array) -> Array:
    """Return each class's Dice coefficient, or F1 score, from one or more confusion matrices."""
    return ratio(2 * counts.diagonal(0, -2, -1), counts.sum(-2) + counts.sum(-1))


def iou(counts: Array) -> Array:
    return np.asarray((scores := dice(counts)) / (2 - scores))


def mean_over_images(scores: Array) -> Array:
    """Return each class's mean score, over the images (rows) in which it is defined."""
    return ratio(np.nansum(scores, 0), np.isfinite(scores).sum(0))


def concordance(times: Array, events: Array, risks: Array) -> float:
    """Return Harrell's C-index. Whoever is censored at the time of an event has outlived it."""
    later: list[float] = []
    agreeing, pairs = 0.0, 0
    cases = sorted(zip((-times).tolist(), events.tolist(), risks.tolist(), strict=True))
    for (_, event), group in itertools.groupby(cases, lambda case: case[:2]):
        tied = [risk for *_, risk in group]
        for risk in tied if event else ():
            agreeing += (bisect.bisect_left(later, risk) + bisect.bisect_right(later, risk)) / 2
            pairs += len(later)
        for risk in tied:
            bisect.insort(later, risk)
    return float(ratio(agreeing, pairs))
