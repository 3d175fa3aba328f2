"""Write a tiled, pyramidal TIFF, one tile at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tifffile

from ..base import Image, rectangles

TILE = 512


def write_pyramid(
    path: Path,
    levels: Sequence[Sequence[Image]],
    dtype: Any,
    spacing: tuple[float, float] | None = None,
    *,
    ome: Mapping[str, Any] | None = None,
    first_tags: Sequence[Any] = (),
    bigtiff: bool = True,
    **options: Any,
) -> None:
    """Write `levels`, finest first. Each is a list of pages, whose bands are interleaved.

    With `ome` metadata, the coarser levels are SubIFDs, where Bio-Formats looks for them. Without
    it they follow the first page, where OpenSlide and GDAL look. `spacing` (micrometres between
    rows and columns) and `first_tags` describe the finest level. `options` go to tifffile.
    """
    with tifffile.TiffWriter(path, bigtiff=bigtiff, byteorder="<", ome=bool(ome)) as writer:
        for number, pages in enumerate(levels):
            bands, height, width = pages[0].shape
            tiles = (
                page.read(*part).transpose(1, 2, 0).astype(dtype)
                for page in pages
                for part in rectangles(height, width, TILE)
            )
            per_cm = 1e4 * width / levels[0][0].shape[2]
            first: Any = {"metadata": ome, "subifds": len(levels) - 1} if ome else {}
            first |= {"extratags": first_tags} if first_tags else {}
            writer.write(
                tiles,
                shape=(height, width, bands) if bands > 1 else (len(pages), height, width),
                dtype=dtype,
                tile=(TILE, TILE),
                subfiletype=int(number > 0),
                resolution=(per_cm / spacing[1], per_cm / spacing[0]) if spacing else (1, 1),
                resolutionunit="centimeter" if spacing else "none",
                buffersize=2**24,
                **{"metadata": None, **options, **({} if number else first)},
            )
