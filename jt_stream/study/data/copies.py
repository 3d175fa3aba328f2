"""Finds the rows of a table whose files are copies of each other."""

from __future__ import annotations

from collections.abc import Sequence

from .fingerprints import fingerprint, sample_print
from .labels import Slide
from .table import Problems


def report_copies(slides: Sequence[Slide], problems: Problems) -> None:
    """Test slides count too. Only files whose samples agree are read whole."""
    alike: dict[tuple[str, ...], list[Slide]] = {}
    for slide in slides:
        with problems.noting(slide.row):
            alike.setdefault(tuple(map(sample_print, slide.image_files)), []).append(slide)
    first: dict[tuple[str, ...], Slide] = {}
    for slide in (slide for group in alike.values() if len(group) > 1 for slide in group):
        other = first.setdefault(tuple(map(fingerprint, slide.image_files)), slide)
        if not other.path.samefile(slide.path):  # which is reported as a repeat
            problems.add(
                slide.row, f"has {slide.name}, a copy of {other.name} in row {other.row}; keep one"
            )
