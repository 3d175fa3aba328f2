"""Opens a raster, a volume or shapes as labels on its image's grid, and counts its classes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...images.base import Image
from ...images.opened import Opened, coding_of, derived_labels, windows
from ...images.regions.gaps import gaps_of
from ...images.regions.shape_files import has_shapes
from ...images.regions.shapes import BACKGROUND, NO_PROPERTY, shapes_as_labels
from ...images.values.labels import as_classes
from ...images.warp import on_grid_of
from ...stream.plan.mask import Mask
from ...stream.plan.regions import Region
from .cells import normal_form
from .statistics import ItemInfo, open_label_image
from .volumes import open_scan_labels, segments_of

#: The most distinct values that one label file may have.
MOST_VALUES = 1024
#: By the number of axes, the cells along each axis of the grid in which classes are counted.
CELLS = {2: 32, 3: 12}
#: About this many pixels of an image are kept as places for random crops.
PLACES = 4096


def class_key(name: str) -> str:
    """Return a key that all spellings of a class share. The background's key is "0"."""
    return "0" if (key := normal_form(name)) == BACKGROUND else key


class LabelValues(NamedTuple):
    """A label file as one band of values (codes), with NaN where a pixel has no label."""

    opened: Opened
    #: The class name of each code, if the classes have names.
    names: Mapping[int, str] = {}
    #: Whether a code is a colour, as 0xRRGGBB.
    is_rgb: bool = False
    nodata: float | None = None
    palette: NDArray[np.uint8] | None = None

    @property
    def is_drawn(self) -> bool:
        """Whether the labels are shapes or segments, whose classes have names."""
        return bool(self.names)

    def colour(self, code: float) -> list[int] | None:
        return None if self.palette is None else self.palette[:3, int(code)].tolist()

    def name(self, code: float) -> str:
        if self.names:
            return self.names.get(int(code), f"{code:.10g}")
        return f"#{int(code):06x}" if self.is_rgb else f"{code + 0.0:.10g}"


def open_label_values(
    path: Path, image: Opened, class_property: str | None, ignored: Sequence[str]
) -> LabelValues:
    """Open an image's labels. If background is `ignored`, pixels outside all shapes have none."""
    if not isinstance(image, Image):
        volume = open_scan_labels(path, image)
        if volume.shape[0] > 1:
            raise ValueError(
                f"{path} has {volume.shape[0]} channels. Save one class number per voxel, as 3D "
                "Slicer does for segments that do not overlap."
            )
        # Slicer numbers segments as they are made, so only their names agree between files.
        names = segments_of(volume) if class_property != NO_PROPERTY else {}
        return LabelValues(volume, names and {0: BACKGROUND, **names})
    if has_shapes(path):
        drawn, names = shapes_as_labels(path, image, class_property, "0" in map(class_key, ignored))
        blank = coding_of(drawn).nodata
        codes = derived_labels([drawn], lambda x: np.where(x == blank, np.nan, x.astype("float32")))
        return LabelValues(codes, names)
    labels = as_classes(open_label_image(path, image))
    coding, is_rgb = coding_of(labels), labels.shape[0] == 3 and labels.dtype == np.uint8
    if labels.shape[0] > 1 and not is_rgb:
        raise ValueError(
            f"{path} has {labels.shape[0]} bands of {labels.dtype}. Save labels as one band of "
            "class numbers, or as 8-bit RGB with one colour for each class."
        )
    scale = 0x10101 if is_rgb else 1
    nodata = None if coding.nodata is None else float(np.float32(coding.nodata * scale))

    def as_codes(pixels: NDArray[Any], gaps: NDArray[Any] | None = None) -> NDArray[np.float32]:
        codes = pixels.astype(np.float32)
        if is_rgb:
            codes = codes[:1] * 0x10000 + codes[1:2] * 0x100 + codes[2:]
        elif pixels.dtype.kind in "iu" and ((np.abs(codes) >= 2**24) & (codes != nodata)).any():
            raise ValueError(f"{path} has labels beyond {2**24:,}. Number its classes from 0.")
        return codes if gaps is None else np.where(gaps & (codes != nodata), np.nan, codes)

    codes = derived_labels([labels, *filter(None, [gaps_of(labels)])], as_codes)
    assert isinstance(codes, Image)
    return LabelValues(on_grid_of(codes, image), {}, is_rgb, nodata, coding.palette)


class ValueCount(NamedTuple):
    """How often, and where, one value occurs in one label file."""

    name: str
    #: The number of the value's pixels in each cell of a coarse grid over the image.
    cells: NDArray[np.int64]
    #: The number of the value's pixels that equal their neighbours below and to the right.
    solid: int
    is_nodata: bool
    colour: Sequence[int] | None
    #: The coordinates of a uniform sample of the value's pixels, one pixel in each row.
    places: NDArray[np.int32]
    #: Whether the value is the class of GeoJSON shapes.
    is_drawn: bool
    #: The mean and variance of the numbers at these pixels, in a map that has no classes.
    moments: tuple[float, float] | None = None

    @property
    def is_solid(self) -> bool:
        """Whether the value fills areas, and not just lines and specks."""
        return bool(4 * self.solid >= self.cells.sum())


def count_classes(codes: LabelValues, info: ItemInfo) -> list[ValueCount]:
    """Count each label value, over the pixels that the mask keeps and that are not missing."""
    size = info.shape[1:]
    grid = [min(n, CELLS[len(size)]) for n in size]
    cells, solid = dict[float, Any](), dict[float, int]()
    drawn, rng = defaultdict[float, list[Any]](list), np.random.default_rng(0)
    mask = info.mask and Mask(info.mask.array())
    valid = info.valid and info.valid.open(codes.opened.path)
    for corner, extent in windows(size):
        kept = mask.kept(size, Region.at(corner, extent)) if mask else True
        if kept is False:
            continue
        values = codes.opened.read(*corner, *extent)[0]
        kept = kept & np.isfinite(values) & (valid.read(*corner, *extent)[0] > 0 if valid else True)
        distinct = np.unique(counted := values[kept])
        if len(cells.keys() | distinct[: MOST_VALUES + 1].tolist()) > MOST_VALUES:
            raise ValueError(
                f"{codes.opened.path} has more than {MOST_VALUES} different values, as a picture "
                "has, or a mask that resizing or JPEG has blurred. Save one value for each class."
            )
        spans = zip(corner, extent, grid, size, strict=True)
        axes = (np.arange(a, a + n) * g // s for a, n, g, s in spans)
        places = np.ravel_multi_index(np.ix_(*axes), grid)
        numbers, count = np.searchsorted(distinct, counted), math.prod(grid)
        found = np.bincount(numbers * count + places[kept], minlength=len(distinct) * count)
        solids = np.bincount(numbers[_is_solid(values)[kept]], minlength=len(distinct))
        grids = found.reshape(-1, *grid)
        for code, in_cells, inner in zip(distinct.tolist(), grids, solids, strict=True):
            cells[code], solid[code] = (
                cells.get(code, 0) + in_cells,
                solid.get(code, 0) + int(inner),
            )
            spots = np.flatnonzero(kept & (values == code))
            wanted = math.ceil(PLACES * len(spots) / math.prod(size) / info.kept)
            chosen = rng.choice(spots, min(wanted, len(spots)))
            drawn[code] += list(np.transpose(np.unravel_index(chosen, extent)) + corner)
    return [
        ValueCount(
            *(codes.name(code), in_cells, solid[code], code == codes.nodata, codes.colour(code)),
            np.array(drawn[code], np.int32).reshape(-1, len(size)),
            codes.is_drawn,
        )
        for code, in_cells in sorted(cells.items())
    ]


def _is_solid(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark pixels that equal those below and to the right. Depth is ignored: slices are thick."""
    solid = np.zeros(values.shape, bool)
    inner = values[..., :-1, :-1]
    solid[..., :-1, :-1] = (inner == values[..., 1:, :-1]) & (inner == values[..., :-1, 1:])
    return solid
