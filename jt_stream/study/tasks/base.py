"""`Task`: all that differs between classification, regression, survival and segmentation.

The trainer, the evaluator and the commands go through it, and never ask which one they have. A
task is stored in run.json by its fields. Jittor starts only with `learner`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...images.opened import Opened, Window
from ..data.labels import Item, LabelFormat, Labels
from ..data.samples import Sample
from ..data.splits import Splitting, assign
from ..data.statistics import Infos, ItemInfo
from ..data.table import Problems
from ..encoders.spec import ModelSpec

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ..learners.base import Learner

Array = NDArray[np.float64]

#: The items of each split, by the split's name.
Splits = Mapping[str, Sequence[Item]]
LABEL = ("label", "labels", "class", "target", "diagnosis")


class TaskOptions(NamedTuple):
    balanced: bool = True
    splitting: Splitting = Splitting()
    crop: int | None = None
    ignore: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    class_property: str | None = None
    background: str | None = None
    guess: bool = False


class Destinations(NamedTuple):
    """Where `jt-stream predict` writes."""

    table: Path
    #: For each item, the files of its maps.
    maps: Sequence[Sequence[Path]]
    #: A folder to make first.
    folder: Path | None = None


@dataclass(frozen=True)
class Task(ABC):
    """An *outcome* is the array by which one item is measured against its target."""

    name: ClassVar[str]
    #: The settings and commands that it takes, of those that not every task does.
    takes: ClassVar[tuple[str, ...]]
    #: When its measures are undefined.
    needs: ClassVar[str]
    #: The measures by which to judge it first.
    headline: ClassVar[tuple[str, ...]]

    classes: Sequence[str]

    @classmethod
    def require(cls, feature: str) -> None:
        if feature not in cls.takes:
            raise ValueError(f"{feature} does not apply to the task {cls.name}")

    # From a table to a run.

    @classmethod
    @abstractmethod
    def defaults(cls, on_volumes: bool, given: Mapping[str, Any]) -> dict[str, Any]:
        """The settings in which it differs from `Settings`."""

    @classmethod
    @abstractmethod
    def label_format(cls, known: Sequence[str] | None = None) -> LabelFormat:
        """`known` are the classes of a trained run. Without them, they are found in the table."""

    @classmethod
    def count_classes(cls, options: TaskOptions, item: Item, image: Opened, info: ItemInfo) -> Any:
        """What there is to learn of an item's labels by opening them."""
        return None

    @classmethod
    def completed(
        cls, labels: Labels, infos: Infos, options: TaskOptions, problems: Problems
    ) -> Labels:
        """The table with all that the census adds to it."""
        return labels

    @classmethod
    def strata(cls, targets: Array) -> Array:
        """For each item, 1 or 0 for each group that folds should share out evenly."""
        return targets

    @classmethod
    def divide(cls, labels: Labels, infos: Infos, options: TaskOptions) -> list[tuple[Item, str]]:
        """Each item, or part of one, with its side."""
        return list(zip(labels.slides, assign(labels, options.splitting, cls.strata), strict=True))

    @classmethod
    @abstractmethod
    def of(cls, labels: Labels, splits: Splits, infos: Infos, options: TaskOptions) -> Self:
        """The task that suits these items for training and validation."""

    @classmethod
    @abstractmethod
    def example(cls) -> Self:
        """One for two classes, with which to plan before there is a table."""

    @property
    def goal(self) -> str:
        """What is predicted, in words."""
        return ", ".join(self.classes)

    @property
    def scoring(self) -> str:
        """What a reader must know of how the headline measures are taken, if anything."""
        return ""

    @abstractmethod
    def truth(self, item: Item) -> dict[str, Any]:
        """An item's label, as the cells of a table."""

    # Training.

    def visits(self, items: Sequence[Item], infos: Infos, options: TaskOptions) -> list[Item]:
        """The items of an epoch, each as often as it is taken."""
        return list(items)

    def window(
        self, item: Item, info: ItemInfo, options: TaskOptions, seed: Sequence[int]
    ) -> Window | None:
        """The part of an item that one visit takes."""
        return item.window

    @abstractmethod
    def learner(self, spec: ModelSpec) -> Learner: ...

    # Measuring.

    @abstractmethod
    def measures(self, outcomes: Array, targets: Array) -> dict[str, float]:
        """Over items or patients, from the `headline` ones. One that is undefined is NaN."""

    def cautions(self, targets: Array) -> list[str]:
        """What a reader of the measures over these targets should know."""
        return []

    @property
    def shown(self) -> Sequence[str]:
        """The measures that are printed."""
        return self.headline

    def never_found(self, outcomes: Array, targets: Array) -> list[str]:
        """The classes that occur, and that are not once predicted rightly."""
        return []

    def tracked(self, measures: Mapping[str, float]) -> dict[str, float]:
        """Those that are recorded for each epoch."""
        return {name: measures[name] for name in self.headline}

    def check_labels(self, item: Item, image: Opened, info: ItemInfo) -> None:
        """Refuses an item to be evaluated, for what only opening its labels shows."""
        return None

    @abstractmethod
    def outcome(self, prediction: Any, sample: Sample) -> Array: ...

    def agree(self, targets: Collection[Any]) -> bool:
        """Whether a patient whose items have these distinct targets can be measured as one."""
        return len(targets) == 1

    @abstractmethod
    def pooled(self, outcomes: Array) -> Array:
        """A patient's outcome, from those of their items."""

    @abstractmethod
    def error(self, outcome: Array, target: Array) -> float:
        """By which mistakes are ranked. It is 0 or less for what is no mistake."""

    @abstractmethod
    def outcome_cells(self, outcome: Array) -> dict[str, Any]:
        """An outcome as the cells of a table."""

    @abstractmethod
    def figures(self, outcomes: Array, targets: Array) -> dict[str, Figure | str]:
        """By their titles. In the place of one that cannot be drawn is the reason."""

    @abstractmethod
    def thumbnail(self, prediction: Any, sample: Sample) -> NDArray[np.uint8]:
        """(H, W, 3), of a mistake."""

    def key(self) -> tuple[str, dict[str, Sequence[int]]]:
        """How to read the thumbnails, and the colour of each class in them."""
        return "", {}

    # Predicting.

    @abstractmethod
    def destinations(
        self, run: Path, out: Path | None, names: Sequence[str], suffix: str, probabilities: bool
    ) -> Destinations:
        """For items of these `names`, whose maps would have this `suffix`."""

    @property
    @abstractmethod
    def headings(self) -> list[str]:
        """Of the cells that `write` gives."""

    @abstractmethod
    def write(self, prediction: Any, maps: Sequence[Path]) -> list[Any]:
        """Writes a prediction's maps, and gives its row of the table."""
