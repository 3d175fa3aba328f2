"""Opens a trained run, or the folds of a cross-validation, without starting Jittor."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...images.files.atomic import is_same
from ...images.opened import Opened
from ..data.datasets import case_path, require_channels_in_order
from ..data.files import SEPARATOR
from ..data.labels import NO_COLUMN, Item, TableFormat, table_format
from ..data.preprocessing import Preprocessing
from ..data.samples import Sample
from ..data.statistics import Masking, examine
from ..data.table import TableOptions
from ..tasks.base import Task
from .folder import BEST, LAST, Description, Folder
from .own_model import require_named

Pathlike = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """A trained run whose models are not loaded yet."""

    folder: Folder
    #: The run itself, or its folds.
    members: list[tuple[Folder, Description]]
    #: The name of the checkpoint's file.
    checkpoint: str
    #: The model's name, or the user's file as this command names it.
    model: str
    any_band_names: bool = False

    @property
    def description(self) -> Description:
        """The first member's description. Members differ only in their normalisation and split."""
        return self.members[0][1]

    @property
    def task(self) -> Task:
        return self.description.task

    @property
    def masking(self) -> Masking:
        return self.description.settings.masking

    @property
    def own_files(self) -> list[Path]:
        folders = self.folder, *(folder for folder, _ in self.members)
        return [path for folder in folders for path in folder.own_files]

    @property
    def was_masked_by_files(self) -> bool:
        """Whether training used mask files, which a new image does not get by itself."""
        return not self.masking.default and any(record[3] for record in self.description.slides)

    def with_tolerance(self, tolerance: float) -> Run:
        """Return the run with the distance up to which its task lets surfaces differ."""
        self.task.require("tolerance")
        if not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
            raise ValueError(f"tolerance must be a distance from 0, not {tolerance!r}")
        changes: Any = {"tolerance": tolerance}
        members = [
            (folder, dataclasses.replace(own, task=dataclasses.replace(own.task, **changes)))
            for folder, own in self.members
        ]
        return dataclasses.replace(self, members=members)

    @property
    def had_several_files(self) -> bool:
        """Whether each training item had several files, so that _0000 and _0001 are one case."""
        return all(SEPARATOR.search(name) for name, *_ in self.description.slides)

    def result_path(self, item: Item) -> Path:
        """Return the path by which an item's results are named: for channel files, the case's."""
        trained = Path(SEPARATOR.split(self.description.slides[0][0])[0])
        return case_path(item.path) if item.bands or case_path(trained) != trained else item.path

    def open(self, item: Item) -> Opened:
        preprocessing: Preprocessing = self.description.preprocessing
        if self.any_band_names:
            preprocessing = dataclasses.replace(preprocessing, bands=None)
        require_channels_in_order(item.image_files)
        return preprocessing.open(item, self.description.settings.choices)

    def sample(self, item: Item, mask: Pathlike | None = None) -> Sample:
        """Open a new item. `mask` is "tissue" or a file, for an item that has no mask itself."""
        image = self.open(item)
        masking = self.masking._replace(default=os.fspath(mask)) if mask else self.masking
        return Sample(item, examine(item, image, masking), lambda: image)

    def table_format(self, table: Path, given: Mapping[str, Any]) -> TableFormat:
        """Return the format of a table, with training's settings for what is not `given`.

        Another table shares only the headings of labels, and may have the run's for other columns.
        """
        stored, said = self.description.settings.table_format, table_format(given)
        if self.description.table and is_same(table, Path(self.description.table)):
            options = (new or old for new, old in zip(said.options, stored.options, strict=True))
            headings = {**stored.headings, **said.headings}
            folder = said.folder or stored.folder
            return TableFormat(folder, headings, {}, TableOptions(*options), stored.suffix)
        fixed = {k: v for k, v in stored.headings.items() if k in ("label", "time", "event")}
        likely = {k: v for k, v in stored.headings.items() if k not in fixed and v != NO_COLUMN}
        return said._replace(
            headings={**fixed, **said.headings}, likely=likely, suffix=stored.suffix
        )

    def explained_class(self, label: str | None) -> int | None:
        self.task.require("explain")
        folded = [name.casefold() for name in self.task.classes]
        if label is not None and label.casefold() not in folded:
            raise ValueError(
                f"this run has no class {label!r}. It has: {', '.join(self.task.classes) or 'none'}"
            )
        return None if label is None else folded.index(label.casefold())


def trained_members(
    folder: Folder, checkpoint: str
) -> tuple[list[tuple[Folder, Description]], str]:
    """Return the run or its folds, and the name of the checkpoint file that each must have."""
    if checkpoint not in ("best", "last"):
        raise ValueError(f"checkpoint must be 'best' or 'last', not {checkpoint!r}")
    name, count = BEST if checkpoint == "best" else LAST, folder.fold_count()
    members = []
    for member in map(folder.fold, range(1, count + 1)) if count else [folder]:
        if count and not member.has(name):
            raise FileNotFoundError(
                f"{member.path} has no {name} yet. Finish the folds with train --resume, or name "
                "the folder of one that is done."
            )
        members.append((member, member.description()))
        if not member.has(name):
            raise FileNotFoundError(f"{member.path} has no {name} yet. Let it finish an epoch.")
    return members, name


def open_run(
    path: Pathlike, checkpoint: str, model: str | None, any_band_names: bool = False
) -> Run:
    members, name = trained_members(folder := Folder(path), checkpoint)
    return Run(folder, members, name, require_named(members[0][1], model, folder), any_band_names)
