"""Segmentation: one class for each pixel of an image, or each voxel of a volume."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from ...analysis.thumbnails import overlays
from ...images.augment import AXES, DEFAULT
from ...images.opened import Opened, derived_labels
from ...images.volumes.base import Volume
from ...images.volumes.views import as_stored, on_stored_grid
from ...text import listed
from ..data.class_counts import class_pixels, report_strays, with_classes
from ..data.declared_classes import declared_legend, regions_of, require_same_numbers, value_of
from ..data.label_files import LabelValues, ValueCount, count_classes, open_label_values
from ..data.labels import Item, Labels
from ..data.legend import LEFT_OUT, Legend, background_of, require_one_palette
from ..data.preprocessing import Reader
from ..data.samples import Sample
from ..data.statistics import Infos, ItemInfo
from ..data.table import Problems
from ..encoders.spec import ModelSpec
from ..learners.label_map import LabelMap
from . import figures
from .base import Array, Configuration, Splits, TaskOptions
from .configuration import sided_axes
from .dense import DenseTask
from .map_measures import MapMeasures

#: The most classes whose own Dice is printed.
MOST_SHOWN = 8
#: A class with more than this share of the pixels may be a background, whatever its value.
MOST_OF_A_CLASS = 0.8


@dataclass(frozen=True)
class Segmentation(DenseTask):
    """A task with a class for each pixel. `MapMeasures` describes its outcome."""

    name = "segmentation"
    takes: ClassVar[tuple[str, ...]] = (
        "crop",
        "by_class",
        "ignore",
        "classes",
        "class_property",
        "background",
    )
    takes += ("out", "tolerance")
    needs = "it needs pixels that have the class, or are predicted to"
    headline = ("dice", "iou")
    map_names = ("segmentation", "probabilities")

    legend: Legend
    #: Each class's weight in the cross-entropy.
    weights: Sequence[float]
    class_property: str | None
    #: The position of the class that the Dice loss and the headline measures leave out.
    background: int | None
    #: The positions of the classes in each region that is scored, or None to score the classes.
    regions: Mapping[str, Sequence[int]] | None = None
    #: Whether the Dice loss is one minus the mean over all classes, and not of logarithms.
    plain_dice: bool = False
    #: The distance up to which surfaces agree, or None for each image's largest spacing.
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.legend, dict):  # as it is stored
            object.__setattr__(self, "legend", Legend(**self.legend))

    @property
    def counted(self) -> Legend:
        return self.legend

    @classmethod
    def defaults(cls, on_volumes: bool, given: Mapping[str, Any]) -> dict[str, Any]:
        kinds = *DEFAULT, "rotation", "scaling", "gamma", "noise"
        return super().defaults(on_volumes, given) | {"augment": kinds}

    @classmethod
    def count_classes(
        cls, options: TaskOptions, item: Item, image: Opened, info: ItemInfo
    ) -> list[ValueCount]:
        if not (path := item.label_file):  # a missing file is reported already
            return []
        codes = open_label_values(path, image, options.class_property, options.ignore)
        return count_classes(codes, info)

    @classmethod
    def completed(
        cls, labels: Labels, infos: Infos, options: TaskOptions, problems: Problems
    ) -> Labels:
        """Find the legend, and give each item a target that tells which classes it has."""
        if not (options.classes or options.guess or labels.declared):
            report_strays(labels.slides, infos, options.ignore, problems)
        problems.report()  # or classes would be missing for no fault of the user's
        if labels.declared:
            legend = declared_legend(
                labels.declared, infos, options.ignore, options.classes, problems
            )
        else:
            found = [count for info in infos.values() for count in info.class_counts or ()]
            legend = Legend.of(found, options.ignore, options.classes, options.guess)
        items = tuple(with_classes(legend, item, infos.get(item.row)) for item in labels.slides)
        classes = tuple(legend.classes)
        return dataclasses.replace(labels, classes=classes, slides=items, legend=legend)

    @classmethod
    def configured(
        cls, labels: Labels, infos: Infos, reader: Reader, settings: Any, given: Collection[str]
    ) -> Configuration:
        """Also find the axes that may be flipped. Scenes and slides have no sides."""
        found, legend = super().configured(labels, infos, reader, settings, given), labels.legend
        items = [s for s in labels.slides if s.row in infos and infos[s.row].class_counts]
        if reader.noun in ("scene", "slide") or not items:
            return found
        background = _background(labels, settings.background)
        kept = [number for number in range(len(legend.names)) if number != background]
        grids = [class_pixels(legend, item, infos[item.row])[kept] for item in items]
        names = AXES[1 - grids[0].ndim :]
        sided = {names[axis] for axis in sided_axes(grids)}
        free = tuple(name for name in AXES if name not in sided)
        return found._replace(settings={**found.settings, "flip_axes": free})

    @classmethod
    def of(cls, labels: Labels, splits: Splits, infos: Infos, options: TaskOptions) -> Self:
        legend = labels.legend
        grids = (class_pixels(legend, item, infos[item.row]) for item in splits["train"])
        counts = np.sum([[cells.sum() for cells in grid] for grid in grids], 0)
        weights = ((counts.mean() / counts) ** options.balanced).tolist()
        background = _background(labels, options.background)
        is_open = background is None and not (options.background or options.guess)
        if is_open and (share := counts.max() / counts.sum()) > MOST_OF_A_CLASS:
            raise ValueError(
                f"the class {(name := legend.classes[counts.argmax()])} has {share:.0%} of the "
                f"pixels. Pass --background {shlex.quote(name)} to leave it out of the mean "
                "scores, or --background none."
            )
        regions = regions_of(labels.declared, legend) if labels.declared else None
        return cls(legend.classes, legend, weights, options.class_property, background, regions)

    @classmethod
    def example(cls) -> Self:
        return cls(["0", "1"], Legend(["0", "1"], None, [], False), [1, 1], None, 0)

    def like(self, other: Self) -> Self:
        return dataclasses.replace(self, plain_dice=other.plain_dice)

    @cached_property
    def _measures(self) -> MapMeasures:
        regions = self.regions or {name: [number] for number, name in enumerate(self.classes)}
        return MapMeasures(len(self.classes), regions, self.background)

    @property
    def goal(self) -> str:
        return f"{', '.join(self.regions or self.classes)} at each pixel"

    @property
    def scoring(self) -> str:
        text = f"Scores are means over the images, and over all {self._scored}"
        if self.background is None:
            return f"{text}."
        title = self.classes[self.background]
        return f"{text} but the background{f', {title}' * (title != 'background')}."

    @property
    def _scored(self) -> str:
        return "regions" if self.regions else "classes"

    def learner(self, spec: ModelSpec) -> Any:
        from ..learners.segmenter import Objective, Segmenter  # starts Jittor

        members = self._measures.members[slice(None) if self.plain_dice else self._measures.scored]
        objective = Objective(self.weights, members, self.plain_dice)
        return Segmenter(spec, self.legend, objective, self.labels_of)

    def _open_labels(self, item: Item, image: Opened) -> LabelValues:
        assert item.label_file
        return open_label_values(item.label_file, image, self.class_property, self.legend.ignored)

    def labels_of(self, sample: Sample) -> Opened:
        """Open a sample's labels as class numbers, cropped and augmented as its image is."""
        item, valid = sample.item, sample.info.valid
        if "labels" not in sample.kept:
            codes = self._open_labels(item, sample.open())
            sample.kept["labels"] = self.legend.numbered(codes, valid and valid.open(item.path))
        return sample.transformed(sample.kept["labels"])

    def foreground(self, sample: Sample) -> Opened:
        others = LEFT_OUT, LEFT_OUT if self.background is None else self.background
        return derived_labels([self.labels_of(sample)], lambda own: ~np.isin(own, others))

    def check_table(self, labels: Labels) -> None:
        if labels.declared:
            require_same_numbers(labels.declared, self.legend, labels.path)

    def check_labels(self, item: Item, image: Opened, info: ItemInfo) -> None:
        if not item.label_file:
            return
        value_counts = count_classes(self._open_labels(item, image), info)
        known = zip(self.legend.names, self.legend.colours or (), strict=False)
        require_one_palette([*known, *((count.name, count.colour) for count in value_counts)])
        if unknown := [t.name for t in value_counts if self.legend.number(t) is None]:
            raise ValueError(
                f"{item.label_file} has the labels {listed(unknown)}; the run knows "
                f"{', '.join(self.legend.names)}"
            )

    def outcome(self, prediction: LabelMap, sample: Sample) -> Array:
        """Compare a prediction with its labels. A whole scan is compared on its file's own grid."""
        grid, found = sample.open(), prediction.numbers
        if isinstance(grid, Volume) and isinstance(found, Volume) and not sample.window:
            found, grid = on_stored_grid(found, grid, nearest=True), as_stored(grid)
            truth = self.legend.numbered(self._open_labels(sample.item, grid), None)
        else:
            truth = self.labels_of(sample)
        return self._measures.outcome(truth, found, grid, self.tolerance, prediction.scratch)

    def measures(self, outcomes: Array, targets: Array) -> dict[str, float]:
        return self._measures.over(outcomes)

    def cautions(self, outcomes: Array, targets: Array) -> list[str]:
        return self._measures.cautions(outcomes)

    def note(self, outcomes: Array) -> str:
        return f"{self.scoring} {self._measures.units(outcomes, self.tolerance)}"

    @property
    def shown(self) -> Sequence[str]:
        names = [f"dice_{name}" for name in self._measures.scored_names]
        return *self.headline, *names * (1 < len(names) <= MOST_SHOWN), "hd95", "surface_dice"

    def never_found(self, outcomes: Array, targets: Array) -> list[str]:
        total = self._measures.counts(outcomes).sum(0)
        return [self.classes[i] for i in np.flatnonzero(total.any(1) & (total.diagonal() == 0))]

    def error(self, outcome: Array, target: Array) -> float:
        """Rank maps by their IoU. Even a perfect map is shown, if no other is worse."""
        score = self._measures.over(outcome[None])["iou"]
        is_counted = self._measures.counts(outcome[None]).any()
        return 2 - float(np.nan_to_num(score, nan=1)) if is_counted else 0

    def outcome_cells(self, outcome: Array) -> dict[str, Any]:
        return self._measures.cells(outcome)

    def figures(self, outcomes: Array, targets: Array) -> dict[str, Any]:
        measures, counts = self._measures.over(outcomes), self._measures.counts(outcomes).sum(0)
        scores = {name: measures[f"dice_{name}"] for name in self.regions or self.classes}
        matrix = figures.matrix(counts, self.classes, self.classes, as_shares=True)
        return {"Dice by class": figures.bars(scores, "Dice"), "Confusion matrix of pixels": matrix}

    def thumbnail(self, prediction: LabelMap, sample: Sample) -> NDArray[np.uint8]:
        maps = self.labels_of(sample), prediction.numbers
        return overlays(sample.transformed(sample.open()), maps, self.legend.palette())

    def key(self) -> tuple[str, dict[str, Sequence[int]]]:
        colours = zip(self.classes, self.legend.palette().tolist(), strict=True)
        shown = {name: colour for name, colour in colours if any(colour)}
        return "Each shows the image, its labels and the prediction.", shown

    @property
    def headings(self) -> list[str]:
        return ["map", *(f"share_{name}" for name in self.classes)]

    def write(self, prediction: LabelMap, maps: Sequence[Path]) -> list[Any]:
        writers = prediction.write, prediction.write_probabilities
        for path, write in zip(maps, writers, strict=False):
            write(path)
        return [maps[0].name, *prediction.shares.values()]


def _background(labels: Labels, chosen: str | None) -> int | None:
    chosen = chosen and value_of(labels.declared, chosen)
    return background_of(labels.legend.names, chosen)
