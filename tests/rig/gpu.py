"""A GPU made of host memory, on which the CPU's kernels compute and transfers are as late as CUDA
allows. A wait that `Transfers` leaves out therefore shows as wrong numbers."""

import collections
import contextlib
import ctypes
from unittest import mock

import numpy as np

from jt_stream.kernels.device import cuda_runtime, memory, transfers
from jt_stream.stream.storage import arenas


class LateGpu:
    """The kernels' stream runs at once, except that what it writes to the ring lands late."""

    def __init__(self, free):
        self._free, self.moved = free, collections.Counter()
        self._streams, self._done, self._events, self._pinned = [], [], [], []

    def address(self, var):
        return int(var.sync(False, False).raw_ptr)

    def new_stream(self, apart):
        self._streams.append([])
        self._done.append(0)
        return len(self._streams) - 1

    def new_event(self):
        self._events.append((0, 0))
        return len(self._events) - 1

    def pinned(self, size):
        self._pinned.append(np.full(size, 0xFF, np.uint8))
        return self._pinned[-1].ctypes.data

    take = pinned

    def free(self, address):
        pass

    def copy(self, direction, target, source, size, stream):
        self.moved[direction] += size
        if stream:
            self._streams[stream].append(lambda: ctypes.memmove(target, source, size))
        elif 0 <= target - transfers.shared_transfers()._staging < transfers.RING_BYTES:
            data = ctypes.string_at(source, size)
            self._streams[0].append(lambda: ctypes.memmove(target, data, size))
        else:
            ctypes.memmove(target, source, size)

    def clear(self, target, size):
        ctypes.memset(target, 0, size)

    def record(self, event, stream):
        self._events[event] = stream, len(self._streams[stream])

    def hold(self, stream, event):
        place = self._events[event]
        if stream:
            self._streams[stream].append(lambda: self._run(*place))
        else:
            self._run(*place)

    def wait(self, event):
        self._run(*self._events[event])

    def _run(self, stream, count):
        while (number := self._done[stream]) < count:
            self._done[stream] += 1
            self._streams[stream][number]()
            self._streams[stream][number] = None

    def free_bytes(self):
        return self._free


@contextlib.contextmanager
def late_gpu(ring=2**14, free=2**33, workspace=256):
    runtime = LateGpu(free)
    with (
        mock.patch.multiple(cuda_runtime, runtime=lambda: runtime, is_in_use=lambda: True),
        mock.patch.object(transfers, "RING_BYTES", ring),
        mock.patch.object(memory, "WORKSPACE_BYTES", workspace),
    ):
        try:
            yield runtime
        finally:
            transfers.shared_transfers.cache_clear()
            arenas.release()
