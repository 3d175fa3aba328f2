"""Paths in `out=`. A map waits in a scratch file, and is written when the call has succeeded."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...images.atomic import require_place
from ...images.gaps import Valid
from ...images.opened import Opened, coding_of, derived_labels, files_of, nearest, windows
from ...images.paged import as_opened, scratch_array
from ...images.writers import Style, integer_style, require_writable, write_map

#: The side of the pieces in which a map is searched, for an image and for a volume.
PIECES = {2: 1024, 3: 128}


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


class MapFile:
    """The tracer calls it for the array that a map is written to."""

    def __init__(self, path: str | os.PathLike[str], image: Any, scratch: str | None) -> None:
        if not isinstance(image, Opened):
            raise TypeError(
                "out is a path, which needs an image from js.open_image or js.open_volume. For an "
                "array, pass a NumPy array or memory map."
            )
        self.path, self._image, self._scratch = Path(path), image, scratch
        require_place(self.path, *files_of(image))
        require_writable(self.path, image)

    def __call__(self, shape: Sequence[int], dtype: str, size: Sequence[int]) -> NDArray[Any]:
        """For a map of this `size`, which the module returns in this `shape`."""
        if len(shape) - len(size) not in (1, 2) or (shape[0], *shape[-len(size) :]) != (1, *size):
            raise ValueError(
                f"{self.path} takes a map of shape (1, bands, *size) or (1, *size), and the module "
                f"returns {tuple(shape)}"
            )
        self.array = scratch_array(shape, "float32" if "float" in dtype else "int32", self._scratch)
        self._map = as_opened(self.path, self.array.reshape(-1, *size))
        return self.array

    def write(self, valid: Valid | None) -> None:
        """Missing pixels are nodata. Whole numbers take the smallest dtype that holds them."""
        own, size = self._map, self._map.shape[1:]
        style = Style(np.dtype(np.float32), np.nan)
        if self.array.dtype.kind != "f":
            pieces = (own.read(*corner, *n) for corner, n in windows(size, PIECES[len(size)]))
            ends = np.array([(piece.min(), piece.max()) for piece in pieces], np.int64)
            style = integer_style(range(ends.min(), ends.max() + 1), coding_of(self._image).nodata)
        if valid:
            kept, nodata = nearest(valid.open(self.path), size), style.dtype.type(style.nodata)
            own = derived_labels([own, kept], lambda x, kept: np.where(kept > 0, x, nodata))
        write_map(self.path, own, self._image, style, self._scratch)
