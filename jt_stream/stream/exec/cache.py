"""The cache of tile programs, which outlives a call, so that later steps lower nothing."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import cachetools

from ..counters import COUNTS
from ..plan.geometry import TileGeometry
from .lowering.specs import PhaseSpec
from .program import TileProgram

#: MobileNetV2 at tiles 128 and 768 and ResNet-18 at 256 and 768 take 12 MB together.
CACHE_BYTES = 48_000_000
_PROGRAMS = cachetools.LRUCache[Hashable, TileProgram](CACHE_BYTES, lambda own: own.nbytes)
_LOCK = threading.Lock()


@functools.lru_cache(1024)
def _token(spec: PhaseSpec) -> object:
    """Return one object for all equal specs, which are too slow to compare for every tile."""
    return object()


def clear() -> None:
    with _LOCK:
        _PROGRAMS.clear()


class Programs:
    """Finds the programs of one pass in the cache, and lowers those that are missing."""

    def __init__(self, lower: Callable[..., TileProgram], spec: PhaseSpec) -> None:
        self._lower, self._spec, self._token = lower, spec, _token(spec)

    def of(self, geometry: TileGeometry, tile: Any) -> TileProgram:
        key = self._lower, self._token, geometry.key, tile
        with _LOCK:
            program = _PROGRAMS.get(key)
        if program is None:
            COUNTS["programs lowered"] += 1
            program = self._lower(self._spec, geometry.stages, tile)
            if program.nbytes <= CACHE_BYTES:
                with _LOCK:
                    _PROGRAMS[key] = program
        return program
