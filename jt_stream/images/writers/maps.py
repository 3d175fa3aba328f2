"""Write a map aligned with its image: as GeoTIFF, as a pyramidal OME-TIFF, or as NIfTI."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..base import Image
from ..extra import library
from ..files.atomic import replacing, write_text
from ..files.paged import pyramid_of
from ..opened import Opened
from ..readers.array import ArrayImage
from ..readers.geodata import georeference_of, has_control_points, refuse_control_points
from ..readers.tiff_tags import GDAL_NODATA
from ..transforms.views import Mapped
from ..volumes.base import Volume, slabs
from ..volumes.nifti import write_nifti
from ..volumes.views import as_stored, on_stored_grid
from .geotiff import geo_tags, write_geotiff
from .pyramid import write_pyramid

#: The suffixes of the files in which GDAL keeps a raster's overviews, mask and metadata.
SIDECARS = ".ovr", ".OVR", ".msk", ".msk.ovr", ".aux.xml", ".ovr.aux.xml"


class Style(NamedTuple):
    """How a map is stored and shown. Floats are blended in overviews, and integers never are."""

    dtype: np.dtype[Any]
    nodata: float | None = None
    #: The RGB colour of each number, for a map of one 8-bit band.
    palette: Mapping[int, Sequence[int]] | None = None
    band_names: Sequence[str] = ()
    is_rgb: bool = False

    @property
    def colours(self) -> dict[str, Any]:
        """The keyword arguments with which tifffile writes the map's colours."""
        table = np.zeros((3, 256), np.uint16)
        for number, colour in (self.palette or {}).items():
            table[:, number] = np.multiply(colour, 257)
        kind = "rgb" if self.is_rgb else "palette" if self.palette else "minisblack"
        return {"photometric": kind, "colormap": table if self.palette else None}


def integer_style(values: Collection[float], nodata: float | None) -> Style:
    """Choose the smallest dtype for `values` and a nodata: the given one, if that is possible."""
    ends = (values[0], values[-1]) if isinstance(values, range) else (min(values), max(values))
    for limits in map(np.iinfo, ("uint8", "uint16", "int16", "int32")):
        given = [nodata] if nodata is not None and nodata % 1 == 0 else []
        choices = *given, limits.max, limits.min, *range(limits.max - 1, limits.max - 256, -1)
        free = [int(n) for n in choices if limits.min <= n <= limits.max and int(n) not in values]
        if free and limits.min <= ends[0] and ends[1] <= limits.max:
            return Style(limits.dtype, free[0])
    return Style(np.dtype(np.int32))


def suffix_for(is_volume: bool) -> str:
    return ".nii.gz" if is_volume else ".tif"


def require_writable(path: Path, image: Opened) -> None:
    """Refuse, before any work is done, a map that `write_map` could not write."""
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
    """Write `bands`, opened images or volumes of one size that each cover the whole `image`.

    A volume's map is written on the grid of the volume's file.
    """
    metadata = None
    with replacing(path) as draft:
        if isinstance(image, Volume):
            _write_volume(draft, path, bands, image, style)
        else:
            metadata = _write_image(draft, bands, image, style, scratch)
        for suffix in SIDECARS:  # GDAL would use the old map's sidecars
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
    """Write a 2-D map, and return the content of its .aux.xml if it needs one."""
    pixels = Mapped(bands[0], lambda *parts: np.concatenate(parts), *bands[1:])
    down, across = np.divide(image.shape[1:], pixels.shape[1:])
    levels = pyramid_of(pixels, style.dtype.kind == "f", scratch)
    if place := _place_on_earth(image, down, across):
        profile = {"count": len(bands), "dtype": style.dtype.name, "nodata": style.nodata}
        tags, metadata = geo_tags(draft, place | profile, style.band_names)
        write_geotiff(draft, levels, style.dtype, tags, **style.colours)
        return metadata
    spacing = image._spacing and (image._spacing[0] * down, image._spacing[1] * across)
    coarser = (own.bands() for own in levels[1:] if isinstance(own, ArrayImage))
    pages = [[level] for level in levels] if style.is_rgb else [bands, *coarser]
    ome: dict[str, Any] = {"axes": "YXS" if style.is_rgb else "CYX"}
    if spacing:
        ome |= {"PhysicalSizeY": spacing[0], "PhysicalSizeX": spacing[1]}
    if style.band_names:
        ome["Channel"] = {"Name": list(style.band_names)}
    tags = [] if style.nodata is None else [(GDAL_NODATA, "s", 0, f"{style.nodata:.10g}", False)]
    options = {"compression": "zlib", "extratags": tags, **style.colours}
    write_pyramid(draft, pages, style.dtype, spacing, ome=ome, **options)
    return None


def _place_on_earth(image: Image, down: float, across: float) -> dict[str, Any]:
    """Return rasterio's georeferencing for a map whose pixels span this many of the image's."""
    if place := georeference_of(image):
        matrix = (place.matrix @ np.diag([across, down, 1]))[:2].ravel()
        return {"crs": place.crs, "transform": library("rasterio", image.path).Affine(*matrix)}
    if not has_control_points(image):
        return {}
    if (down, across) != (1, 1):
        refuse_control_points(image)
    (points, crs), sensor = image._dataset.file.gcps, image._dataset.file.rpcs
    return {"gcps": points or None, "crs": crs, "rpcs": sensor}
