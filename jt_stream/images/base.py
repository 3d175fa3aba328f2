"""`Image`, the base class of every opened image, and the records that describe a file."""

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
#: A stated pixel size above this many micrometres is only a default for print, such as 600 dpi.
COARSEST_STATED = 40
PRINT_UNITS = 1e3, 1e4, 25_400
#: As `nodata`, this says that no pixel is missing.
NO_NODATA = "none"
TO_TILED_TIFF = "Convert it to a tiled TIFF, for example with `vips tiffsave IN OUT.tif --tile`."
#: Polynomial coefficients, constant term first: one set for each band, or one for all.
Calibration = tuple[tuple[float, ...], ...]


def beyond_limits(channels: int, height: int, width: int) -> str | None:
    """Return the end of a sentence that says why a shape is not allowed, or None if it is."""
    sides = 0 < min(height, width) <= max(height, width) <= MAX_SIDE
    if 0 < channels <= MAX_CHANNELS and sides and height * width <= MAX_PIXELS:
        return None
    return (
        f"has {channels} channels of {height} x {width} pixels. The limits are {MAX_CHANNELS} "
        f"channels, {MAX_SIDE:,} pixels a side and {MAX_PIXELS:,} in all."
    )


class Choices(NamedTuple):
    """The arguments of `open_image`, and the commands' flags, that say how to read a file."""

    alpha: bool | None = None
    channel_axis: int | None = None
    orient: bool | None = None
    nodata: float | str | None = None
    #: Whether to ignore a calibration, and the less usual ways of marking missing pixels.
    raw: bool = False
    #: Whether low-bit TIFF samples are scaled to fill their dtype. None scales only pictures.
    stretch: bool | None = None
    #: Whether to take the likeliest reading of an ambiguous file.
    guess: bool = False
    #: Micrometres per pixel, for a file that states none.
    assumed_mpp: float | None = None

    def doubt(self, message: str) -> None:
        """Refuse an ambiguous file with this message, unless guessing was asked for."""
        if not self.guess:
            raise ValueError(message)


@dataclass(frozen=True, eq=False)
class Coding:
    """How a file's stored numbers turn into colours or measurements."""

    #: Rows of red, green, blue and perhaps opacity, with a column for each palette index.
    palette: NDArray[np.uint8] | None = None
    #: The bits per sample, if they are fewer than the dtype has.
    bits: int | None = None
    #: Whether such samples are scaled to fill their dtype.
    stretched: bool = True
    #: The polynomials from the stored numbers to what they measure.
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
    #: Whether an alpha band is kept as data, instead of laying the picture on white.
    keeps_alpha: bool = False
    #: Why the file can be opened only as labels, if that is so.
    problem: str | None = None
    #: How the file was opened.
    choices: Choices = Choices()  # noqa: RUF009
    #: How viewers turn the image, if the user has not said whether to `orient` it.
    unsettled_turn: str | None = None


class Image(ABC):
    """An image file from which rectangles can be read."""

    #: Micrometres from row to row and from column to column.
    _spacing: tuple[float, float] | None = None
    #: The coarser levels of the image's pyramid.
    _coarser: Sequence[Image] = ()
    #: The most memory that its cache of decoded pixels can take.
    _cache_bytes = 0
    #: The file's stored numbers on this image's grid, or None if the pixels are those numbers.
    _numbers: Image | None = None
    _coding = Coding()
    _is_labels = False
    #: The scanned part of a slide: its start and stop along each axis, as fractions.
    _bounds: tuple[tuple[float, float], ...] | None = None
    #: The matrix from (column, row, 1) of pixel corners to the same in the full-resolution file.
    _to_file: NDArray[np.float64] = np.eye(3)
    #: The column and row of the file from which QuPath counts.
    _origin = (0, 0)
    #: The `geodata.Dataset` of a file that may be georeferenced or have a mask.
    _dataset: Any = None
    #: Replaces the usual search for missing pixels in `gaps.gaps_of`.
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
        """Set this pyramid level's scale from the `finest` level and that level's spacing."""
        self._to_file = np.diag([*np.divide(finest.shape, self.shape)[:0:-1], 1])
        if spacing:
            down, across = (spacing[a] * finest.shape[a + 1] / self.shape[a + 1] for a in (0, 1))
            self._spacing = down, across

    def read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        """Return a rectangle as a new CHW array of the image's dtype."""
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

    #: The stored numbers of each pyramid level, finest first.
    levels: Sequence[Image]
    coding: Coding = Coding()
    spacing: tuple[float, float] | None = None
    #: The orientation, as TIFF and EXIF number it.
    orientation: int = 1
    #: The value for `Image._dataset`.
    dataset: Any = None


def channels_first(picture: PIL.Image.Image) -> NDArray[Any]:
    bands = picture.split() if len(picture.getbands()) > 1 else [picture]
    return np.stack([np.asarray(band) for band in bands])


def rectangles(height: int, width: int, side: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield the (top, left, height, width) of squares that cover an area, in raster order."""
    for top in range(0, height, side):
        for left in range(0, width, side):
            yield top, left, min(side, height - top), min(side, width - left)


def full_scale(dtype: np.dtype[Any]) -> float:
    """Return the value of white: an integer dtype's maximum, or else 1."""
    return np.iinfo(dtype).max if dtype.kind in "iu" else 1


def possible_nodata(value: float | None, dtype: np.dtype[Any]) -> float | None:
    """Return nodata as a value of `dtype`, or None if no pixel can have it."""
    if value is None:
        return None
    if dtype.kind == "f":
        most = float(np.finfo(dtype).max)  # files often state the extremes a little too large
        return min(max(value, -most), most) if np.isfinite(value) else value
    least = np.iinfo(dtype).min if dtype.kind == "i" else 0
    return int(value) if value % 1 == 0 and least <= value <= full_scale(dtype) else None


def rounded(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind == "f":
        return values.astype(dtype)
    least = np.iinfo(dtype).min if dtype.kind == "i" else 0
    return np.rint(values).clip(least, full_scale(dtype)).astype(dtype)


def spacing_from_density(density: Sequence[float], unit: float) -> tuple[float, float] | None:
    """Convert pixels per `unit` micrometres (across, down) to micrometres (down, across)."""
    least = unit / COARSEST_STATED if unit in PRINT_UNITS else 0
    if not unit or not all(float(count) > least for count in density):
        return None
    return unit / float(density[1]), unit / float(density[0])


def damaged(path: Path, error: Exception | str) -> ValueError:
    return ValueError(f"{path} is damaged or incomplete ({error}). Copy it again from its source.")
