"""Which slides an evaluation scores, and with which models. All is checked before Jittor starts."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..data.labels import Slide, parse_labels, report_mixed_bags
from ..data.survey import survey
from ..data.table import Problems
from ..tasks.base import Headers
from .prepare import Study
from .runs import Run

SPLITS = ("test", "validation", "all")


class Cohort(NamedTuple):
    table: Path
    #: What its slides are, in words.
    title: str
    #: The slides of each fold, which that fold alone scores; or under None, those of the ensemble.
    parts: Mapping[int | None, Sequence[Slide]]
    headers: Headers
    #: What a reader of the measures should know.
    cautions: Sequence[str] = ()


def _validation(table: Path, parts: Sequence[Sequence[Slide]], headers: Headers) -> Cohort:
    title = "held-out slides of each fold" if len(parts) > 1 else "validation slides"
    caution = "These slides chose the best epoch, so the measures are a little optimistic."
    return Cohort(table, title, dict(enumerate(parts)), headers, [caution])


def validation_of(study: Study) -> Cohort:
    first = study.runs[0]
    parts = [run.slides("validation") for run in study.runs]
    return _validation(Path(first.description.table or ""), parts, first.headers)


def choose_cohort(
    run: Run, table: Path | None, split: str | None, given: Mapping[str, Any]
) -> Cohort:
    """By default a table's test rows or, if an outside table has none, all its rows."""
    if split not in (None, *SPLITS):
        raise ValueError(f"split must be one of {', '.join(SPLITS)}, not {split!r}")
    description, task = run.description, run.task
    if table is None and not (description.table and os.path.exists(description.table)):
        place = f"is no longer at {description.table}" if description.table else "is not recorded"
        raise FileNotFoundError(f"the table of {run.folder.path} {place}. Name it after the run.")
    path = table or Path(description.table or "")
    problems = Problems(path)
    labels = parse_labels(
        path, run.table_format(path, given), task.label_format(task.classes), problems
    )
    tested = [slide for slide in labels.slides if slide.split == "test"]
    parts: list[list[Slide]]
    if split == "validation":
        parts = [_held_out(own, labels.slides, path) for _, own in run.members]
    elif split == "all" or (table and not tested and split is None):
        parts = [list(labels.slides)]
    else:
        parts = [tested]
    slides = list({slide.row: slide for part in parts for slide in part}.values())
    if not slides:
        problems.report()
        raise ValueError(
            f"{path} has no test rows. Name an outside table, or pass --split validation."
        )
    if description.settings.bag == "patient":
        report_mixed_bags(slides, problems)
    headers = survey(slides, run.open, run.masking, task.check_labels, problems)
    problems.report()
    blank = [slide.name for slide in slides if not headers[slide.row].kept]
    if len(blank) == len(slides):
        raise ValueError(f"every slide is all background under its mask: {_listed(blank)}")
    parts = [[slide for slide in part if headers[slide.row].kept] for part in parts]
    cautions = [f"Left out, as all background: {_listed(blank)}."] * bool(blank)
    if run.was_masked_by_files and not any(slide.mask for slide in slides):
        cautions.append("The run was trained with masks, and these slides have none.")
    cautions += [] if split == "validation" else _overlaps(run, parts[0], headers, labels.slides)
    for caution in cautions:
        warnings.warn(caution, stacklevel=3)
    if split == "validation":
        cohort = _validation(path, parts, headers)
        return cohort._replace(cautions=[*cohort.cautions, *cautions])
    title = "test slides" if all(slide.split == "test" for slide in slides) else "slides"
    return Cohort(path, title, {None: parts[0]}, headers, cautions)


def _held_out(description: Any, slides: Sequence[Slide], table: Path) -> list[Slide]:
    names = {name for name, _, side, _ in description.slides if side == "validation"}
    if absent := names - {slide.name for slide in slides}:
        raise ValueError(f"{table} lacks the run's validation slides {_listed(sorted(absent))}")
    window: Any = description.held_out and tuple(map(tuple, description.held_out))
    return [slide._replace(window=window) for slide in slides if slide.name in names]


def _overlaps(
    run: Run, slides: Sequence[Slide], headers: Headers, listed: Sequence[Slide]
) -> list[str]:
    """A slide is known by its content, or in a run without fingerprints by its name."""
    cautions, seen = [], set[int]()
    recorded = run.description.patients
    if not recorded and any(slide.patient for slide in slides):  # as before format 4
        recorded = {slide.name: slide.patient for slide in listed if slide.patient}
        if not recorded.keys() >= {name for name, *_ in run.description.slides}:
            cautions.append(
                "The run does not record its patients, so only its slides are compared."
            )
    for wanted, verb in (("train", "trained"), ("validation", "validated")):
        patients, contents = set(), set()
        for _, own in run.members:
            for name in (name for name, _, side, _ in own.slides if side == wanted):
                patients.add(recorded.get(name))
                contents.add(own.fingerprints.get(name, [name])[0])
        patients.discard(None)
        known = [
            slide
            for slide in slides
            if slide.row not in seen
            and (
                slide.patient in patients
                or {slide.name, headers[slide.row].fingerprints[0]} & contents
            )
        ]
        seen |= {slide.row for slide in known}
        if names := list(dict.fromkeys(slide.patient_as_written or slide.name for slide in known)):
            cautions.append(
                f"The run was {verb} on {len(names)} of these patients or their slides, so the "
                f"measures are optimistic: {_listed(names)}."
            )
    return cautions


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
