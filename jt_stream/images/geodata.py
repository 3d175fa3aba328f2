"""What GDAL knows of a file, through rasterio: its place on earth, its mask and its bands' names.

It also reads the pixels of JPEG 2000 and VRT files. Those of a GeoTIFF come through tifffile.
"""

from __future__ import annotations

import contextlib
import importlib.util
import threading
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .base import Choices, Coding, Image, Raster, damaged, possible_nodata
from .blocks import BlockImage
from .extra import library

JPEG_2000 = b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"
#: The formats that files beside them may place or mask, each with its own suffix for a world file.
WORLD_FILES = {".tif": ".tfw", ".tiff": ".tfw", ".png": ".pgw", ".jpg": ".jgw", ".jpeg": ".jgw"}
BLOCK = 1024
EARTH_RADIUS = 6.371e6
#: GDAL's own default is a twentieth of the machine's memory.
CACHE_BYTES = 64 * 2**20


class Georeference(NamedTuple):
    #: A `rasterio.crs.CRS`, or None where a file gives coordinates alone.
    crs: Any
    #: From (column, row, 1) of the pixels' corners to (x, y, 1).
    matrix: NDArray[np.float64]


@contextlib.contextmanager
def gdal(path: Path) -> Iterator[Any]:
    """Yields rasterio, with a small cache."""
    rasterio = library("rasterio", path)
    with rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES):
        yield rasterio


class Dataset:
    """A file that is opened when first asked for, and read by one thread at a time."""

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

    def image(self, masks: bool = False) -> Image:
        """Its stored numbers, or the mask that its bands share, which is 0 at missing pixels."""
        file = self.file

        def decode(_: int, row: int, column: int) -> NDArray[Any]:
            spans = zip((row, column), file.shape, strict=True)
            window = tuple((i * BLOCK, min((i + 1) * BLOCK, n)) for i, n in spans)
            with self._lock, self._reading():
                if masks:
                    return np.asarray(file.read_masks([1], window=window))
                return np.stack([file.read(band, window=window) for band in file.indexes])

        count, dtype = (1, np.uint8) if masks else (file.count, np.result_type(*file.dtypes))
        shape, block = (count, *file.shape), (count, BLOCK, BLOCK)
        image = BlockImage(self.path, shape, np.dtype(dtype), block, decode)
        image._cache_bytes += CACHE_BYTES
        return image

    @property
    def has_mask(self) -> bool:
        return [flag.name for flag in self.file.mask_flag_enums[0]] == ["per_dataset"]


def has_sidecar(path: Path) -> bool:
    if (suffix := path.suffix.lower()) not in WORLD_FILES:
        return False
    ends = WORLD_FILES[suffix], f"{suffix}w", ".wld"
    names = [path.with_suffix(own) for end in ends for own in (end, end.upper())]
    return any(map(Path.exists, [*names, Path(f"{path}.aux.xml"), Path(f"{path}.msk")]))


def is_geodata(image: Any) -> bool:
    return isinstance(image, Image) and image._dataset is not None


def dataset_of(image: Image) -> Dataset | None:
    """None also where rasterio is missing, with a warning."""
    if image._dataset is None or importlib.util.find_spec("rasterio"):
        dataset: Dataset | None = image._dataset
        return dataset
    warnings.warn(
        f"{image.path} is read without its place on earth and its mask. For those, install the "
        'extra "geo": pip install "jt_stream[geo]"',
        stacklevel=2,
    )
    return None


def require_rasterio(image: Any) -> None:
    if is_geodata(image):
        library("rasterio", image.path)


def georeference_of(image: Any) -> Georeference | None:
    """That of an opened image or a view of one, at its own resolution and orientation."""
    if not (is_geodata(image) and (dataset := dataset_of(image))):
        return None
    transform = dataset.file.transform
    if transform.is_identity or transform.is_degenerate:
        if dataset.file.gcps[0] or dataset.file.rpcs:
            warnings.warn(
                f"{image.path} is placed by control points, which are not used. To keep its place "
                "on earth, give it a grid first, as with gdalwarp.",
                stacklevel=2,
            )
        return None
    return Georeference(dataset.file.crs, np.reshape(tuple(transform), (3, 3)) @ image._to_file)


def metres_per_pixel(image: Any) -> float | None:
    """From row to row, on the ground."""
    if not ((place := georeference_of(image)) and place.crs):
        return None
    unit = place.crs.units_factor[1] * (EARTH_RADIUS if place.crs.is_geographic else 1)
    return float(np.hypot(*place.matrix[:2, 1]) * unit)


def reproject(points: NDArray[Any], old: Any, new: Any, path: Path) -> NDArray[np.float64]:
    """Rows of (x, y) from one CRS to another. Where either is unknown, they are taken as one."""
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
    if len({str(value) for value in file.nodatavals}) > 1:
        raise ValueError(
            f"the bands of {path} differ in their nodata. Give them one, or list their own files."
        )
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
    """The files from which a VRT takes its pixels, itself among them."""
    return [own for own in map(Path, Dataset(path, "VRT").file.files) if own.is_file()]
