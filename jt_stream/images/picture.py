"""PNG and JPEG, through Pillow. Neither format can be read in pieces."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from .array import ArrayImage
from .base import Image, channels_first, damaged, flatten, on_white, spacing_from_density

MAX_PIXELS = 2**30
COPIES_WHILE_DECODING = 5


def open_picture(path: Path, raw: bool) -> list[Image]:
    # Not PIL.Image.open, whose limit on size is a global setting and too low for our users.
    for reader in (PngImageFile, JpegImageFile):
        try:
            with reader(path) as file:
                pixels, density = _decode(path, file, raw), file.info.get("dpi", (0, 0))
        except SyntaxError:  # Pillow's word for "not my format"
            continue
        except (OSError, imagecodecs.PngError) as error:
            raise damaged(path, error) from error
        image = ArrayImage(path, pixels.view)
        image._place_in(image, spacing_from_density(density, 25_400))
        image._cache_bytes = COPIES_WHILE_DECODING * pixels.nbytes
        return [image]
    return []


def _decode(path: Path, file: ImageFile, raw: bool) -> NDArray[Any]:
    if file.width * file.height > MAX_PIXELS:
        raise ValueError(
            f"{path} is {file.width} x {file.height}. A {file.format} must be decoded whole, "
            f"and the limit is {MAX_PIXELS:,} pixels. Convert it to a tiled TIFF, for example with "
            "`vips tiffsave IN OUT.tif --tile`."
        )
    if raw and file.mode == "P":
        return channels_first(file)
    if raw and file.mode in ("LA", "RGBA"):
        pixels = channels_first(file)
        return pixels[:-1] if pixels[-1].all() else pixels[-1:]
    if any(str(tile.args).endswith(";16B") for tile in file.tile):  # Pillow would keep 8 bits
        pixels = np.atleast_3d(imagecodecs.png_decode(path.read_bytes())).transpose(2, 0, 1)
        return on_white(pixels) if len(pixels) in (2, 4) else pixels
    mode = "L" if file.mode in ("1", "L", "LA") else "RGB"
    if file.has_transparency_data:
        return channels_first(flatten(file.convert(f"{mode}A"), "white"))
    return channels_first(file if file.mode == mode else file.convert(mode))
