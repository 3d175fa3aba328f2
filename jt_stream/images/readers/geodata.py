"""What GDAL knows of a file, through rasterio: its georeference, mask and band names.

GDAL also reads the pixels of JPEG 2000 and VRT files. A GeoTIFF's come through tifffile.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base import Calibration, Choices, Coding, Image, Raster, damaged, possible_nodata
from ..extra import library
from ..values.calibration import of_sentinel
from .blocks import BlockImage

JPEG_2000 = b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"
#: The formats that may have sidecar files, each with the suffix of its world file.
WORLD_FILES = {".tif": ".tfw", ".tiff": ".tfw", ".png": ".pgw", ".jpg": ".jgw", ".jpeg": ".jgw"}
BLOCK = 1024
EARTH_RADIUS = 6.371e6
#: The limit on GDAL's cache, whose default is a twentieth of the machine's memory.
CACHE_BYTES = 64 * 2**20


class Georeference(NamedTuple):
    #: A `rasterio.crs.CRS`, or None where a file gives coordinates alone.
    crs: Any
    #: The matrix from (column, row, 1) of pixel corners to (x, y, 1).
    matrix: NDArray[np.float64]


@contextlib.contextmanager
def gdal(path: Path) -> Iterator[Any]:
    """Yield rasterio, with GDAL's cache kept small."""
    rasterio = library("rasterio", path)
    with rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES):
        yield rasterio


class Dataset:
    """A rasterio file that is opened on first use, and read by one thread at a time."""

    def __init__(self, path: Path, driver: str | None = None) -> None:
        self.path, self._driver, self._lock = path, driver, threading.Lock()

    @cached_property
    def file(self) -> Any:
        with self._reading() as rasterio, warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            return rasterio.open(self.path.absolute(), driver=self._driver)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Any]:
        with gdal(self.path) as rasterio:
            try:
                yield rasterio
            except rasterio.errors.RasterioError as error:
                raise damaged(self.path, str(error.__cause__ or error)) from error

    def image(self, only: Callable[..., Any] | None = None) -> Image:
        """Return the stored numbers, or the boolean band that `only(window=...)` reads."""
        file = self.file

        def decode(_: int, row: int, column: int) -> NDArray[Any]:
            spans = zip((row, column), file.shape, strict=True)
            window = tuple((i * BLOCK, min((i + 1) * BLOCK, n)) for i, n in spans)
            with self._lock, self._reading():
                if only:
                    return np.asarray(only(window=window) != 0)
                return np.stack([file.read(band, window=window) for band in file.indexes])

        count, dtype = (1, bool) if only else (file.count, np.result_type(*file.dtypes))
        shape, block = (count, *file.shape), (count, BLOCK, BLOCK)
        image = BlockImage(self.path, shape, np.dtype(dtype), block, decode)
        image._cache_bytes += CACHE_BYTES
        return image

    def mask(self, raw: bool) -> Image | None:
        """Return the file's mask or extra alpha band, false at missing pixels, if it has one."""
        file, flags = self.file, {flag.name for flag in self.file.mask_flag_enums[0]}
        if flags == {"per_dataset"} or (flags == {"per_dataset", "nodata"} and not raw):
            return self.image(functools.partial(file.read_masks, [1]))
        if file.colorinterp[-1].name == "alpha" and file.count not in (1, 2, 4) and not raw:
            return self.image(functools.partial(file.read, [file.count]))
        return None

    def described(self, coding: Coding) -> Coding:
        """Add to a coding the nodata, scale and offset that GDAL finds in or beside the file."""
        file, dtype = self.file, np.result_type(*self.file.dtypes)
        if len({str(value) for value in file.nodatavals}) > 1:
            raise ValueError(
                f"the bands of {self.path} differ in their nodata. Give them one, or list their "
                "own files."
            )
        # GDAL gives a PNG's transparent colour as nodata.
        nodata = None if coding.transparent or file.driver == "PNG" else file.nodata
        calibration: Calibration | None = tuple(zip(file.offsets, file.scales, strict=True))
        if set(calibration or ()) == {(0, 1)} and (calibration := self._of_sentinel()):
            nodata = nodata or 0
        found = possible_nodata(nodata, dtype)
        return dataclasses.replace(
            coding,
            nodata=coding.nodata if found is None else found,
            calibration=calibration or coding.calibration,
        )

    def _of_sentinel(self) -> Calibration | None:
        others = (own for own in self.file.files if not Path(own).name.startswith(self.path.name))
        sources = others if self.file.driver == "VRT" else [self.path]
        if len(found := {of_sentinel(Path(own)) for own in sources}) > 1:
            raise ValueError(
                f"{self.path} mixes Sentinel-2 bands with files of another offset. Give its bands "
                "their scale and offset, or list their own files."
            )
        return next(iter(found), None)


def has_sidecar(path: Path) -> bool:
    if (suffix := path.suffix.lower()) not in WORLD_FILES:
        return False
    ends = WORLD_FILES[suffix], f"{suffix}w", ".wld"
    names = [path.with_suffix(own) for end in ends for own in (end, end.upper())]
    return any(map(Path.exists, [*names, Path(f"{path}.aux.xml"), Path(f"{path}.msk")]))


def is_geodata(image: Any) -> bool:
    return isinstance(image, Image) and image._dataset is not None


def has_control_points(image: Any) -> bool:
    """Return whether an image is located only by ground control points or a sensor model."""
    file = is_geodata(image) and image._dataset.file
    return bool(file and not _has_grid(file) and (file.gcps[0] or file.rpcs))


def _has_grid(file: Any) -> bool:
    return not (file.transform.is_identity or file.transform.is_degenerate)


def refuse_control_points(image: Any) -> None:
    if has_control_points(image):
        raise ValueError(
            f"{image.path} is placed by control points, so its pixels have no grid on earth. Give "
            "it one first, as with gdalwarp."
        )


def georeference_of(image: Any) -> Georeference | None:
    """Return an opened image's georeference, at its own resolution and orientation."""
    if not (is_geodata(image) and _has_grid(file := image._dataset.file)):
        return None
    return Georeference(file.crs, np.reshape(tuple(file.transform), (3, 3)) @ image._to_file)


def metres_per_pixel(image: Any) -> float | None:
    """Return the distance on the ground between rows, if the image has a CRS."""
    if not ((place := georeference_of(image)) and place.crs):
        return None
    unit = place.crs.units_factor[1] * (EARTH_RADIUS if place.crs.is_geographic else 1)
    return float(np.hypot(*place.matrix[:2, 1]) * unit)


def reproject(points: NDArray[Any], old: Any, new: Any, path: Path) -> NDArray[np.float64]:
    """Convert rows of (x, y) between two CRSs. If either is unknown, they count as the same."""
    if not old or not new or old == new:
        return points
    with gdal(path):
        try:
            moved = library("rasterio.warp", path).transform(old, new, *points.T)
        except Exception as error:  # PROJ's errors have no public class
            raise ValueError(f"{path} cannot be brought from {old} to {new}: {error}") from error
    return np.transpose(moved)


def open_gdal(path: Path, start: bytes, choices: Choices) -> Raster | None:
    if start.startswith(JPEG_2000):
        dataset = Dataset(path, "JP2OpenJPEG")
    elif start.lstrip().startswith(b"<VRT") or path.suffix.lower() == ".vrt":
        dataset = Dataset(path, "VRT")
    else:
        return None
    file, palette = dataset.file, None
    if not file.count or any("complex" in dtype for dtype in file.dtypes):
        raise ValueError(f"{path} has no bands of real numbers. Save it as float32.")
    if file.colorinterp[0].name == "palette":
        palette = np.zeros((3, np.iinfo(file.dtypes[0]).max + 1), np.uint8)
        for index, colour in file.colormap(1).items():
            palette[:, index] = colour[:3]
    marked = file.colorinterp[-1].name == "alpha" if choices.alpha is None else choices.alpha
    coding = Coding(
        palette,
        alpha=marked and file.count in (2, 4),
        nodata=possible_nodata(file.nodata, np.result_type(*file.dtypes)),
        keeps_alpha=choices.alpha is None and bool(file.crs),
    )
    return Raster([dataset.image()], coding, dataset=dataset)


def files_behind(path: Path) -> list[Path]:
    """Return a VRT and the files from which it takes its pixels."""
    return [own for own in map(Path, Dataset(path, "VRT").file.files) if own.is_file()]
