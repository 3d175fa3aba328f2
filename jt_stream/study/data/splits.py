"""Divides items into training and validation splits. A patient's items stay in one split."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .labels import Item, Labels, by_patient
from .table import Problems

#: With no split given, one fold of this many validates.
FOLDS = 5
#: Takes one target in each row, and gives 1 or 0 for each stratum in each row.
Stratify = Callable[[NDArray[np.float64]], NDArray[np.float64]]
#: The split of a fold's items that neither train nor choose the epoch, and are only scored.
HELD_OUT = "held-out"


class Splitting(NamedTuple):
    #: Fold K of N, with K from 1.
    fold: tuple[int, int] | None = None
    seed: int = 0
    #: Whether a fold is held out, and other items validate. Otherwise the fold validates.
    inner_split: bool = True

    @property
    def holds_out(self) -> bool:
        return bool(self.fold and self.inner_split)


def report_divided_patients(labels: Labels, problems: Problems, folded: bool) -> None:
    """Report patients with items in two splits. With folds, only the test split counts."""
    first: dict[str, Item] = {}
    for item in labels.slides:
        if item.patient and item.split:
            other = first.setdefault(item.patient, item)
            if item.split != other.split and (not folded or "test" in (item.split, other.split)):
                problems.add(
                    item.row,
                    f"puts patient {item.patient} in {item.split}, but row {other.row} puts "
                    f"them in {other.split}; move one, or pass --patient-column none if that is "
                    "meant",
                )


def assign(labels: Labels, splitting: Splitting, stratify: Stratify) -> list[str]:
    """Return each item's split: "train", "validation", "test" or `HELD_OUT`."""
    splits = [item.split or "train" for item in labels.slides]

    def set_aside(split: str, number: int, count: int | None) -> None:
        free = [index for index, split in enumerate(splits) if split not in ("test", HELD_OUT)]
        folds = _folds([labels.slides[index] for index in free], stratify, count, splitting.seed)
        for index, fold in zip(free, folds, strict=True):
            splits[index] = split if fold + 1 == number else "train"

    if splitting.fold:
        set_aside(HELD_OUT if splitting.holds_out else "validation", *splitting.fold)
        require_all_classes(labels, splits)
    try:
        if "validation" not in splits:
            set_aside("validation", 1, None)
        require_all_classes(labels, splits)
    except ValueError as error:
        if not splitting.holds_out:
            raise
        raise ValueError(
            "too few patients lie outside a fold for some to choose the epoch while the others "
            "have every class. Add images, ask for more folds, or pass --no-inner-split to let "
            "each fold choose its own epoch, which flatters its scores."
        ) from error
    return splits


def require_all_classes(labels: Labels, splits: Sequence[str]) -> None:
    pairs = zip(labels.slides, splits, strict=True)
    trained = [item.target for item, split in pairs if split == "train"]
    if not trained:
        raise ValueError(f"{labels.path} has no image to train on")
    if unseen := [name for i, name in enumerate(labels.classes) if not any(t[i] for t in trained)]:
        raise ValueError(
            f"no training image has the label {' or '.join(map(repr, unseen))}. Check its "
            "spelling, add images of other patients, or choose another split."
        )


def _folds(items: Sequence[Item], stratify: Stratify, count: int | None, seed: int) -> list[int]:
    """Return each item's fold. Patients, heaviest first, join the fold with least of their kind.

    The result depends only on the items and the seed, so the folds of one table never overlap.
    """
    members = by_patient(items)
    if len(members) < (count or 2):
        raise ValueError(
            f"{count or 2} folds need as many patients or images outside the test split, and there "
            f"are {len(members)}. Add images, or ask for fewer folds."
        )
    count = count or min(FOLDS, len(members))
    strata = stratify(np.array([item.target for item in items]))
    strata = strata / np.maximum(strata.sum(0), 1)
    shares = np.array([strata[group].sum(0) for group in members])
    shuffled = np.random.RandomState(seed).permutation(len(members))  # NumPy keeps this stream
    held, sizes, folds = np.zeros((count, strata.shape[1])), np.zeros(count), [0] * len(items)
    for index in sorted(shuffled, key=lambda index: -shares[index].max().round(9)):
        # A class of one patient must not start in the fold that validates by default.
        alone = shares[index].max() > 1 - 1e-9 and sizes[1:].min() <= sizes[0]
        costs = [
            ((held[f] @ shares[index]).round(9), sizes[f], -f if alone else f) for f in range(count)
        ]
        empty = np.flatnonzero(sizes == 0)
        fold = min(empty if len(empty) else range(count), key=costs.__getitem__)
        held[fold] += shares[index]
        sizes[fold] += len(members[index])
        for member in members[index]:
            folds[member] = int(fold)
    return folds
