"""Finds a table's optional columns, and refuses to ignore one that could prevent a data leak."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .cells import NO_VALUE, heading_key, normal_form
from .workbook import UNSAVED

WHO = "patient", "case", "subject", "participant", "donor", "person", "animal"
#: The headings that each optional column may go by, its own name first.
OPTIONAL = {
    "patient": (
        *(
            who + what
            for who in WHO
            for what in ("", "s", "id", "no", "nr", "number", "uid", "uuid", "barcode", "code")
            if who in WHO[:4] or what not in ("", "s")  # a donor may be "living"
        ),
        *("case_submitter_id", "bcr_patient_barcode", "bcr_patient_uuid", "mrn", "ptid", "usubjid"),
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
#: Words in a heading that name a patient, and words that name a trait of a patient.
PATIENT_WORD = re.compile(rf"{'|'.join(WHO)}|submitter|\b(pat|pt|subj)\b|\b(p|pat|pt|subj?)id\b")
TRAIT_WORD = re.compile(
    r"\b(age|sex|gender|weight|height|bmi|race|ethnicity|status|type|group|control|position|class"
    r"|label|diagnosis|outcome|stage|grade|notes?|count|site|birth|date)\b"
)
#: Words in a heading that mean a split or may mean one, and words in a cell that name a split.
SPLIT_WORD = re.compile(r"split|partition|\b(k|cv)?folds?\b")
VAGUE_WORD = re.compile(r"\b(data ?set|phase|cohort|group|usage|set)\b")
SPLIT_NAME = re.compile(r"\b(train(ing)?|val|validation|test(ing)?|h[oe]ld ?out)\b")
SPLIT_NAME_PART = re.compile(rf"{SPLIT_NAME.pattern}|\b(train|test|valid)|\b(tr|ts|te)\b")
YES_OR_NO = {"0", "1", "true", "false", "yes", "no", "y", "n", "x", ""}


def _words(text: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)
    return " ".join(re.findall(r"[^\W\d_]+", spaced)).casefold()


def _is_split(cells: Sequence[str]) -> bool:
    splits = {SPLITS.get(heading_key(cell)) for cell in cells if cell}
    return None not in splits and bool(splits & {"train", "test"})


def _may_be_split(heading: str, cells: Sequence[str]) -> bool:
    words, values = _words(heading), set(map(normal_form, set(cells)))
    is_flag = values <= YES_OR_NO and bool(SPLIT_NAME.search(words) or words == "is valid")
    name = SPLIT_NAME_PART if VAGUE_WORD.search(words) else SPLIT_NAME
    names_splits = any(
        len(cell.split()) <= 2 and name.search(cell) for cell in map(_words, set(cells))
    )
    if UNSAVED in cells:
        return bool(SPLIT_WORD.search(words) or VAGUE_WORD.search(words))
    return len(values) > 1 and bool(SPLIT_WORD.search(words) or is_flag or names_splits)


def _may_be_patient(heading: str, cells: Sequence[str]) -> bool:
    words = _words(heading)
    if not PATIENT_WORD.search(words) or TRAIT_WORD.search(words):
        return False
    given = [cell for cell in cells if not NO_VALUE.fullmatch(cell)]
    return len(set(map(normal_form, given))) < len(given) or UNSAVED in cells


#: For each optional column, a test of whether an unmatched heading and its cells may be it.
SUSPECTS: Mapping[str, Callable[[str, Sequence[str]], bool]] = {
    "patient": _may_be_patient,
    "split": _may_be_split,
    "mask": lambda heading, cells: (
        "mask" in _words(heading).split()
        and any(re.search(r"\.[a-z]{2,7}$", cell, re.IGNORECASE) for cell in cells)
    ),
    "mpp": lambda heading, cells: "mpp" in _words(heading).split() and any(cells),
}


def _grouping(cells: Sequence[str]) -> list[int]:
    first: dict[str, int] = {}
    return [first.setdefault(normal_form(cell), row) for row, cell in enumerate(cells)]


def _joins_rows(cells: Sequence[str], others: Sequence[str]) -> bool:
    """Return whether one column has equal values in rows that another column tells apart."""
    theirs = _grouping(others)
    return any(
        cells[row] and theirs[row] != theirs[first] for row, first in enumerate(_grouping(cells))
    )


def settle_columns(
    path: Path,
    header: Sequence[str],
    found: Mapping[str, list[int]],
    records: Sequence[Sequence[str]],
    named: Sequence[str],
) -> dict[str, int]:
    """Return the position of each column, given the positions whose headings match its names.

    The `named` columns are required or were named by the user, and so are beyond doubt.
    """
    cells = [[row[i] if i < len(row) else "" for row in records] for i in range(len(header))]
    taken, settled = {place for places in found.values() for place in places}, {}
    others = [place for place in range(len(header)) if place not in taken]
    for name, places in found.items():
        places, suspects = _candidates(name, places, others, cells), others
        if len(places) > 1:
            rivals = " and ".join(repr(header[place]) for place in places)
            raise ValueError(
                f"{path}: {rivals} could both be the {name} column. Name just one {name!r}, or "
                f"pass --{name}-column."
            )
        if places:
            place = settled[name] = places[0]
            if UNSAVED in cells[place]:
                raise ValueError(
                    f"{path}: the column {header[place]!r} has formulas whose values were not "
                    "saved. Save the workbook from a spreadsheet program, or write values."
                )
            if name != "patient" or name in named or "patient" in heading_key(header[place]):
                continue
            # A case or an accession may be one of several of a patient.
            suspects = [other for other in others if _joins_rows(cells[other], cells[place])]
        for other in suspects:
            if name in SUSPECTS and SUSPECTS[name](header[other], cells[other]):
                raise ValueError(
                    f"{path}: the column {header[other]!r} may be the {name}. Pass --{name}-column "
                    f"with the heading of the one that is, or --{name}-column none."
                )
    return settled


def _candidates(
    name: str, places: list[int], others: list[int], cells: list[list[str]]
) -> list[int]:
    """Return the positions that may hold a column, judged by their cells as well as headings."""
    if name in OPTIONAL:
        places = [place for place in places if any(cells[place])]
    if name == "split" and not places:
        return [place for place in others if _is_split(cells[place])]
    if name == "patient" and len({tuple(_grouping(cells[place])) for place in places}) == 1:
        return places[-1:]  # a portal's export has both an id and a barcode
    return places
