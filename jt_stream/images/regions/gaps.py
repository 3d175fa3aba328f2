"""Missing pixels, or *gaps*: nodata, NaN, and what a file's own mask or alpha band leaves out."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..base import NO_NODATA, Image, full_scale, rectangles, rounded
from ..opened import Opened
from ..readers.blocks import BlockImage
from ..transforms.resample import Nearest, size_within
from ..transforms.views import Derived, Mapped
from ..values.colours import is_missing
from ..volumes import views as volume_views
from ..volumes.base import Volume, slabs
from .masks import MASK_SIDE, PackedMask

BLOCK = 1024


def gaps_of(image: Image) -> Image | None:
    """Return one band that is true at missing pixels, or None if the image can have none."""
    if image._find_gaps:
        return image._find_gaps()
    if isinstance(image, Derived):
        inner = gaps_of(image._source)
        return inner and image._follow(inner)
    coding, parts = image._coding, []
    if coding.choices.nodata == NO_NODATA:
        return None
    if coding.nodata is not None or image.dtype.kind == "f" or coding.alpha & coding.keeps_alpha:
        parts.append(Mapped(image, lambda pixels: is_missing(coding, pixels)[None]))
    if image._dataset and (mask := image._dataset.mask(coding.choices.raw)):
        parts.append(Mapped(Nearest(mask, image.shape[1:]), np.logical_not))
    return union(parts)


def union(gaps: Sequence[Image | None]) -> Image | None:
    if len(parts := [own for own in gaps if own]) < 2:
        return parts[0] if parts else None
    return Mapped(parts[0], lambda *bands: functools.reduce(np.logical_or, bands), *parts[1:])


class Valid(NamedTuple):
    """The pixels of an image that are not missing, found once and kept compressed."""

    shape: tuple[int, ...]
    blocks: dict[tuple[int, int], PackedMask]
    #: The same at a mask's resolution: true where any pixel is valid.
    coarse: PackedMask

    def open(self, path: Path) -> Opened:
        if not self.blocks:
            return self.coarse.open(path)

        def decode(_: int, row: int, column: int) -> NDArray[Any]:
            return self.blocks[row, column].array()[None].view(np.uint8)

        image = BlockImage(path, (1, *self.shape), np.dtype(np.uint8), (1, BLOCK, BLOCK), decode)
        image._is_labels = True
        return image


def find_valid(image: Opened) -> Valid | None:
    """Find the valid pixels, or return None if all are. This may read the whole image."""
    if isinstance(image, Volume):
        return _valid_voxels(image)
    if not (gaps := gaps_of(image)):
        return None
    size, blocks, is_whole = image.shape[1:], {}, True
    cells = size_within(size, MASK_SIDE)
    coarse = np.zeros(cells, bool)
    for top, left, height, width in rectangles(*size, BLOCK):
        valid = ~gaps.read(top, left, height, width)[0]
        is_whole &= bool(is_full := valid.all())
        blocks[top // BLOCK, left // BLOCK] = PackedMask.of(valid)
        rows = np.arange(top, top + height) * cells[0] // size[0]
        columns = np.arange(left, left + width) * cells[1] // size[1]
        part = coarse[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        for axis, places in enumerate(() if is_full else (rows, columns)):
            valid = np.logical_or.reduceat(valid, np.unique(places, return_index=True)[1], axis)
        part |= is_full or valid
    return None if is_whole else Valid(size, blocks, PackedMask.of(coarse))


def _valid_voxels(volume: Volume) -> Valid | None:
    if volume._is_complete:
        return None
    finite = (np.isfinite(slab).all(0) for slab in slabs(volume))
    # A slab without gaps takes no memory while it waits for the others.
    parts = [np.broadcast_to(True, part.shape) if part.all() else part for part in finite]
    if all(part.all() for part in parts):
        return None
    valid = np.concatenate(parts)
    return Valid(volume.shape[1:], {}, PackedMask.of(valid))


def filled(image: Opened, valid: Valid, mean: ArrayLike) -> Opened:
    """Fill each gap with its band's `mean`, given as a fraction of white, as for a Stream."""
    shape = -1, *[1] * len(valid.shape)
    values = rounded(np.reshape(mean, shape) * full_scale(image.dtype), image.dtype)
    if isinstance(image, Volume):
        return complete(
            volume_views.Mapped(image, lambda x: np.where(np.isfinite(x).all(0), x, values))
        )
    kept = valid.open(image.path)
    return complete(Mapped(image, lambda x, k: x if k.all() else np.where(k, x, values), kept))


def complete(image: Opened) -> Opened:
    """Mark an image or volume as having no gaps, so that it is not searched for them."""
    if isinstance(image, Volume):
        volume = volume_views.Mapped(image, np.asarray)
        volume._is_complete = True
        return volume
    result = Mapped(image, np.asarray)
    result._find_gaps, result._coarser = lambda: None, image._coarser
    return result
