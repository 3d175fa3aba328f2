"""A thin binding to the CUDA runtime: streams, events, memory and copies."""

from __future__ import annotations

import ctypes
import functools
import re

import jittor as jt

from ..calls.launch import Written, function_address, launch
from ..cuda import memory as cuda

#: The values of `cudaMemcpyKind`: host to device, device to host, and device to device.
UP, DOWN, ACROSS = 1, 2, 3
_STREAM, _EVENT, _PIN, _TAKE, _FREE, _COPY, _CLEAR, _RECORD, _HOLD, _WAIT, _FREE_BYTES = range(11)


class Runtime:
    """The CUDA runtime's calls, with handles and addresses as ints. Each call releases the GIL."""

    def __init__(self) -> None:
        kind = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
        self._serve = kind(function_address(cuda.SERVE, "serve", True))

    def _call(self, job: int, *given: int) -> int:
        result = ctypes.c_uint64()
        if error := self._serve(job, (ctypes.c_uint64 * 5)(*given), ctypes.byref(result)):
            raise RuntimeError(f"CUDA failed: {error.decode()}")
        return result.value

    def address(self, var: jt.Var) -> int:
        """Move a Var to the GPU and return its address. `raw_ptr` would move it to the host."""
        if var.sync(False, False).location() == "device":  # saves compiling an op per dtype
            return int(re.findall(r",([0-9a-f]+)\)\[", var.debug_msg())[-1], 16)
        found, unused = ctypes.c_uint64(), jt.empty([1])
        launch(cuda.ADDRESS, "address", "float32", var, ctypes.addressof(found), Written(unused))
        unused.sync(False, False)
        return found.value

    def new_stream(self, apart: bool) -> int:
        """Create a stream. Unless `apart`, it synchronises with Jittor's default stream."""
        return self._call(_STREAM, apart)

    def new_event(self) -> int:
        return self._call(_EVENT)

    def pinned(self, size: int) -> int:
        """Allocate page-locked host memory for asynchronous copies. It is never freed."""
        return self._call(_PIN, size)

    def take(self, size: int) -> int:
        """Allocate GPU memory directly: Jittor's allocator would not give a large block back."""
        if not (address := self._call(_TAKE, size)):
            raise MemoryError(
                f"the GPU no longer has the {size:,} bytes that were free when this Stream was "
                "first called. Make a new Stream, or give it less with memory=."
            )
        return address

    def free(self, address: int) -> None:
        """Free memory that `take` allocated. This waits for the GPU."""
        self._call(_FREE, address)

    def copy(self, direction: int, target: int, source: int, size: int, stream: int) -> None:
        self._call(_COPY, target, source, size, direction, stream)

    def clear(self, target: int, size: int) -> None:
        """Set `size` bytes of GPU memory to zero, on the default stream."""
        self._call(_CLEAR, target, size)

    def record(self, event: int, stream: int) -> None:
        self._call(_RECORD, event, stream)

    def hold(self, stream: int, event: int) -> None:
        """Make a stream's later work wait for the event as last recorded. The host goes on."""
        self._call(_HOLD, stream, event)

    def wait(self, event: int) -> None:
        """Block this thread until the event has happened."""
        self._call(_WAIT, event)

    def free_bytes(self) -> int:
        return self._call(_FREE_BYTES)


@functools.cache
def runtime() -> Runtime:
    return Runtime()


def has_bfloat16() -> bool:
    """Return whether a GPU is in use that has bfloat16 tensor cores (A100 or later)."""
    return is_in_use() and min(jt.flags.cuda_archs, default=0) >= 80


def is_in_use() -> bool:
    return bool(jt.flags.use_cuda)
