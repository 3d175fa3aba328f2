"""Find the image in a TIFF of any layout, through tifffile."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tifffile
from tifffile import PHOTOMETRIC

from ..base import Choices, Image, Raster, damaged, full_scale
from ..values.calibration import SIGNED, Signed, of_imagej
from .array import FEWER, doubt_axis
from .geodata import Dataset
from .tiff_pages import Pages, Unsupported
from .tiff_tags import GDAL_METADATA, coding_from_tags, is_georeferenced, nodata_of, spacing_of

SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
ORIENTATION = 274
#: Pages with fewer columns than this are taken for the rows of one image.
NARROWEST = 32


@contextlib.contextmanager
def reading(path: Path) -> Iterator[tifffile.TiffFile]:
    """Yield the open TIFF, and turn tifffile's errors into ones that name the file."""
    try:
        with tifffile.TiffFile(path) as file:
            yield file
    except Unsupported as error:
        raise ValueError(f"{path} {error}") from None
    except (MemoryError, ImportError, Warning):
        raise
    except Exception as error:  # a damaged header fails in any number of ways
        if str(error).startswith(str(path)):
            raise
        raise damaged(path, error) from error


def open_tiff(path: Path, start: bytes, choices: Choices) -> Raster | None:
    if not start.startswith(SIGNATURES):
        return None
    with reading(path) as file:
        # A label or an overview may come before the scan.
        sizes = [series.size * (not series.keyframe.is_mask) for series in file.series]
        series = file.series[number := sizes.index(max(sizes))]
        _require_all_planes(path, file, choices)
        as_rows = _has_channels_last(path, series, choices)
        levels = [_pages(path, level, as_rows) for level in series.levels]
        if (count := sizes.count(series.size)) > 1:
            choices.doubt(
                f"{path} holds {count} images of one size. Save them as the channels of one image, "
                "or each in a file of its own. A volume opens with js.open_volume."
            )
        is_geodata = is_georeferenced(series.keyframe) or GDAL_METADATA in series.keyframe.tags
        is_geodata |= any(other.keyframe.is_mask for other in file.series)
        raster = raster_of(levels, spacing_of(file, number), choices)
        calibration = None if choices.raw else of_imagej(path, file.imagej_metadata)
        if calibration == SIGNED and series.dtype == "uint16":
            raster = raster._replace(levels=list(map(Signed, raster.levels)))
        else:
            coding = dataclasses.replace(raster.coding, calibration=calibration)
            raster = raster._replace(coding=coding)
        return raster._replace(dataset=Dataset(path) if is_geodata else None)


def raster_of(
    levels: Sequence[Pages], spacing: tuple[float, float] | None, choices: Choices
) -> Raster:
    key, images = levels[0].key, list(map(_stored, levels))
    coding = coding_from_tags(key, images[-1], choices)
    return Raster(images, coding, spacing, int(key.tags.valueof(ORIENTATION, 1)))


def _stored(pages: Pages) -> Image:
    """Return a level's numbers. Tiles that a scanner left out are white, but nodata as labels."""
    key = pages.key
    numbers = pages.image(nodata_of(key) or 0)
    is_slide = key.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and not key.is_geotiff
    if not (is_slide and pages.is_sparse):
        return numbers
    image = pages.image(full_scale(key.dtype))
    image._numbers = numbers
    return image


def _require_all_planes(path: Path, file: tifffile.TiffFile, choices: Choices) -> None:
    """Refuse a file with fewer planes than its description names. tifffile would accept it."""
    key, found = file.series[0].keyframe, sum(series.size for series in file.series)
    stated = int((file.imagej_metadata or {}).get("images", 0))
    if key.shaped_description:
        shape = tuple(
            tifffile.tifffile.shaped_description_metadata(key.shaped_description)["shape"]
        )
        stated = math.prod(shape) // key.size if shape[-key.ndim :] == key.shape else 0
    if found >= stated * key.size // (key.samplesperpixel if file.is_imagej else 1):
        return
    lack = f"it has {found // key.size} of the {stated} planes that its description names"
    if file.filehandle.size > sum(key.databytecounts) * (found / key.size + 0.5) + 4096:
        raise EOFError(lack)
    # The description may have been copied from the file that this plane was taken from.
    choices.doubt(f"{path} may be incomplete: {lack}. Copy it again, or save it without that.")


def _has_channels_last(path: Path, series: Any, choices: Choices) -> bool:
    """Detect an (H, W, C) array, which tifffile saves as H pages of W x C unless C is 3 or 4."""
    key = series.keyframe
    shape = series.size // key.size, key.imagelength, key.imagewidth
    if shape[0] == 1 or key.samplesperpixel > 1:
        return False
    if choices.channel_axis is not None:
        return choices.channel_axis != 0
    if series.axes.endswith(("YXC", "YXS")):
        return True
    last = FEWER * shape[2] <= min(shape[:2])
    could_be_first = FEWER * shape[0] <= min(shape[1:]) or "C" in series.axes
    if last == could_be_first or (last and shape[2] >= NARROWEST):
        doubt_axis(path, shape, choices)
    return last


def _pages(path: Path, series: Any, as_rows: bool) -> Pages:
    key, pages = series.keyframe, list(series.pages)
    lengths = zip(series.axes, series.shape, strict=True)
    if extra := [axis for axis, n in lengths if n > 1 and axis not in "YXSCQI"]:
        raise Unsupported(f"has planes along {' and '.join(extra)}. Save one plane of it.")
    if any(page is None or page.parent is not series.parent for page in pages):
        raise Unsupported("lacks some of its planes, or keeps them in other files. Save it as one.")
    count = series.size // key.size
    listed = len(pages) == count or (len(pages) == 1 and key.is_contiguous and key.is_final)
    if not listed or series.size % key.size or key.imagedepth > 1:
        raise Unsupported("is not a flat image. Save one plane of it as a tiled TIFF.")
    if key.dtype is None or key.dtype.kind == "c":
        raise Unsupported("holds a type of number that is not read. Save it as float32.")
    return Pages(path, pages, count, as_rows)
