"""Compares class maps by overlap and by surface, for each class or region."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...images.opened import Opened, windows
from ...images.units import UNITS, pixel_size
from ..data.legend import LEFT_OUT
from .base import Array
from .measures import confusion, mean_of_defined, mean_over_images, ratio
from .surfaces import surface_measures

SURFACE_MEASURES = ("hd95", "surface_dice")


class MapMeasures:
    """Makes and reads a segmentation's outcomes, which add up over a patient's images.

    An outcome starts with the confusion matrix of the `count` classes, which is all that training
    gives. An evaluation adds the images in each unit, and each surface measure's sum and count.
    """

    def __init__(
        self, count: int, regions: Mapping[str, Sequence[int]], background: int | None
    ) -> None:
        self._count, self._regions = count, regions
        #: A row for each region, with 1 for each class in it.
        self.members = np.array([np.isin(range(count), own) for own in regions.values()], float)
        #: The positions of the regions that are not the background.
        self.scored = [i for i, own in enumerate(regions.values()) if list(own) != [background]]
        self.scored_names = [list(regions)[position] for position in self.scored]

    def outcome(
        self, truth: Opened, found: Opened, grid: Opened, tolerance: float | None, scratch: Any
    ) -> Array:
        """Compare two maps of class numbers, whose pixels have the size of those of `grid`."""
        counts = np.zeros((self._count, self._count))
        for corner, size in windows(truth.shape[1:]):
            true, guessed = (own.read(*corner, *size).astype(np.uint8) for own in (truth, found))
            counted = (true != LEFT_OUT) & (guessed != LEFT_OUT)
            counts += confusion(true[counted], guessed[counted], self._count)
        spacing, unit = pixel_size(grid)
        regions = [self._regions[name] for name in self.scored_names]
        tolerance = max(spacing) if tolerance is None else tolerance
        surfaces = surface_measures(truth, found, regions, spacing, tolerance, scratch)
        is_finite = np.isfinite(surfaces)
        parts = counts, [own == unit for own in UNITS], np.where(is_finite, surfaces, 0), is_finite
        return np.concatenate([np.ravel(part) for part in parts])

    def counts(self, outcomes: Array) -> Array:
        """Return each outcome's confusion matrix."""
        count = self._count
        return outcomes.reshape(len(outcomes), -1)[:, : count**2].reshape(-1, count, count)

    def _surfaces(self, outcomes: Array) -> Array:
        """Return the sums and the counts, each as (outcomes, scored regions, measures)."""
        rest = outcomes[:, self._count**2 + len(UNITS) :]
        return np.moveaxis(rest.reshape(len(outcomes), 2, -1, len(SURFACE_MEASURES)), 1, 0)

    def _dice(self, counts: Array) -> Array:
        sizes = (counts.sum(-2) + counts.sum(-1)) @ self.members.T
        if self.members.sum(1).max() == 1:  # which spares a bootstrap the products
            return ratio(2 * counts.diagonal(0, -2, -1) @ self.members.T, sizes)
        return ratio(2 * (self.members @ counts * self.members).sum(-1), sizes)

    def over(self, outcomes: Array) -> dict[str, float]:
        """Return each measure by region, and as a mean over the regions but the background.

        As in nnU-Net, a region's score is its mean over the images that have it or are given it.
        The pooled scores count all pixels at once.
        """
        total = (counts := self.counts(outcomes)).sum(0)
        dice, pooled = self._dice(counts), self._dice(total)
        means = {"dice": mean_over_images(dice), "iou": mean_over_images(dice / (2 - dice))}
        found = {name: mean_of_defined(scores[self.scored]) for name, scores in means.items()}
        by_region: dict[str, float] = {}
        if outcomes[0].size > self._count**2:
            scores = mean_over_images(ratio(*self._surfaces(outcomes)))
            for name, own in zip(SURFACE_MEASURES, scores.T, strict=True):
                found[name] = mean_of_defined(own)
                by_region |= _named(name, self.scored_names, own)
        for name, scores in (("pooled_dice", pooled), ("pooled_iou", pooled / (2 - pooled))):
            found[name], means[name] = mean_of_defined(scores), scores
        found["accuracy"] = float(ratio(total.trace(), total.sum()))
        for name, scores in means.items():
            found |= _named(name, list(self._regions), scores)
        return found | by_region

    def cells(self, outcome: Array) -> dict[str, Any]:
        """Return an image's or a patient's row. A class that is missed is infinitely far off."""
        measures = self.over(outcome[None])
        for name in self.scored_names:
            if np.isnan(measures[f"hd95_{name}"]) and measures[f"surface_dice_{name}"] == 0:
                measures[f"hd95_{name}"] = np.inf
        cells = {name: value for name, value in measures.items() if not name.startswith("pooled_")}
        return cells | {"unit": " | ".join(self._units_in(outcome[None]))}

    def _units_in(self, outcomes: Array) -> list[str]:
        images = outcomes[:, self._count**2 :][:, : len(UNITS)].sum(0)
        return [unit for unit, count in zip(UNITS, images, strict=True) if count]

    def units(self, outcomes: Array, tolerance: float | None) -> str:
        """Say in a sentence what the surface measures mean for these outcomes."""
        unit = " or ".join(self._units_in(outcomes))
        within = "one pixel's longest side" if tolerance is None else f"{tolerance:g} {unit}"
        return f"hd95 is in {unit}, and surface_dice allows {within}."

    def cautions(self, outcomes: Array) -> list[str]:
        counts, found = self._surfaces(outcomes)[1].sum(0), []
        missed = zip(self.scored_names, counts[:, 1] - counts[:, 0], strict=True)
        if names := [f"{name} in {count:.0f}" for name, count in missed if count]:
            found.append(
                "hd95 leaves out the images where only the labels or only the prediction have a "
                f"class, and so is optimistic: {', '.join(names)}."
            )
        if len(units := self._units_in(outcomes)) > 1:
            found.append(f"Distances are in {' or in '.join(units)}, so their mean has no unit.")
        return found


def _named(measure: str, names: Sequence[str], scores: Array) -> dict[str, float]:
    return {f"{measure}_{name}": float(own) for name, own in zip(names, scores, strict=True)}
