"""Read masks at low resolution, and align them with their image."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from ..base import Image
from ..opened import Opened
from ..readers.array import ArrayImage
from ..transforms.resample import size_within, thumbnail
from ..transforms.views import Mapped
from ..values.colours import colour_bands, has_transparency, is_visible
from ..values.labels import is_coloured, is_marked, require_same_orientation
from ..volumes.arrays import in_memory

#: The longest side at which a mask is held.
MASK_SIDE = 4096
#: A mask's aspect ratio may differ from its image's by this fraction.
ALIKE = 0.05
#: A part of a mask below this fraction is too small to make the mask ambiguous.
SPECKS = 0.01


class NothingKept(ValueError):
    """The error for a mask that keeps no pixel of its image."""


def read_mask(image: Image) -> NDArray[np.bool_]:
    """Return a mask that is true at nonzero pixels, or where black is drawn on transparency."""
    coding = image._coding
    marked = _anywhere(image, lambda pixels: is_marked(coding, pixels))
    if not has_transparency(coding):
        return marked
    visible = _anywhere(image, lambda pixels: is_visible(coding, pixels))
    zeros, clear = (visible & ~marked).sum(), (~visible).sum()
    in_doubt = clear > SPECKS * zeros and zeros > SPECKS * marked.sum()
    if not marked.any():
        is_drawn, in_doubt = clear > 0, 0 < clear < zeros / 10
    elif coding.palette is not None:
        is_drawn = in_doubt and (clear > zeros or coding.palette[:3, 0].any())
    else:  # beside other colours, black is a drawn colour too; beside grey, it is the number 0
        is_drawn = in_doubt and clear > zeros
        is_drawn = (
            is_drawn and _anywhere(image, lambda p: is_coloured(colour_bands(coding, p))).any()
        )
    if in_doubt:
        coding.choices.doubt(
            f"the mask {image.path} is transparent in places and zero in others, so its zeros may "
            "be drawn or blank. Save it as white on black."
        )
    return visible if is_drawn else marked


def _anywhere(image: Image, test: Callable[[NDArray[Any]], NDArray[Any]]) -> NDArray[np.bool_]:
    """Return a low-resolution mask that is true where any stored pixel passes the test."""
    finest, *coarser = (
        Mapped(level._numbers or level, lambda pixels: test(pixels)[None].astype(np.float32))
        for level in (image, *image._coarser)
    )
    finest._coarser = coarser
    return thumbnail(finest, MASK_SIDE)[0] > 0


def mask_as_opened(path: Path, mask: NDArray[np.bool_]) -> Opened:
    """Wrap a mask that covers its whole image as labels, which can be augmented with it."""
    if mask.ndim == 3:
        return in_memory(path, mask[None])
    image = ArrayImage(path, mask[None].astype(np.uint8).view)
    image._is_labels, image._bounds = True, ((0, 1), (0, 1))
    return image


class PackedMask(NamedTuple):
    """A boolean mask, compressed to a few kilobytes."""

    shape: tuple[int, ...]
    bits: bytes
    is_empty: bool

    @classmethod
    def of(cls, mask: NDArray[np.bool_]) -> PackedMask:
        return cls(mask.shape, zlib.compress(np.packbits(mask).data, 1), not mask.any())

    def array(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(zlib.decompress(self.bits), np.uint8)
        return np.unpackbits(bits, count=math.prod(self.shape)).reshape(self.shape).view(bool)

    def open(self, path: Path) -> Opened:
        return mask_as_opened(path, self.array())


def placed(mask: NDArray[np.bool_], origin: Any, image: Any, name: str) -> NDArray[np.bool_]:
    """Check the mask that was read from `origin`, and return it over the whole image.

    A mask may cover just the scanned part of a slide, which is all that some viewers show.
    """
    size, bounds = tuple(image.shape)[-2:], getattr(image, "_bounds", None)
    require_same_orientation(origin, image)
    if bounds and not getattr(origin, "_bounds", None) and _is_cropped(mask, image, name):
        mask = _on_canvas(mask, size, bounds)
    require_proportion(mask.shape, size, name)
    if not mask.any():
        raise NothingKept(
            f"{getattr(image, 'path', 'the image')} is all background: {name} is zero everywhere, "
            "or transparent or nodata"
        )
    return mask


def require_proportion(shape: Sequence[int], size: Sequence[int], name: str) -> None:
    pairs = (itertools.combinations(own, 2) for own in (shape, size))
    if not all(map(_fits, *pairs)):
        ours, theirs = (" x ".join(map(str, own)) for own in (shape, size))
        raise ValueError(f"{name} is {ours}, which is not in proportion to {theirs}")


def _misfit(shape: Sequence[int], size: Sequence[float]) -> float:
    """Return by how many of its own pixels a mask is out of proportion to an image."""
    return abs(shape[0] * size[1] - shape[1] * size[0]) / max(size)


def _fits(shape: Sequence[int], size: Sequence[float]) -> bool:
    return _misfit(shape, size) <= ALIKE * shape[0] * size[1] / max(size) + 1


def _is_cropped(mask: NDArray[np.bool_], image: Any, name: str) -> bool:
    """Return whether a mask shows only the scanned part of a slide."""
    size, bounds = image.shape[1:], image._bounds
    scanned = [length * (stop - start) for length, (start, stop) in zip(size, bounds, strict=True)]
    if not (_fits(mask.shape, scanned) and _fits(mask.shape, size)):
        return _fits(mask.shape, scanned)

    def evidence(own: Sequence[float]) -> tuple[bool, bool]:
        """Return whether the mask has exactly these proportions, and a pyramid level's size."""
        step = 2 ** round(np.log2(max(own) / max(mask.shape)))
        return _misfit(mask.shape, own) <= 1, abs(max(own) / step - max(mask.shape)) <= 1

    if evidence(scanned) != evidence(size):
        return evidence(scanned) > evidence(size)
    image._coding.choices.doubt(
        f"{name} fits both the slide's whole canvas and its scanned part. Make it 1/32 of the one "
        "that it shows."
    )
    return _misfit(mask.shape, scanned) < _misfit(mask.shape, size) - 1


def _on_canvas(mask: NDArray[np.bool_], size: Sequence[int], bounds: Any) -> NDArray[np.bool_]:
    canvas = np.zeros(size_within(size, MASK_SIDE), bool)
    rows, columns = (
        slice(first := min(round(start * n), n - 1), max(round(stop * n), first + 1))
        for (start, stop), n in zip(bounds, canvas.shape, strict=True)
    )
    part = canvas[rows, columns]
    picture = PIL.Image.fromarray(mask.astype(np.float32))
    part[...] = np.asarray(picture.resize(list(part.shape[::-1]), PIL.Image.Resampling.BOX)) > 0
    return canvas
