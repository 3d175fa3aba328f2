"""Read a rectangle of an image of any size."""

from __future__ import annotations

import os
from pathlib import Path

from .base import Image
from .picture import open_picture
from .slide import open_slide

__all__ = ["Image", "open_image"]


def open_image(path: str | os.PathLike[str]) -> Image:
    """Open a slide (through OpenSlide), a PNG or a JPEG. The content decides, not the suffix.

    The result has `.shape` (C, H, W), `.dtype` and `.read(top, left, height, width)`. A slide is
    read piece by piece at full resolution; a PNG or JPEG is decoded whole, now.
    """
    file = Path(path)
    file.open("rb").close()  # so that a missing or unreadable file raises the system's own error
    image = open_picture(file) or open_slide(file)
    if image is None:
        raise ValueError(
            f"{file} is not a PNG, a JPEG or a slide that OpenSlide recognises, or its header is "
            "damaged. Convert it to one of these, or pass its pixels as a NumPy array."
        )
    return image
