"""Read a rectangle of an image of any size."""

from __future__ import annotations

import math
import numbers
import os
from pathlib import Path

from .array import open_npy
from .base import Image
from .picture import open_picture
from .resample import at_resolution
from .slide import open_slide
from .tiff import open_tiff

__all__ = ["Image", "open_image"]


def open_image(
    path: str | os.PathLike[str], level: int | None = None, mpp: float | None = None
) -> Image:
    """Open a slide, a TIFF, a PNG, a JPEG or a .npy file. The content decides, not the suffix.

    The result has `.shape` (C, H, W), `.dtype`, `.mpp` and `.read(top, left, height, width)`. It is
    at full resolution, at a `level` of the file's pyramid, or resampled to `mpp` micrometres per
    pixel. A PNG or JPEG is decoded whole, now; all else is read piece by piece.
    """
    if level is not None and mpp is not None:
        raise ValueError("pass level or mpp, not both")
    if mpp is not None and not (isinstance(mpp, numbers.Real) and 0 < mpp < math.inf):
        raise ValueError(f"mpp must be a positive number of micrometres per pixel, not {mpp!r}")
    file = Path(path)
    levels = open_levels(file)
    if mpp is not None:
        return at_resolution(levels[0], mpp)
    if level is not None and not (isinstance(level, numbers.Integral) and 0 <= level < len(levels)):
        raise ValueError(f"{file} has levels 0 to {len(levels) - 1}, and no level {level!r}")
    return levels[level or 0]


def open_levels(file: Path, raw: bool = False) -> list[Image]:
    """From the finest. `raw` is for masks: stored numbers, not colours, and 0 where transparent."""
    with file.open("rb") as stream:  # a missing or unreadable file raises the system's own error
        start = stream.read(8)
    levels = (
        open_npy(file, start)
        or open_picture(file, raw)
        or open_slide(file)
        or open_tiff(file, start, raw)
    )
    if not levels:
        raise ValueError(
            f"{file} is not a PNG, a JPEG or a slide, nor a TIFF or .npy file, or its header is "
            "damaged. Convert it to one of these, or pass its pixels as a NumPy array."
        )
    for index, image in enumerate(levels):
        image._coarser = levels[index + 1 :]
    return levels
