"""`LabelMap`: what a segmentation run predicts for one image."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...images.files.atomic import require_place
from ...images.files.paged import as_opened
from ...images.opened import Opened, coding_of, derived_labels, windows
from ...images.writers.maps import Style, require_writable, write_map
from ..data.legend import LEFT_OUT, Legend
from ..data.samples import Sample


class LabelMap:
    """A predicted class for each pixel, kept in scratch files.

    `numbers` is an opened image or volume of positions in `classes`, with 255 where a pixel is
    missing or masked.
    """

    def __init__(
        self,
        legend: Legend,
        sample: Sample,
        from_one: NDArray[np.uint8],
        chances: NDArray[np.float32] | None,
        scratch: str | None,
    ) -> None:
        """`from_one` counts the classes from 1, and is 0 where nothing was computed."""
        self.classes, self._legend, self._sample = tuple(legend.classes), legend, sample
        self._chances, self.scratch = chances, scratch

        def numbers(found: NDArray[Any], valid: Any = 1) -> NDArray[Any]:
            return np.where((found > 0) & (valid > 0), found - 1, LEFT_OUT).astype(np.uint8)

        sources = as_opened(sample.item.path, from_one), *filter(None, [sample.valid])
        self.numbers = derived_labels(sources, numbers)

    @cached_property
    def shares(self) -> dict[str, float]:
        """Each class's share of the pixels that have one."""
        size, counts = self.numbers.shape[1:], np.zeros(LEFT_OUT + 1)
        for corner, extent in windows(size):
            found = self.numbers.read(*corner, *extent).astype(np.uint8)
            counts += np.bincount(found.ravel(), minlength=len(counts))
        return dict(zip(self.classes, (counts / counts[:-1].sum()).tolist(), strict=False))

    def write(self, path: str | os.PathLike[str]) -> None:
        """Save the map in the labels' own values: as .tif, or for a volume as .nii.gz."""
        table, style = self._legend.table(coding_of(self._sample.open()).nodata)

        def band(values: NDArray[Any]) -> Opened:
            return derived_labels([self.numbers], lambda numbers: values[numbers.astype(np.uint8)])

        self._write(Path(path), list(map(band, table)), style)

    def write_probabilities(self, path: str | os.PathLike[str]) -> None:
        """Save one float32 band for each class, with NaN where `numbers` has none."""
        if self._chances is None:
            raise ValueError("this map was predicted without them. Pass probabilities=True.")

        def band(chances: NDArray[Any]) -> Opened:
            sources = as_opened(self._sample.item.path, chances[None]), self.numbers
            return derived_labels(
                sources, lambda x, k: np.where(k == LEFT_OUT, np.float32("nan"), x)
            )

        style = Style(np.dtype(np.float32), np.nan, None, self.classes)
        self._write(Path(path), list(map(band, self._chances)), style)

    def _write(self, path: Path, bands: list[Opened], style: Style) -> None:
        require_place(path, *self._sample.item.files)
        require_writable(path, self._sample.open())
        write_map(path, bands, self._sample.open(), style, self.scratch)
