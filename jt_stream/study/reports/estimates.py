"""Estimates measures with their intervals, by a bootstrap over patients."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..tasks.base import Array, Task

RESAMPLES, LEVEL = 1000, 0.95


class Scored(NamedTuple):
    """The outcome and the target of one item or one patient."""

    #: The cells that name the item or patient in a table, and give the label.
    cells: Mapping[str, Any]
    outcome: Array
    #: None for a patient whose items differ in their labels.
    target: tuple[float, ...] | None
    #: A key that all of one patient's items share.
    patient: str | int
    fold: int | None


def arrays(cases: Sequence[Scored]) -> tuple[Array, Array]:
    return np.array([case.outcome for case in cases]), np.array([case.target for case in cases])


def estimates(task: Task, cases: Sequence[Scored]) -> dict[str, dict[str, Any]]:
    """Return each measure's "value" and "interval". Where one is None, "undefined" says why."""
    outcomes, targets = arrays(cases)
    groups: dict[str | int, list[int]] = {}
    for position, case in enumerate(cases):
        groups.setdefault(case.patient, []).append(position)
    members, rng, drawn = list(groups.values()), np.random.default_rng(0), []
    for _ in range(RESAMPLES if len(members) > 1 else 0):
        patients = rng.integers(len(members), size=len(members))
        chosen = [position for patient in patients for position in members[patient]]
        drawn.append(task.measures(outcomes[chosen], targets[chosen]))
    result: dict[str, dict[str, Any]] = {}
    for name, value in task.measures(outcomes, targets).items():
        defined = [measures[name] for measures in drawn if math.isfinite(measures[name])]
        if not math.isfinite(value):
            result[name] = {"value": None, "interval": None, "undefined": task.needs}
        elif 2 * len(defined) < RESAMPLES:
            reason = "too few cases for an interval"
            result[name] = {"value": value, "interval": None, "undefined": reason}
        else:
            ends = np.quantile(defined, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
            result[name] = {"value": value, "interval": ends.tolist()}
    return result


def by_fold(task: Task, cases: Sequence[Scored], count: int) -> dict[str, dict[str, Any]]:
    """Return each measure's value in each fold, with the mean and std of those that are defined."""
    parts = ([case for case in cases if case.fold == fold] for fold in range(count))
    folds = [task.measures(*arrays(part)) if part else {} for part in parts]
    result = {}
    for name in max(folds, key=len):
        values = [fold[name] if math.isfinite(fold.get(name, math.nan)) else None for fold in folds]
        defined = [value for value in values if value is not None]
        result[name] = {
            "values": values,
            "mean": float(np.mean(defined)) if defined else None,
            "std": float(np.std(defined, ddof=1)) if len(defined) > 1 else None,
        }
    return result
