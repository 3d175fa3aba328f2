"""Open image files of any size, and read rectangles of them.

`readers` give a file's stored numbers, `values` turn them into colours, measurements or labels, and
`transforms` resample them. `volumes` does the same in 3-D. None of it imports Jittor.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections.abc import Sequence
from pathlib import Path

from .band_files import BandFiles
from .base import NO_NODATA, Choices, Image, Raster, possible_nodata
from .readers.array import open_npy
from .readers.dicom_slides import file_of_folder, is_dicom_slide
from .readers.geodata import Dataset, has_sidecar, open_gdal
from .readers.other_files import not_an_image
from .readers.picture import open_picture
from .readers.slide import open_slide
from .readers.tiff import open_tiff
from .transforms.resample import at_resolution
from .transforms.views import Turned, share_grid
from .values.colours import as_picture
from .values.labels import as_labels
from .warp import on_grid_of

__all__ = ["Image", "open_image"]

#: For each EXIF orientation: what a viewer does, in words and as a transposition and two flips.
ORIENTATIONS = {
    2: ("mirrored", False, (False, True)),
    3: ("turned upside down", False, (True, True)),
    4: ("mirrored", False, (True, False)),
    5: ("transposed", True, (False, False)),
    6: ("turned to the right", True, (False, True)),
    7: ("transposed", True, (True, True)),
    8: ("turned to the left", True, (True, False)),
}


def open_image(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    level: int | None = None,
    mpp: float | None = None,
    *,
    labels: bool = False,
    alpha: bool | None = None,
    channel_axis: int | None = None,
    orient: bool | None = None,
    nodata: float | str | None = None,
    raw: bool = False,
    like: Image | None = None,
    class_property: str | None = None,
) -> Image:
    """Open a slide, a TIFF, a PNG, a JPEG, JPEG 2000, a VRT or a .npy file, by its content.

    The result has `.shape` (C, H, W), `.dtype`, `.mpp` and `.read(top, left, height, width)`. It is
    at full resolution, at a `level` of the file's pyramid, or resampled to `mpp` micrometres per
    pixel. A PNG or JPEG is decoded whole, now; all else is read piece by piece. With `labels`, it
    has the stored numbers or palette indices, which are never scaled, recoloured or blended.

    An ambiguous file is refused until an argument settles it: whether the last of two or
    four bands is `alpha`; the `channel_axis`, 0 or -1, of a saved array; and, where labels meet it,
    whether to `orient` the pixels as the file asks viewers to. `nodata` marks missing pixels, or is
    "none". A file's scale and offset are applied, which gives float32, unless it is opened `raw`.

    A list of files gives all their bands, on the finest one's grid. With `like`, an opened image,
    the result is on that one's grid, and the file may be GeoJSON, a GeoPackage or a shapefile,
    whose shapes become labels by their `class_property`.
    """
    files = [Path(own) for own in (path if isinstance(path, list | tuple) else [path])]  # type: ignore[arg-type]
    if not files:
        raise ValueError("the list of files is empty")
    if like is not None and not (isinstance(like, Image) and level is None and mpp is None):
        raise ValueError("like must be the result of open_image, and goes without level and mpp")
    if like and len(files) == 1:
        from .regions.shape_files import has_shapes  # shapely is slow to import
        from .regions.shapes import shapes_as_labels

        if has_shapes(files[0]):
            return shapes_as_labels(files[0], like, class_property)[0]
    image = open_at(files, level, mpp, Choices(alpha, channel_axis, orient, nodata, raw), labels)
    return on_grid_of(image, like, announce=True) if like else image


def open_at(
    files: Sequence[Path],
    level: int | None,
    mpp: float | None,
    choices: Choices,
    labels: bool = False,
) -> Image:
    """Open files at a pyramid `level` or at `mpp`, or else at full resolution."""
    if level is not None and mpp is not None:
        raise ValueError("pass level or mpp, not both")
    if mpp is not None and not (isinstance(mpp, numbers.Real) and 0 < mpp < math.inf):
        raise ValueError(f"mpp must be a positive number of micrometres per pixel, not {mpp!r}")
    levels = open_levels(files, choices, labels)
    if mpp is not None:
        return at_resolution(levels[0], mpp)
    if level is not None and not (isinstance(level, numbers.Integral) and 0 <= level < len(levels)):
        raise ValueError(f"{files[0]} has levels 0 to {len(levels) - 1}, and no level {level!r}")
    return levels[level or 0]


def open_levels(files: Sequence[Path], choices: Choices, labels: bool = False) -> list[Image]:
    """Open a pyramid's levels, finest first. Of several files, only the levels that all have."""
    check_choices(choices)
    pyramids = [_levels(file, choices, labels) for file in files]
    levels: list[Image] = (
        pyramids[0] if len(files) == 1 else [BandFiles(own) for own in zip(*pyramids, strict=False)]
    )
    for index, image in enumerate(levels):
        image._coarser = levels[index + 1 :]
    return levels


def _levels(file: Path, choices: Choices, labels: bool) -> list[Image]:
    """Open one file's levels, each with its coding, resolution and orientation applied."""
    raster, levels = _raster(file, choices), []
    coding, assumed = dataclasses.replace(raster.coding, choices=choices), choices.assumed_mpp
    dataset = raster.dataset or (Dataset(file) if has_sidecar(file) else None)
    if dataset and dataset.file and not choices.raw:  # even raw geodata needs rasterio
        coding = dataset.described(coding)
    if choices.nodata is not None:
        given = None if isinstance(choices.nodata, str) else choices.nodata
        coding = dataclasses.replace(coding, nodata=possible_nodata(given, raster.levels[0].dtype))
    if (turn := ORIENTATIONS.get(raster.orientation)) and choices.orient is None:
        coding = dataclasses.replace(coding, unsettled_turn=turn[0])
    if assumed and raster.spacing and abs(sum(raster.spacing) / 2 / assumed - 1) > 0.05:
        choices.doubt(
            f"{file} states {sum(raster.spacing) / 2:.3g} micrometres per pixel, and {assumed:.3g} "
            "was given for it. Correct the one that is wrong, or pass --mpp-column none."
        )
    for level in raster.levels:
        level._coding = (level._numbers or level)._coding = coding
        level._dataset = dataset
        level._place_in(
            raster.levels[0], raster.spacing or ((assumed, assumed) if assumed else None)
        )
        share_grid(level._numbers or level, level)
        levels.append(as_labels(level) if labels else as_picture(level))
        levels[-1]._is_labels = bool(labels)
    return [Turned(level, *turn[1:]) for level in levels] if turn and choices.orient else levels


def check_choices(choices: Choices) -> None:
    for name in ("alpha", "orient", "raw", "stretch", "guess"):
        if (value := getattr(choices, name)) not in (None, True, False):
            raise ValueError(f"{name} must be True, False or None, not {value!r}")
    if not (choices.nodata in (None, NO_NODATA) or isinstance(choices.nodata, numbers.Real)):
        raise ValueError(f'nodata must be a number, "none" or None, not {choices.nodata!r}')
    if choices.channel_axis not in (None, 0, -1, 2):
        raise ValueError(f"channel_axis must be 0, -1 or None, not {choices.channel_axis!r}")


def _raster(file: Path, choices: Choices) -> Raster:
    """Read a file with the first reader that recognises its content."""
    if file.is_dir() and is_dicom_slide(file):
        file = file_of_folder(file)
    with file.open("rb") as stream:  # a missing or unreadable file raises the system's own error
        start = stream.read(8)
    # The order matters: a MIRAX slide starts as a JPEG does.
    for reader in (open_npy, open_slide, open_picture, open_tiff, open_gdal):
        if raster := reader(file, start, choices):
            return raster
    raise not_an_image(file)
