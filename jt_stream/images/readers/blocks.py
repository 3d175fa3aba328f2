"""Images that are decoded in blocks of one size, of which the latest are kept."""

from __future__ import annotations

import itertools
import math
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cachetools
import numpy as np
from numpy.typing import NDArray

from ..base import Image

CACHE_BYTES = 32_000_000
#: Blocks as wide as the image would be decoded again for each tile across, so more of them stay.
STRIP_CACHE_BYTES = 512_000_000
WIDEST_TILE = 2048


class BlockImage(Image):
    """`decode(plane, row, column)` gives a CHW block, which at the border may be cut short."""

    def __init__(
        self,
        path: Path,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        block: tuple[int, int, int],
        decode: Callable[[int, int, int], NDArray[Any]],
    ) -> None:
        super().__init__(path, shape, dtype)
        size, planes = math.prod(block) * dtype.itemsize, shape[0] // block[0]
        count = max(CACHE_BYTES // size, 1)
        if block[2] >= shape[2]:
            strips = -(-shape[1] // block[1])
            count = planes * min(strips, max(STRIP_CACHE_BYTES // (size * planes), 1))
            if count < planes * strips and shape[2] > WIDEST_TILE:
                warnings.warn(
                    f"{path} is in compressed strips, too many to keep, and will be slow to read. "
                    "Convert it to a tiled TIFF, for example with `vips tiffsave IN OUT.tif "
                    "--tile`.",
                    stacklevel=2,
                )
        # Threads that want one block wait for the first to decode it.
        cache: Any = cachetools.LRUCache(count)
        kept = cachetools.cached(cache, condition=threading.Condition(), info=True)
        self._block, self._decode = block, kept(decode)
        self._cache_bytes = count * size

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        result = np.empty((self.shape[0], height, width), self.dtype)
        wanted = (0, self.shape[0]), (top, top + height), (left, left + width)
        for parts in itertools.product(*map(overlaps, wanted, self._block)):
            place, inside, target = zip(*parts, strict=True)
            result[target] = self._decode(*place)[inside]
        return result


def overlaps(span: tuple[int, int], size: int) -> list[tuple[int, slice, slice]]:
    """Each block that meets the span, with what they share as the block and the span count it."""
    start, stop = span
    parts = []
    for index in range(start // size, -(-stop // size)):
        first, last = max(start, index * size), min(stop, (index + 1) * size)
        inside = slice(first - index * size, last - index * size)
        parts.append((index, inside, slice(first - start, last - start)))
    return parts
