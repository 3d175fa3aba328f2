"""`Runtime`: CUDA's streams, events and copies, with addresses as integers."""

from __future__ import annotations

import ctypes
import functools
import re

import jittor as jt

from ..calls.launch import Written, function_address, launch
from ..cuda import memory as cuda

#: The directions of a copy, as `cudaMemcpyKind` numbers them.
UP, DOWN, ACROSS = 1, 2, 3
_STREAM, _EVENT, _PIN, _TAKE, _FREE, _COPY, _CLEAR, _RECORD, _HOLD, _WAIT, _FREE_BYTES = range(11)


class Runtime:
    """Other threads run while a call waits."""

    def __init__(self) -> None:
        kind = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
        self._serve = kind(function_address(cuda.SERVE, "serve", True))

    def _call(self, job: int, *given: int) -> int:
        result = ctypes.c_uint64()
        if error := self._serve(job, (ctypes.c_uint64 * 5)(*given), ctypes.byref(result)):
            raise RuntimeError(f"CUDA failed: {error.decode()}")
        return result.value

    def address(self, var: jt.Var) -> int:
        """Brings the Var to the GPU. Its `raw_ptr` would take it to the host."""
        if var.sync(False, False).location() == "device":  # which spares an op for each dtype
            return int(re.findall(r",([0-9a-f]+)\)\[", var.debug_msg())[-1], 16)
        found, unused = ctypes.c_uint64(), jt.empty([1])
        launch(cuda.ADDRESS, "address", "float32", var, ctypes.addressof(found), Written(unused))
        unused.sync(False, False)
        return found.value

    def new_stream(self, apart: bool) -> int:
        """Unless it is `apart`, its work keeps its order with Jittor's, on the default stream."""
        return self._call(_STREAM, apart)

    def new_event(self) -> int:
        return self._call(_EVENT)

    def pinned(self, size: int) -> int:
        """Host memory that the GPU can copy by itself. It is never freed."""
        return self._call(_PIN, size)

    def take(self, size: int) -> int:
        """Memory on the GPU, past Jittor's allocator, which would not give a large block back."""
        if not (address := self._call(_TAKE, size)):
            raise MemoryError(
                f"the GPU has no {size:,} bytes free, though it had when this Stream was first "
                "called. Make a new Stream, or give it less with memory=."
            )
        return address

    def free(self, address: int) -> None:
        """It waits for the GPU."""
        self._call(_FREE, address)

    def copy(self, direction: int, target: int, source: int, size: int, stream: int) -> None:
        self._call(_COPY, target, source, size, direction, stream)

    def clear(self, target: int, size: int) -> None:
        """On the default stream."""
        self._call(_CLEAR, target, size)

    def record(self, event: int, stream: int) -> None:
        self._call(_RECORD, event, stream)

    def hold(self, stream: int, event: int) -> None:
        """The stream's later work waits for what the event stands for now."""
        self._call(_HOLD, stream, event)

    def wait(self, event: int) -> None:
        self._call(_WAIT, event)

    def free_bytes(self) -> int:
        return self._call(_FREE_BYTES)


@functools.cache
def runtime() -> Runtime:
    return Runtime()


def has_bfloat16() -> bool:
    """Whether the GPU in use computes in bfloat16 on its tensor cores, as all since the A100 do."""
    return is_in_use() and min(jt.flags.cuda_archs, default=0) >= 80


def is_in_use() -> bool:
    return bool(jt.flags.use_cuda)
