"""Place the shapes of QuPath and GIS programs on an image, and rasterise them tile by tile."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from ..base import Coding, Image
from ..readers.geodata import Georeference, gdal, georeference_of, refuse_control_points, reproject
from ..transforms.resample import size_within
from ..transforms.views import share_grid
from ..values.labels import require_same_orientation
from .masks import MASK_SIDE
from .shape_files import read_features

#: The properties that may hold a shape's class. The first that any shape has counts.
CLASS_PROPERTIES: tuple[str, ...] = (
    "classification",
    "class",
    "label",
    "class_name",
    "classname",
    "category",
)
CLASS_PROPERTIES += ("classifica",)  # as a shapefile shortens the first
#: QuPath's classes for what is to be left out, and for the area that was looked at. No name that
#: ends in a star is a class.
IGNORED, REGION = "Ignore*", "Region*"
#: As `class_property`, this makes all shapes one class.
NO_PROPERTY = "none"
#: Edges are cut into pieces of this share of the shapes' extent before they are projected.
LONGEST_EDGE = 1 / 1024
QUPATH_KINDS = ("annotation", "detection", "cell", "tile", "tmaCore")
BACKGROUND, UNCLASSIFIED = "background", "unclassified"
#: A rectangle of this many pixels is tested point by point, and a larger one is halved first.
LEAF = 48 * 48


class Shape(NamedTuple):
    #: A shapely geometry, in the columns and rows of an image.
    geometry: Any
    name: str


def read_shapes(
    path: Path, image: Image, class_property: str | None = None, needs_classes: bool = False
) -> list[Shape]:
    """Read a file's polygons, in an image's pixels. QuPath's annotations hide its detections."""
    geometries, properties, system = read_features(path)
    kinds = [own.get("objecttype") or own.get("object_type") for own in properties]
    by_qupath = any(kind in QUPATH_KINDS for kind in kinds)
    has_annotations = "annotation" in kinds
    wanted = [kind == "annotation" or not has_annotations for kind in kinds]
    chosen = np.flatnonzero((shapely.get_dimensions(geometries) == 2) & np.array(wanted, bool))
    require_same_orientation(None, image)
    if any(wanted) and not len(chosen):
        image._coding.choices.doubt(
            f"{path} has only points and lines, which cover no pixel. Give them a width, as with "
            "a buffer, or draw areas."
        )
    if len(chosen) < sum(wanted):
        warnings.warn(
            f"the points and lines of {path} have no area, and are left out.", stacklevel=2
        )
    if not len(chosen):
        return []
    properties = [properties[index] for index in chosen]
    names = _names(path, properties, class_property)
    in_doubt = needs_classes and not (by_qupath or class_property) and set(names) == {UNCLASSIFIED}
    if in_doubt and (keys := _grouping_keys(properties)):
        image._coding.choices.doubt(
            f"the shapes of {path} may have their classes in {' or '.join(keys)}. Name that with "
            f"--class-property (class_property=), or pass {NO_PROPERTY} if all are one class."
        )
    placed = _on_image(path, geometries[chosen], system, by_qupath, image)
    return list(map(Shape, placed, names))


def _grouping_keys(properties: Sequence[dict[str, Any]]) -> list[str]:
    """Return the properties that look like classes: repeated values, or a few distinct words."""
    keys = []
    for key in sorted({key for own in properties for key in own}):
        values = [own.get(key) for own in properties]
        count, has_words = len(set(map(str, values))), any(isinstance(v, str) for v in values)
        if count > 1 and (2 * count <= len(values) or (has_words and count <= 8)):
            keys.append(key)
    return keys


def _names(path: Path, properties: Sequence[dict[str, Any]], chosen: str | None) -> list[str]:
    """Return each shape's class, from the `chosen` property or the first of the usual ones."""
    if chosen == NO_PROPERTY:
        return [UNCLASSIFIED] * len(properties)
    present = {key for own in properties for key, value in own.items() if value is not None}
    if chosen and chosen.casefold() not in present:
        raise ValueError(
            f"no shape of {path} has the property {chosen!r}. They have: "
            + ", ".join(sorted(present))
        )
    key = chosen.casefold() if chosen else next((k for k in CLASS_PROPERTIES if k in present), "")

    def name(value: Any) -> str:
        if isinstance(value, dict):  # QuPath's form, with a list of names for a derived class
            value = value.get("name") or ": ".join(map(str, value.get("names") or ()))
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        return ("" if value is None else " ".join(str(value).split())) or UNCLASSIFIED

    return [name(own.get(key)) for own in properties]


def _on_image(
    path: Path, geometries: Any, system: str | None, by_qupath: bool, image: Image
) -> Any:
    """Convert shapes to pixels, from map coordinates or from QuPath's, which start at the scan."""
    if not np.isfinite(bounds := shapely.total_bounds(geometries)).all():
        raise ValueError(f"{path} has coordinates that are not numbers. Export it again.")
    if not by_qupath:
        refuse_control_points(image)
    if place := None if by_qupath else georeference_of(image):
        in_degrees = (np.abs(bounds) <= (360, 90, 360, 90)).all()
        with gdal(path) as rasterio:
            old = rasterio.CRS.from_user_input(system or "OGC:CRS84")
        if system or in_degrees:
            geometries = _nearby(geometries, old, place, image)
            if (extent := np.ptp(shapely.total_bounds(geometries).reshape(2, 2), axis=0).max()) > 0:
                geometries = shapely.segmentize(geometries, extent * LONGEST_EDGE)
            geometries = shapely.transform(geometries, lambda p: reproject(p, old, place.crs, path))
        unstated = "degrees" if in_degrees else "the scene's CRS"
        matrix, reading = place.matrix, (system or unstated)[:60]
    elif not by_qupath and (system or max(bounds[2:] - bounds[:2]) < 2):
        raise ValueError(
            f"{path} has coordinates on earth, and {image.path} does not say where it lies. Save "
            "that as a GeoTIFF, or the shapes in its pixels."
        )
    else:
        matrix, reading = to_qupath(image), "pixels at full resolution"
    moved = _to_pixels(matrix, geometries)
    if image._bounds and not place:
        moved = _on_scanned_part(path, moved, _to_pixels(image._to_file, geometries), image)
    if not shapely.intersects(moved, shapely.box(0, 0, *image.shape[:0:-1])).any():
        raise ValueError(
            f"no shape of {path} overlaps {image.path}, with its coordinates read as {reading}: "
            f"x {bounds[0]:.8g} to {bounds[2]:.8g}, y {bounds[1]:.8g} to {bounds[3]:.8g}. Check "
            "that they belong together."
        )
    return moved


def _to_pixels(matrix: NDArray[Any], geometries: Any) -> Any:
    """Convert shapes to pixels, given the matrix from pixels to the shapes' coordinates."""
    back = np.linalg.inv(matrix)
    return _repaired(shapely.transform(geometries, lambda p: p @ back[:2, :2].T + back[:2, 2]))


def _on_scanned_part(path: Path, cropped: Any, uncropped: Any, image: Any) -> Any:
    """Choose the shapes that lie on the scan. With --no-crop, QuPath counts from the canvas."""
    (top, bottom), (left, right) = np.multiply(image._bounds, np.reshape(image.shape[1:], (2, 1)))
    scan, total = shapely.box(left, top, right, bottom), shapely.area(cropped).sum() or 1
    usual, other = (
        1 - shapely.area(shapely.intersection(own, scan)).sum() / total
        for own in (cropped, uncropped)
    )
    if usual < 0.01 or usual <= other:
        return cropped
    if other < 0.01 * usual:
        return uncropped
    image._coding.choices.doubt(
        f"{usual:.0%} of the shapes of {path} lie off the scanned part of {image.path}, or "
        f"{other:.0%} if they were drawn with --no-crop. Export them from the cropped slide."
    )
    return cropped


def _nearby(geometries: Any, crs: Any, place: Georeference, image: Image) -> Any:
    """Clip shapes to a scene's surroundings, as its projection may not reach further."""
    if not place.crs:
        return geometries
    across, down = np.meshgrid(*(np.linspace(-0.5, 1.5, 9) * n for n in image.shape[:0:-1]))
    around = np.stack([across, down, np.ones_like(down)], -1).reshape(-1, 3) @ place.matrix[:2].T
    try:
        points = reproject(around, place.crs, crs, image.path)
    except ValueError:  # the scene is most of the earth
        return geometries
    if not np.isfinite(points).all():
        return geometries
    return shapely.intersection(_repaired(geometries), shapely.box(*points.min(0), *points.max(0)))


def _repaired(geometries: Any) -> Any:
    """Repair outlines that cross themselves, as hand-drawn ones often do."""
    return shapely.make_valid(geometries, method="structure", keep_collapsed=False)


def to_qupath(image: Image) -> NDArray[np.float64]:
    """Return the matrix from an image's (column, row, 1) to QuPath's coordinates."""
    x, y = image._origin
    return np.array([[1, 0, -x], [0, 1, -y], [0, 0, 1]]) @ image._to_file


class Rasterised(Image):
    """Shapes as labels. A pixel has the number of the last shape over its centre, or `blank`."""

    def __init__(
        self,
        path: Path,
        size: Sequence[int],
        geometries: Sequence[Any],
        numbers: Sequence[int],
        blank: int = 0,
    ) -> None:
        dtype, self._blank = np.result_type(*map(np.min_scalar_type, (blank, *set(numbers)))), blank
        super().__init__(path, (1, *size), dtype)
        self._tree, self._values = shapely.STRtree(geometries), numbers
        shapely.prepare(self._tree.geometries)
        # GEOS does not let threads share a prepared geometry.
        self._is_labels, self._lock = True, threading.Lock()

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        result = np.full((height, width), self._blank, self.dtype)

        def fill(geometry: Any, value: int, x0: int, y0: int, x1: int, y1: int) -> None:
            part = result[y0 - top : y1 - top, x0 - left : x1 - left]
            if part.size <= LEAF:
                centres = np.arange(x0, x1) + 0.5, np.arange(y0, y1)[:, None] + 0.5
                part[shapely.intersects_xy(geometry, *centres)] = value
            elif geometry.covers(box := shapely.box(x0, y0, x1, y1)):
                part[...] = value
            elif geometry.intersects(box):
                x, y = (x0 + x1) // 2, (y0 + y1) // 2
                is_wide = x1 - x0 > y1 - y0
                fill(geometry, value, x0, y0, *((x, y1) if is_wide else (x1, y)))
                fill(geometry, value, *((x, y0) if is_wide else (x0, y)), x1, y1)

        low, high = (left, top) * 2, (left + width, top + height) * 2
        with self._lock:
            for index in np.sort(self._tree.query(shapely.box(*low[:2], *high[:2]))):
                geometry = self._tree.geometries[index]
                box = np.add(np.floor(geometry.bounds), (0, 0, 1, 1)).clip(low, high)
                fill(geometry, self._values[index], *box.astype(int).tolist())
        return result[None]


def shapes_mask(path: Path, image: Image, classes: Collection[str] = ()) -> NDArray[np.bool_]:
    """Return a low-resolution mask of the shapes of these classes, or all. Ignore* is cut out."""
    shapes, wanted = read_shapes(path, image), {name.casefold() for name in classes}
    names = sorted({shape.name for shape in shapes} - {IGNORED})
    # QuPath's "Tumor: Positive" is a kind of "Tumor".
    families = {name: {name.casefold(), name.casefold().partition(":")[0]} for name in names}
    if names and (absent := wanted.difference(*families.values())):
        warnings.warn(
            f"a mask has no {' or '.join(sorted(absent))}, but only {', '.join(names)}.",
            stacklevel=2,
        )
    size = size_within(image.shape[1:], MASK_SIDE)
    factors = np.divide(size, image.shape[1:])[::-1]

    def scaled(chosen: Sequence[Any]) -> Any:
        return shapely.transform(np.array(chosen, object), lambda points: points * factors)

    kept = [
        own for own, name in shapes if name != IGNORED and (not wanted or wanted & families[name])
    ]
    # Grown by half a pixel, so that no shape falls between the centres.
    grown = shapely.buffer(scaled(kept), 0.499, join_style="mitre", mitre_limit=2)
    cut = scaled([geometry for geometry, name in shapes if name == IGNORED])
    drawn = Rasterised(path, size, [*grown, *cut], [1] * len(grown) + [0] * len(cut))
    return drawn.read(0, 0, *size)[0] > 0


def shapes_as_labels(
    path: Path, image: Image, class_property: str | None = None, sparse: bool = False
) -> tuple[Image, dict[int, str]]:
    """Return the shapes as labels on an image's grid, and the class of each number.

    Classes that are all whole numbers keep them, and others are numbered from 1 by name. Smaller
    shapes lie over larger ones, and Ignore* over all. Region* is skipped. Other starred classes are
    nodata, as are the pixels outside every shape in `sparse` labels.
    """
    shapes = read_shapes(path, image, class_property, needs_classes=True)
    shapes = [shape for shape in shapes if shape.name != REGION]
    shapes.sort(key=lambda shape: (shape.name == IGNORED, -shape.geometry.area))
    names = sorted({name for _, name in shapes if not name.endswith("*")}, key=str.casefold)
    if names and all(name.isdecimal() and int(name) < 2**16 - 1 for name in names):
        numbers, classes = {name: int(name) for name in names}, {0: "0"}
        classes |= {number: str(number) for number in numbers.values()}
    else:
        numbers = {name: number for number, name in enumerate(names, 1)}
        classes = dict(enumerate([BACKGROUND, *names]))
    nodata = 255 if max(classes) < 255 else 2**16 - 1
    geometries = [own.geometry for own in shapes]
    values = [numbers.get(own.name, nodata) for own in shapes]
    drawn = Rasterised(path, image.shape[1:], geometries, values, nodata * sparse)
    share_grid(drawn, image)
    drawn._coding = Coding(nodata=nodata if sparse or nodata in values else None)
    return drawn, classes
