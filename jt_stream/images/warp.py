"""An image on the grid of another: by their places on earth, or else by their proportions."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import Coding, Image, full_scale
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
from .transforms.views import Mapped, share_grid
from .values.labels import is_marked, require_same_orientation

#: Between two systems of coordinates, every this many pixels are moved and the rest interpolated.
LATTICE = 32
#: Grids whose corners lie within this share of a pixel cover one area.
SAME_PLACE = 0.01
#: Takes columns and rows of one image, and gives the (column, row) in another of each pair.
Locate = Callable[[NDArray[Any], NDArray[Any]], NDArray[np.float64]]


def _by_matrix(matrix: NDArray[Any]) -> Locate:
    def locate(columns: NDArray[Any], rows: NDArray[Any]) -> NDArray[np.float64]:
        return np.stack([a * columns + (b * rows + c)[:, None] for a, b, c in matrix[:2]])

    return locate


def _between(grid: Georeference, source: Georeference, image: Image) -> Locate:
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


class Warped(Image):
    """Each pixel is the source's that lies under its centre, or `outside` where none does."""

    def __init__(self, source: Image, grid: Image, locate: Locate, outside: float) -> None:
        super().__init__(source.path, (source.shape[0], *grid.shape[1:]), source.dtype)
        self._source, self._locate, self._outside = source, locate, outside
        self._coding, self._is_labels = source._coding, source._is_labels
        self._cache_bytes = source._cache_bytes
        share_grid(self, grid)

        def find_gaps() -> Image:
            own = gaps_of(source) or _Blank(source)
            return Warped(own, grid, locate, True)

        self._find_gaps = find_gaps

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        places = self._locate(
            np.arange(left, left + width) + 0.5, np.arange(top, top + height) + 0.5
        )
        inside = _is_within(places, self._source)
        result = np.full((self.shape[0], height, width), self._outside, self.dtype)
        if not inside.any():
            return result
        columns, rows = (own[inside].astype(np.int64) for own in places)
        y, x = rows.min(), columns.min()
        size = rows.max() + 1 - y, columns.max() + 1 - x
        if size[0] * size[1] > SOURCE_VALUES:  # the source is finer, or lies aslant
            if height > width:
                parts = (
                    (top, left, half := height // 2, width),
                    (top + half, left, height - half, width),
                )
            else:
                parts = (
                    (top, left, height, half := width // 2),
                    (top, left + half, height, width - half),
                )
            return np.concatenate([self._read(*part) for part in parts], 2 - (height > width))
        result[:, inside] = self._source.read(y, x, *size)[:, rows - y, columns - x]
        return result


class _Blank(Image):
    def __init__(self, like: Image) -> None:
        super().__init__(like.path, (1, *like.shape[1:]), np.dtype(bool))

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        return np.zeros((1, height, width), bool)


def _is_within(places: NDArray[Any], image: Image) -> NDArray[np.bool_]:
    (columns, rows), (_, height, width) = places, image.shape
    within: NDArray[np.bool_] = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    return within


def _locator(image: Image, grid: Image) -> Locate | None:
    ours, theirs = georeference_of(grid), georeference_of(image)
    if ours or theirs:
        refuse_control_points(image if ours else grid)
    elif has_control_points(image) and has_control_points(grid):
        points = [
            [(p.row, p.col, p.x, p.y) for p in own._dataset.file.gcps[0]] for own in (image, grid)
        ]
        if points[0] != points[1]:
            refuse_control_points(image)
    return _between(ours, theirs, image) if ours and theirs else None


def _has_same_area(locate: Locate, image: Image, grid: Image) -> bool:
    shares = np.array([0, 0.5, 1])
    found = locate(shares * grid.shape[2], shares * grid.shape[1])
    wanted = np.meshgrid(shares * image.shape[2], shares * image.shape[1])
    return bool(np.abs(found - wanted).max() <= SAME_PLACE)


def _placed_locator(image: Any, grid: Any) -> Locate | None:
    """None unless both are opened images with a place on earth."""
    return _locator(image, grid) if is_geodata(image) and is_geodata(grid) else None


def has_other_grid(image: Any, grid: Any) -> bool:
    """Whether both have a place on earth, and their pixels are not the same ones."""
    if not (locate := _placed_locator(image, grid)):
        return False
    return image.shape[1:] != grid.shape[1:] or not _has_same_area(locate, image, grid)


def has_other_area(image: Any, grid: Any) -> bool:
    """Whether both have a place on earth, and do not cover one area the same way round."""
    locate = _placed_locator(image, grid)
    return locate is not None and not _has_same_area(locate, image, grid)


def is_concentric(image: Image, grid: Image) -> bool:
    """Whether two that have a place on earth share their centre, to a pixel of the first."""
    locate = _placed_locator(image, grid)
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
    """The image with one pixel for each of the `grid`'s. Refuses one that does not overlap it.

    Labels, and all that is warped, take the nearest pixel. What the image does not cover is a gap,
    and reads as `outside`, its nodata, or else as NaN, -1 or its greatest value. `announce` warns
    of that.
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
    fills = [
        _outside(own) if outside is None else outside for own in (image, image._numbers or image)
    ]
    if announce and not covered.all():
        warnings.warn(
            f"{image.path} covers about {covered.mean():.0%} of {grid.path}. The rest reads as "
            f"{fills[0]:g}.",
            stacklevel=3,
        )
    warped = Warped(image, grid, locate, fills[0])
    if numbers := image._numbers:
        warped._numbers = Warped(numbers, grid, locate, fills[1])
    return warped


def _outside(image: Image) -> float:
    if image._coding.nodata is not None and not (image._coding.calibration and image._numbers):
        return image._coding.nodata
    return {"f": np.nan, "i": -1, "b": 0}.get(image.dtype.kind, full_scale(image.dtype))


def _covered(locate: Locate, image: Image, grid: Image) -> NDArray[np.bool_]:
    """For points all over the grid, whether the image lies there."""
    columns, rows = (np.linspace(0.5, n - 0.5, 100) for n in grid.shape[:0:-1])
    return _is_within(locate(columns, rows), image)


def _extent(image: Image) -> str:
    place = georeference_of(image)
    assert place
    x, y = _by_matrix(place.matrix)(*(np.array([0, n]) for n in image.shape[:0:-1]))
    system = place.crs.to_string()[:40] if place.crs else "no stated CRS"
    return f"x {x.min():.8g} to {x.max():.8g} and y {y.min():.8g} to {y.max():.8g} in {system}"


def _by_proportion(image: Image, grid: Image) -> Locate:
    """Over the whole of the grid, or else over the scanned part of a slide."""
    own = np.array(image.shape[:0:-1])
    areas = [((0, 1), (0, 1)), *([grid._bounds] if grid._bounds and not image._bounds else [])]
    options = []
    for area in areas:
        start, stop = np.transpose(area[::-1]) * grid.shape[:0:-1]
        scales = own / (stop - start)
        # By how many of the coarser one's pixels they are out of proportion.
        misfit = abs(scales[0] - scales[1]) * min(stop - start) / max(scales.max(), 1)
        options.append(
            (misfit, [[scales[0], 0, -start[0] * scales[0]], [0, scales[1], -start[1] * scales[1]]])
        )
    misfit, matrix = min(options)
    if misfit > 2:
        ours, theirs = (" x ".join(map(str, one.shape[1:])) for one in (image, grid))
        raise ValueError(
            f"{image.path} is {ours}, which is not in proportion to the {theirs} of {grid.path}. "
            "Save it over the same area, or give both their place on earth."
        )
    return _by_matrix(np.array(matrix))


def mask_over(mask: Image, image: Any) -> NDArray[np.bool_]:
    """An opened mask at low resolution, checked, and over the whole of the image."""
    name = f"the mask {mask.path}"
    if not has_other_area(mask, image):
        return placed(read_mask(mask), mask, image, name)
    marked = Mapped(mask._numbers or mask, lambda pixels: is_marked(mask._coding, pixels)[None])
    marked._coding = Coding(nodata=0)
    return placed(read_mask(on_grid_of(marked, image)), image, image, name)
