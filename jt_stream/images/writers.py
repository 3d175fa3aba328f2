"""Writes a map where its image lies: as GeoTIFF, as a pyramid for slide viewers, or as NIfTI."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from .array import ArrayImage
from .atomic import replacing
from .base import Image, rectangles
from .extra import library
from .geodata import Georeference, gdal, georeference_of, require_rasterio
from .opened import Opened
from .paged import TOP_SIDE, pyramid_of
from .tiff_tags import GDAL_NODATA
from .views import Combined
from .volumes.base import Volume, slabs
from .volumes.nifti import write_nifti
from .volumes.views import Resampled, as_stored

TILE = 512


class Style(NamedTuple):
    """What a map's numbers mean. Floats are blended in overviews, and integers never are."""

    dtype: np.dtype[Any]
    nodata: float | None = None
    #: Of each number of a map of one 8-bit band.
    palette: Mapping[int, Sequence[int]] | None = None
    band_names: Sequence[str] = ()
    is_rgb: bool = False


def integer_style(values: Collection[float], nodata: float | None) -> Style:
    """The smallest dtype for these numbers and a nodata: that given, if it fits and is free."""
    ends = (values[0], values[-1]) if isinstance(values, range) else (min(values), max(values))
    for limits in map(np.iinfo, ("uint8", "uint16", "int16", "int32")):
        choices = (
            *([nodata] if nodata is not None and nodata % 1 == 0 else []),
            limits.max,
            limits.min,
        )
        choices += tuple(range(limits.max - 1, limits.max - 256, -1))
        free = [int(n) for n in choices if limits.min <= n <= limits.max and int(n) not in values]
        if free and limits.min <= ends[0] and ends[1] <= limits.max:
            return Style(limits.dtype, free[0])
    return Style(np.dtype(np.int32))


def suffix_for(is_volume: bool) -> str:
    return ".nii.gz" if is_volume else ".tif"


def require_writable(path: Path, image: Opened) -> None:
    """Refuses, before any work, a name or a machine with which `write_map` would fail."""
    is_volume = isinstance(image, Volume)
    suffixes = (".nii.gz", ".nii") if is_volume else (".tif", ".tiff")
    if not path.name.lower().endswith(suffixes):
        raise ValueError(f"a map of {image.path} goes in {' or '.join(suffixes)}, not in {path}")
    if is_volume:
        library("nibabel", path)
    require_rasterio(image)


def write_map(
    path: Path, bands: Sequence[Any], image: Opened, style: Style, scratch: str | None
) -> None:
    """Each of the opened `bands` covers the `image`, at one size of their own.

    A volume's map goes on its file's own grid.
    """
    with replacing(path) as draft:
        if isinstance(image, Volume):
            _write_volume(draft, path, bands, as_stored(image), style)
            return
        pixels = Combined(bands, lambda *parts: np.concatenate(parts))
        down, across = np.divide(image.shape[1:], pixels.shape[1:])
        if place := georeference_of(image):
            matrix = place.matrix @ np.diag([across, down, 1])
            _write_geotiff(draft, pixels, place._replace(matrix=matrix), style)
            # GDAL keeps a CRS that has no TIFF tags beside the file, and trusts one that is stale.
            Path(f"{path}.aux.xml").unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                os.replace(f"{draft}.aux.xml", f"{path}.aux.xml")
        else:
            spacing = image._spacing and (image._spacing[0] * down, image._spacing[1] * across)
            _, *coarser = pyramid_of(pixels, style.dtype.kind == "f", scratch)
            levels = [bands, *(own.bands() for own in coarser if isinstance(own, ArrayImage))]
            _write_ome_tiff(draft, levels, spacing, style)


def _write_volume(
    draft: Path, path: Path, bands: Sequence[Volume], grid: Volume, style: Style
) -> None:
    size = grid.shape[1:]
    if bands[0].shape[1:] != size:
        bands = [Resampled(own, size, nearest=style.dtype.kind != "f") for own in bands]
    pieces = (slab for own in bands for slab in slabs(own))
    with draft.open("wb") as file:
        write_nifti(file, path, (len(bands), *size), style.dtype, grid.affine, pieces)


def _write_geotiff(draft: Path, pixels: Image, place: Georeference, style: Style) -> None:
    count, height, width = pixels.shape
    blends = style.dtype.kind == "f"
    with gdal(draft) as rasterio:
        profile = {
            **{"driver": "GTiff", "count": count, "height": height, "width": width},
            **{"dtype": style.dtype.name, "nodata": style.nodata, "crs": place.crs},
            **{"tiled": True, "blockxsize": TILE, "blockysize": TILE, "bigtiff": "if_safer"},
            **{"compress": "deflate", "zlevel": 3, "predictor": 3 if blends else 1},
            "transform": rasterio.Affine(*place.matrix[:2].ravel()),
            "photometric": "rgb" if style.is_rgb else "palette" if style.palette else "minisblack",
        }
        try:
            with rasterio.open(draft.absolute(), "w", **profile) as file:
                if style.palette:
                    file.write_colormap(1, {k: tuple(rgb) for k, rgb in style.palette.items()})
                for band, name in enumerate(style.band_names, 1):
                    file.set_band_description(band, name)
                for top, left, rows, columns in rectangles(height, width, TILE):
                    values = pixels.read(top, left, rows, columns).astype(style.dtype)
                    file.write(values, window=((top, top + rows), (left, left + columns)))
                halvings = math.ceil(math.log2(max(height, width) / TOP_SIDE))
                method = rasterio.enums.Resampling["average" if blends else "nearest"]
                file.build_overviews([2**k for k in range(1, halvings + 1)], method)
            # GDAL reports no error from closing, when it writes the last tiles.
            with rasterio.open(draft.absolute()) as file:
                file.read(out_shape=(count, 1, 1))
                file.read(window=((height - 1, height), (width - 1, width)))
        except rasterio.errors.RasterioError as error:
            raise OSError(str(error.__cause__ or error)) from error


def _write_ome_tiff(
    draft: Path,
    levels: Sequence[Sequence[Image]],
    spacing: tuple[float, float] | None,
    style: Style,
) -> None:
    count, full_width = len(levels[0]), levels[0][0].shape[2]
    metadata: dict[str, Any] = {"axes": "YXS" if style.is_rgb else "CYX"}
    if spacing:
        metadata |= {"PhysicalSizeY": spacing[0], "PhysicalSizeX": spacing[1]}
    if style.band_names:
        metadata["Channel"] = {"Name": list(style.band_names)}
    colours = np.zeros((3, 256), np.uint16)
    for number, colour in (style.palette or {}).items():
        colours[:, number] = np.multiply(colour, 257)
    tags = [] if style.nodata is None else [(GDAL_NODATA, "s", 0, f"{style.nodata:.10g}", False)]
    with tifffile.TiffWriter(draft, bigtiff=True, ome=True) as writer:
        for number, bands in enumerate(levels):
            _, height, width = bands[0].shape
            tiles = (
                np.dstack([own.read(*part)[0] for own in together]).astype(style.dtype)
                for together in ([bands] if style.is_rgb else ([own] for own in bands))
                for part in rectangles(height, width, TILE)
            )
            density = [1e4 / n * width / full_width for n in spacing[::-1]] if spacing else (1, 1)
            writer.write(
                tiles,
                shape=(height, width, 3) if style.is_rgb else (count, height, width),
                dtype=style.dtype,
                tile=(TILE, TILE),
                photometric="rgb" if style.is_rgb else "palette" if style.palette else "minisblack",
                colormap=colours if style.palette else None,
                compression="zlib",
                subifds=None if number else len(levels) - 1,
                subfiletype=int(number > 0),
                resolution=(density[0], density[1]),
                resolutionunit="centimeter" if spacing else "none",
                metadata=None if number else metadata,
                extratags=tags,
                buffersize=2**24,
            )
