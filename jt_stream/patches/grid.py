"""Cuts an image into patches, and reads batches of them ahead of their use."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..images.features import MOST_PATCHES
from ..stream.arguments.gaps import valid_pixels, without_gaps
from ..stream.arguments.masks import given_mask, mask_from
from ..stream.arguments.sources import image_source
from ..stream.plan.mask import Mask
from ..stream.plan.regions import Region
from ..stream.storage.source import shape_of

#: The batches that are read while one is computed.
AHEAD = 2


def positions_in(shape: Sequence[int], size: int, mask: Mask | None) -> NDArray[np.int64]:
    """Return the top and left of each patch that overlaps the mask, in raster order.

    The last row and column move back to end at the image's edge, so that none needs padding.
    """
    tops, lefts = (np.arange(0, n, size).clip(0, max(n - size, 0)) for n in shape)
    if len(tops) * len(lefts) > MOST_PATCHES:
        raise ValueError(
            f"{shape[0]} x {shape[1]} pixels make more than {MOST_PATCHES:,} patches of {size}. "
            "Open the image at a coarser resolution."
        )
    kept = np.ones((len(tops), len(lefts)), bool)
    if mask:
        rows, (first, stop) = (
            (starts * have // n, np.minimum(-(-(starts + size) * have // n), have))
            for starts, have, n in zip((tops, lefts), mask.pixels.shape, shape, strict=True)
        )
        for line, top, bottom in zip(kept, *rows, strict=True):
            before = np.append(0, mask.pixels[top:bottom].any(0).cumsum())
            line[:] = before[stop] > before[first]
    down, across = np.nonzero(kept)
    return np.column_stack([tops[down], lefts[across]])


class Grid:
    """The patches of one image that its mask keeps, normalised as a `Stream` would."""

    def __init__(
        self, image: Any, size: int, mask: Any, mean: NDArray[Any], std: NDArray[Any]
    ) -> None:
        image = image.numpy() if isinstance(image, jt.Var) else image
        self._source, self._size = image_source("image", image, mean, std), size
        if len(shape := shape_of(image)) != 4 or shape[0] != 1:
            raise ValueError(f"patches are cut from one image, of shape (1, C, H, W), not {shape}")
        if valid := valid_pixels(image):
            self._source.fill_gaps(valid)
        mask = None if given_mask(mask, image) is None else mask_from(mask, image)
        kept = without_gaps(mask, [valid] if valid else [], to_file=True)
        self.positions = positions_in(shape[2:], size, kept)
        self.cache_bytes, self.patch_shape = self._source.cache_bytes, (shape[1], size, size)

    def _read(self, index: int, out: NDArray[Any]) -> None:
        """Fill in one patch. Beyond an image that is smaller than a patch lies the mean."""
        height, width = np.minimum(self._source.shape[2:], self._size).tolist()
        pixels = self._source.stored(Region.at(self.positions[index].tolist(), (height, width)))[0]
        scale, shift = self._source.affine.T.astype(out.dtype)[..., None, None]
        out[:, :height, :width] = pixels * scale + shift

    def batches(
        self, groups: Sequence[Sequence[int]], dtype: str, threads: int
    ) -> Iterator[NDArray[Any]]:
        """Yield the pixels of each group of patches, which other threads have read meanwhile."""
        waiting, pool = collections.deque[Any](), ThreadPoolExecutor(threads)
        try:
            for number in range(len(groups) + AHEAD):
                if number < len(groups):
                    batch = np.zeros((len(groups[number]), *self.patch_shape), dtype)
                    waiting.append((batch, pool.map(self._read, groups[number], batch)))
                if number >= AHEAD:
                    batch, tasks = waiting.popleft()
                    list(tasks)  # which waits, and raises what they raised
                    yield batch
        finally:
            pool.shutdown(cancel_futures=True)
