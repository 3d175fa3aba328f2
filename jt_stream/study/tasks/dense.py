"""What the tasks with a label for each pixel have in common: crops, strips and written maps."""

from __future__ import annotations

import dataclasses
import math
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ...images.opened import Extent
from ..data.class_counts import class_pixels, with_classes
from ..data.labels import Item, LabelFormat, Labels
from ..data.legend import LEFT_OUT, Legend
from ..data.preprocessing import STRIDE, Reader
from ..data.regions import random_crop, strips
from ..data.splits import require_all_classes
from ..data.statistics import Infos, ItemInfo
from ..data.table import Problems
from ..data.volumes import LEAST_SIDE
from ..encoders.spec import DECODED, UNETS, VOLUME_UNETS
from . import configuration as rules
from .base import Array, Configuration, Destinations, Task, TaskOptions

HEADINGS: tuple[str, ...] = ("label", "labels", "annotation", "annotations", "target")
HEADINGS += ("ground_truth", "gt", "segmentation", "mask")
#: A pass over the images has at least this many crops.
LEAST_CROPS = 16


@dataclass(frozen=True)
class DenseTask(Task):
    """A task whose labels are files, and whose outcomes add up over a patient's images."""

    #: The ends of the names of the maps that `predict` writes: always, and with probabilities.
    map_names: ClassVar[tuple[str, ...]]

    @property
    @abstractmethod
    def counted(self) -> Legend:
        """The legend of the values that `count_classes` has counted."""

    @classmethod
    def defaults(cls, on_volumes: bool, given: Mapping[str, Any]) -> dict[str, Any]:
        model = given.get("model", "unet3d" if on_volumes else DECODED[0])
        weights = given.get("weights", "imagenet" if model in DECODED else "none")
        defaults = {"model": model, "weights": weights, "class_weights": "none", "head_lr": 2e-3}
        defaults |= {"epochs": 20, "batch": 1, "by_class": 2 / 3}
        rate = 3e-3 if model in ("unet", "unet3d") else 1e-3
        return defaults | ({"lr": rate} if weights in (None, "none") else {})

    @classmethod
    def label_format(cls, known: Sequence[str] | None = None) -> LabelFormat:
        def parse(rows: Sequence[Any], _: Problems) -> Any:
            return (), dict.fromkeys((row.number for row in rows), ())

        return LabelFormat(cls.name, {"label": HEADINGS}, parse, names_files=True)

    @classmethod
    def configured(
        cls, labels: Labels, infos: Infos, reader: Reader, settings: Any, given: Collection[str]
    ) -> Configuration:
        items = [item for item in labels.slides if item.row in infos and infos[item.row].kept]
        if not items:  # which is reported when they are divided
            return Configuration()
        sizes = np.array([infos[item.row].shape[1:] for item in items])
        crop, layout = cls.fitted(sizes, reader.spacing, settings, given)
        chosen = {"crop": crop, "live_epochs": math.ceil(settings.epochs / 2)}
        if "epochs" not in given:
            draws = math.ceil(_draws(labels.legend, items, infos, crop).sum())
            chosen["epoch_steps"] = rules.epoch_steps_for(
                draws, settings.batch, _usual(sizes, crop)
            )
        return Configuration(chosen, layout)

    @classmethod
    def fitted(
        cls, sizes: Array, spacing: Sequence[float] | None, settings: Any, given: Collection[str]
    ) -> tuple[Any, dict[str, Any]]:
        spacing, crop = spacing or [1.0] * sizes.shape[1], settings.crop
        is_fitted = settings.model in VOLUME_UNETS and settings.weights == "none"
        # Other networks may normalise by the image, and then a crop is not like the whole.
        takes_crops = is_fitted or (settings.model in (*DECODED, *UNETS) and sizes.shape[1] == 2)
        if takes_crops and "crop" not in given:
            crop = rules.crop_for(sizes, spacing)
        layout: dict[str, Any] = {}
        if is_fitted:
            layout["batch_norms"] = bool(crop) and bool((sizes > crop).any())
        if is_fitted and settings.model == "unet3d":
            layout |= rules.levels_for(_usual(sizes, crop), spacing)
            layout["width"] = rules.width_for(sizes)
        return crop, layout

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
    def strata(cls, targets: Array) -> Array:
        return np.hstack([targets, 1 - targets])

    def truth(self, item: Item) -> dict[str, Any]:
        return {"label": item.label_file and item.label_file.name}

    def visits(self, items: Sequence[Item], infos: Infos, options: TaskOptions) -> list[Item]:
        """List each item as often as its crops take to cover its labels, and at least once.

        Under a budget of steps, items with a rare class are listed more often.
        """
        counts = _draws(self.counted, items, infos, options.crop)
        if options.epoch_steps:
            counts *= rules.repeats_for(np.array([item.target for item in items]) > 0, counts)
            counts *= min(rules.MOST_STEPS / counts.sum(), 1) if options.crop else 1
        if options.crop:
            counts = np.ceil(counts * max(LEAST_CROPS / counts.sum(), 1) - 1e-9)
        return [item for item, n in zip(items, counts, strict=True) for _ in range(round(n))]

    def window(
        self, item: Item, info: ItemInfo, options: TaskOptions, seed: Sequence[int]
    ) -> Extent | None:
        if not options.crop:
            return item.window
        places = [own.places for own in info.class_counts if self.counted.number(own) != LEFT_OUT]
        whole = (0,) * len(info.shape[1:]), info.shape[1:]
        return random_crop(item.window or whole, options.crop, places, options.by_class, seed)

    def agree(self, targets: Collection[Any]) -> bool:
        return True

    def pooled(self, outcomes: Array) -> Array:
        return np.asarray(outcomes.sum(0))

    def tracked(self, measures: Mapping[str, float]) -> dict[str, float]:
        return dict(measures)

    def destinations(
        self, run: Path, out: Path | None, names: Sequence[str], suffix: str, probabilities: bool
    ) -> Destinations:
        """Take `out` as a folder or, for one item, as the name of the map itself."""
        kinds = self.map_names[: 1 + probabilities]
        if out and (found := re.search(r"\.(tiff?|nii|nii\.gz|nrrd|mh[ad])$", out.name.lower())):
            if len(names) > 1:
                raise ValueError(f"{len(names)} maps cannot go in {out}. Name a folder.")
            stem, end = out.name[: -len(found[0])], found[0]
            paths = [out, *(out.with_name(f"{stem}_{kind}{end}") for kind in kinds[1:])]
            return Destinations(out.with_name(f"{stem}_areas.csv"), [paths])
        folder = out or run / "predictions"
        maps = [[folder / f"{name}_{kind}{suffix}" for kind in kinds] for name in names]
        return Destinations(folder / "predictions.csv", maps, folder)


def _usual(sizes: Array, crop: int | Sequence[int] | None) -> list[float]:
    """Return the median size of what a step reads."""
    return list(np.minimum(np.median(sizes, 0), crop or np.inf))


def _draws(
    legend: Legend, items: Sequence[Item], infos: Infos, crop: int | Sequence[int] | None
) -> NDArray[np.float64]:
    """Return how many crops have the area of each item's labels, or ones for whole images."""
    if not crop:
        return np.ones(len(items))
    areas = np.array([np.sum(class_pixels(legend, item, infos[item.row])) for item in items])
    sizes = [item.window[1] if item.window else infos[item.row].shape[1:] for item in items]
    return np.asarray(areas / np.minimum(sizes, crop).prod(1))
