"""Tells which items belong to one patient, by a table's column or by barcodes in file names."""

from __future__ import annotations

import re
from pathlib import Path

from .cells import normal_form

#: The part of a sample's name that stands for its patient in TCGA, CPTAC and GTEx.
BARCODE = re.compile(
    r"(?<![a-z\d])(tcga[-.]\w{2}[-.]\w{4}|c3[ln]-\d{5}|gtex-\w{4,5})(?![a-z\d])", re.IGNORECASE
)
#: A patient's id at the start of a file's name, as in BIDS and CAMELYON17.
PREFIX = re.compile(r"(sub-[a-z\d]+|patient[-_]?\d+)(?=[-_.]|$)", re.IGNORECASE)


def patient_in_name(path: Path) -> str:
    """Return the patient that a file's name tells, or "" if it tells none."""
    found = BARCODE.search(path.name) or PREFIX.match(path.name)
    return found[1] if found else ""


def patient_key(written: str) -> str:
    """Return a key that all spellings of a patient, and all their samples' barcodes, share."""
    barcode = BARCODE.match(written)
    return normal_form(barcode[1].replace(".", "-") if barcode else written)


def loose_key(key: str) -> str:
    """Return a key that also ignores leading zeros, and punctuation beside a letter."""
    return " ".join(re.findall(r"[^\W\d_]+|0|[1-9]\d*", re.sub(r"(?<!\d)0+(?=\d)", "", key))) or key
