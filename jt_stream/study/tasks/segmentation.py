"""Segmentation: one class for each pixel of an image, or each voxel of a volume."""

from __future__ import annotations

import dataclasses
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...analysis.thumbnails import overlays
from ...images.opened import Extent, Opened, windows
from ...text import listed
from ..data.class_counts import class_pixels, report_strays, with_classes
from ..data.label_files import LabelValues, ValueCount, count_classes, open_label_values
from ..data.labels import Item, LabelFormat, Labels
from ..data.legend import LEFT_OUT, Legend, background_of, require_one_palette
from ..data.preprocessing import STRIDE
from ..data.regions import random_crop, strips
from ..data.samples import Sample
from ..data.splits import require_all_classes
from ..data.statistics import Infos, ItemInfo
from ..data.table import Problems
from ..data.volumes import LEAST_SIDE
from ..encoders.spec import DECODED, ModelSpec
from ..learners.label_map import LabelMap
from . import figures
from .base import Array, Destinations, Splits, Task, TaskOptions
from .measures import confusion, dice, iou, mean_of_defined, mean_over_images, ratio

HEADINGS: tuple[str, ...] = ("label", "labels", "annotation", "annotations", "target")
HEADINGS += ("ground_truth", "gt", "segmentation", "mask")
#: An epoch has at least this many crops.
LEAST_CROPS = 16
#: The most classes whose own Dice is printed.
MOST_SHOWN = 8
#: A class with more than this share of the pixels may be a background, whatever its value.
MOST_OF_A_CLASS = 0.8


@dataclass(frozen=True)
class Segmentation(Task):
    """A task whose labels are files, and whose outcome is a confusion matrix of pixels."""

    name = "segmentation"
    takes = ("crop", "ignore", "classes", "class_property", "background", "out")
    needs = "it needs pixels that have the class, or are predicted to"
    headline = ("dice", "iou")

    legend: Legend
    #: Each class's weight in the cross-entropy.
    weights: Sequence[float]
    class_property: str | None
    #: The position of the class that the headline measures leave out.
    background: int | None

    def __post_init__(self) -> None:
        if isinstance(self.legend, dict):  # as it is stored
            object.__setattr__(self, "legend", Legend(**self.legend))

    @classmethod
    def defaults(cls, on_volumes: bool, given: Mapping[str, Any]) -> dict[str, Any]:
        model = given.get("model", "unet3d" if on_volumes else DECODED[0])
        weights = given.get("weights", "imagenet" if model in DECODED else "none")
        defaults = {"model": model, "weights": weights, "class_weights": "none", "head_lr": 5e-4}
        defaults |= {"epochs": 20, "batch": 1}
        return defaults | ({"lr": 1e-3} if weights in (None, "none") else {})

    @classmethod
    def label_format(cls, known: Sequence[str] | None = None) -> LabelFormat:
        def parse(rows: Sequence[Any], _: Problems) -> Any:
            return (), dict.fromkeys((row.number for row in rows), ())

        return LabelFormat(cls.name, {"label": HEADINGS}, parse, names_files=True)

    @classmethod
    def count_classes(
        cls, options: TaskOptions, item: Item, image: Opened, info: ItemInfo
    ) -> list[ValueCount]:
        if not (path := item.label_file):  # a missing file is reported already
            return []
        codes = open_label_values(path, image, options.class_property, options.ignore)
        return count_classes(codes, info, bool(options.crop))

    @classmethod
    def completed(
        cls, labels: Labels, infos: Infos, options: TaskOptions, problems: Problems
    ) -> Labels:
        """Find the legend, and give each item a target that tells which classes it has."""
        if not (options.classes or options.guess):
            report_strays(labels.slides, infos, options.ignore, problems)
        problems.report()  # or classes would be missing for no fault of the user's
        found = [count for info in infos.values() for count in info.class_counts or ()]
        legend = Legend.of(found, options.ignore, options.classes, options.guess)
        items = (with_classes(legend, item, infos.get(item.row)) for item in labels.slides)
        return Labels(labels.path, labels.task, tuple(legend.names), tuple(items), legend)

    @classmethod
    def strata(cls, targets: Array) -> Array:
        return np.hstack([targets, 1 - targets])

    @classmethod
    def divide(cls, labels: Labels, infos: Infos, options: TaskOptions) -> list[tuple[Item, str]]:
        """Split items as other tasks do, but cut a single scene into strips."""
        free = [item for item in labels.slides if item.split != "test"]
        if len(free) != 1:
            return super().divide(labels, infos, options)
        legend, info = labels.legend, infos[free[0].row]
        labelled = np.sum(class_pixels(legend, free[0], info), 0)
        cut, splits = zip(*strips(info.shape[1:], labelled, options.splitting), strict=True)
        least = STRIDE if len(info.shape) == 3 else LEAST_SIDE
        if any(min(size) < least for _, size in cut):
            raise ValueError(
                f"the labels of {free[0].path} cover too little to be split in space, into strips "
                f"of {least} pixels or more. Add an image, or ask for fewer folds."
            )
        parts = [with_classes(legend, free[0]._replace(window=strip), info) for strip in cut]
        require_all_classes(dataclasses.replace(labels, slides=tuple(parts)), splits)
        tested = [(item, "test") for item in labels.slides if item.split == "test"]
        return [*zip(parts, splits, strict=True), *tested]

    @classmethod
    def of(cls, labels: Labels, splits: Splits, infos: Infos, options: TaskOptions) -> Self:
        legend = labels.legend
        grids = (class_pixels(legend, item, infos[item.row]) for item in splits["train"])
        counts = np.sum([[cells.sum() for cells in grid] for grid in grids], 0)
        weights = (counts.mean() / counts) ** options.balanced
        background = background_of(legend.names, options.background)
        is_open = background is None and not (options.background or options.guess)
        if is_open and (share := counts.max() / counts.sum()) > MOST_OF_A_CLASS:
            raise ValueError(
                f"the class {(name := legend.names[counts.argmax()])} has {share:.0%} of the "
                f"pixels. Pass --background {shlex.quote(name)} to leave it out of the mean "
                "scores, or --background none."
            )
        return cls(list(legend.names), legend, weights.tolist(), options.class_property, background)

    @classmethod
    def example(cls) -> Self:
        return cls(["0", "1"], Legend(["0", "1"], None, [], False), [1, 1], None, 0)

    @property
    def goal(self) -> str:
        return f"{', '.join(self.classes)} at each pixel"

    @property
    def scoring(self) -> str:
        text = "Dice and IoU are means over the images, and over all classes"
        if self.background is None:
            return f"{text}."
        return f"{text} but the background, {self.classes[self.background]}."

    def truth(self, item: Item) -> dict[str, Any]:
        return {"label": item.label_file and item.label_file.name}

    def visits(self, items: Sequence[Item], infos: Infos, options: TaskOptions) -> list[Item]:
        """List each item once or, with crops, as often as it takes to cover its labels."""
        if not (side := options.crop):
            return list(items)
        areas = np.array([np.sum(class_pixels(self.legend, s, infos[s.row])) for s in items])
        sizes = [item.window[1] if item.window else infos[item.row].shape[1:] for item in items]
        counts = areas / np.minimum(sizes, side).prod(1)
        counts = np.ceil(counts * max(LEAST_CROPS / counts.sum(), 1) - 1e-9).astype(int)
        return [item for item, count in zip(items, counts, strict=True) for _ in range(count)]

    def window(
        self, item: Item, info: ItemInfo, options: TaskOptions, seed: Sequence[int]
    ) -> Extent | None:
        if not options.crop:
            return item.window
        places = [
            count.places for count in info.class_counts if self.legend.number(count) != LEFT_OUT
        ]
        whole = (0,) * len(info.shape[1:]), info.shape[1:]
        return random_crop(item.window or whole, options.crop, places, seed)

    def learner(self, spec: ModelSpec) -> Any:
        from ..learners.segmenter import Segmenter  # starts Jittor

        return Segmenter(spec, self.legend, self.weights, self.labels_of)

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

    def check_labels(self, item: Item, image: Opened, info: ItemInfo) -> None:
        if not item.label_file:
            return
        value_counts = count_classes(self._open_labels(item, image), info)
        known = zip(self.classes, self.legend.colours or (), strict=False)
        require_one_palette([*known, *((count.name, count.colour) for count in value_counts)])
        if unknown := [t.name for t in value_counts if self.legend.number(t) is None]:
            raise ValueError(
                f"{item.label_file} has the labels {listed(unknown)}; the run knows "
                f"{', '.join(self.classes)}"
            )

    def outcome(self, prediction: LabelMap, sample: Sample) -> Array:
        labels, count = self.labels_of(sample), len(self.classes)
        counts = np.zeros((count, count))
        for corner, size in windows(labels.shape[1:]):
            truth = labels.read(*corner, *size).astype(np.uint8)
            found = prediction.numbers.read(*corner, *size).astype(np.uint8)
            counted = (truth != LEFT_OUT) & (found != LEFT_OUT)
            counts += confusion(truth[counted], found[counted], count)
        return counts

    def agree(self, targets: Collection[Any]) -> bool:
        return True

    def pooled(self, outcomes: Array) -> Array:
        return np.asarray(outcomes.sum(0))

    def measures(self, outcomes: Array, targets: Array) -> dict[str, float]:
        """Return Dice and IoU by class, and as means over the classes but the background.

        As in nnU-Net, a class's score is its mean over the images that have it or are given it. The
        pooled scores count all pixels at once.
        """
        total, means = outcomes.sum(0), map(mean_over_images, (dice(outcomes), iou(outcomes)))
        by_class = dict(zip(self.headline, means, strict=True))
        found = {name: mean_of_defined(means[self._foreground]) for name, means in by_class.items()}
        pooled = {"pooled_dice": dice(total), "pooled_iou": iou(total)}
        found |= {measure: mean_of_defined(scores) for measure, scores in pooled.items()}
        found["accuracy"] = float(ratio(total.trace(), total.sum()))
        for measure, scores in (by_class | pooled).items():
            found |= {f"{measure}_{n}": float(v) for n, v in zip(self.classes, scores, strict=True)}
        return found

    @property
    def _foreground(self) -> list[int]:
        return [number for number in range(len(self.classes)) if number != self.background]

    @property
    def shown(self) -> Sequence[str]:
        names = [f"dice_{self.classes[number]}" for number in self._foreground]
        return *self.headline, *names * (1 < len(names) <= MOST_SHOWN)

    def never_found(self, outcomes: Array, targets: Array) -> list[str]:
        total = outcomes.sum(0)
        return [self.classes[i] for i in np.flatnonzero(total.any(1) & (total.diagonal() == 0))]

    def tracked(self, measures: Mapping[str, float]) -> dict[str, float]:
        return dict(measures)

    def error(self, outcome: Array, target: Array) -> float:
        """Rank maps by their IoU. Even a perfect map is shown, if no other is worse."""
        score = mean_of_defined(iou(outcome)[self._foreground])
        return 2 - float(np.nan_to_num(score, nan=1)) if outcome.any() else 0

    def outcome_cells(self, outcome: Array) -> dict[str, Any]:
        measures = self.measures(outcome[None], outcome[None])
        return {name: value for name, value in measures.items() if not name.startswith("pooled_")}

    def figures(self, outcomes: Array, targets: Array) -> dict[str, Any]:
        counts, scores = outcomes.sum(0), mean_over_images(dice(outcomes))
        bars = figures.bars(dict(zip(self.classes, scores, strict=True)), "Dice")
        matrix = figures.matrix(counts, self.classes, self.classes, as_shares=True)
        return {"Dice by class": bars, "Confusion matrix of pixels": matrix}

    def thumbnail(self, prediction: LabelMap, sample: Sample) -> NDArray[np.uint8]:
        maps = self.labels_of(sample), prediction.numbers
        return overlays(sample.transformed(sample.open()), maps, self.legend.palette())

    def key(self) -> tuple[str, dict[str, Sequence[int]]]:
        colours = zip(self.classes, self.legend.palette().tolist(), strict=True)
        shown = {name: colour for name, colour in colours if any(colour)}
        return "Each shows the image, its labels and the prediction.", shown

    def destinations(
        self, run: Path, out: Path | None, names: Sequence[str], suffix: str, probabilities: bool
    ) -> Destinations:
        """Take `out` as a folder or, for one item, as the name of the map itself."""
        if out and (found := re.search(r"\.(tiff?|nii|nii\.gz)$", out.name.lower())):
            if len(names) > 1:
                raise ValueError(f"{len(names)} maps cannot go in {out}. Name a folder.")
            stem, end = out.name[: -len(found[0])], found[0]
            paths = [out, out.with_name(f"{stem}_probabilities{end}")]
            return Destinations(out.with_name(f"{stem}_areas.csv"), [paths[: 1 + probabilities]])
        folder = out or run / "predictions"
        kinds = ("segmentation", "probabilities")[: 1 + probabilities]
        maps = [[folder / f"{name}_{kind}{suffix}" for kind in kinds] for name in names]
        return Destinations(folder / "predictions.csv", maps, folder)

    @property
    def headings(self) -> list[str]:
        return ["map", *(f"share_{name}" for name in self.classes)]

    def write(self, prediction: LabelMap, maps: Sequence[Path]) -> list[Any]:
        writers = prediction.write, prediction.write_probabilities
        for path, write in zip(maps, writers, strict=False):
            write(path)
        return [maps[0].name, *prediction.shares.values()]
