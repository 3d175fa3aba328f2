"""Reads a table of slides and their labels, and reports all that is wrong with it at once."""

from __future__ import annotations

import math
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .table import Row, plain, read_table

COLUMNS = {
    "file": ("file", "filename", "path", "slide", "image", "filepath", "slide_id", "image_id"),
    "label": ("label", "labels", "class", "target", "diagnosis"),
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
}
TASKS = ("classes", "multilabel", "regression")
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
NO_VALUE = re.compile(r"|na|n/a|nan|null|[-?\u2013\u2014]|#.*[!?]|#n/a|#nv", re.IGNORECASE)
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
MAX_CLASSES, MOST_LISTED = 1000, 200


class Slide(NamedTuple):
    row: int
    #: The file's name as the table has it.
    name: str
    path: Path
    #: 1 or 0 for each class, or the number to predict.
    target: tuple[float, ...]
    patient: str | None
    split: str | None
    mask: Path | None


@dataclass(frozen=True)
class Labels:
    path: Path
    task: str
    #: Empty for regression.
    classes: tuple[str, ...]
    slides: tuple[Slide, ...]


class Problems:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._found: list[tuple[int, str]] = []

    def add(self, row: int, problem: str) -> None:
        self._found.append((row, problem))

    def report(self) -> None:
        if not self._found:
            return
        lines = [f"  row {row}: {problem}" for row, problem in sorted(self._found)[:MOST_LISTED]]
        more = ["  ..."] * (len(self._found) > MOST_LISTED)
        raise ValueError(
            "\n".join([f"{self._path} has {len(self._found)} problem(s):", *lines, *more])
        )


def read_labels(
    path: str | os.PathLike[str], task: str | None = None, label_column: str | None = None
) -> Labels:
    """Read a CSV or TSV with the columns file and label, and perhaps patient, split and mask.

    Files are relative to the table. `task` is "classes", "multilabel" or "regression"; without it
    the labels are classes, unless they look like something else, which is an error.
    """
    problems = Problems(Path(path))
    labels = parse_labels(Path(path), task, label_column, problems)
    problems.report()
    return labels


def parse_labels(path: Path, task: str | None, column: str | None, problems: Problems) -> Labels:
    if task not in (None, *TASKS):
        raise ValueError(f"the task must be one of {', '.join(TASKS)}, not {task!r}")
    rows = read_table(path, COLUMNS | ({"label": (column,)} if column else {}), ("file", "label"))
    if not rows:
        raise ValueError(f"{path} lists no slides under its headings")
    signs = {"-"} if any(row.cells["label"] == "+" for row in rows) else set()
    labelled = [
        r for r in rows if r.cells["label"] in signs or not NO_VALUE.fullmatch(r.cells["label"])
    ]
    numbers = {row.number for row in labelled}
    task = task or _only_task(path, labelled)
    classes, targets = (_numbers if task == "regression" else _classes)(labelled, task, problems)
    used = {name for row in rows for name, cell in row.cells.items() if cell}
    slides: list[Slide] = []
    first_rows: dict[tuple[int, int], int] = {}
    for row in rows:
        number, cells = row.number, row.cells
        if row.surplus:
            problems.add(
                number, "has more cells than there are headings; quote a cell with a comma"
            )
        if number not in numbers:
            problems.add(
                number, "has no label" + "; write none for no class" * (task == "multilabel")
            )
        if "patient" in used and NO_VALUE.fullmatch(cells["patient"]):
            problems.add(number, "has no patient")
        split = SPLITS.get(plain(cells["split"])) if "split" in used else None
        if "split" in used and not split:
            problems.add(number, f"has the split {cells['split']!r}; use train, validation or test")
        mask = _find(path, cells["mask"], number, problems) if cells.get("mask") else None
        if not (file := _find(path, cells["file"], number, problems)):
            continue
        status = file.stat()
        if (first := first_rows.setdefault((status.st_dev, status.st_ino), number)) != number:
            problems.add(number, f"repeats {cells['file']} from row {first}")
        patient = _key(cells["patient"]) if "patient" in used else None
        slides.append(
            Slide(number, cells["file"], file, targets.get(number, ()), patient, split, mask)
        )
    return Labels(path, task, classes, tuple(slides))


def _find(table: Path, name: str, row: int, problems: Problems) -> Path | None:
    """Windows writes backslashes, and macOS stores accents apart from their letters."""
    for spelling in (name, name.replace("\\", "/")):
        for form in (spelling, unicodedata.normalize("NFD", spelling)):
            if name and os.path.exists(path := table.parent / os.path.expanduser(form)):
                return path
    problems.add(row, f"there is no file {table.parent / name}" if name else "names no file")
    return None


def _key(text: str) -> str:
    """A label's normal form: equal for Tumour and "tumour.", either letter width, 1 and 1.0."""
    words = unicodedata.normalize("NFKC", text).casefold().rstrip(".\0").split()
    return re.sub(r"^([-+]?\d+)[.,]0+$", r"\1", " ".join(words))


def _only_task(path: Path, rows: Sequence[Row]) -> str:
    labels = {row.number: row.cells["label"] for row in rows}
    signs = {
        "regression": [
            n
            for n, text in labels.items()
            if re.search("[.,]", _key(text)) and NUMBER.fullmatch(text)
        ],
        "multilabel": [n for n, text in labels.items() if re.search("[;|,]", _key(text))],
    }
    if len(labels) > 20 and all(map(NUMBER.fullmatch, labels.values())):
        many = len(set(labels.values())) > max(len(labels) // 3, 12)
        signs["regression"] += list(labels) * many
    for task, numbers in signs.items():
        if numbers:
            raise ValueError(
                f"{path}, row {numbers[0]}: the label {labels[numbers[0]]!r} may not be one class. "
                f"Say which is meant: --task {task} or --task classes."
            )
    return "classes"


Targets = tuple[tuple[str, ...], dict[int, tuple[float, ...]]]


def _classes(rows: Sequence[Row], task: str, problems: Problems) -> Targets:
    names: dict[str, str] = {}
    chosen = {}
    for row in rows:
        parts = [row.cells["label"]]
        if task == "multilabel":
            parts = [p.strip() for p in re.split("[;|,]", parts[0]) if _key(p) not in ("", "none")]
        chosen[row.number] = set(map(_key, parts))
        for part in parts:
            names.setdefault(_key(part), _key(part) if NUMBER.fullmatch(part) else part)
        if len(names) > MAX_CLASSES:
            problems.add(row.number, f"brings the classes past the limit of {MAX_CLASSES}")
            return (), {}
    keys = sorted(
        names, key=lambda key: (as_number(key) if NUMBER.fullmatch(key) else math.inf, key)
    )
    if rows and len(keys) < (2 if task == "classes" else 1):
        problems.add(
            rows[0].number, "has the same label as all others, so there is nothing to learn"
        )
    targets = {number: tuple(float(key in own) for key in keys) for number, own in chosen.items()}
    return tuple(names[key] for key in keys), targets


def as_number(text: str) -> float:
    return float(text.replace(",", "."))


def _numbers(rows: Sequence[Row], _: str, problems: Problems) -> Targets:
    texts = {row.number: row.cells["label"].replace("\u2212", "-") for row in rows}
    commas = [text for text in texts.values() if "," in text]
    points = any("." in text for text in texts.values())
    grouped = all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text) for text in commas)
    targets: dict[int, tuple[float, ...]] = {}
    for number, text in texts.items():
        if not NUMBER.fullmatch(text) or not math.isfinite(as_number(text)):
            problems.add(number, f"the label {text!r} is not a plain number")
        elif "," in text and (points or grouped):
            problems.add(
                number, f"the comma in {text!r} may mark thousands; write it with a point or none"
            )
        else:
            targets[number] = (as_number(text),)
    return (), targets
