"""PNG and JPEG, through Pillow. Neither format can be read in pieces."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import PIL.Image
from numpy.typing import NDArray
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from .base import Image, channels_first, flatten

MAX_PIXELS = 2**30


class Picture(Image):
    def __init__(self, path: Path, pixels: NDArray[Any]) -> None:
        channels, height, width = pixels.shape
        super().__init__(path, (channels, height, width), pixels.dtype)
        self._pixels = pixels

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        return self._pixels[:, top : top + height, left : left + width].copy()


def open_picture(path: Path) -> Picture | None:
    # Not PIL.Image.open, whose limit on size is a global setting and too low for our users.
    for reader in (PngImageFile, JpegImageFile):
        try:
            with reader(path) as file:
                return Picture(path, channels_first(_decode(path, file)))
        except SyntaxError:  # Pillow's word for "not my format"
            continue
        except OSError as error:
            raise ValueError(
                f"{path} is damaged or incomplete ({error}). Save it again."
            ) from error
    return None


def _decode(path: Path, file: ImageFile) -> PIL.Image.Image:
    if file.width * file.height > MAX_PIXELS:
        raise ValueError(
            f"{path} is {file.width} x {file.height}. A {file.format} must be decoded whole, "
            f"and the limit is {MAX_PIXELS:,} pixels. Convert it to a tiled TIFF, for example with "
            "`vips tiffsave IN OUT.tif --tile`."
        )
    if file.mode == "I;16":
        return file
    if any(str(tile.args).endswith(";16B") for tile in file.tile):
        raise ValueError(
            f"{path} has several 16-bit channels, which Pillow would cut to 8 bits. Save it with "
            "8 bits, or pass its pixels as a uint16 NumPy array."
        )
    mode = "L" if file.mode in ("1", "L", "LA") else "RGB"
    if file.has_transparency_data:
        return flatten(file.convert(f"{mode}A"), "white")
    return file if file.mode == mode else file.convert(mode)
