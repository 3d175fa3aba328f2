"""Writes a map where its image lies: as GeoTIFF, as a pyramid for slide viewers, or as NIfTI."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from ..base import Image, rectangles
from ..extra import library
from ..files.atomic import replacing, write_text
from ..files.paged import pyramid_of
from ..opened import Opened
from ..readers.array import ArrayImage
from ..readers.geodata import georeference_of, has_control_points, refuse_control_points
from ..readers.tiff_tags import GDAL_NODATA
from ..transforms.views import Combined
from ..volumes.base import Volume, slabs
from ..volumes.nifti import write_nifti
from ..volumes.views import as_stored, on_stored_grid
from .geotiff import TILE, geo_tags, write_geotiff

#: The files in which GDAL keeps the overviews, mask and metadata of the one that they name.
SIDECARS = ".ovr", ".OVR", ".msk", ".msk.ovr", ".aux.xml", ".ovr.aux.xml"


class Style(NamedTuple):
    """What a map's numbers mean. Floats are blended in overviews, and integers never are."""

    dtype: np.dtype[Any]
    nodata: float | None = None
    #: Of each number of a map of one 8-bit band.
    palette: Mapping[int, Sequence[int]] | None = None
    band_names: Sequence[str] = ()
    is_rgb: bool = False

    @property
    def colours(self) -> dict[str, Any]:
        """The arguments by which tifffile writes its colours."""
        table = np.zeros((3, 256), np.uint16)
        for number, colour in (self.palette or {}).items():
            table[:, number] = np.multiply(colour, 257)
        kind = "rgb" if self.is_rgb else "palette" if self.palette else "minisblack"
        return {"photometric": kind, "colormap": table if self.palette else None}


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
    suffixes = (".nii.gz", ".nii") if isinstance(image, Volume) else (".tif", ".tiff")
    if not path.name.lower().endswith(suffixes):
        raise ValueError(f"a map of {image.path} goes in {' or '.join(suffixes)}, not in {path}")
    if isinstance(image, Volume):
        library("nibabel", path)
    elif (image._to_file != np.eye(3)).any():
        refuse_control_points(image)


def write_map(
    path: Path, bands: Sequence[Any], image: Opened, style: Style, scratch: str | None
) -> None:
    """Each of the opened `bands` covers the `image`, at one size of their own.

    A volume's map goes on its file's own grid.
    """
    metadata = None
    with replacing(path) as draft:
        if isinstance(image, Volume):
            _write_volume(draft, path, bands, image, style)
        else:
            metadata = _write_image(draft, bands, image, style, scratch)
        for suffix in SIDECARS:  # GDAL would show the old map's
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        if metadata:
            write_text(Path(f"{path}.aux.xml"), metadata)


def _write_volume(
    draft: Path, path: Path, bands: Sequence[Volume], volume: Volume, style: Style
) -> None:
    placed = (on_stored_grid(own, volume, nearest=style.dtype.kind != "f") for own in bands)
    pieces = (slab for own in placed for slab in slabs(own))
    with draft.open("wb") as file:
        write_nifti(file, path, len(bands), style.dtype, as_stored(volume), pieces)


def _write_image(
    draft: Path, bands: Sequence[Image], image: Image, style: Style, scratch: str | None
) -> str | None:
    """Returns the content of an .aux.xml, if the map needs one."""
    pixels = Combined(bands, lambda *parts: np.concatenate(parts))
    down, across = np.divide(image.shape[1:], pixels.shape[1:])
    levels = pyramid_of(pixels, style.dtype.kind == "f", scratch)
    if place := _place_on_earth(image, down, across):
        profile = {"count": len(bands), "dtype": style.dtype.name, "nodata": style.nodata}
        tags, metadata = geo_tags(draft, place | profile, style.band_names)
        write_geotiff(draft, levels, style.dtype, tags, **style.colours)
        return metadata
    spacing = image._spacing and (image._spacing[0] * down, image._spacing[1] * across)
    coarser = (own.bands() for own in levels[1:] if isinstance(own, ArrayImage))
    _write_ome_tiff(draft, [bands, *coarser], spacing, style)
    return None


def _place_on_earth(image: Image, down: float, across: float) -> dict[str, Any]:
    """rasterio's arguments for a map whose pixels are this many of the image's apart."""
    if place := georeference_of(image):
        matrix = (place.matrix @ np.diag([across, down, 1]))[:2].ravel()
        return {"crs": place.crs, "transform": library("rasterio", image.path).Affine(*matrix)}
    if not has_control_points(image):
        return {}
    if (down, across) != (1, 1):
        refuse_control_points(image)
    (points, crs), sensor = image._dataset.file.gcps, image._dataset.file.rpcs
    return {"gcps": points or None, "crs": crs, "rpcs": sensor}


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
                compression="zlib",
                subifds=None if number else len(levels) - 1,
                subfiletype=int(number > 0),
                resolution=(density[0], density[1]),
                resolutionunit="centimeter" if spacing else "none",
                metadata=None if number else metadata,
                extratags=tags,
                buffersize=2**24,
                **style.colours,
            )
