"""Opens every slide once before the work starts, and keeps what later steps need. No Jittor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from ...images import open_at
from ...images.band_files import band_names
from ...images.base import Choices, Image
from ...images.opened import Opened, cache_bytes, calibrations_of, coding_of
from ...images.regions.gaps import Valid, find_valid
from ...images.regions.geojson import is_geojson, shapes_mask
from ...images.regions.masks import NothingKept, PackedMask, placed
from ...images.regions.tissue import find_tissue
from ...images.volumes.base import Volume
from ...images.warp import mask_over
from ...stream.plan.mask import Mask
from .fingerprints import Watched
from .labels import Slide
from .table import Problems
from .volumes import open_scan_mask


class Masking(NamedTuple):
    """What a run leaves out of its slides."""

    #: "tissue" or a file, for slides that have no mask of their own.
    default: str | None = None
    #: Those of a GeoJSON mask that count, or none for all.
    classes: Sequence[str] = ()


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    bands: list[str] | None
    #: Of each of its files.
    calibrations: list[Any]
    cache_bytes: int
    #: The share of the slide that its mask keeps. A slide at 0 is left out.
    kept: float
    #: The user's mask, less the gaps.
    mask: PackedMask | None
    valid: Valid | None
    #: One for each of `Slide.files`.
    files: list[Watched]
    #: What the task has found out about the slide's labels.
    census: Any = None

    @property
    def fingerprints(self) -> list[str]:
        return [file.fingerprint for file in self.files]


def open_drawn(path: Path, image: Opened) -> Image:
    """A raster of labels or a mask, turned as its image is, and with the same leave to guess."""
    choices = coding_of(image).choices
    own = Choices(orient=choices.orient, raw=choices.raw, guess=choices.guess)
    return open_at([path], None, None, own, labels=True)


def open_mask(source: str | Path, image: Opened, masking: Masking) -> NDArray[np.bool_]:
    """The slide's tissue or a file, at low resolution and over the whole image."""
    if isinstance(image, Volume):
        return open_scan_mask(source, image)
    if source == "tissue":
        return placed(find_tissue(image), image, image, "its tissue mask")
    if is_geojson(source):
        drawn = shapes_mask(Path(source), image, masking.classes)
        return placed(drawn, image, image, f"the mask {source}")
    return mask_over(open_drawn(Path(source), image), image)


def examine(slide: Slide, image: Opened, masking: Masking, files: Sequence[Watched] = ()) -> Header:
    """Raises `NothingKept` for a slide of which no pixel is left."""
    source = slide.mask or masking.default
    mask = open_mask(source, image, masking) if source else None
    if valid := find_valid(image):
        coarse = valid.coarse.array()
        mask = coarse if mask is None else coarse & Mask(mask).over(coarse.shape)
        if not mask.any():
            raise NothingKept(f"{image.path} is all background: it has only nodata or NaN")
    kept, packed = (1.0, None) if mask is None else (float(mask.mean()), PackedMask.of(mask))
    return _header(image, files)._replace(kept=kept, mask=packed, valid=valid)


def _header(image: Opened, files: Sequence[Watched]) -> Header:
    facts = (
        image.shape,
        image.dtype.name,
        band_names(image),
        calibrations_of(image),
        cache_bytes(image),
    )
    return Header(*facts, 0.0, None, None, list(files))


def survey(
    slides: Sequence[Slide],
    open_slide: Callable[[Slide], Opened],
    masking: Masking,
    count_classes: Callable[[Slide, Opened, Header], Any],
    problems: Problems,
) -> dict[int, Header]:
    """Opens every slide, mask and file of labels. The headers are by row."""
    headers = {}
    for slide in tqdm(slides, "opening slides", leave=False, delay=2, disable=None):
        with problems.noting(slide.row):
            files, image = list(map(Watched, slide.files)), open_slide(slide)
            try:
                header = examine(slide, image, masking, files)
            except NothingKept:
                headers[slide.row] = _header(image, files)
            else:
                headers[slide.row] = header._replace(census=count_classes(slide, image, header))
    kinds = [f"{header.shape[0]} channel(s) of {header.dtype}" for header in headers.values()]
    is_partly_scaled = {any(own.calibrations) for own in headers.values()} == {True, False}
    cause = "; only some state a scale and offset" if is_partly_scaled else ""
    for usual, _ in Counter(kinds).most_common(1):
        for row, kind in zip(headers, kinds, strict=True):
            if kind != usual:
                problems.add(row, f"has {kind}, and most slides have {usual}{cause}")
    return headers


def shared_bands(headers: dict[int, Header], problems: Problems) -> list[str] | None:
    """The names that the scenes' bands share. Those that differ in every scene, as dates do,
    say nothing."""
    named = {row: header.bands for row, header in headers.items() if header.bands}
    for usual, count in Counter(map(tuple, named.values())).most_common(1):
        is_usual = 2 * count > len(named)
        for row, own in named.items():
            if tuple(own) != usual and (is_usual or sorted(own) == sorted(usual)):
                problems.add(
                    row, f"has the bands {', '.join(own)}, and other scenes have {', '.join(usual)}"
                )
        return list(usual) if is_usual else None
    return None
