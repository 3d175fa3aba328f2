"""Which positions of a map a mask keeps: those that overlap any of its true pixels."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...images.array import ArrayImage
from ...images.base import Image
from ...images.masks import find_tissue, read_mask, require_fit
from ...kernels.operands import Pair
from .axis_maps import NOWHERE, Region, Span

TISSUE = "tissue"


class Mask:
    """It is stretched over the whole of each map, as adaptive max-pooling would stretch it."""

    def __init__(self, pixels: NDArray[np.bool_]) -> None:
        self.pixels = pixels

    @classmethod
    def of(cls, mask: Any, image: Any) -> Mask:
        """From a user's argument, for an image whose type and shape have been checked."""
        if isinstance(mask, str) and mask == TISSUE:
            pixels, name = find_tissue(_opened(image)), "the tissue mask"
        elif isinstance(mask, Image):
            pixels, name = read_mask(mask), f"the mask {mask.path}"
        elif isinstance(mask, np.ndarray | jt.Var):
            pixels, name = _plane(mask.numpy() if isinstance(mask, jt.Var) else mask), "the mask"
        else:
            raise TypeError(
                f'mask must be "{TISSUE}", an array, or the result of js.open_image, not {mask!r}'
            )
        require_fit(pixels, tuple(image.shape)[-2:], name, getattr(image, "path", "the image"))
        return cls(pixels)

    def kept(self, size: Pair, cell: Region) -> NDArray[np.bool_] | bool:
        """For each position of a cell of a map of this size, or for all at once if they agree."""
        spans = [
            (start * have // length, -(-stop * have // length))
            for (start, stop), have, length in zip(cell, self.pixels.shape, size, strict=True)
        ]
        part = self.pixels[slice(*spans[0]), slice(*spans[1])]
        if not (cell.area and part.any()) or part.all():
            return bool(cell.area and part.any())
        for axis in (0, 1):
            have, length, places = self.pixels.shape[axis], size[axis], np.arange(*cell[axis])
            first, stop = places * have // length, -(-(places + 1) * have // length)
            before = np.insert(part.cumsum(axis, np.int32), 0, 0, axis)
            part = before.take(stop - spans[axis][0], axis) > before.take(
                first - spans[axis][0], axis
            )
        return True if part.all() else part

    def box(self, size: Pair, cell: Region) -> Region:
        """The smallest part of the cell with all that is kept."""
        kept = self.kept(size, cell)
        if isinstance(kept, bool):
            return cell if kept else NOWHERE
        found = (np.flatnonzero(kept.any(1 - axis)) + cell[axis].start for axis in (0, 1))
        return Region(*(Span(int(places[0]), int(places[-1]) + 1) for places in found))


def _opened(image: Any) -> Image:
    if isinstance(image, Image):
        return image
    if image.shape[0] != 1:
        raise ValueError("all images of a call share one mask. To find tissue, pass them singly.")
    pixels = image.numpy() if isinstance(image, jt.Var) else image
    return ArrayImage(Path("the image"), lambda: pixels[0])


def _plane(array: NDArray[Any]) -> NDArray[np.bool_]:
    if array.ndim < 2 or not array.size or array.size != array.shape[-2] * array.shape[-1]:
        raise ValueError(
            f"a mask has shape (rows, columns), not {array.shape}. All images of a call share it."
        )
    if array.dtype.kind not in "buif" or (
        array.dtype.kind == "f" and ((array != 0) & (array != 1)).any()
    ):
        raise ValueError(
            "a mask is true or false at each pixel. Compare it with a threshold first."
        )
    return array.reshape(array.shape[-2:]) != 0
