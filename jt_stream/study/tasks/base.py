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

from ...images.opened import Extent, Opened
from ..data.labels import Item, LabelFormat, Labels
from ..data.preprocessing import Reader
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
LABEL_HEADINGS = ("label", "labels", "class", "target", "diagnosis")


class TaskOptions(NamedTuple):
    """The settings of a run that its task needs."""

    balanced: bool = True
    splitting: Splitting = Splitting()
    crop: int | Sequence[int] | None = None
    ignore: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    class_property: str | None = None
    background: str | None = None
    guess: bool = False
    by_class: float = 0.0
    epoch_steps: int | None = None


class Configuration(NamedTuple):
    """The defaults that a task has derived from a dataset."""

    #: Values for those of the run's settings that the user has left open.
    settings: Mapping[str, Any] = {}
    #: The keyword arguments that fit the network to the data.
    layout: Mapping[str, Any] = {}


class Destinations(NamedTuple):
    """Where `jt-stream predict` writes."""

    table: Path
    #: For each item, the files of its maps.
    maps: Sequence[Sequence[Path]]
    #: A folder to make before writing, if any.
    folder: Path | None = None


@dataclass(frozen=True)
class Task(ABC):
    """A kind of label. An *outcome* is the array that measures compare with an item's target."""

    name: ClassVar[str]
    #: The settings and commands that this task takes, among those that not every task does.
    takes: ClassVar[tuple[str, ...]]
    #: The reason that a report gives for a measure that is undefined. Its "it" is the measure.
    needs: ClassVar[str]
    #: The names of the measures that are shown first.
    headline: ClassVar[tuple[str, ...]]

    #: The names of the classes, or none for a task whose labels are numbers.
    classes: Sequence[str]

    @classmethod
    def require(cls, feature: str) -> None:
        if feature not in cls.takes:
            raise ValueError(f"{feature} does not apply to the task {cls.name}")

    # From a table to a run.

    @classmethod
    @abstractmethod
    def defaults(cls, on_volumes: bool, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults in which the task differs from `Settings`."""

    @classmethod
    @abstractmethod
    def label_format(cls, known: Sequence[str] | None = None) -> LabelFormat:
        """Say how labels are written. `known` has a trained run's classes, if there is one."""

    @classmethod
    def count_classes(cls, options: TaskOptions, item: Item, image: Opened, info: ItemInfo) -> Any:
        """Read an item's label file, if it has one. The result becomes `ItemInfo.class_counts`."""
        return None

    @classmethod
    def completed(
        cls, labels: Labels, infos: Infos, options: TaskOptions, problems: Problems
    ) -> Labels:
        """Return the table with the classes and targets that only the class counts show."""
        return labels

    @classmethod
    def configured(
        cls, labels: Labels, infos: Infos, reader: Reader, settings: Any, given: Collection[str]
    ) -> Configuration:
        """Derive defaults for a new run from the data. `given` names the user's own `Settings`."""
        return Configuration()

    @classmethod
    def fitted(
        cls, sizes: Array, spacing: Sequence[float] | None, settings: Any, given: Collection[str]
    ) -> tuple[Any, dict[str, Any]]:
        """Return the crop, if any, and the network's layout for images of these `sizes` (rows)."""
        return None, {}

    @classmethod
    def strata(cls, targets: Array) -> Array:
        """Return 1 or 0 for each item and each stratum that the folds should share evenly."""
        return targets

    @classmethod
    def divide(cls, labels: Labels, infos: Infos, options: TaskOptions) -> list[tuple[Item, str]]:
        """Pair each item, or each part of one, with its split."""
        return list(zip(labels.slides, assign(labels, options.splitting, cls.strata), strict=True))

    @classmethod
    @abstractmethod
    def of(cls, labels: Labels, splits: Splits, infos: Infos, options: TaskOptions) -> Self:
        """Create the task for a new run, from the items of its splits."""

    @classmethod
    @abstractmethod
    def example(cls) -> Self:
        """Create a small task, with which `jt-stream plan` builds a model without a table."""

    def like(self, other: Self) -> Self:
        """Return a new fold's task with the loss of a fold that has begun, in whatever release."""
        return self

    @property
    def goal(self) -> str:
        """What is predicted, in words."""
        return ", ".join(self.classes)

    @property
    def scoring(self) -> str:
        """A sentence on how the headline measures are taken, or "" if none is needed."""
        return ""

    def note(self, outcomes: Array) -> str:
        """Return what a report says under the measures of these outcomes."""
        return self.scoring

    @abstractmethod
    def truth(self, item: Item) -> dict[str, Any]:
        """Return an item's label as the cells of a table."""

    # Training.

    def doubt_about(self, validation: Sequence[Item]) -> str | None:
        """Return a warning if these items are too few to judge an epoch by."""
        return None

    def foreground(self, sample: Sample) -> Opened | None:
        """Return a map that is nonzero on what is to be found, if the labels say where that is."""
        return None

    def visits(self, items: Sequence[Item], infos: Infos, options: TaskOptions) -> list[Item]:
        """List the items of an epoch, each as often as it is trained on."""
        return list(items)

    def window(
        self, item: Item, info: ItemInfo, options: TaskOptions, seed: Sequence[int]
    ) -> Extent | None:
        """Choose the part of an item that one training step reads."""
        return item.window

    @abstractmethod
    def learner(self, spec: ModelSpec) -> Learner: ...

    # Measuring.

    @abstractmethod
    def measures(self, outcomes: Array, targets: Array) -> dict[str, float]:
        """Return all measures over items or patients, `headline` first. Undefined ones are NaN."""

    def cautions(self, outcomes: Array, targets: Array) -> list[str]:
        """Return warnings for a reader of the measures over these items."""
        return []

    @property
    def shown(self) -> Sequence[str]:
        """The names of the measures that are printed."""
        return self.headline

    def never_found(self, outcomes: Array, targets: Array) -> list[str]:
        """Return the classes that occur, but are not once predicted rightly."""
        return []

    def tracked(self, measures: Mapping[str, float]) -> dict[str, float]:
        """Choose the measures that are recorded for each epoch."""
        return {name: measures[name] for name in self.headline}

    def check_table(self, labels: Labels) -> None:
        """Refuse a table to evaluate, if what it declares does not suit the trained run."""
        return None

    def check_labels(self, item: Item, image: Opened, info: ItemInfo) -> None:
        """Refuse an item to evaluate, if its label file does not suit the trained run."""
        return None

    @abstractmethod
    def outcome(self, prediction: Any, sample: Sample) -> Array:
        """Return what the measures take of the prediction for one item."""

    def agree(self, targets: Collection[Any]) -> bool:
        """Return whether a patient with these distinct targets can be measured as one case."""
        return len(targets) == 1

    @abstractmethod
    def pooled(self, outcomes: Array) -> Array:
        """Return a patient's outcome, from the outcomes of their items."""

    @abstractmethod
    def error(self, outcome: Array, target: Array) -> float:
        """Return a number by which mistakes are ranked. It is 0 or less for no mistake."""

    @abstractmethod
    def outcome_cells(self, outcome: Array) -> dict[str, Any]:
        """Return an outcome as the cells of a table."""

    @abstractmethod
    def figures(self, outcomes: Array, targets: Array) -> dict[str, Figure | str]:
        """Return the report's figures by title, or the reason why one cannot be drawn."""

    @abstractmethod
    def thumbnail(self, prediction: Any, sample: Sample) -> NDArray[np.uint8]:
        """Return an (H, W, 3) picture of a mistake, for the report."""

    def key(self) -> tuple[str, dict[str, Sequence[int]]]:
        """Return a caption for the thumbnails, and the colour of each class in them."""
        return "", {}

    # Predicting.

    @abstractmethod
    def destinations(
        self, run: Path, out: Path | None, names: Sequence[str], suffix: str, probabilities: bool
    ) -> Destinations:
        """Say where the predictions go for items of these `names`. Maps end in `suffix`."""

    @property
    @abstractmethod
    def headings(self) -> list[str]:
        """The headings of the cells that `write` returns."""

    @abstractmethod
    def write(self, prediction: Any, maps: Sequence[Path]) -> list[Any]:
        """Write a prediction's maps, and return its row of the table."""
