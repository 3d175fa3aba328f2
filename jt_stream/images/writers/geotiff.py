"""Write a GeoTIFF with overviews.

GDAL makes its tags, but tifffile writes its pixels, because GDAL does not report a full disk.
"""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tifffile

from ..base import Image
from ..readers.geodata import gdal
from .pyramid import write_pyramid

#: The tags of the transform or control points, CRS, GDAL's metadata and nodata, and sensor model.
GEO_TAGS = 33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113, 50844


def geo_tags(
    path: Path, profile: Mapping[str, Any], band_names: Sequence[str]
) -> tuple[list[Any], str | None]:
    """Return the TIFF tags for a rasterio profile, and an .aux.xml if TIFF cannot hold the CRS."""
    with gdal(path) as rasterio, tempfile.TemporaryDirectory() as folder:
        sample, sidecar = Path(folder, "a.tif"), Path(folder, "a.tif.aux.xml")
        try:
            with rasterio.open(sample, "w", "GTiff", 1, 1, **profile) as file:
                for band, name in enumerate(band_names, 1):
                    file.set_band_description(band, name)
            with tifffile.TiffFile(sample) as file:
                tags = [own.astuple() for own in file.pages.first.tags if own.code in GEO_TAGS]
        except (rasterio.errors.RasterioError, tifffile.TiffFileError, IndexError) as error:
            raise OSError(f"cannot make its tags in {folder} ({error})") from error
        return tags, sidecar.read_text("utf-8") if sidecar.exists() else None


def write_geotiff(
    path: Path, levels: Sequence[Image], dtype: Any, tags: Sequence[Any], **colours: Any
) -> None:
    """Write a pyramid with the `tags` of `geo_tags` and the `colours` of `Style.colours`."""
    count, height, width = levels[0].shape
    write_pyramid(
        path,
        [[level] for level in levels],
        dtype,
        first_tags=tags,
        bigtiff=count * height * width * dtype.itemsize > 2**31,
        planarconfig="contig" if count > 1 else None,
        extrasamples=[0] * (count - (3 if colours["photometric"] == "rgb" else 1)) or None,
        compression="zlib",
        compressionargs={"level": 3},
        predictor=dtype.kind == "f",
        **colours,
    )
