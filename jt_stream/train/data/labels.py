"""Reads a table of slides and their labels, and reports all that is wrong with it at once."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...images.opened import Window
from .cells import NO_VALUE, normal_form, numbers_in
from .files import DRAWN_SUFFIX, Finder
from .table import Problems, Row, plain, read_table

#: The headings that each column may go by, its own name first.
Columns = Mapping[str, Sequence[str]]
FILE = {"file": ("file", "filename", "path", "slide", "image", "filepath", "slide_id", "image_id")}
OPTIONAL = {
    "patient": (
        *(
            who + what
            for who in ("patient", "case", "subject")
            for what in ("", "s", "id", "no", "nr", "number")
        ),
        "mrn",
    ),
    "split": ("split", "set", "subset"),
    "mask": ("mask", "mask_file", "mask_path"),
    "mpp": ("mpp", "microns_per_pixel", "um_per_pixel"),
}
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
#: The classes, and each row's target.
Targets = tuple[tuple[str, ...], dict[int, tuple[float, ...]]]


class Slide(NamedTuple):
    row: int
    #: The file's name as the table has it.
    name: str
    path: Path
    #: 1 or 0 for each class, the number to predict, or a time and whether it ended in the event.
    target: tuple[float, ...]
    #: In a normal form, which is equal for all spellings.
    patient: str | None
    split: str | None
    mask: Path | None
    #: Of a file that states none.
    mpp: float | None = None
    #: The files that hold its further bands.
    bands: tuple[Path, ...] = ()
    label_file: Path | None = None
    patient_as_written: str = ""
    #: The part of the image that it stands for, where one scene is split in space.
    window: Window | None = None

    @property
    def image_files(self) -> list[Path]:
        return [self.path, *self.bands]

    @property
    def files(self) -> list[Path]:
        return [*self.image_files, *filter(None, (self.mask, self.label_file))]


def lone_slide(*files: Path, mpp: float | None = None) -> Slide:
    """One that no table lists."""
    name = ";".join(map(str, files))
    return Slide(0, name, files[0], (), None, None, None, mpp, files[1:])


@dataclass(frozen=True)
class Labels:
    path: Path
    task: str
    #: Empty for regression and survival.
    classes: tuple[str, ...]
    slides: tuple[Slide, ...]


class LabelFormat(NamedTuple):
    """How a task's labels are written."""

    task: str
    columns: Columns
    #: Takes the rows that have a value in each of those columns.
    parse: Callable[[Sequence[Row], Problems], Targets]
    #: Whether the label is the name of a file.
    names_files: bool = False
    #: For a row that has no label.
    advice: str = ""


UNLABELLED = LabelFormat("", {}, lambda *_: ((), {}))


class TableFormat(NamedTuple):
    """What the user has said of a table."""

    #: The folder of its slides, if that is not its own.
    slides: str | None = None
    #: The heading of a column, by the column's own name.
    headings: Mapping[str, str] = {}
    #: The same, for headings that the table need not have.
    likely: Mapping[str, str] = {}
    unread: Sequence[str] = ()


def parse_labels(path: Path, form: TableFormat, label: LabelFormat, problems: Problems) -> Labels:
    rows = _rows(path, form, label)
    signs = {"-"} if any(row.cells.get("label") == "+" for row in rows) else set()
    labelled = []
    for row in rows:
        cells = {name: row.cells[name] for name in label.columns}
        empty = [n for n, cell in cells.items() if NO_VALUE.fullmatch(cell) and cell not in signs]
        for name in empty:
            problems.add(row.number, f"has no {name}{label.advice}")
        labelled += [] if empty else [row]
    classes, targets = label.parse(labelled, problems)
    if form.slides and not os.path.isdir(form.slides):
        raise FileNotFoundError(
            f"there is no folder {form.slides}. Name the slides' with --slides."
        )
    drawn = Finder(path.parent, suffix=DRAWN_SUFFIX)
    images = Finder(Path(form.slides), deep=True) if form.slides else Finder(path.parent)
    used = {name for row in rows for name, cell in row.cells.items() if cell}
    mpps = numbers_in(
        [r for r in rows if not NO_VALUE.fullmatch(r.cells.get("mpp", ""))], "mpp", problems
    )
    slides: list[Slide] = []
    first_rows: dict[tuple[tuple[int, int], ...], int] = {}
    for row in rows:
        number, cells = row.number, row.cells
        split = _checked_split(row, used, problems)
        if mpps.get(number, 1) <= 0:
            problems.add(number, "has an mpp that is not above 0; leave it empty if it is unknown")
            del mpps[number]
        mask, label_file, files = None, None, list[Path]()
        with problems.noting(number):
            files = images.find_all(cells["file"])
        with problems.noting(number):
            mask = drawn.find(cells["mask"], files) if cells.get("mask") else None
        if label.names_files and number in targets:
            with problems.noting(number):
                label_file = drawn.find(cells["label"], files)
        if not files:
            continue
        identity = tuple((own.st_dev, own.st_ino) for own in map(os.stat, files))
        if (first := first_rows.setdefault(identity, number)) != number:
            problems.add(number, f"repeats {cells['file']} from row {first}")
        patient = normal_form(cells["patient"]) if "patient" in used else None
        slides.append(
            Slide(
                *(number, cells["file"], files[0], targets.get(number, ()), patient, split, mask),
                *(mpps.get(number), tuple(files[1:]), label_file, cells.get("patient", "")),
            )
        )
    return Labels(path, label.task, classes, tuple(slides))


def _rows(path: Path, form: TableFormat, label: LabelFormat) -> list[Row]:
    columns = {**FILE, **label.columns, **OPTIONAL}
    columns = {name: own for name, own in columns.items() if name not in form.unread}
    named = {name: (heading,) for name, heading in form.headings.items() if name in columns}
    if "event" in named and "censor" in plain(named["event"][0]):
        raise ValueError(
            f"in a column named {named['event'][0]!r}, 1 may mean censored, and not the event. Add "
            "a column named event, with 1 for the event and 0 for censored."
        )
    columns |= {n: (own, *columns[n]) for n, own in form.likely.items() if n in columns}
    required = list(dict.fromkeys([*named, *FILE, *label.columns]))
    if not (rows := read_table(path, columns | named, required)):
        raise ValueError(f"{path} lists no slides under its headings")
    return rows


def _checked_split(row: Row, used: set[str], problems: Problems) -> str | None:
    """The row's split. This also reports surplus cells and a missing patient."""
    if row.surplus:
        problems.add(
            row.number, "has more cells than there are headings; quote a cell with a comma"
        )
    if "patient" in used and NO_VALUE.fullmatch(row.cells["patient"]):
        problems.add(row.number, "has no patient")
    split = SPLITS.get(plain(row.cells["split"])) if "split" in used else None
    if "split" in used and not split:
        problems.add(
            row.number, f"has the split {row.cells['split']!r}; use train, validation or test"
        )
    return split


def by_patient(slides: Sequence[Slide]) -> list[list[int]]:
    """The positions of each patient's slides. A slide that has no patient stands alone."""
    groups: dict[str | int, list[int]] = {}
    for position, slide in enumerate(slides):
        groups.setdefault(slide.patient or position, []).append(position)
    return list(groups.values())


def report_mixed_bags(slides: Sequence[Slide], problems: Problems) -> None:
    if slides and not any(slide.patient for slide in slides):
        raise ValueError(
            f"--bag patient needs a column of patients in {problems.path}. Name it patient, or "
            "pass --patient-column."
        )
    for group in by_patient(slides):
        first, *others = (slides[position] for position in group)
        for slide in others:
            if slide.target and first.target and slide.target != first.target:
                problems.add(
                    slide.row,
                    f"gives patient {slide.patient_as_written} another label than row {first.row} "
                    "does, and a bag has one",
                )
