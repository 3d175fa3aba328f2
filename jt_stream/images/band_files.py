"""Several files as the bands of one image, and the names of an image's bands."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import STREAMED_DTYPES, Coding, Image
from .readers.geodata import is_geodata, metres_per_pixel
from .regions.gaps import gaps_of, union
from .transforms.views import Mapped, share_grid
from .warp import on_grid_of

#: Band names in file names: those of Sentinel-2 and Landsat, colours, and polarisations.
BAND = re.compile(r"(?<![a-z\d])(b\d\d?a?|red|green|blue|nir\d*|swir\d*|[vh][vh])(?![a-z\d])")


class BandFiles(Image):
    """The bands of several images, on the finest one's grid. A gap in any is a gap in all."""

    def __init__(self, parts: Sequence[Image]) -> None:
        grid = min(parts, key=_coarseness)
        dtype = np.result_type(*(part.dtype for part in parts))
        if dtype.name not in STREAMED_DTYPES and len({part.dtype for part in parts}) > 1:
            dtype = np.dtype(np.float32)
        count = sum(part.shape[0] for part in parts)
        super().__init__(parts[0].path, (count, *grid.shape[1:]), dtype)
        share_grid(self, grid)
        self._files, placed = parts, [on_grid_of(part, grid) for part in parts]
        self._parts = list(map(_with_unblended_nodata, parts, placed))
        self._is_labels, self._cache_bytes = grid._is_labels, sum(p._cache_bytes for p in parts)
        shared = {None if part._coding.calibration else part._coding.nodata for part in parts}
        nodata = shared.pop() if len(shared) == 1 else None
        self._coding = Coding(nodata=nodata, choices=grid._coding.choices)
        self._find_gaps = lambda: union(list(map(gaps_of, placed)))

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        bands = [part.read(top, left, height, width) for part in self._parts]
        return np.concatenate(bands, dtype=self.dtype)


def _coarseness(part: Image) -> tuple[float, ...]:
    """Return a sort key: georeferenced images first, and then the finest."""
    metres = float(f"{metres_per_pixel(part) or math.inf:.3g}")
    return not is_geodata(part), metres, -math.prod(part.shape[1:]) * (metres == math.inf)


def _with_unblended_nodata(part: Image, placed: Image) -> Image:
    """Set to nodata the pixels into which resampling has blended nodata."""
    nodata = None if part._coding.calibration else part._coding.nodata  # calibration makes it NaN
    if nodata is None or part.shape == placed.shape or not (gaps := gaps_of(placed)):
        return placed
    return Mapped(placed, lambda x, missing: np.where(missing, x.dtype.type(nodata), x), gaps)


def band_names(image: Any) -> list[str] | None:
    """Return the bands' names, from the metadata or the files' names. None if one is unnamed."""
    while not isinstance(image, BandFiles) and hasattr(image, "_source"):
        image = image._source
    if not isinstance(image, Image):
        return None
    names: list[str | None] = []
    for part in image._files if isinstance(image, BandFiles) else [image]:
        found = BAND.findall(part.path.stem.casefold())
        if isinstance(image, BandFiles) and part.shape[0] == 1 and found:
            names.append(found[-1])
        else:
            names += part._dataset.file.descriptions if part._dataset else [None]
    if not all(names):
        return None
    return [re.sub(r"^B0", "B", str(name).strip().upper()) for name in names]
