"""`Pixels`: brings each tile's part of the images to the device, one tile ahead of the kernels."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.device.memory import Memory, holding, uses_gpu_memory
from ..counters import COUNTS
from ..plan.grid import Grid
from ..plan.regions import Region, Tile
from ..storage.source import Source
from ..storage.store import DECODED, Claim, Stores
from .device import reading_threads

#: A source's stage, and a region of it.
Key = tuple[int, Region]


class Pixels:
    """Reads the sources. With a GPU, it caches regions for later passes, there or on the host."""

    def __init__(self, sources: Mapping[int, Source], grid: Grid, stores: Stores) -> None:
        self._sources, self._grid, self._stores = sources, grid, stores
        self._on_gpu: dict[Key, Memory] = {}
        self._claims: dict[Key, tuple[str, Claim]] = {}

    def _cache_kind(self, key: Key) -> str:
        """Return the kind of store in which a region is cached, or "" if there is no room."""
        source = self._sources[key[0]]
        nbytes = math.prod(source.shape[:2]) * key[1].area * np.dtype(source.read_as).itemsize
        for kind in ("pixels", DECODED)[: uses_gpu_memory() * (1 + source.is_decoded)]:
            if key not in self._claims and (claim := self._stores.claim(kind, nbytes)):
                self._claims[key] = kind, claim
        return self._claims[key][0] if key in self._claims else ""

    @contextlib.contextmanager
    def reader(
        self, stages: Iterable[int]
    ) -> Iterator[Callable[[Sequence[Tile]], dict[int, Memory]]]:
        """Give a function that returns the first of some tiles' pixels, and prefetches the rest."""
        threads, stages = reading_threads(), list(stages)
        pool = ThreadPoolExecutor(threads, "jt_stream-reader")
        ahead: dict[Key, Callable[[], NDArray[Any]]] = {}

        def keys(tiles: Sequence[Tile]) -> list[Key]:
            every = ((stage, self._grid.held(stage, tile)) for tile in tiles for stage in stages)
            return [key for key in every if key[1].area]

        def start(key: Key) -> Callable[[], NDArray[Any]]:
            return self._sources[key[0]].start(
                key[1], pool, threads, self._cache_kind(key) == DECODED
            )

        def take(key: Key) -> Memory:
            if uses_gpu_memory() and key in self._on_gpu:
                return self._on_gpu[key]
            memory = holding((ahead.pop(key, None) or start(key))())
            if self._cache_kind(key) == "pixels":
                self._on_gpu[key] = memory
            return memory

        def read(tiles: Sequence[Tile]) -> dict[int, Memory]:
            asked = time.perf_counter()
            found = {key[0]: take(key) for key in keys(tiles[:1])}
            ahead.clear()
            ahead.update({key: start(key) for key in keys(tiles[1:]) if key not in self._on_gpu})
            COUNTS["host seconds"] += time.perf_counter() - asked
            return found

        try:
            yield read
        finally:
            pool.shutdown(cancel_futures=True)
