"""Asynchronous copies between the host and a GPU.

A transfer passes through the same offset of two ring buffers, one in pinned host memory and one on
the GPU. The copy between the rings has a CUDA stream of its own, so the kernels' stream copies only
within the GPU. When the rings are full, the host waits for the oldest transfer.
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

#: A ring holds the pixels of two 4096 x 4096 tiles. Transfers go in parts of up to 1/8 of a ring.
RING_BYTES = 2**27
ALIGNMENT = 256
#: The limit on parts in flight. Tiny parts would never fill a ring, but each holds a CUDA event.
MAX_PARTS = 1024
#: Pinned memory is never given back, so larger arrays go through the ring.
LARGEST_PINNED = 2**28


def gpu_block(size: int) -> tuple[jt.Var, int]:
    """Return a Var of at least `size` bytes from Jittor's allocator, and its GPU address."""
    # The Var has two axes, because one axis holds fewer than 2^31 elements.
    var = allocate((size // ALIGNMENT + 1, ALIGNMENT // 4), "float32")
    return var, cuda_runtime.runtime().address(var)


class _Pinned(NamedTuple):
    """A pinned block that other threads fill. Once `event` has happened, the GPU has read it."""

    address: int
    size: int
    event: int


class _Part(NamedTuple):
    """A part of a transfer in flight, which occupies bytes `start` to `stop` of both rings."""

    start: int
    stop: int
    #: The bytes can be reused once this event has happened and `on_arrival` has run.
    event: int
    on_arrival: Callable[[], None] | None


class Transfers:
    """The rings and CUDA streams through which all uploads and downloads go."""

    def __init__(self) -> None:
        self._cuda = cuda = cuda_runtime.runtime()
        #: The stream on which kernels run.
        self.stream = cuda.new_stream(False)
        self._up, self._down = cuda.new_stream(True), cuda.new_stream(True)
        self._pinned, (self._block, self._staging) = cuda.pinned(RING_BYTES), gpu_block(RING_BYTES)
        self._ring = np.ctypeslib.as_array((ctypes.c_uint8 * RING_BYTES).from_address(self._pinned))
        self._parts: collections.deque[_Part] = collections.deque()
        self._event, self._events = cuda.new_event(), list[int]()
        self._needs_sync = True  # Jittor may still be using the GPU ring's memory
        #: The blocks behind `pinned_array`, by address, and those that are free, oldest first.
        self._pinned_blocks, self._spare = dict[int, _Pinned](), list[_Pinned]()

    def pinned_array(self, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        """Return an array that `upload` need not copy. Do not change it after uploading it."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not 0 < size <= LARGEST_PINNED:
            return np.empty(shape, dtype)
        if block := next((own for own in self._spare if own.size >= size), None):
            self._spare.remove(block)
            self._cuda.wait(block.event)
        else:
            room = 1 << (size - 1).bit_length()
            block = _Pinned(self._cuda.pinned(room), room, self._cuda.new_event())
            self._pinned_blocks[block.address] = block
        memory = (ctypes.c_uint8 * size).from_address(block.address)
        weakref.finalize(memory, self._spare.append, block)
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)

    def upload(self, values: NDArray[Any], address: int) -> None:
        """Copy an array to a GPU address, for later kernels. The array can be reused at once."""
        cuda, flat = self._cuda, np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        block = self._pinned_blocks.get(flat.ctypes.data)
        for offset, start, size, event in self._reserve_parts(flat.size):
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
        """Start to copy what the kernels launched so far leave at a GPU address.

        Downloads complete in order, inside a later transfer or `finish`, which then calls `then`.
        """
        cuda, flat = self._cuda, into.reshape(-1).view(np.uint8)

        def arrive(offset: int, start: int, size: int) -> None:
            flat[offset : offset + size] = self._ring[start : start + size]
            if offset + size == flat.size:
                then()

        for offset, start, size, event in self._reserve_parts(flat.size):
            staged = self._staging + start
            cuda.copy(ACROSS, staged, address + offset, size, self.stream)
            cuda.record(event, self.stream)
            cuda.hold(self._down, event)
            cuda.copy(DOWN, self._pinned + start, staged, size, self._down)
            cuda.record(event, self._down)
            on_arrival = functools.partial(arrive, offset, start, size)
            self._parts.append(_Part(start, start + size, event, on_arrival))

    def finish(self) -> None:
        """Wait for all downloads."""
        last = max((n for n, part in enumerate(self._parts, 1) if part.on_arrival), default=0)
        for _ in range(last):
            self._retire_oldest()

    def abandon(self) -> None:
        """Discard the results of the downloads in flight."""
        self._parts = collections.deque(part._replace(on_arrival=None) for part in self._parts)

    def _reserve_parts(self, total: int) -> Iterator[tuple[int, int, int, int]]:
        """Split a transfer, and yield each part's offset, start in the rings, size and event."""
        # After Ctrl-C within a transfer, a part that looks free may still be in use.
        for stream in (self._up, self.stream, self._down) if self._needs_sync else ():
            self._cuda.record(self._event, stream)
            self._cuda.wait(self._event)
        self._needs_sync = True
        for offset in range(0, total, RING_BYTES // 8):
            size = min(total - offset, RING_BYTES // 8)
            while (start := self._free_offset(size)) is None:
                self._retire_oldest()
            event = self._events.pop() if self._events else self._cuda.new_event()
            yield offset, start, size, event
        self._needs_sync = False

    def _free_offset(self, size: int) -> int | None:
        if not self._parts or len(self._parts) >= MAX_PARTS:
            return None if self._parts else 0
        oldest, start = self._parts[0].start, -(-self._parts[-1].stop // ALIGNMENT) * ALIGNMENT
        if oldest < start and start + size <= RING_BYTES:
            return start
        start = 0 if oldest < start else start
        return start if start + size <= oldest else None

    def _retire_oldest(self) -> None:
        self._cuda.wait(self._parts[0].event)
        part = self._parts.popleft()
        self._events.append(part.event)
        if part.on_arrival:
            part.on_arrival()


@functools.cache
def shared_transfers() -> Transfers:
    return Transfers()
