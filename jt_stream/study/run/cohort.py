"""Which slides an evaluation scores, and with which models. All is checked before Jittor starts."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..data.copies import report_copies
from ..data.fingerprints import SAMPLE_LENGTH, agree
from ..data.labels import Slide, parse_labels, report_mixed_bags
from ..data.patients import loose_key, patient_in_name, patient_key
from ..data.splits import HELD_OUT
from ..data.statistics import survey
from ..data.table import Problems
from ..tasks.base import Headers
from .folder import Description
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


def _scored_side(description: Description) -> str:
    """The side by which a run is judged where there are no test slides."""
    return HELD_OUT if description.settings.task_options.splitting.holds_out else "validation"


def _validation(
    table: Path, run: Description, parts: Sequence[Sequence[Slide]], headers: Headers
) -> Cohort:
    if _scored_side(run) == HELD_OUT:
        title, cautions = "held-out slides", []
    else:
        title = "validation slides"
        cautions = ["These slides chose the best epoch, so the measures are optimistic."]
    return Cohort(
        table, title + " of each fold" * (len(parts) > 1), dict(enumerate(parts)), headers, cautions
    )


def validation_of(study: Study) -> Cohort:
    first = study.runs[0].description
    parts = [run.slides(_scored_side(first)) for run in study.runs]
    return _validation(Path(first.table or ""), first, parts, study.runs[0].headers)


def choose_cohort(
    run: Run, table: Path | None, split: str | None, keep_seen: bool, given: Mapping[str, Any]
) -> Cohort:
    """By default a table's test rows or, if an outside table has none, all its rows.

    Patients that the run has seen are left out, unless the split is its validation.
    """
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
    if split != "validation":
        report_copies([s for s in slides if s.row in headers and headers[s.row].kept], problems)
    problems.report()
    blank = [slide.path.name for slide in slides if not headers[slide.row].kept]
    if len(blank) == len(slides):
        raise ValueError(f"every slide is all background under its mask: {_listed(blank)}")
    parts = [[slide for slide in part if headers[slide.row].kept] for part in parts]
    cautions = [f"Left out, as all background: {_listed(blank)}."] * bool(blank)
    if run.was_masked_by_files and not any(slide.mask for slide in slides):
        cautions.append("The run was trained with masks, and these slides have none.")
    if split != "validation" and (seen := _seen(run, parts[0], headers, labels.slides)):
        names = list(dict.fromkeys(slide.patient_as_written or slide.path.name for slide in seen))
        who = f"{len(seen)} slide(s) of {len(names)} patient(s) that trained or validated the run"
        if not keep_seen and len(seen) == len(parts[0]):
            raise ValueError(
                f"{path} has only {who}: {_listed(names)}. Name another table, or pass --split "
                "validation. If other patients merely share their ids, pass --keep-seen."
            )
        verdict = "The measures are optimistic, as they count" if keep_seen else "Left out are"
        cautions.append(f"{verdict} {who}: {_listed(names)}.")
        left_out = set() if keep_seen else {slide.row for slide in seen}
        parts = [[slide for slide in parts[0] if slide.row not in left_out]]
    if not description.patients and split != "validation" and any(s.patient for s in slides):
        cautions.append("The run records no patients, so only those that share a slide are known.")
    for caution in cautions:
        warnings.warn(caution, stacklevel=3)
    if split == "validation":
        cohort = _validation(path, description, parts, headers)
        return cohort._replace(cautions=[*cohort.cautions, *cautions])
    title = "test slides" if all(slide.split == "test" for slide in parts[0]) else "slides"
    return Cohort(path, title, {None: parts[0]}, headers, cautions)


def _held_out(description: Description, slides: Sequence[Slide], table: Path) -> list[Slide]:
    wanted = _scored_side(description)
    names = {name for name, _, side, _ in description.slides if side == wanted}
    if absent := names - {slide.name for slide in slides}:
        raise ValueError(f"{table} lacks the run's {wanted} slides {_listed(sorted(absent))}")
    window: Any = tuple(map(tuple, description.windows.get(wanted, ()))) or None
    return [slide._replace(window=window) for slide in slides if slide.name in names]


def _seen(
    run: Run, slides: Sequence[Slide], headers: Headers, listed: Sequence[Slide]
) -> list[Slide]:
    """The slides whose content or patient trained or validated any model of a run."""
    stored, sides = run.description, ("train", "validation")
    names = {name for _, own in run.members for name, _, side, _ in own.slides if side in sides}
    contents: dict[str, list[str]] = {}
    for name in names & stored.fingerprints.keys():
        contents.setdefault((own := stored.fingerprints[name][0])[:SAMPLE_LENGTH], []).append(own)

    def is_known(slide: Slide) -> bool:
        """By its content or, where one of the two is not at hand, by its name."""
        if slide.row not in headers or not contents:
            return slide.name in names
        own = headers[slide.row].fingerprints[0]
        return any(agree(own, other) for other in contents.get(own[:SAMPLE_LENGTH], ()))

    def keys(patient: str | None, file: str | Path) -> set[str]:
        written = filter(None, (patient, patient_in_name(Path(file))))
        return {loose_key(patient_key(own)) for own in written}

    patients = {key for name in names for key in keys((stored.patients or {}).get(name), name)}
    patients.update(key for s in listed if is_known(s) for key in keys(s.patient, s.path))
    return [s for s in slides if is_known(s) or keys(s.patient, s.path) & patients]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
