"""What every opened image offers."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

MAX_CHANNELS, MAX_SIDE, MAX_PIXELS = 1024, 2**24, 2**40
STREAMED_DTYPES = ("uint8", "uint16", "int16", "float16", "float32", "float64")
#: Pixels of more micrometres than this are a program's default for print, such as 72 or 600 dpi.
COARSEST_STATED = 40
PRINT_UNITS = 1e3, 1e4, 25_400
#: As `nodata`, this says that no pixel is missing.
NO_NODATA = "none"
#: For each band, or one for all: a polynomial's coefficients, from the constant.
Calibration = tuple[tuple[float, ...], ...]


def beyond_limits(channels: int, height: int, width: int) -> str | None:
    sides = 0 < min(height, width) <= max(height, width) <= MAX_SIDE
    if 0 < channels <= MAX_CHANNELS and sides and height * width <= MAX_PIXELS:
        return None
    return (
        f"has {channels} channels of {height} x {width} pixels. The limits are {MAX_CHANNELS} "
        f"channels, {MAX_SIDE:,} pixels a side and {MAX_PIXELS:,} in all."
    )


class Choices(NamedTuple):
    """The arguments of `open_image`, and flags of the commands, that settle how a file is read."""

    alpha: bool | None = None
    channel_axis: int | None = None
    orient: bool | None = None
    nodata: float | str | None = None
    #: Whether to pass over a calibration, and the signs of missing pixels beyond the usual ones.
    raw: bool = False
    #: Whether a TIFF's samples of a few bits fill their dtype. None does that for pictures alone.
    stretch: bool | None = None
    #: Whether to take the likeliest reading of a file that leaves doubt.
    guess: bool = False
    #: Micrometres per pixel, for a file that states none.
    assumed_mpp: float | None = None

    def doubt(self, message: str) -> None:
        """Refuses a file that can be read in several ways, unless a guess was asked for."""
        if not self.guess:
            raise ValueError(message)


@dataclass(frozen=True, eq=False)
class Coding:
    """How a file's stored numbers stand for colours."""

    #: Red, green, blue and perhaps opacity, in rows, for each index.
    palette: NDArray[np.uint8] | None = None
    #: Of a sample that does not fill its dtype.
    bits: int | None = None
    #: Whether the picture spreads such samples over their dtype.
    stretched: bool = True
    #: From the stored numbers to what they measure.
    calibration: Calibration | None = None
    #: Whether 0 is white.
    inverted: bool = False
    #: Whether the last band is opacity, and whether the others are multiplied by it.
    alpha: bool = False
    premultiplied: bool = False
    #: The numbers of the one colour that is transparent.
    transparent: tuple[int, ...] | None = None
    nodata: float | None = None
    #: Whether compression has changed the numbers.
    lossy: bool = False
    #: Whether the picture has an alpha band as a band like any other.
    keeps_alpha: bool = False
    #: Why the numbers make no picture, if they do not.
    problem: str | None = None
    #: How the file was opened.
    choices: Choices = Choices()  # noqa: RUF009
    #: What viewers do to it, where nobody has said whether to do the same.
    unsettled_turn: str | None = None


class Image(ABC):
    """An image file from which rectangles can be read."""

    #: Micrometres from row to row and from column to column.
    _spacing: tuple[float, float] | None = None
    #: The levels of its pyramid above it.
    _coarser: Sequence[Image] = ()
    #: What it may come to hold of decoded pixels.
    _cache_bytes = 0
    #: The stored numbers under its pixels, unless those are the numbers, and what they stand for.
    _numbers: Image | None = None
    _coding = Coding()
    _is_labels = False
    #: The part of a slide that was scanned: where it starts and stops, as shares of each side.
    _bounds: tuple[tuple[float, float], ...] | None = None
    #: From (column, row, 1) of its pixels' corners to those of its file at full resolution.
    _to_file: NDArray[np.float64] = np.eye(3)
    #: The column and row of the file from which QuPath counts.
    _origin = (0, 0)
    #: The `geodata.Dataset` of a file that may have a place on earth or a mask.
    _dataset: Any = None
    #: Gives its gaps, if they follow neither from its own numbers nor from one source's gaps.
    _find_gaps: Callable[[], Image | None] | None = None

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        channels, height, width = map(int, shape)
        if problem := beyond_limits(channels, height, width):
            raise ValueError(f"{path} {problem}")
        self.path, self.shape, self.dtype = path, (channels, height, width), dtype

    @property
    def mpp(self) -> float | None:
        """Micrometres per pixel, or None if the file does not say."""
        return None if self._spacing is None else sum(self._spacing) / 2

    def _place_in(self, finest: Image, spacing: tuple[float, float] | None) -> None:
        """As a level of a pyramid whose `finest` has this spacing."""
        self._to_file = np.diag([*np.divide(finest.shape, self.shape)[:0:-1], 1])
        if spacing:
            down, across = (spacing[a] * finest.shape[a + 1] / self.shape[a + 1] for a in (0, 1))
            self._spacing = down, across

    def read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        """The rectangle as a new CHW array in the file's own dtype."""
        top, left, height, width = map(operator.index, (top, left, height, width))
        channels, rows, columns = self.shape
        if not (0 <= top <= top + height <= rows and 0 <= left <= left + width <= columns):
            raise ValueError(
                f"read(top={top}, left={left}, height={height}, width={width}) does not lie within "
                f"{self.path}, which has {rows} rows and {columns} columns"
            )
        if height == 0 or width == 0:
            return np.empty((channels, height, width), self.dtype)
        return self._read(top, left, height, width)

    @abstractmethod
    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]: ...

    def __repr__(self) -> str:
        return f"<image {self.path}, shape {self.shape}, {self.dtype}>"


class Raster(NamedTuple):
    """What a reader finds in a file."""

    #: The stored numbers, from the finest level.
    levels: Sequence[Image]
    coding: Coding = Coding()
    spacing: tuple[float, float] | None = None
    #: As TIFF and EXIF number it.
    orientation: int = 1
    #: As `Image._dataset`.
    dataset: Any = None


def channels_first(picture: PIL.Image.Image) -> NDArray[Any]:
    bands = picture.split() if len(picture.getbands()) > 1 else [picture]
    return np.stack([np.asarray(band) for band in bands])


def rectangles(height: int, width: int, side: int) -> Iterator[tuple[int, int, int, int]]:
    """Arguments for `read` that cover an area, in raster order."""
    for top in range(0, height, side):
        for left in range(0, width, side):
            yield top, left, min(side, height - top), min(side, width - left)


def full_scale(dtype: np.dtype[Any]) -> float:
    """The value of white."""
    return np.iinfo(dtype).max if dtype.kind in "iu" else 1


def possible_nodata(value: float | None, dtype: np.dtype[Any]) -> float | None:
    """None if no pixel can have it. A float's extremes are often written a little too large."""
    if value is None:
        return None
    if dtype.kind == "f":
        most = float(np.finfo(dtype).max)
        return min(max(value, -most), most) if np.isfinite(value) else value
    least = np.iinfo(dtype).min if dtype.kind == "i" else 0
    return int(value) if value % 1 == 0 and least <= value <= full_scale(dtype) else None


def rounded(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind == "f":
        return values.astype(dtype)
    least = np.iinfo(dtype).min if dtype.kind == "i" else 0
    return np.rint(values).clip(least, full_scale(dtype)).astype(dtype)


def spacing_from_density(density: Sequence[float], unit: float) -> tuple[float, float] | None:
    """From pixels per `unit` micrometres, across and down."""
    least = unit / COARSEST_STATED if unit in PRINT_UNITS else 0
    if not unit or not all(float(count) > least for count in density):
        return None
    return unit / float(density[1]), unit / float(density[0])


def damaged(path: Path, error: Exception | str) -> ValueError:
    return ValueError(f"{path} is damaged or incomplete ({error}). Copy it again from its source.")
