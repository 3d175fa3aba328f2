"""Put an image on the grid of another: by their georeferences, or else by their proportions."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import Coding, Image, full_scale, rectangles
from .readers.array import ArrayImage
from .readers.geodata import (
    Georeference,
    georeference_of,
    has_control_points,
    is_geodata,
    refuse_control_points,
    reproject,
)
from .regions.gaps import gaps_of
from .regions.masks import placed, read_mask
from .transforms.resample import SOURCE_VALUES, Nearest, Resampled
from .transforms.views import Derived, Mapped, share_grid
from .values.labels import is_marked, require_same_orientation

#: Between two CRSs, points this many pixels apart are reprojected and the rest interpolated.
LATTICE = 32
#: Two grids cover the same area if their corners agree to this fraction of a pixel.
SAME_PLACE = 0.01
#: Maps the columns and rows of a grid to an array (2, rows, columns) of x and y in another image.
Locate = Callable[[NDArray[Any], NDArray[Any]], NDArray[np.float64]]


def _by_matrix(matrix: NDArray[Any]) -> Locate:
    def locate(columns: NDArray[Any], rows: NDArray[Any]) -> NDArray[np.float64]:
        return np.stack([a * columns + (b * rows + c)[:, None] for a, b, c in matrix[:2]])

    return locate


def _by_georeference(grid: Georeference, source: Georeference, image: Image) -> Locate:
    back = np.linalg.inv(source.matrix)
    if not grid.crs or not source.crs or grid.crs == source.crs:
        return _by_matrix(back @ grid.matrix)

    def locate(columns: NDArray[Any], rows: NDArray[Any]) -> NDArray[np.float64]:
        # The lattice is the whole image's, so that no pixel depends on the rectangle.
        cells = [np.floor(own / LATTICE) for own in (columns, rows)]
        knots = [np.union1d(own, own + 1) for own in cells]
        places = _by_matrix(grid.matrix)(*(own * LATTICE for own in knots))
        moved = reproject(places.reshape(2, -1).T, grid.crs, source.crs, image.path)
        x, y = np.nan_to_num(moved.T, nan=1e30, posinf=1e30).reshape(places.shape)
        found = np.stack([a * x + b * y + c for a, b, c in back[:2]])
        for axis, own, cell, knot in zip((2, 1), (columns, rows), cells, knots, strict=True):
            share = (own / LATTICE - cell).reshape(-1, *[1] * (2 - axis))
            first = np.searchsorted(knot, cell)
            found = found.take(first, axis) * (1 - share) + found.take(first + 1, axis) * share
        return found

    return locate


class Warped(Derived):
    """An image on another's grid, by the nearest pixel. Where it has none, it reads `outside`."""

    def __init__(self, source: Image, grid: Image, locate: Locate, outside: float) -> None:
        super().__init__(source, (source.shape[0], *grid.shape[1:]), source.dtype)
        self._locate, self._outside = locate, outside
        share_grid(self, grid)
        blank = ArrayImage(source.path, np.broadcast_to(False, (1, *source.shape[1:])).view)
        self._find_gaps = lambda: Warped(gaps_of(source) or blank, grid, locate, True)

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        places = self._locate(left + 0.5 + np.arange(width), top + 0.5 + np.arange(height))
        inside = _is_within(places, self._source)
        result = np.full((self.shape[0], height, width), self._outside, self.dtype)
        if not inside.any():
            return result
        columns, rows = (own[inside].astype(np.int64) for own in places)
        y, x = rows.min(), columns.min()
        size = rows.max() + 1 - y, columns.max() + 1 - x
        if size[0] * size[1] > SOURCE_VALUES:  # the source is finer, or is rotated
            side = -(-max(height, width) // 2)
            for y, x, down, across in rectangles(height, width, side):
                part = self._read(top + y, left + x, down, across)
                result[:, y : y + down, x : x + across] = part
            return result
        result[:, inside] = self._source.read(y, x, *size)[:, rows - y, columns - x]
        return result


def _is_within(places: NDArray[Any], image: Image) -> NDArray[np.bool_]:
    (columns, rows), (_, height, width) = places, image.shape
    within: NDArray[np.bool_] = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    return within


def _locator(image: Any, grid: Any) -> Locate | None:
    """Return the map from the grid's pixels to the image's, if both are georeferenced."""
    if not (is_geodata(image) and is_geodata(grid)):
        return None
    ours, theirs = georeference_of(grid), georeference_of(image)
    if ours or theirs:
        refuse_control_points(image if ours else grid)
    elif has_control_points(image) and has_control_points(grid):
        gcps = (own._dataset.file.gcps[0] for own in (image, grid))
        points = [[(p.row, p.col, p.x, p.y) for p in own] for own in gcps]
        if points[0] != points[1]:
            refuse_control_points(image)
    return _by_georeference(ours, theirs, image) if ours and theirs else None


def _has_same_area(locate: Locate, image: Image, grid: Image) -> bool:
    shares = np.array([0, 0.5, 1])
    found = locate(shares * grid.shape[2], shares * grid.shape[1])
    wanted = np.meshgrid(shares * image.shape[2], shares * image.shape[1])
    return bool(np.abs(found - wanted).max() <= SAME_PLACE)


def has_other_grid(image: Any, grid: Any) -> bool:
    """Return whether two images are georeferenced and have different pixel grids."""
    if not (locate := _locator(image, grid)):
        return False
    return image.shape[1:] != grid.shape[1:] or not _has_same_area(locate, image, grid)


def has_other_area(image: Any, grid: Any) -> bool:
    """Return whether two images are georeferenced and differ in extent or orientation."""
    locate = _locator(image, grid)
    return locate is not None and not _has_same_area(locate, image, grid)


def is_concentric(image: Image, grid: Image) -> bool:
    """Return whether two georeferenced images share their centre, to a pixel of `image`."""
    locate = _locator(image, grid)
    assert locate
    centre = locate(*(np.array([n / 2]) for n in grid.shape[:0:-1])).ravel()
    return bool(np.abs(centre - np.divide(image.shape[:0:-1], 2)).max() <= 1)


def on_grid_of(
    image: Image,
    grid: Image,
    announce: bool = False,
    blend: bool = True,
    outside: float | None = None,
) -> Image:
    """Return `image` with one pixel for each of `grid`'s, or refuse if they do not overlap.

    Labels and warped images take the nearest pixel. What the image does not cover is a gap, and
    reads as `outside`, or the image's nodata, or else NaN, -1 or the dtype's maximum. `announce`
    warns of such gaps.
    """
    require_same_orientation(image, grid)
    size = grid.shape[1:]
    locate = _locator(image, grid) or _by_proportion(image, grid)
    if _has_same_area(locate, image, grid):
        scale = Resampled if blend and not image._is_labels else Nearest
        result = Mapped(image, np.asarray) if image.shape[1:] == size else scale(image, size)
        share_grid(result, grid)
        return result
    covered = _covered(locate, image, grid)
    if not covered.any() and not (
        (back := _locator(grid, image)) and _covered(back, grid, image).any()
    ):
        raise ValueError(
            f"{image.path} does not overlap {grid.path}: it covers {_extent(image)}, and that "
            f"{_extent(grid)}. Check that they belong together, and the CRS of each."
        )
    numbers = image._numbers
    fills = [_fill_value(own) if outside is None else outside for own in (image, numbers or image)]
    if announce and not covered.all():
        warnings.warn(
            f"{image.path} covers about {covered.mean():.0%} of {grid.path}. The rest reads as "
            f"{fills[0]:g}.",
            stacklevel=3,
        )
    warped = Warped(image, grid, locate, fills[0])
    if numbers:
        warped._numbers = Warped(numbers, grid, locate, fills[1])
    return warped


def _fill_value(image: Image) -> float:
    if image._coding.nodata is not None and not (image._coding.calibration and image._numbers):
        return image._coding.nodata
    return {"f": np.nan, "i": -1, "b": 0}.get(image.dtype.kind, full_scale(image.dtype))


def _covered(locate: Locate, image: Image, grid: Image) -> NDArray[np.bool_]:
    """Return whether the image covers each of 100 x 100 points spread over the grid."""
    columns, rows = (np.linspace(0.5, n - 0.5, 100) for n in grid.shape[:0:-1])
    return _is_within(locate(columns, rows), image)


def _extent(image: Image) -> str:
    place = georeference_of(image)
    assert place
    x, y = _by_matrix(place.matrix)(*(np.array([0, n]) for n in image.shape[:0:-1]))
    system = place.crs.to_string()[:40] if place.crs else "no stated CRS"
    return f"x {x.min():.8g} to {x.max():.8g} and y {y.min():.8g} to {y.max():.8g} in {system}"


def _by_proportion(image: Image, grid: Image) -> Locate:
    """Stretch the image over the whole grid, or over a slide's scanned part if that fits better."""
    own = np.array(image.shape[:0:-1])
    areas = [((0, 1), (0, 1)), *([grid._bounds] if grid._bounds and not image._bounds else [])]
    options = []
    for area in areas:
        start, stop = np.transpose(area[::-1]) * grid.shape[:0:-1]
        scales = own / (stop - start)
        # How far the two are out of proportion, in pixels of the coarser one.
        misfit = abs(scales[0] - scales[1]) * min(stop - start) / max(scales.max(), 1)
        (x, y), (left, top) = scales, start
        options.append((misfit, [[x, 0, -left * x], [0, y, -top * y]]))
    misfit, matrix = min(options)
    if misfit > 2:
        ours, theirs = (" x ".join(map(str, one.shape[1:])) for one in (image, grid))
        raise ValueError(
            f"{image.path} is {ours}, which is not in proportion to the {theirs} of {grid.path}. "
            "Save it over the same area, or give both their place on earth."
        )
    return _by_matrix(np.array(matrix))


def mask_over(mask: Image, image: Any) -> NDArray[np.bool_]:
    """Read an opened mask at low resolution, and return it checked and aligned with the image."""
    name = f"the mask {mask.path}"
    if not has_other_area(mask, image):
        return placed(read_mask(mask), mask, image, name)
    marked = Mapped(mask._numbers or mask, lambda pixels: is_marked(mask._coding, pixels)[None])
    marked._coding = Coding(nodata=0)
    return placed(read_mask(on_grid_of(marked, image)), image, image, name)
