"""Checks the table, the slides and the folder before a run starts or resumes. No Jittor."""

from __future__ import annotations

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime import launcher
from ..data.labels import Labels, Problems, parse_labels
from ..data.preprocessing import intake_for, survey
from ..data.splits import assign, report_divided_patients
from ..tasks.objective import Objective
from .folder import BEST, LAST, RUN, Description, Folder
from .settings import CHANGEABLE, Settings, settings_for


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A checked run, ready to train."""

    folder: Folder
    description: Description
    slides: dict[str, list[Any]]
    #: The header of each slide that is used, by row.
    headers: dict[int, Any]


def prepare(table: Path, folder: Folder, resume: bool, given: dict[str, Any]) -> Prepared:
    earlier = folder.description() if resume and folder.has(RUN) else None
    if not earlier and not folder.is_empty():
        mend = "Pass --resume to continue that run, or choose" if folder.has(RUN) else "Choose"
        raise FileExistsError(f"{folder.path} is not empty. {mend} another --out.")
    if earlier and folder.has(BEST) and not folder.has(LAST):
        raise FileNotFoundError(
            f"{folder.path} cannot resume without its {LAST}. Restore it, or start a new run."
        )
    settings = _continued(earlier.settings, given) if earlier else settings_for(given, [])
    problems = Problems(table)
    labels = parse_labels(table, settings.task, settings.label_column, problems)
    if not earlier:
        settings = settings_for(given, (slide.path for slide in labels.slides))
    report_divided_patients(labels, problems, bool(settings.fold))
    used = [slide for slide in labels.slides if slide.split != "test"]
    headers = survey(used, settings, problems, bool(earlier and earlier.intake.by_tags))
    problems.report()
    blank = {row for row, header in headers.items() if not header.kept}
    sides = _sides(labels, settings.fold, blank)
    pairs = list(zip(labels.slides, sides, strict=True))
    slides = {
        name: [slide for slide, side in pairs if side == name] for name in ("train", "validation")
    }
    listed = [
        [slide.name, list(slide.target), side, slide.mask and slide.mask.name]
        for slide, side in pairs
    ]
    prints = {s.name: headers[s.row].fingerprints for s in labels.slides if s.row in headers}
    if not earlier:
        targets = np.array([slide.target for slide in slides["train"]])
        objective = Objective.of(labels, targets, settings.class_weights == "balanced")
        intake = intake_for(slides["train"], list(headers.values()), settings)
        description = Description(settings, intake, objective, listed, fingerprints=prints)
        return Prepared(folder, description, slides, headers)
    _require_same_files(labels, earlier, prints, folder)
    if listed != earlier.slides or list(labels.classes) != earlier.objective.classes:
        raise ValueError(
            f"{table} has other slides, labels or splits than when {folder.path} was started. "
            "Restore it, or start a new run."
        )
    chosen = all(
        getattr(settings, name) == getattr(earlier.settings, name) for name in ("tile", "memory")
    )
    description = dataclasses.replace(
        earlier, settings=settings, fingerprints=prints, tile=earlier.tile if chosen else None
    )
    return Prepared(folder, description, slides, headers)


def _require_same_files(
    labels: Labels, earlier: Description, prints: dict[str, list[str]], folder: Folder
) -> None:
    changed = [
        path.name
        for slide in labels.slides
        for path, now, then in zip(
            filter(None, (slide.path, slide.mask)),
            prints.get(slide.name, ()),
            earlier.fingerprints.get(slide.name, ()),
            strict=False,
        )
        if now != then
    ]
    if changed:
        more = f" and {len(changed) - 8} more" if len(changed) > 8 else ""
        raise ValueError(
            f"these files were replaced since {folder.path} was started: "
            f"{', '.join(changed[:8])}{more}. Restore them, or start a new run."
        )


def _sides(labels: Labels, fold: tuple[int, int] | None, blank: set[int]) -> list[str]:
    """Slides whose rows are `blank` are left out, as if the table did not have them."""
    used = [slide for slide in labels.slides if slide.row not in blank]
    if blank:
        names = ", ".join(f"{s.name} (row {s.row})" for s in labels.slides if s.row in blank)
        if not any(slide.split != "test" for slide in used):
            raise ValueError(f"every slide is all background under its mask: {names}")
        if not launcher.rank():
            warnings.warn(f"left out, as all background: {names}", stacklevel=4)
    sides = iter(assign(dataclasses.replace(labels, slides=tuple(used)), fold))
    return ["background" if slide.row in blank else next(sides) for slide in labels.slides]


def _continued(stored: Settings, given: dict[str, Any]) -> Settings:
    settings = dataclasses.replace(stored, **given)
    for name in given.keys() - set(CHANGEABLE):
        if getattr(settings, name) != getattr(stored, name):
            raise ValueError(
                f"this run was started with {name}={getattr(stored, name)!r}, which cannot change "
                f"to {given[name]!r}. Leave it out, or start a new run."
            )
    return settings
