"""Parses and formats amounts of memory, such as "2GB"."""

from __future__ import annotations

import re

UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_bytes(amount: str | float) -> int:
    text = str(amount).strip().lower()
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+) *([kmgt]i?|)b?", text)
    if not found or float(found[1]) * UNITS[found[2]] < 1e6:
        raise ValueError(f"memory must be a size such as '2GB' or '1500MB', not {amount!r}")
    return int(float(found[1]) * UNITS[found[2]])


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"
