"""Images that are decoded in blocks of one size, with a cache of the most recent blocks."""

from __future__ import annotations

import itertools
import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import cachetools
import numpy as np
from numpy.typing import NDArray

from ..base import TO_TILED_TIFF, Image

CACHE_BYTES = 32_000_000
#: Strips would be decoded again for each tile in a row, so their cache is larger.
STRIP_CACHE_BYTES = 512_000_000
WIDEST_TILE = 2048


class BlockImage(Image):
    """An image whose CHW blocks come from `decode(plane, row, column)`. Edge ones may be short."""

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
                    + TO_TILED_TIFF,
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
        for index, inside, target in overlaps(wanted, self._block):
            result[target] = self._decode(*index)[inside]
        return result


def overlaps(spans: Iterable[tuple[int, int]], block: Iterable[int]) -> Iterator[tuple[Any, ...]]:
    """Yield each block that meets a box: its index, and their overlap as slices of each."""
    for parts in itertools.product(*map(_overlaps_on_axis, spans, block)):
        yield tuple(zip(*parts, strict=True))


def _overlaps_on_axis(span: tuple[int, int], size: int) -> Iterator[tuple[int, slice, slice]]:
    start, stop = span
    for index in range(start // size, -(-stop // size)):
        first, last = max(start, index * size), min(stop, (index + 1) * size)
        inside = slice(first - index * size, last - index * size)
        yield index, inside, slice(first - start, last - start)
