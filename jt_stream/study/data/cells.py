"""What the text of a table's cell means: nothing, a name or a number."""

from __future__ import annotations

import math
import re
import unicodedata

NO_VALUE = re.compile(r"|na|n/a|nan|null|[-?\u2013\u2014]|#.*[!?]|#n/a|#nv", re.IGNORECASE)
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


def normal_form(text: str) -> str:
    """Return text in a form that equates Tumour with "tumour.", 1 with 1.0, and letter widths."""
    words = unicodedata.normalize("NFKC", text).casefold().rstrip(".\0").split()
    return re.sub(r"^([-+]?\d+)[.,]0+$", r"\1", " ".join(words))


def as_number(text: str) -> float:
    return float(text.replace(",", "."))


def class_order(name: str) -> tuple[float, str]:
    """Return the sort key of a class: numbers come first, by value, and then names."""
    return as_number(name) if NUMBER.fullmatch(name) else math.inf, name


def heading_key(name: str) -> str:
    """Return a heading without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())
