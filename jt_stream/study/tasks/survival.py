"""Survival by discrete-time hazards, so that an item's loss needs no other item."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..data.cells import heading_key, normal_form
from ..data.labels import Item, LabelFormat, Labels, Targets
from ..data.statistics import Infos
from ..data.table import Problems, Row, numbers_in
from . import figures
from .base import Array, Splits, TaskOptions
from .image_level import ImageLevelTask, constant, softplus
from .measures import concordance

INTERVALS = 4
UNITS = "time", "days", "months", "years"
COLUMNS = {
    "time": (
        *("time", "duration", "follow_up", "time_to_event"),
        *(f"{what}_{unit}" for what in ("survival", "os", "follow_up") for unit in UNITS),
    ),
    # Not "censorship", which is the opposite.
    "event": ("event", "status", "vital_status", "os_status", "os_event", "death", "dead"),
}
EVENTS = {
    **dict.fromkeys(
        ("1", "yes", "y", "true", "event", "dead", "died", "deceased", "1:deceased"), 1.0
    ),
    **dict.fromkeys(("0", "no", "n", "false", "censored", "alive", "living", "0:living"), 0.0),
}


@dataclass(frozen=True)
class Survival(ImageLevelTask):
    """Each score is the log-odds of the event within an interval, for those who reach it.

    The values are the chances of outliving each interval, and the risk is one less their mean.
    """

    name = "survival"
    needs = "it needs an event, and a case that outlives it"
    headline = ("c_index",)

    #: The time at which each interval ends.
    edges: Sequence[float]

    @classmethod
    def label_format(cls, known: Sequence[str] | None = None) -> LabelFormat:
        return LabelFormat(cls.name, COLUMNS, _parse, check_headings=_refuse_censorship)

    @classmethod
    def strata(cls, targets: Array) -> Array:
        times, events = targets.T
        is_late = times > np.median(times[events > 0] if events.any() else times)
        return np.eye(4)[(2 * events + is_late).astype(int)]

    @classmethod
    def of(cls, labels: Labels, splits: Splits, _: Infos, options: TaskOptions) -> Self:
        if not any(item.target[1] for item in splits["train"]):
            raise ValueError(
                f"no training image of {labels.path} has an event. Check that 1 marks the event "
                "and 0 censoring, or choose another split."
            )
        # From all splits, so that all folds have the same intervals and their risks can be pooled.
        times = [s.target[0] for s in itertools.chain(*splits.values()) if s.target[1]]
        edges = np.quantile(times, np.arange(1, INTERVALS + 1) / INTERVALS, method="inverted_cdf")
        return cls([], np.unique(edges).tolist())

    @classmethod
    def example(cls) -> Self:
        return cls([], [1, 2])

    @property
    def goal(self) -> str:
        return f"survival to {', '.join(self.value_names)}"

    @property
    def value_names(self) -> list[str]:
        return [f"{edge:.10g}" for edge in self.edges]

    @property
    def headings(self) -> list[str]:
        return ["risk", *(f"survival_{name}" for name in self.value_names)]

    def truth(self, item: Item) -> dict[str, Any]:
        return {"time": item.target[0], "event": int(item.target[1])}

    def _record(self, target: Array) -> tuple[Array, Array]:
        """Return, for each interval, whether it was outlived and whether it had the event.

        Whoever is censored in the second half of an interval counts as having outlived it.
        """
        (time, event), ends = target, np.array(self.edges)
        if not event:
            return (time >= (np.append(0, ends[:-1]) + ends) / 2) * 1.0, 0 * ends
        return (time > ends) * 1.0, (np.arange(len(ends)) == np.searchsorted(ends, time)) * 1.0

    def loss(self, scores: Any, target: Array) -> Any:
        outlived, ended = self._record(target)
        signed = scores * constant(scores, 1 - 2 * ended)
        return (softplus(signed) * constant(scores, outlived + ended)).sum()

    def values(self, scores: Array) -> Array:
        return np.exp(-np.logaddexp(0, scores).cumsum(-1))

    def label(self, values: Array) -> float:
        return float(1 - values.mean())

    def contrast(self, values: Array, chosen: int | None) -> tuple[Array, str]:
        return np.ones(len(values)) / len(values), f"risk {self.label(values):.3f}"

    def measures(self, outcomes: Array, targets: Array) -> dict[str, float]:
        return {"c_index": concordance(targets[:, 0], targets[:, 1], 1 - outcomes.mean(1))}

    def error(self, outcome: Array, target: Array) -> float:
        """Sum how far the chances of survival lie on the wrong side, where the truth is known."""
        outlived, ended = self._record(target)
        known = outlived + ended.cumsum()
        return float((np.maximum(np.abs(outcome - outlived) - 0.5, 0) * known).sum())

    def figures(self, outcomes: Array, targets: Array) -> dict[str, Any]:
        risks, title = 1 - outcomes.mean(1), "Kaplan-Meier curves, split at the median risk"
        if not (is_high := risks > np.median(risks)).any():
            return {title: "Undefined: it needs risks above the median."}
        groups = {"low risk": ~is_high, "high risk": is_high}
        return {
            title: figures.kaplan_meier({name: targets[rows] for name, rows in groups.items()}),
            "Calibration at the end of each interval": figures.survival_calibration(
                {name: (targets[rows], outcomes[rows]) for name, rows in groups.items()}, self.edges
            ),
        }


def _refuse_censorship(headings: Mapping[str, str]) -> None:
    if "censor" in heading_key(heading := headings.get("event", "")):
        raise ValueError(
            f"in a column named {heading!r}, 1 may mean censored, and not the event. Add a column "
            "named event, with 1 for the event and 0 for censored."
        )


def _parse(rows: Sequence[Row], problems: Problems) -> Targets:
    times, targets = numbers_in(rows, "time", problems), {}
    for row in rows:
        time, event = times.get(row.number), EVENTS.get(normal_form(row.cells["event"]))
        if event is None:
            problems.add(
                row.number,
                f"has the event {row.cells['event']!r}; write 1 for an event and 0 if censored",
            )
        if time is not None and time < 0:
            problems.add(row.number, f"has the time {time:g}, which is before the start")
        elif time is not None and event is not None:
            targets[row.number] = time, event
    return (), dict(targets)
