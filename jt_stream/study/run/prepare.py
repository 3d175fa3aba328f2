"""Checks the table, the images and the folder for a new or resumed run, before Jittor starts."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...images.augment import check_kinds
from ...images.opened import Opened
from ...runtime import launcher
from ...text import listed
from ..data.fingerprints import agree
from ..data.intensity import fit_scalings
from ..data.labels import (
    NO_COLUMN,
    Item,
    Labels,
    by_patient,
    parse_labels,
    report_mixed_bags,
    table_at,
    table_format,
    task_implied_by,
)
from ..data.preprocessing import Reader, preprocessing_for, sampled
from ..data.samples import Sample
from ..data.splits import HELD_OUT, report_divided_patients
from ..data.statistics import Infos, ItemInfo, collect_statistics, report_copies, shared_bands
from ..data.table import Problems
from ..encoders.spec import LAYOUT, is_user_model
from ..tasks.base import Task
from ..tasks.catalogue import task_named
from .folder import BEST, LAST, RUN, Description, Folder
from .own_model import model_fingerprint, require_named
from .settings import CHANGEABLE, Settings, settings_for

MOST_FOLDS = 100


@dataclasses.dataclass(frozen=True)
class PreparedRun:
    """A checked run, ready to train."""

    folder: Folder
    description: Description
    #: Every item of the table, or part of one, with its split.
    divided: list[tuple[Item, str]]
    #: The info of each item that is used, by row.
    infos: Infos
    cache: Path

    def with_backbone_of(self, other: Description) -> PreparedRun:
        """Return the run with another fold's backbone, such as the commit that it has fetched."""
        changed = dataclasses.replace(self.description, backbone=other.backbone)
        return dataclasses.replace(self, description=changed)

    def items(self, split: str) -> list[Item]:
        return [item for item, name in self.divided if name == split]

    def cases(self, split: str) -> list[list[Item]]:
        """List what takes one loss each in an epoch: items, crops or patients' bags."""
        settings, items = self.description.settings, self.items(split)
        if settings.bag == "patient":
            return [[items[position] for position in group] for group in by_patient(items)]
        if split == "train":
            items = self.description.task.visits(items, self.infos, settings.task_options)
        return [[item] for item in items]

    @functools.cached_property
    def draws(self) -> int:
        """The training cases that an epoch draws: each once, or enough for its steps."""
        settings = self.description.settings
        return (settings.epoch_steps or 0) * settings.batch or len(self.cases("train"))

    @property
    def steps(self) -> int:
        return math.ceil(self.draws / self.description.settings.batch)

    def shape(self, item: Item, training: bool) -> tuple[int, ...]:
        """Return the shape of the part of an item that one step reads."""
        channels, *size = self.infos[item.row].shape
        most = (training and self.description.settings.crop) or max(size)
        return channels, *np.minimum(item.window[1] if item.window else size, most).tolist()

    def work(self, case: Sequence[Item], training: bool) -> int:
        """Return the number of pixels that are computed for a case."""
        areas = (math.prod(self.shape(s, training)[1:]) * self.infos[s.row].kept for s in case)
        return sum(map(math.ceil, areas))


@dataclasses.dataclass(frozen=True)
class Study:
    """One run, or the folds of a cross-validation."""

    folder: Folder
    runs: list[PreparedRun]
    #: Whether neither the user nor an earlier start chose a dtype, so that the device may.
    device_picks_dtype: bool

    def in_dtype(self, dtype: str) -> Study:
        def changed(run: PreparedRun) -> PreparedRun:
            settings = dataclasses.replace(run.description.settings, dtype=dtype)
            description = dataclasses.replace(run.description, settings=settings)
            return dataclasses.replace(run, description=description)

        return Study(self.folder, list(map(changed, self.runs)), False)


def prepare(table: Path, folder: Folder, resume: bool, given: Mapping[str, Any]) -> Study:
    """Check a table and the `given` settings, and return the runs to train. Nothing is written."""
    given, table = dict(given), table_at(table)
    count = _fold_count(folder, resume, given.pop("folds", None), given)
    places = [folder.fold(number) for number in range(1, count + 1)] if count else [folder]
    begun = [_earlier_description(place, resume) for place in places]
    first = next(filter(None, begun), None)
    if implied := not first and task_implied_by(table):
        given["task"] = given.get("task") or implied
    continued = first and _continued(first, given, folder)
    kind, problems = task_named(continued.task if continued else given.get("task")), Problems(table)
    form = continued.table_format if continued else table_format(given)
    if first and first.patients == {}:  # patients would change the split that it started with
        form = form._replace(headings={**form.headings, "patient": NO_COLUMN})
    labels = parse_labels(table, form, kind.label_format(), problems)
    settings = continued or settings_for(given, labels.slides[0].path if labels.slides else None)
    model_print = model_fingerprint(settings.model)
    report_divided_patients(labels, problems, bool(settings.fold or count))
    if settings.bag == "patient":
        report_mixed_bags(labels.slides, problems)
    used = [item for item in labels.slides if item.split != "test"]
    reader = first.preprocessing.reader(settings.choices) if first else settings.reader.fitted(used)
    infos = _collect_statistics(labels.task, used, settings, reader, problems)
    if not first:  # a run that resumes has the files that it had
        report_copies(labels.slides, infos, problems)
    bands = shared_bands(infos, problems)
    labels = kind.completed(labels, infos, settings.task_options, problems)
    problems.report()
    if first:
        backbone = first.backbone
    else:
        derived, layout = kind.configured(labels, infos, reader, settings, given)
        backbone = {LAYOUT: layout}
        settings = dataclasses.replace(settings, **{k: derived[k] for k in derived.keys() - given})
    cache, runs = Path(settings.cache or folder.path / "cache"), list[PreparedRun]()
    for number, (place, earlier) in enumerate(zip(places, begun, strict=True), 1):
        fold_settings = dataclasses.replace(settings, fold=(number, count)) if count else settings
        divided = _divide(labels, infos, fold_settings)
        record = _record(labels, divided, infos)
        if earlier:
            description = _resumed(earlier, fold_settings, labels, record, place)
        else:
            names = "train", "validation", HELD_OUT
            splits = {name: [item for item, split in divided if split == name] for name in names}
            counted = {name: _counted(items, fold_settings) for name, items in splits.items()}
            task = task_named(labels.task).of(labels, counted, infos, fold_settings.task_options)
            task = task.like(first.task) if first else task
            if not (first or runs):  # the folds of an ensemble must read a scan alike
                reader = _normalising(reader, task, labels, infos, settings)
            preprocessing = preprocessing_for(splits["train"], infos, reader, bands)
            unsettled: Any = {"tile": None, "backbone": backbone, "pretrained": False}
            description = Description(
                fold_settings, preprocessing, task, model_print=model_print, **record, **unsettled
            )
        runs.append(PreparedRun(place, description, divided, infos, cache))
    return Study(folder, runs, not first and "dtype" not in given)


def _normalising(
    reader: Reader, task: Task, labels: Labels, infos: Infos, settings: Settings
) -> Reader:
    """Return a reader that normalises each channel of a scan, unless the user has set a range."""
    if not reader.scans or settings.intensity:
        return reader
    items = sampled([item for item in labels.slides if item.row in infos and infos[item.row].kept])
    channels = infos[items[0].row].shape[0]
    schemes = settings.normalise or (labels.declared and labels.declared.schemes) or [None]
    if len(schemes) not in (1, channels):
        raise ValueError(f"normalise has {len(schemes)} values, for scans of {channels} channel(s)")

    def opened(item: Item) -> tuple[Opened, Opened | None]:
        scan = reader.open(item)
        return scan, task.foreground(Sample(item, infos[item.row], lambda: scan))

    scalings = fit_scalings(map(opened, items), list(schemes) * (channels // len(schemes)))
    return reader._replace(scans=dataclasses.replace(reader.scans, scalings=scalings))


def _counted(items: Sequence[Item], settings: Settings) -> Sequence[Item]:
    """Return one item for each loss of an epoch, so that a patient's bag counts once."""
    return [items[group[0]] for group in by_patient(items)] if settings.bag == "patient" else items


def _fold_count(folder: Folder, resume: bool, count: Any, given: Mapping[str, Any]) -> int | None:
    if count is not None and not (type(count) is int and 2 <= count <= MOST_FOLDS):
        raise ValueError(f"folds must be a whole number from 2 to {MOST_FOLDS}, not {count!r}")
    is_run = (stored := folder.fold_count()) or folder.has(RUN)
    if not folder.is_empty() and not (resume and is_run):
        remedy = "Pass --resume to continue that run, or choose" if is_run else "Choose"
        raise FileExistsError(f"{folder.path} is not empty. {remedy} another --out.")
    if not folder.is_empty() and count not in (None, stored):
        raise ValueError(
            f"this run was started with folds={stored}, which cannot change to {count}. Leave it "
            "out, or start a new run."
        )
    if (count or stored) and given.get("fold"):
        raise ValueError("--folds trains every fold, and --fold one. Pass one of them.")
    return stored or count


def _earlier_description(folder: Folder, resume: bool) -> Description | None:
    if not (resume and folder.has(RUN)):
        if not folder.is_empty():
            raise FileExistsError(f"{folder.path} is not empty, and has no {RUN}. Move it away.")
        return None
    description = folder.description()
    if folder.has(BEST) and not folder.has(LAST):
        raise FileNotFoundError(
            f"{folder.path} cannot resume without its {LAST}. Restore it, or start a new run."
        )
    return description


def _collect_statistics(
    task: str, items: Sequence[Item], settings: Settings, reader: Reader, problems: Problems
) -> dict[int, ItemInfo]:
    def open_item(item: Item) -> Opened:
        check_kinds(settings.augment, image := reader.open(item))
        return image

    count = functools.partial(task_named(task).count_classes, settings.task_options)
    return collect_statistics(items, open_item, settings.masking, count, problems, reader.noun)


def _divide(labels: Labels, infos: Infos, settings: Settings) -> list[tuple[Item, str]]:
    """Pair items with splits. The split ignores items that are all background."""
    blank = [s for s in labels.slides if s.row in infos and not infos[s.row].kept]
    blank_rows = {item.row for item in blank}
    used = [item for item in labels.slides if item.row not in blank_rows]
    if blank:
        names = ", ".join(f"{item.name} (row {item.row})" for item in blank)
        if not any(item.split != "test" for item in used):
            raise ValueError(f"every file is all background under its mask: {names}")
        if not launcher.rank():
            warnings.warn(f"left out, as all background: {names}", stacklevel=4)
    rest = dataclasses.replace(labels, slides=tuple(used))
    divided = task_named(labels.task).divide(rest, infos, settings.task_options)
    return sorted([*divided, *((s, "background") for s in blank)], key=lambda pair: pair[0].row)


def _record(labels: Labels, divided: Sequence[tuple[Item, str]], infos: Infos) -> dict[str, Any]:
    """Return the fields of a `Description` that follow from the table."""
    items = labels.slides
    return {
        "slides": [[s.name, list(s.target), split, s.mask and s.mask.name] for s, split in divided],
        "fingerprints": {s.name: infos[s.row].fingerprints for s in items if s.row in infos},
        "table": os.path.abspath(labels.path),
        "patients": {s.name: s.patient for s in items if s.patient},
        "mpps": {s.name: s.mpp for s in items if s.mpp},
        "windows": {
            split: [*map(list, s.window)] for s, split in divided if s.window and split != "train"
        },
    }


def _resumed(
    earlier: Description, settings: Settings, labels: Labels, record: dict[str, Any], folder: Folder
) -> Description:
    changed = []
    for item in labels.slides:
        now, then = (f.get(item.name, ()) for f in (record["fingerprints"], earlier.fingerprints))
        files = zip(item.files, map(agree, now, then), strict=False)
        changed += [path.name for path, is_intact in files if not is_intact]
    if changed:
        raise ValueError(
            f"these files were replaced since {folder.path} was started: {listed(changed)}. "
            "Restore them, or start a new run."
        )
    fixed = "slides", "mpps", "windows", *["patients"] * (settings.bag == "patient")
    differs = any(record[name] != getattr(earlier, name) for name in fixed)
    if differs or list(labels.classes) != earlier.task.classes:
        raise ValueError(
            f"{labels.path} has other {earlier.noun}s, labels or splits than when {folder.path} "
            "was started. Restore it, or start a new run. If the run was started without its "
            "column of splits or patients, pass --split-column none or --patient-column none."
        )
    is_same = (settings.tile, settings.memory) == (earlier.settings.tile, earlier.settings.memory)
    tile = earlier.tile if is_same else None
    return dataclasses.replace(earlier, settings=settings, tile=tile, **record)


def _continued(earlier: Description, given: Mapping[str, Any], folder: Folder) -> Settings:
    stored = earlier.settings
    if is_user_model(stored.model) or stored.on_patches:
        model = require_named(earlier, given.get("model"), folder)
        stored, given = dataclasses.replace(stored, model=model), {**given, "model": model}
    settings = dataclasses.replace(stored, **given)
    for name in given.keys() - set(CHANGEABLE):
        if getattr(settings, name) != getattr(stored, name):
            raise ValueError(
                f"this run was started with {name}={getattr(stored, name)!r}, which cannot change "
                f"to {given[name]!r}. Leave it out, or start a new run."
            )
    return settings
