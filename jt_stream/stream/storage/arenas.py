"""The process's one spare arena, which goes from pass to pass with the maps retained behind it.

Fresh memory costs up to a second per gigabyte to touch, and so is not asked for again at each pass.
Retained maps are a cache: the latest call has them, and an earlier one recomputes its own.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from ...kernels.device import memory

#: By the user of the last pass, so that the memory goes when that does.
_SPARE: weakref.WeakKeyDictionary[Any, Block] = weakref.WeakKeyDictionary()


class Block:
    """Memory for the programs of one call, and behind that, for what its tiles retain."""

    def __init__(self, size: int) -> None:
        self.arena, self.size = memory.new_arena(size), size
        self.clear(None, size)

    def clear(self, call: object, start: int) -> None:
        self.call, self.start, self._free = call, start, start
        self._offsets: dict[Hashable, int] = {}

    def holds(self, key: Hashable) -> bool:
        return key in self._offsets

    def place(self, key: Hashable, size: int) -> int:
        """The offset of one tile's retained maps. With the key None they last for one program."""
        if not size:
            return self.start
        if key is None:
            self.clear(self.call, self.start)
        elif key not in self._offsets:
            self._offsets[key], self._free = self._free, self._free + size
        offset = self._offsets.get(key, self.start)
        assert offset + size <= self.size, "the tiles retain more than the plan gives them"
        return offset


class Lease:
    """One call's claim to the spare block. With `exact`, a larger one would break a budget."""

    def __init__(self, user: object, arena_bytes: int, retained_bytes: int, exact: bool) -> None:
        self._user, self._call, self._exact = user, object(), exact
        self._arena_bytes, self._size = arena_bytes, arena_bytes + retained_bytes

    def _fits(self, block: Block) -> bool:
        large = self._exact and block.size > 1.02 * self._size
        return (
            block.size >= self._size
            and not large
            and block.arena.uses_gpu_memory == memory.uses_gpu_memory()
        )

    @contextlib.contextmanager
    def block(self) -> Iterator[Block]:
        """Nobody else gets the block meanwhile. At the end, all that was read from it has arrived.

        After an error it is freed.
        """
        block = next(filter(self._fits, _take()), None) or Block(self._size)
        if block.call is not self._call:
            block.clear(self._call, self._arena_bytes)
        try:
            yield block
            block.arena.finish()
        finally:
            block.arena.abandon()
        release()
        _SPARE[self._user] = block


def _take() -> Iterator[Block]:
    with contextlib.suppress(KeyError):
        yield _SPARE.popitem()[1]


def release() -> None:
    _SPARE.clear()


def spare_bytes() -> int:
    """Of host memory."""
    return sum(block.size for block in _SPARE.values() if not block.arena.uses_gpu_memory)
