"""The process's one spare memory block, which successive passes reuse.

Fresh memory costs up to a second per gigabyte to touch, so it is not allocated anew for each pass.
The retained maps in the block are a cache: the latest call has them, and an earlier one recomputes.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from ...kernels.device import memory

#: The spare block, keyed by the Stream that last used it, so that it is freed with that Stream.
_SPARE: weakref.WeakKeyDictionary[Any, Block] = weakref.WeakKeyDictionary()


class Block:
    """The arena of one call's programs, followed by the maps that its tiles retain."""

    def __init__(self, size: int) -> None:
        self.arena, self.size = memory.new_arena(size), size
        self.clear(None, size)

    def clear(self, call: object, start: int) -> None:
        self.call, self.start, self._free = call, start, start
        self._offsets: dict[Hashable, int] = {}

    def holds(self, key: Hashable) -> bool:
        return key in self._offsets

    def place(self, key: Hashable, size: int) -> int:
        """Return the offset of one tile's retained maps. The key None lasts for one program."""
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
    """One call's right to the spare block. With `exact`, a larger block would break a budget."""

    def __init__(self, user: object, arena_bytes: int, retained_bytes: int, exact: bool) -> None:
        self._user, self._call, self._exact = user, object(), exact
        self._arena_bytes, self._size = arena_bytes, arena_bytes + retained_bytes

    def _fits(self, block: Block) -> bool:
        is_too_large = self._exact and block.size > 1.02 * self._size
        is_on_device = block.arena.uses_gpu_memory == memory.uses_gpu_memory()
        return is_on_device and block.size >= self._size and not is_too_large

    @contextlib.contextmanager
    def block(self) -> Iterator[Block]:
        """Lend the block exclusively, and wait for its transfers at the end. An error frees it."""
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
    """Return the host memory that the spare block takes."""
    return sum(block.size for block in _SPARE.values() if not block.arena.uses_gpu_memory)
