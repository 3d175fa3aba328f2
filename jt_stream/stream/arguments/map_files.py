"""Paths in `out=`. A map waits in a scratch file, and is written when the call has succeeded."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...images.files.atomic import require_place
from ...images.files.paged import as_opened, scratch_array
from ...images.opened import Opened, coding_of, files_of, nearest, slices_of, windows
from ...images.regions.gaps import Valid
from ...images.writers.maps import Style, integer_style, require_writable, write_map
from ..plan.mask import Mask
from ..plan.regions import Region


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


class MapFile:
    """A path in `out=`. The tracer calls it to get the array that the map is written to first."""

    def __init__(
        self, path: str | os.PathLike[str], image: Any, others: Sequence[Any], scratch: str | None
    ) -> None:
        """`others` are the call's arguments, whose files the path must not replace."""
        if not isinstance(image, Opened):
            raise TypeError(
                "out is a path, which needs an image from js.open_image or js.open_volume. For an "
                "array, pass a NumPy array or memory map."
            )
        self.path, self._image, self._scratch = Path(path), image, scratch
        require_place(
            self.path, *(f for own in others if isinstance(own, Opened) for f in files_of(own))
        )
        require_writable(self.path, image)

    def __call__(self, shape: Sequence[int], dtype: str, size: Sequence[int]) -> NDArray[Any]:
        """Make the scratch array for a map of this `size`, which the module returns in `shape`."""
        if len(shape) - len(size) not in (1, 2) or (shape[0], *shape[-len(size) :]) != (1, *size):
            raise ValueError(
                f"{self.path} takes a map of shape (1, bands, *size) or (1, *size), and the module "
                f"returns {tuple(shape)}"
            )
        self.array = scratch_array(shape, "float32" if "float" in dtype else "int32", self._scratch)
        self._bands = self.array.reshape(-1, *size)
        return self.array

    def write(self, mask: Mask | None, valid: Valid | None) -> None:
        """Write the file. Masked and missing pixels are nodata; integers take the least dtype."""
        bands, size = self._bands, self._bands.shape[1:]
        style, pieces = Style(np.dtype(np.float32), np.nan), list(windows(size))
        if bands.dtype.kind != "f":
            ends = np.array(
                [(own.min(), own.max()) for own in (bands[:, *slices_of(w)] for w in pieces)]
            )
            style = integer_style(
                range(ends.min(), int(ends.max()) + 1), coding_of(self._image).nodata
            )
        present = valid and nearest(valid.open(self.path), size)
        for window in pieces if mask or present else ():
            kept = mask.over(size, Region.at(*window)) if mask else np.True_
            kept = kept & (present.read(*window[0], *window[1])[0] > 0 if present else True)
            bands[:, *slices_of(window)][:, ~kept] = style.nodata
        opened = [as_opened(self.path, band[None]) for band in bands]
        write_map(self.path, opened, self._image, style, self._scratch)
