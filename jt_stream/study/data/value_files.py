"""Opens a raster or a volume that has a number for each pixel, on its image's grid."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...images import open_at
from ...images.base import Choices, Image
from ...images.opened import Opened, coding_of, derived_labels, windows
from ...images.regions.gaps import gaps_of
from ...images.values.labels import as_labels
from ...images.volumes import open_volume
from ...images.warp import on_grid_of
from .cells import NUMBER, as_number
from .intensity import pooled_moments
from .label_files import LabelValues, ValueCount, count_classes
from .statistics import ItemInfo
from .volumes import on_scan_grid

#: Stored numbers that stand for a missing value far more often than for themselves.
USUAL_NODATA = (-9999, -32767, -32768, -99999, 32767, 65535)
#: So do all numbers beyond this.
HUGE = 1e19


def open_values(path: Path, image: Opened, ignored: Sequence[str]) -> Opened:
    """Return a file's measurements as float32, with NaN for nodata and for the `ignored` values."""
    if wrong := [text for text in ignored if not NUMBER.fullmatch(text)]:
        raise ValueError(f"--ignore takes numbers for this task, not {wrong[0]!r}")
    unwanted, choices = np.array(list(map(as_number, ignored)), "f"), coding_of(image).choices
    opened: Opened
    if isinstance(image, Image):
        shared = Choices(orient=choices.orient, raw=choices.raw, stretch=False, guess=choices.guess)
        opened = open_at([path], None, None, shared)
    else:
        opened = open_volume(path)
    if opened.shape[0] > 1:
        raise ValueError(f"{path} has {opened.shape[0]} bands. Save one number for each pixel.")

    def known(measured: NDArray[Any], stored: NDArray[Any], gaps: Any = False) -> NDArray[Any]:
        values = measured.astype(np.float32)
        gaps = (
            gaps | ~np.isfinite(values) | np.isclose(values[..., None], unwanted, 1e-6, 0).any(-1)
        )
        doubtful = values[(np.isin(stored, USUAL_NODATA) | (np.abs(values) > HUGE)) & ~gaps]
        if doubtful.size:
            raise ValueError(
                f"{path} has the value {doubtful[0]:.7g}, which usually means nodata, but does not "
                f"say so. Set its nodata, or pass --ignore={doubtful[0]:.7g}."
            )
        return np.where(gaps, np.float32("nan"), values)

    others: list[Any] = (
        [as_labels(opened), gaps_of(opened)] if isinstance(opened, Image) else [opened]
    )
    values: Any = derived_labels([opened, *filter(None, others)], known)
    return on_grid_of(values, image) if isinstance(image, Image) else on_scan_grid(values, image)


def count_values(values: Opened, info: ItemInfo) -> list[ValueCount]:
    """Count the pixels that have a number, as one class with those numbers' mean and variance."""
    marks = derived_labels([values], lambda own: own * 0 + 1)
    parts = []
    for corner, size in windows(values.shape[1:]):
        found = (part := values.read(*corner, *size))[np.isfinite(part)]
        if found.size:
            parts.append((found.size, found.mean(dtype=float), found.var(dtype=float)))
    if not (counts := count_classes(LabelValues(marks), info)):
        raise ValueError(f"{values.path} has no number at any pixel that its image has")
    return [counts[0]._replace(moments=pooled_moments(parts))]
