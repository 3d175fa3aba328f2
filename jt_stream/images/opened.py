"""Functions that take either an opened image or an opened volume."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .base import Coding, Image
from .readers.array import ArrayImage
from .transforms import views
from .transforms.resample import Nearest
from .volumes import views as volume_views
from .volumes.arrays import ArrayVolume
from .volumes.base import Array, Volume

Opened = Image | Volume
#: A corner and a size, each with one number for each axis.
Extent = tuple[tuple[int, ...], tuple[int, ...]]
#: The side of the windows in which a whole map is visited, by its number of spatial axes.
PIECE_SIDES = {2: 1024, 3: 128}


def is_labels(opened: Opened) -> bool:
    return opened._is_labels


def cache_bytes(opened: Opened) -> int:
    """Return the most memory that the reader's cache of decoded pixels can take."""
    return opened._cache_bytes


def read_middle(opened: Opened, side: int) -> Array:
    """Read the centre of an image or volume, at most `side` long on each axis."""
    size = [min(n, side) for n in opened.shape[1:]]
    return opened.read(
        *((n - own) // 2 for n, own in zip(opened.shape[1:], size, strict=True)), *size
    )


def coding_of(opened: Opened) -> Coding:
    return opened._coding if isinstance(opened, Image) else Coding()


def windows(size: Sequence[int], side: int | None = None) -> Iterator[Extent]:
    """Yield windows that cover an image or volume of this size, in raster order."""
    side = PIECE_SIDES[len(size)] if side is None else side
    for corner in itertools.product(*(range(0, n, side) for n in size)):
        yield corner, tuple(min(side, n - at) for n, at in zip(size, corner, strict=True))


def slices_of(window: Extent) -> tuple[slice, ...]:
    return tuple(slice(start, start + n) for start, n in zip(*window, strict=True))


def cropped(opened: Opened, window: Extent) -> Opened:
    if isinstance(opened, Volume):
        return volume_views.Cropped(opened, *window)
    return views.Cropped(opened, *window)


def nearest(opened: Opened, size: Sequence[int]) -> Opened:
    """Resize an image or volume by the nearest pixel, so that no values are blended."""
    if opened.shape[1:] == tuple(size):
        return opened
    if isinstance(opened, Volume):
        return volume_views.Resampled(opened, size, nearest=True)
    return Nearest(opened, (size[0], size[1]))


def derived_labels(sources: Sequence[Opened], function: Callable[..., Any]) -> Opened:
    """Return labels that a pointwise function computes from images or volumes of one size."""
    result: Opened
    first, *others = sources
    if isinstance(first, Volume):
        result = volume_views.Mapped(first, function, *others)
        result._makes_labels = True
    else:
        result = views.Mapped(first, function, *others)
        result._numbers, result._coding = None, Coding(unsettled_turn=first._coding.unsettled_turn)
    result._is_labels = True
    return result


def computed(
    path: Path, shape: Sequence[int], dtype: Any, function: Callable[[list[range]], Array]
) -> Opened:
    """Return an image or volume whose pixels come from a function of a range along each axis.

    It counts as labels unless it holds floats.
    """
    array: Any = _Computed(tuple(shape), np.dtype(dtype), function)
    opened: Opened
    if len(shape) == 4:
        opened = ArrayVolume(path, lambda: array, "CZYX", None)
    else:
        opened = ArrayImage(path, lambda: array)
    opened._is_labels = array.dtype.kind != "f"
    return opened


class _Computed:
    """As much of an array as a reader needs, which slices it along each axis."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], function: Any) -> None:
        self.shape, self.dtype, self._function = shape, dtype, function

    def __getitem__(self, box: Sequence[slice]) -> Any:
        return self._function([range(n)[s] for s, n in zip(box[1:], self.shape[1:], strict=True)])


def files_of(opened: Any) -> list[Path]:
    """Return the files that an opened image or volume is read from."""
    return [own.path for own in _stored_parts(opened)]


def calibrations_of(opened: Any) -> list[Any]:
    """Return the calibration of each file of an image. It may come from a file beside it."""
    return [coding_of(own).calibration for own in _stored_parts(opened)]


def _stored_parts(opened: Any) -> Sequence[Any]:
    while hasattr(opened, "_source"):
        if isinstance(opened, volume_views.Stacked):
            return [own for part in opened._parts for own in _stored_parts(part)]
        opened = opened._source
    return getattr(opened, "_files", [opened])
