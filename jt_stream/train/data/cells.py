"""What the text of a table's cell means: nothing, a name or a number."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Sequence

from .table import Problems, Row

NO_VALUE = re.compile(r"|na|n/a|nan|null|[-?\u2013\u2014]|#.*[!?]|#n/a|#nv", re.IGNORECASE)
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


def normal_form(text: str) -> str:
    """Equal for Tumour and "tumour.", for either letter width, and for 1 and 1.0."""
    words = unicodedata.normalize("NFKC", text).casefold().rstrip(".\0").split()
    return re.sub(r"^([-+]?\d+)[.,]0+$", r"\1", " ".join(words))


def as_number(text: str) -> float:
    return float(text.replace(",", "."))


def numbers_in(rows: Sequence[Row], column: str, problems: Problems) -> dict[int, float]:
    """By row. A comma is a decimal one, unless the column leaves doubt of that."""
    texts = {row.number: row.cells[column].replace("\u2212", "-") for row in rows}
    commas = [text for text in texts.values() if "," in text]
    points = any("." in text for text in texts.values())
    grouped = all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text) for text in commas)
    numbers = {}
    for row, text in texts.items():
        if not NUMBER.fullmatch(text) or not math.isfinite(as_number(text)):
            problems.add(row, f"the {column} {text!r} is not a plain number")
        elif "," in text and (points or grouped):
            problems.add(
                row, f"the comma in {text!r} may mark thousands; write it with a point or none"
            )
        else:
            numbers[row] = as_number(text)
    return numbers
