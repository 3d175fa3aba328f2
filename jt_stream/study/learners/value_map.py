"""`ValueMap`: what a pixel regression predicts for one image."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...images.files.atomic import require_place
from ...images.files.paged import as_opened
from ...images.opened import derived_labels, windows
from ...images.writers.maps import Style, require_writable, write_map
from ..data.samples import Sample


class ValueMap:
    """A predicted number for each pixel, kept in a scratch file.

    `values` is an opened image or volume of float32, with NaN where a pixel is missing or masked.
    """

    def __init__(self, sample: Sample, found: NDArray[np.float32], scratch: str | None) -> None:
        """`found` has a band of numbers, and one that is 0 where nothing was computed."""
        self._sample, self._scratch = sample, scratch

        def known(values: NDArray[Any], computed: NDArray[Any], valid: Any = 1) -> NDArray[Any]:
            return np.where((computed > 0) & (valid > 0), values, np.float32("nan"))

        bands = [as_opened(sample.item.path, band[None]) for band in found]
        self.values = derived_labels([*bands, *filter(None, [sample.valid])], known)

    @cached_property
    def mean(self) -> float:
        """The mean over the pixels that have a number."""
        parts = (self.values.read(*at, *size) for at, size in windows(self.values.shape[1:]))
        total, count = np.sum([(np.nansum(p, dtype=float), np.isfinite(p).sum()) for p in parts], 0)
        return float(total / count)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Save the map in float32: as .tif, or for a volume as .nii.gz."""
        require_place(path := Path(path), *self._sample.item.files)
        require_writable(path, image := self._sample.open())
        write_map(path, [self.values], image, Style(np.dtype(np.float32), np.nan), self._scratch)
