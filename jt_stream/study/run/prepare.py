"""Checks the table, the slides and the folder before a run starts or resumes. No Jittor."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...images.augment import check_kinds
from ...images.opened import Opened
from ...runtime import launcher
from ..data.copies import report_copies
from ..data.fingerprints import agree
from ..data.labels import NO_COLUMN, Labels, Slide, by_patient, parse_labels, report_mixed_bags
from ..data.preprocessing import Reading, intake_for
from ..data.splits import HELD_OUT, report_divided_patients
from ..data.statistics import Header, shared_bands, survey
from ..data.table import Problems
from ..tasks.base import Headers
from ..tasks.blueprint import is_own
from ..tasks.catalogue import task_named
from .folder import BEST, LAST, RUN, Description, Folder
from .own_model import require_named, source_print
from .settings import CHANGEABLE, Settings, settings_for

MOST_FOLDS = 100


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A checked run, ready to train."""

    folder: Folder
    description: Description
    #: Every slide of the table, or part of one, with its side.
    divided: list[tuple[Slide, str]]
    #: The header of each slide that is used, by row.
    headers: Headers
    cache: Path

    def slides(self, side: str) -> list[Slide]:
        return [slide for slide, own in self.divided if own == side]

    def cases(self, side: str) -> list[list[Slide]]:
        """What an epoch takes one loss of: slides, crops or patients' bags."""
        settings, slides = self.description.settings, self.slides(side)
        if settings.bag == "patient":
            return [[slides[position] for position in group] for group in by_patient(slides)]
        if side == "train":
            slides = self.description.task.visits(slides, self.headers, settings.task_options)
        return [[slide] for slide in slides]

    def shape(self, slide: Slide, training: bool) -> tuple[int, ...]:
        """Of what one visit takes of a slide."""
        channels, *size = self.headers[slide.row].shape
        most = (training and self.description.settings.crop) or max(size)
        return channels, *(min(n, most) for n in (slide.window[1] if slide.window else size))

    def work(self, case: Sequence[Slide], training: bool) -> int:
        """The pixels that are computed."""
        areas = (math.prod(self.shape(s, training)[1:]) * self.headers[s.row].kept for s in case)
        return sum(map(math.ceil, areas))


@dataclasses.dataclass(frozen=True)
class Study:
    """One run, or the folds of a cross-validation."""

    folder: Folder
    runs: list[Prepared]
    #: Whether neither the user nor an earlier start chose a dtype, so that the device may.
    leaves_dtype: bool

    @property
    def has_folds(self) -> bool:
        return len(self.runs) > 1

    def in_dtype(self, dtype: str) -> Study:
        def changed(run: Prepared) -> Prepared:
            settings = dataclasses.replace(run.description.settings, dtype=dtype)
            description = dataclasses.replace(run.description, settings=settings)
            return dataclasses.replace(run, description=description)

        return Study(self.folder, list(map(changed, self.runs)), False)


def prepare(table: Path, folder: Folder, resume: bool, given: Mapping[str, Any]) -> Study:
    given = dict(given)
    count = _fold_count(folder, resume, given.pop("folds", None), given)
    places = [folder.fold(number) for number in range(1, count + 1)] if count else [folder]
    begun = [_begun(place, resume) for place in places]
    first = next(filter(None, begun), None)
    settings = _continued(first, given, folder) if first else settings_for(given, None)
    kind, problems = task_named(settings.task), Problems(table)
    form = settings.table_format
    if first and first.patients == {}:  # patients would change the split that it started with
        form = form._replace(headings={**form.headings, "patient": NO_COLUMN})
    labels = parse_labels(table, form, kind.label_format(), problems)
    if not first:
        settings = settings_for(given, labels.slides[0].path if labels.slides else None)
    model_print = source_print(settings.model)
    report_divided_patients(labels, problems, bool(settings.fold or count))
    if settings.bag == "patient":
        report_mixed_bags(labels.slides, problems)
    used = [slide for slide in labels.slides if slide.split != "test"]
    reading = first.intake.reading(settings.choices) if first else settings.reading.fitted(used)
    headers = _survey(labels.task, used, settings, reading, problems)
    if not first:  # a run that resumes has the files that it had
        report_copies(
            [s for s in labels.slides if s.row not in headers or headers[s.row].kept], problems
        )
    bands = shared_bands(headers, problems)
    labels = kind.completed(labels, headers, settings.task_options, problems)
    problems.report()
    cache, runs = Path(settings.cache or folder.path / "cache"), []
    for number, (place, earlier) in enumerate(zip(places, begun, strict=True), 1):
        own = dataclasses.replace(settings, fold=(number, count)) if count else settings
        divided = _divide(labels, headers, own)
        record = _record(labels, divided, headers)
        if earlier:
            description = _resumed(earlier, own, labels, record, place)
        else:
            sides = {
                name: [s for s, side in divided if side == name]
                for name in ("train", "validation", HELD_OUT)
            }
            counted = {name: _counted(slides, own) for name, slides in sides.items()}
            task = task_named(labels.task).of(labels, counted, headers, own.task_options)
            intake = intake_for(sides["train"], headers, reading, bands)
            description = Description(
                own,
                intake,
                task,
                **record,
                model_print=model_print,
                tile=None,
                backbone={},
                pretrained=False,
            )
        runs.append(Prepared(place, description, divided, headers, cache))
    return Study(folder, runs, not first and "dtype" not in given)


def _counted(slides: Sequence[Slide], settings: Settings) -> Sequence[Slide]:
    """One slide for each loss of an epoch."""
    return [slides[own[0]] for own in by_patient(slides)] if settings.bag == "patient" else slides


def _fold_count(folder: Folder, resume: bool, count: Any, given: Mapping[str, Any]) -> int | None:
    if count is not None and not (type(count) is int and 2 <= count <= MOST_FOLDS):
        raise ValueError(f"folds must be a whole number from 2 to {MOST_FOLDS}, not {count!r}")
    stored = folder.fold_count()
    if not folder.is_empty() and not (resume and (stored or folder.has(RUN))):
        is_run = stored or folder.has(RUN)
        mend = "Pass --resume to continue that run, or choose" if is_run else "Choose"
        raise FileExistsError(f"{folder.path} is not empty. {mend} another --out.")
    if not folder.is_empty() and count not in (None, stored):
        raise ValueError(
            f"this run was started with folds={stored}, which cannot change to {count}. Leave it "
            "out, or start a new run."
        )
    if (count or stored) and given.get("fold"):
        raise ValueError("--folds trains every fold, and --fold one. Pass one of them.")
    return stored or count


def _begun(folder: Folder, resume: bool) -> Description | None:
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


def _survey(
    task: str, slides: Sequence[Slide], settings: Settings, reading: Reading, problems: Problems
) -> dict[int, Header]:
    def open_slide(slide: Slide) -> Opened:
        check_kinds(settings.augment, image := reading.open(slide))
        return image

    census = functools.partial(task_named(task).count_classes, settings.task_options)
    return survey(slides, open_slide, settings.masking, census, problems)


def _divide(labels: Labels, headers: Headers, settings: Settings) -> list[tuple[Slide, str]]:
    """Slides that are all background are left out, as if the table did not have them."""
    blank = [s for s in labels.slides if s.row in headers and not headers[s.row].kept]
    blank_rows = {slide.row for slide in blank}
    used = [slide for slide in labels.slides if slide.row not in blank_rows]
    if blank:
        names = ", ".join(f"{slide.name} (row {slide.row})" for slide in blank)
        if not any(slide.split != "test" for slide in used):
            raise ValueError(f"every slide is all background under its mask: {names}")
        if not launcher.rank():
            warnings.warn(f"left out, as all background: {names}", stacklevel=4)
    rest = dataclasses.replace(labels, slides=tuple(used))
    divided = task_named(labels.task).divide(rest, headers, settings.task_options)
    return sorted([*divided, *((s, "background") for s in blank)], key=lambda pair: pair[0].row)


def _record(
    labels: Labels, divided: Sequence[tuple[Slide, str]], headers: Headers
) -> dict[str, Any]:
    """The fields of a `Description` that follow from the table."""
    return {
        "slides": [[s.name, list(s.target), side, s.mask and s.mask.name] for s, side in divided],
        "fingerprints": {
            s.name: headers[s.row].fingerprints for s in labels.slides if s.row in headers
        },
        "table": os.path.abspath(labels.path),
        "patients": {s.name: s.patient for s in labels.slides if s.patient},
        "mpps": {s.name: s.mpp for s in labels.slides if s.mpp},
        "windows": {
            side: [*map(list, s.window)] for s, side in divided if s.window and side != "train"
        },
    }


def _resumed(
    earlier: Description, settings: Settings, labels: Labels, record: dict[str, Any], folder: Folder
) -> Description:
    changed = [
        path.name
        for slide in labels.slides
        for path, now, then in zip(
            slide.files,
            record["fingerprints"].get(slide.name, ()),
            earlier.fingerprints.get(slide.name, ()),
            strict=False,
        )
        if not agree(now, then)
    ]
    if changed:
        more = f" and {len(changed) - 8} more" if len(changed) > 8 else ""
        raise ValueError(
            f"these files were replaced since {folder.path} was started: "
            f"{', '.join(changed[:8])}{more}. Restore them, or start a new run."
        )
    fixed = "slides", "mpps", "windows", *["patients"] * (settings.bag == "patient")
    if list(labels.classes) != earlier.task.classes or any(
        record[name] != getattr(earlier, name) for name in fixed
    ):
        raise ValueError(
            f"{labels.path} has other slides, labels or splits than when {folder.path} was "
            "started. Restore it, or start a new run. If the run was started without its column "
            "of splits or patients, pass --split-column none or --patient-column none."
        )
    chosen = all(
        getattr(settings, name) == getattr(earlier.settings, name) for name in ("tile", "memory")
    )
    return dataclasses.replace(
        earlier, settings=settings, tile=earlier.tile if chosen else None, **record
    )


def _continued(earlier: Description, given: Mapping[str, Any], folder: Folder) -> Settings:
    stored = earlier.settings
    if is_own(stored.model):
        stored = dataclasses.replace(
            stored, model=require_named(earlier, given.get("model"), folder)
        )
    settings = dataclasses.replace(stored, **given)
    for name in given.keys() - set(CHANGEABLE):
        if getattr(settings, name) != getattr(stored, name):
            raise ValueError(
                f"this run was started with {name}={getattr(stored, name)!r}, which cannot change "
                f"to {given[name]!r}. Leave it out, or start a new run."
            )
    return settings
