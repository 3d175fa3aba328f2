"""`Transfers`: transfers between the host and a GPU, which neither of them waits for.

Each passes through one place in two rings, one of pinned memory and one on the GPU. It crosses the
bus on a stream of its own, so the stream of the kernels copies only within the GPU. The host waits
when the ring is full, and then for the oldest transfer.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..calls.launch import allocate
from . import cuda_runtime
from .cuda_runtime import ACROSS, DOWN, UP

#: Room for the pixels of two tiles of 4096 x 4096. A transfer goes in parts of an eighth of it.
RING_BYTES = 2**27
ALIGNMENT = 256
#: Small transfers fill no ring, and each holds an event.
MOST_PARTS = 1024
#: Pinned memory is never given back, so larger arrays go through the ring.
LARGEST_PINNED = 2**28


def gpu_block(size: int) -> tuple[jt.Var, int]:
    """A block from Jittor's allocator, and its address."""
    # In rows, as one axis of a Var holds less than 2^31 elements.
    var = allocate((size // ALIGNMENT + 1, ALIGNMENT // 4), "float32")
    return var, cuda_runtime.runtime().address(var)


class _Pinned(NamedTuple):
    """A block that other threads fill. After its `event`, the GPU has read it."""

    address: int
    size: int
    event: int


class _Part(NamedTuple):
    start: int
    stop: int
    #: After this, its place in the rings is free but for `landing`.
    event: int
    landing: Callable[[], None] | None


class Transfers:
    def __init__(self) -> None:
        self._cuda = cuda = cuda_runtime.runtime()
        #: Of the kernels.
        self.stream = cuda.new_stream(False)
        self._up, self._down = cuda.new_stream(True), cuda.new_stream(True)
        self._pinned, (self._block, self._staging) = cuda.pinned(RING_BYTES), gpu_block(RING_BYTES)
        self._ring = np.ctypeslib.as_array((ctypes.c_uint8 * RING_BYTES).from_address(self._pinned))
        self._parts: collections.deque[_Part] = collections.deque()
        self._event, self._events = cuda.new_event(), list[int]()
        self._is_cut_short = True  # as Jittor may still be using that memory
        #: The blocks behind `pinned_array`, by address, and those that are free, oldest first.
        self._lent, self._spare = dict[int, _Pinned](), list[_Pinned]()

    def pinned_array(self, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        """An array that `upload` need not copy. It must not change once that has been called."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not 0 < size <= LARGEST_PINNED:
            return np.empty(shape, dtype)
        if block := next((own for own in self._spare if own.size >= size), None):
            self._spare.remove(block)
            self._cuda.wait(block.event)
        else:
            room = 1 << (size - 1).bit_length()
            block = _Pinned(self._cuda.pinned(room), room, self._cuda.new_event())
            self._lent[block.address] = block
        memory = (ctypes.c_uint8 * size).from_address(block.address)
        weakref.finalize(memory, self._spare.append, block)
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)

    def upload(self, values: NDArray[Any], address: int) -> None:
        """Kernels launched afterwards see the values. The array may be changed at once."""
        cuda, flat = self._cuda, np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        block = self._lent.get(flat.ctypes.data)
        for offset, start, size, event in self._places(flat.size):
            staged = self._staging + start
            if block:
                cuda.copy(UP, staged, block.address + offset, size, self._up)
                cuda.record(block.event, self._up)
            else:
                self._ring[start : start + size] = flat[offset : offset + size]
                cuda.copy(UP, staged, self._pinned + start, size, self._up)
            cuda.record(event, self._up)
            cuda.hold(self.stream, event)
            cuda.copy(ACROSS, address + offset, staged, size, self.stream)
            cuda.record(event, self.stream)
            self._parts.append(_Part(start, start + size, event, None))

    def download(self, address: int, into: NDArray[Any], then: Callable[[], None]) -> None:
        """Take what the kernels launched so far leave there. Downloads arrive in their order, in
        some later call, which calls `then`."""
        cuda, flat = self._cuda, into.reshape(-1).view(np.uint8)

        def land(offset: int, start: int, size: int) -> None:
            flat[offset : offset + size] = self._ring[start : start + size]
            if offset + size == flat.size:
                then()

        for offset, start, size, event in self._places(flat.size):
            staged = self._staging + start
            cuda.copy(ACROSS, staged, address + offset, size, self.stream)
            cuda.record(event, self.stream)
            cuda.hold(self._down, event)
            cuda.copy(DOWN, self._pinned + start, staged, size, self._down)
            cuda.record(event, self._down)
            landing = functools.partial(land, offset, start, size)
            self._parts.append(_Part(start, start + size, event, landing))

    def finish(self) -> None:
        """Wait for all downloads."""
        last = max((n for n, part in enumerate(self._parts, 1) if part.landing), default=0)
        for _ in range(last):
            self._retire()

    def abandon(self) -> None:
        """Let the downloads that are under way come to nothing."""
        self._parts = collections.deque(part._replace(landing=None) for part in self._parts)

    def _places(self, total: int) -> Iterator[tuple[int, int, int, int]]:
        """Each part's offset, its start in the rings, its size and an event."""
        # After Ctrl-C within a transfer, a place that looks free may still be in use.
        for stream in (self._up, self.stream, self._down) if self._is_cut_short else ():
            self._cuda.record(self._event, stream)
            self._cuda.wait(self._event)
        self._is_cut_short = True
        for offset in range(0, total, RING_BYTES // 8):
            size = min(total - offset, RING_BYTES // 8)
            while (start := self._free_place(size)) is None:
                self._retire()
            yield (
                offset,
                start,
                size,
                self._events.pop() if self._events else self._cuda.new_event(),
            )
        self._is_cut_short = False

    def _free_place(self, size: int) -> int | None:
        if not self._parts or len(self._parts) >= MOST_PARTS:
            return None if self._parts else 0
        oldest, start = self._parts[0].start, -(-self._parts[-1].stop // ALIGNMENT) * ALIGNMENT
        if oldest < start and start + size <= RING_BYTES:
            return start
        start = 0 if oldest < start else start
        return start if start + size <= oldest else None

    def _retire(self) -> None:
        self._cuda.wait(self._parts[0].event)
        part = self._parts.popleft()
        self._events.append(part.event)
        if part.landing:
            part.landing()


@functools.cache
def bus() -> Transfers:
    return Transfers()
