"""Reads a table of images and their labels, and reports all that is wrong with it at once."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from ...images.files.atomic import file_identity
from ...images.opened import Extent
from .cells import NO_VALUE, heading_key
from .columns import OPTIONAL, SPLITS
from .datasets import DESCRIPTION, Declared, description_in, read_dataset
from .files import FEATURE_SUFFIX, LABEL_SUFFIX, SUFFIX, FileFinder
from .patients import BARCODE, loose_key, patient_in_name, patient_key
from .table import Problems, Row, TableOptions, numbers_in, read_table

#: The headings that each column may go by, its own name first.
Columns = Mapping[str, Sequence[str]]
FILE = {"file": ("file", "filename", "path", "slide", "image", "filepath", "slide_id", "image_id")}
#: As the heading of an optional column, this says that the table has none.
NO_COLUMN = "none"
#: The names of the classes, and each row's target by row number.
Targets = tuple[tuple[str, ...], dict[int, tuple[float, ...]]]


class Item(NamedTuple):
    """One row of a table: a slide, scene, scan or other image, with its label."""

    row: int
    #: The file's name as the table has it.
    name: str
    path: Path
    #: 1 or 0 for each class, the number to predict, or a time and whether it ended in the event.
    target: tuple[float, ...]
    #: The patient's key, which is equal for all spellings.
    patient: str | None
    split: str | None
    mask: Path | None
    #: The micrometres per pixel to assume, if the file states none.
    mpp: float | None = None
    #: The files that hold the image's further bands.
    bands: tuple[Path, ...] = ()
    label_file: Path | None = None
    patient_as_written: str = ""
    #: The part of the image that the item stands for, if a single scene is split in space.
    window: Extent | None = None

    @property
    def image_files(self) -> list[Path]:
        return [self.path, *self.bands]

    @property
    def files(self) -> list[Path]:
        return [*self.image_files, *filter(None, (self.mask, self.label_file))]


def unlisted_item(*files: Path, mpp: float | None = None) -> Item:
    """Return an item for an image that no table lists, from its file or the files of its bands."""
    name = ";".join(map(str, files))
    return Item(0, name, files[0], (), None, None, None, mpp, files[1:])


@dataclass(frozen=True)
class Labels:
    """A parsed table. `slides` has an item for each row, whatever the kind of image."""

    path: Path
    task: str
    #: The names of the classes, which is empty for regression and survival.
    classes: tuple[str, ...]
    slides: tuple[Item, ...]
    #: The `Legend` of a segmentation, once its label files have been read.
    legend: Any = field(default=None, repr=False)
    #: What a dataset.json says, if the items come from one.
    declared: Declared | None = field(default=None, repr=False)


class LabelFormat(NamedTuple):
    """How a task's labels are written."""

    task: str
    columns: Columns
    #: Parses the rows that have a value in each of the `columns`.
    parse: Callable[[Sequence[Row], Problems], Targets]
    #: Whether the label is the name of a file.
    names_files: bool = False
    #: Text to add to the message about a row that has no label.
    advice: str = ""
    #: Columns that a table may have, and that must not be taken for any other.
    unused: Columns = MappingProxyType({})
    #: Refuses headings that the user has named, if they do not suit the task.
    check_headings: Callable[[Mapping[str, str]], None] = lambda headings: None

    def unlabelled(self) -> LabelFormat:
        """Return the format of a table to predict, whose label files are not taken for masks."""
        unused = self.columns if self.names_files else {}
        return LabelFormat("", {}, lambda *_: ((), {}), unused=unused)


class TableFormat(NamedTuple):
    """The user's settings for reading a table."""

    #: The folder of the table's images, if that is not the table's own.
    folder: str | None = None
    #: The heading of a column, by the column's own name.
    headings: Mapping[str, str] = {}
    #: Headings to try first, which the table need not have.
    likely: Mapping[str, str] = {}
    options: TableOptions = TableOptions()
    #: The extensions that may follow an id.
    suffix: re.Pattern[str] = SUFFIX


#: The columns whose headings the user can give, and all the settings that describe a table.
COLUMNS = ("file", "label", "time", "event", *OPTIONAL)
TABLE_SETTINGS = (
    "slides",
    "features",
    *(f"{name}_column" for name in COLUMNS),
    *TableOptions._fields,
)


def table_format(given: Mapping[str, Any]) -> TableFormat:
    """Return the format that the `TABLE_SETTINGS` among the given settings describe."""
    headings = {name: heading for name in COLUMNS if (heading := given.get(f"{name}_column"))}
    options = TableOptions(*map(given.get, TableOptions._fields))
    folder = given.get("features") or given.get("slides")
    suffix = FEATURE_SUFFIX if given.get("features") else SUFFIX
    return TableFormat(folder and os.fspath(folder), headings, {}, options, suffix)


def table_at(path: Path) -> Path:
    """Return the table that a path names, which for a dataset's folder is its dataset.json."""
    if path.is_dir() and not description_in(path):
        raise FileNotFoundError(
            f"{path} is a folder without a {DESCRIPTION}. Name a table, or a dataset in nnU-Net's "
            "layout."
        )
    return description_in(path) or path


def task_implied_by(table: Path) -> str | None:
    return "segmentation" if description_in(table) else None


def parse_labels(path: Path, form: TableFormat, label: LabelFormat, problems: Problems) -> Labels:
    """Parse a table or a dataset.json. Faults of rows go to `problems`, and others are raised."""
    try:
        return _parsed(path, form, label, problems)
    except ValueError as error:
        raise ValueError(f"{error}{problems.advice}") from error


def _parsed(path: Path, form: TableFormat, label: LabelFormat, problems: Problems) -> Labels:
    if not description_in(path):
        rows, declared = _rows(form, label, problems), None
    elif label.names_files:
        (rows, declared), form = read_dataset(problems), form._replace(folder=None)
    else:
        raise ValueError(f"{path} has a label for each pixel, which is not this run's task")
    signs = {"-"} if any(row.cells.get("label") == "+" for row in rows) else set()
    labelled = []
    for row in rows:
        cells = {name: row.cells[name] for name in label.columns}
        empty = [n for n, cell in cells.items() if NO_VALUE.fullmatch(cell) and cell not in signs]
        for name in empty:
            problems.add(row.number, f"has no {name}{label.advice}")
        labelled += [] if empty else [row]
    classes, targets = label.parse(labelled, problems)
    if form.folder and not os.path.isdir(form.folder):
        flag = "--features" if form.suffix == FEATURE_SUFFIX else "--slides"
        raise FileNotFoundError(f"there is no folder {form.folder}. Check {flag}.")
    drawn = FileFinder(path.parent, suffix=LABEL_SUFFIX)
    images = FileFinder(Path(form.folder or path.parent), bool(form.folder), form.suffix)
    used = {name for row in rows for name, cell in row.cells.items() if cell}
    with_mpp = [row for row in rows if not NO_VALUE.fullmatch(row.cells.get("mpp", ""))]
    mpps = numbers_in(with_mpp, "mpp", problems)
    items: list[Item] = []
    first_rows: dict[tuple[tuple[int, int], ...], int] = {}
    for row in rows:
        number, cells = row.number, row.cells
        split = _checked_split(row, used, problems)
        if mpps.get(number, 1) <= 0:
            problems.add(number, "has an mpp that is not above 0; leave it empty if it is unknown")
            del mpps[number]
        mask, label_file, files = None, None, list[Path]()
        with problems.noting(number):
            files = images.find_all(_to_find(cells["file"], form))
        with problems.noting(number):
            mask = drawn.find(cells["mask"], files) if cells.get("mask") else None
        if label.names_files and number in targets:
            with problems.noting(number):
                label_file = drawn.find(cells["label"], files)
        if not files:
            continue
        identity = tuple(map(file_identity, files))
        if (first := first_rows.setdefault(identity, number)) != number:
            problems.add(number, f"repeats {cells['file']} from row {first}")
        written = cells.get("patient", "")
        if "patient" not in used and form.headings.get("patient") != NO_COLUMN:
            written = patient_in_name(files[0])
        patient = patient_key(written) or None
        facts = number, cells["file"], files[0], targets.get(number, ()), patient, split, mask
        items.append(Item(*facts, mpps.get(number), tuple(files[1:]), label_file, written))
    _report_similar_patients(items, problems)
    if "patient" not in form.headings:
        _report_divided_barcodes(items, problems)
    return Labels(path, label.task, classes, tuple(items), declared=declared)


def _to_find(cell: str, form: TableFormat) -> str:
    """Return the name to look for. A slide's features go by its id, whatever its folder."""
    if form.suffix == FEATURE_SUFFIX and SUFFIX.search(cell):
        return SUFFIX.sub("", re.split(r"[/\\]", cell)[-1])
    return cell


def _report_similar_patients(items: Sequence[Item], problems: Problems) -> None:
    first: dict[str, Item] = {}
    for item in items:
        other = first.setdefault(loose_key(item.patient), item) if item.patient else item
        if other.patient != item.patient:
            problems.add(
                item.row,
                f"has the patient {item.patient_as_written}, and row {other.row} has "
                f"{other.patient_as_written}; spell them alike if they are one, or else apart",
            )


def _report_divided_barcodes(items: Sequence[Item], problems: Problems) -> None:
    first: dict[str, Item] = {}
    for item in items:
        barcode = BARCODE.search(item.path.name)
        other = first.setdefault(patient_key(barcode[1]), item) if barcode else item
        if other.patient != item.patient:
            problems.add(
                item.row,
                f"has a file with the barcode of row {other.row}'s, and another patient; fix "
                "that, or confirm it with --patient-column",
            )


def _rows(form: TableFormat, label: LabelFormat, problems: Problems) -> list[Row]:
    optional = {n: names for n, names in OPTIONAL.items() if form.headings.get(n) != NO_COLUMN}
    columns = {**FILE, **label.columns, **optional}
    named = {name: (heading,) for name, heading in form.headings.items() if name in columns}
    unused = {n: (form.headings.get(n, names[0]), *names) for n, names in label.unused.items()}
    columns = {**unused, **columns}
    label.check_headings(form.headings)
    columns |= {n: (heading, *columns[n]) for n, heading in form.likely.items() if n in columns}
    required = list(dict.fromkeys([*named, *FILE, *label.columns]))
    if not (rows := read_table(columns | named, required, form.options, problems)):
        raise ValueError(f"{problems.path} lists no images under its headings")
    return rows


def _checked_split(row: Row, used: set[str], problems: Problems) -> str | None:
    """Return a row's split, and report a bad one, surplus cells and a missing patient."""
    if row.surplus:
        problems.add(
            row.number, "has more cells than there are headings; quote a cell with a comma"
        )
    if "patient" in used and NO_VALUE.fullmatch(row.cells["patient"]):
        problems.add(row.number, "has no patient")
    split = SPLITS.get(heading_key(row.cells["split"])) if "split" in used else None
    if "split" in used and not split:
        problems.add(
            row.number, f"has the split {row.cells['split']!r}; use train, validation or test"
        )
    return split


def by_patient(items: Sequence[Item]) -> list[list[int]]:
    """Group the positions of items by patient. An item that has no patient stands alone."""
    groups: dict[str | int, list[int]] = {}
    for position, item in enumerate(items):
        groups.setdefault(item.patient or position, []).append(position)
    return list(groups.values())


def report_mixed_bags(items: Sequence[Item], problems: Problems) -> None:
    if items and not any(item.patient for item in items):
        raise ValueError(
            f"--bag patient needs a column of patients in {problems.path}. Name it patient, or "
            "pass --patient-column."
        )
    for group in by_patient(items):
        first, *others = (items[position] for position in group)
        for item in others:
            if item.target and first.target and item.target != first.target:
                problems.add(
                    item.row,
                    f"gives patient {item.patient_as_written} another label than row {first.row} "
                    "does, and a bag has one",
                )
