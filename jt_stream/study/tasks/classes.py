"""Classification: one class for each item, or any number of them."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..data.cells import NUMBER, class_order, normal_form
from ..data.labels import Item, LabelFormat, Labels, Targets
from ..data.statistics import Infos
from ..data.table import Problems, Row
from . import figures
from .base import LABEL_HEADINGS, Array, Splits, TaskOptions
from .image_level import ImageLevelTask, constant, softplus
from .measures import auc, confusion, dice, kappa, mean_of_defined, ratio

MAX_CLASSES = 1000
#: With no more classes than this, each also has measures of its own.
MOST_ITEMISED = 20


@dataclass(frozen=True)
class Classes(ImageLevelTask):
    """Classification with exactly one class for each item."""

    name = "classes"
    needs = "it needs cases of a class, and all but recall need cases of another too"
    headline = ("accuracy", "auc", "kappa")
    _are_exclusive = True

    #: The loss weight of each class's items, or for multi-label, of each label's positives.
    weights: Sequence[float]

    @classmethod
    def label_format(cls, known: Sequence[str] | None = None) -> LabelFormat:
        parse = functools.partial(_parse, lambda label: [label], 2, known)
        return LabelFormat(cls.name, {"label": LABEL_HEADINGS}, parse)

    @classmethod
    def of(cls, labels: Labels, splits: Splits, _: Infos, options: TaskOptions) -> Self:
        weights = cls._balanced(np.array([item.target for item in splits["train"]]))
        return cls(list(labels.classes), (weights if options.balanced else weights**0).tolist())

    @classmethod
    def example(cls) -> Self:
        return cls(["a", "b"], [1, 1])

    @staticmethod
    def _balanced(targets: Array) -> Array:
        return np.asarray(targets.sum(0).mean() / targets.sum(0))

    def truth(self, item: Item) -> dict[str, Any]:
        return {"label": self.label(np.array(item.target))}

    def loss(self, scores: Any, target: Array) -> Any:
        shifted = scores - scores.max().stop_grad()
        surprise = shifted.exp().sum().log() - (shifted * constant(scores, target)).sum()
        return surprise * constant(scores, target @ self.weights)

    def values(self, scores: Array) -> Array:
        return np.asarray(np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True)))

    def label(self, values: Array) -> str:
        return self.classes[int(values.argmax())]

    def contrast(self, values: Array, chosen: int | None) -> tuple[Array, str]:
        chosen = int(values.argmax()) if chosen is None else chosen
        title = f"{self.classes[chosen]}, probability {values[chosen]:.3f}"
        # One of exclusive classes is likely only against the others, so their mean is taken off.
        weights = np.eye(len(values))[chosen] - self._are_exclusive / len(values)
        return weights, f"{title}; predicted: {self.label(values)}"

    def measures(self, outcomes: Array, targets: Array) -> dict[str, float]:
        counts = confusion(targets.argmax(1), outcomes.argmax(1), len(self.classes))
        aucs = list(map(auc, targets.T, outcomes.T))
        recalls = ratio(counts.diagonal(), counts.sum(1))
        is_mixed = np.count_nonzero(counts.sum(1)) > 1
        return {
            "accuracy": float(counts.trace() / counts.sum()),
            "auc": mean_of_defined(aucs),
            "kappa": kappa(counts, quadratic=all(map(NUMBER.fullmatch, self.classes))),
            "balanced_accuracy": mean_of_defined(recalls if is_mixed else ()),
            "f1": mean_of_defined(dice(counts) if is_mixed else ()),
            **self._by_class("recall", recalls),
            **(self._by_class("auc", aucs) if len(aucs) > 2 else {}),
        }

    def cautions(self, outcomes: Array, targets: Array) -> list[str]:
        absent = [
            name for name, truth in zip(self.classes, targets.T, strict=True) if not truth.any()
        ]
        text = f"No case has the class {' or '.join(absent)}, so means over the classes lack it."
        return [text] if absent else []

    def never_found(self, outcomes: Array, targets: Array) -> list[str]:
        found = (self._chosen(outcomes) * targets).any(0)
        return [self.classes[i] for i in np.flatnonzero(targets.any(0) & ~found)]

    def _chosen(self, outcomes: Array) -> Array:
        """Return 1 for each class that is predicted, and 0 for the others."""
        return np.eye(len(self.classes))[outcomes.argmax(1)]

    def _by_class(self, measure: str, values: Any) -> dict[str, float]:
        pairs = zip(self.classes, values, strict=True)
        return {
            f"{measure}_{name}": float(value)
            for name, value in pairs
            if len(values) <= MOST_ITEMISED
        }

    def error(self, outcome: Array, target: Array) -> float:
        return float(outcome.max() - outcome @ target)

    def _curves(self, outcomes: Array, targets: Array) -> figures.Curves:
        curves = list(zip(self.classes, zip(targets.T, outcomes.T, strict=True), strict=True))
        return dict(curves[self._are_exclusive and len(curves) == 2 :])  # two would mirror

    def _matrix(self, outcomes: Array, targets: Array) -> Any:
        counts = confusion(targets.argmax(1), outcomes.argmax(1), len(self.classes))
        return figures.matrix(counts, self.classes, self.classes)

    def figures(self, outcomes: Array, targets: Array) -> dict[str, Any]:
        curves, matrix = self._curves(outcomes, targets), self._matrix(outcomes, targets)
        roc, calibration = figures.roc(curves), figures.calibration(curves)
        return {"ROC": roc, "Confusion matrix": matrix, "Calibration": calibration}


class UnstatedTask(Classes):
    """The task if none is given: labels are classes, and are refused if they look otherwise."""

    @classmethod
    def label_format(cls, known: Sequence[str] | None = None) -> LabelFormat:
        stated = Classes.label_format(known)

        def parse(rows: Sequence[Row], problems: Problems) -> Targets:
            _require_plain_classes(rows, problems)
            return stated.parse(rows, problems)

        return stated._replace(parse=parse)


@dataclass(frozen=True)
class Multilabel(Classes):
    """Classification with any number of classes for each item."""

    name = "multilabel"
    needs = "it needs cases with the label, and AUC and kappa need cases without it too"
    _are_exclusive = False

    @classmethod
    def label_format(cls, known: Sequence[str] | None = None) -> LabelFormat:
        def parts(label: str) -> list[str]:
            names = re.split("[;|,]", label)
            return [name.strip() for name in names if normal_form(name) not in ("", "none")]

        parse = functools.partial(_parse, parts, 1, known)
        return LabelFormat(
            cls.name, {"label": LABEL_HEADINGS}, parse, advice="; write none for no class"
        )

    @classmethod
    def strata(cls, targets: Array) -> Array:
        return np.hstack([targets, 1 - targets])

    @staticmethod
    def _balanced(targets: Array) -> Array:
        return np.asarray(np.maximum(len(targets) - targets.sum(0), 1) / targets.sum(0))

    def loss(self, scores: Any, target: Array) -> Any:
        shares = np.where(target > 0, self.weights, 1) / len(target)
        losses = softplus(scores * constant(scores, 1 - 2 * target))
        return (losses * constant(scores, shares)).sum()

    def values(self, scores: Array) -> Array:
        return np.exp(-np.logaddexp(0, -scores))

    def label(self, values: Array) -> str:
        return ";".join(n for n, p in zip(self.classes, values, strict=True) if p > 0.5) or "none"

    def _chosen(self, outcomes: Array) -> Array:
        return (outcomes > 0.5) * 1.0

    def _counts(self, outcomes: Array, targets: Array) -> Array:
        """Return a confusion matrix for each label."""
        pairs = zip(targets.T, outcomes.T, strict=True)
        return np.array([confusion(truth, chances > 0.5, 2) for truth, chances in pairs])

    def measures(self, outcomes: Array, targets: Array) -> dict[str, float]:
        counts, aucs = self._counts(outcomes, targets), list(map(auc, targets.T, outcomes.T))
        return {
            "accuracy": float(counts.sum(0).trace() / counts.sum()),
            "auc": mean_of_defined(aucs),
            "kappa": mean_of_defined(map(kappa, counts)),
            "f1": mean_of_defined(dice(matrix)[1] for matrix in counts),
            **self._by_class("auc", aucs),
        }

    def error(self, outcome: Array, target: Array) -> float:
        return float(np.maximum(np.abs(outcome - target) - 0.5, 0).sum())

    def _matrix(self, outcomes: Array, targets: Array) -> Any:
        counts = self._counts(outcomes, targets).reshape(-1, 2)
        rows = [f"{word}{name}" for name in self.classes for word in ("not ", "")]
        return figures.matrix(counts, rows, ("absent", "present"))


def _parse(
    parts_of: Any, fewest: int, known: Sequence[str] | None, rows: Sequence[Row], problems: Problems
) -> Targets:
    names, chosen = {normal_form(name): name for name in known or ()}, {}
    for row in rows:
        parts = {normal_form(part): part for part in parts_of(row.cells["label"])}
        chosen[row.number] = set(parts)
        for key, part in parts.items():
            if known is None:
                names.setdefault(key, key if NUMBER.fullmatch(part) else part)
            elif key not in names:
                problems.add(
                    row.number, f"has the label {part!r}; the run knows {', '.join(known)}"
                )
        if len(names) > MAX_CLASSES:
            problems.add(row.number, f"brings the classes past the limit of {MAX_CLASSES}")
            return (), {}
    keys = list(names)
    if known is None:
        keys.sort(key=class_order)
    if rows and len(keys) < fewest:
        problems.add(
            rows[0].number, "has the same label as all others, so there is nothing to learn"
        )
    targets = {
        number: tuple(float(key in chosen_keys) for key in keys)
        for number, chosen_keys in chosen.items()
    }
    return tuple(names[key] for key in keys), targets


def _require_plain_classes(rows: Sequence[Row], problems: Problems) -> None:
    labels = {row.number: row.cells["label"] for row in rows}
    marked = [n for n, text in labels.items() if re.search("[.,]", normal_form(text))]
    signs = {
        "regression": [n for n in marked if NUMBER.fullmatch(labels[n])],
        "multilabel": [n for n, text in labels.items() if re.search("[;|,]", normal_form(text))],
    }
    if len(labels) > 20 and all(map(NUMBER.fullmatch, labels.values())):
        many = len(set(labels.values())) > max(len(labels) // 3, 12)
        signs["regression"] += list(labels) * many
    folder = problems.path.parent
    signs["segmentation"] = [n for n in marked if (folder / labels[n][:200]).is_file()]
    for task, numbers in signs.items():
        if numbers:
            raise ValueError(
                f"{problems.path}, row {numbers[0]}: the label {labels[numbers[0]]!r} may not be "
                f"one class. Say which is meant: --task {task} or --task classes."
            )
