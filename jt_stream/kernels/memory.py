"""Memory by address, on the host or on a card, for the programs that the native loop runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from .cuda import memory as cuda
from .launch import Written, allocate, launch
from .operands import Buffer

_ADDRESS, _UPLOAD, _DOWNLOAD, _CLEAR = range(4)


def _transfer(job: int, var: jt.Var, offset: int, size: int, host: int) -> None:
    unused = Written(allocate((1,), "float32"))
    launch(cuda.TRANSFER, "transfer", "float32", job, var, offset, size, host, unused)


def address(var: jt.Var) -> int:
    """Where a Var's values lie on the device in use. It holds until Jittor moves the Var."""
    if not on_card():
        return int(var.sync(False, False).raw_ptr)
    found = np.zeros(1, np.uint64)  # `raw_ptr` would move the Var to the host
    _transfer(_ADDRESS, var, 0, 0, found.ctypes.data)
    return int(found[0])


def zeros(shape: tuple[int, ...], dtype: str) -> jt.Var:
    """A Var with memory of its own, to which kernels can add."""
    var = allocate(shape, dtype)
    if on_card():
        _transfer(_CLEAR, var, 0, var.nbytes, 0)
    else:
        var.data[...] = 0
    return var


class HostArena:
    """One block of host memory. Pages that no program touches cost nothing."""

    on_card = False

    def __init__(self, size: int) -> None:
        block = np.empty(size + 64, np.uint8)
        self._bytes = block[-block.ctypes.data % 64 :][:size]
        self.address = self._bytes.ctypes.data

    def read(self, buffer: Buffer) -> NDArray[Any]:
        """A buffer's values, which are valid until the next kernel runs."""
        return np.ndarray(buffer.shape, buffer.dtype, self._bytes, buffer.offset)

    def writing(self, buffer: Buffer) -> contextlib.AbstractContextManager[NDArray[Any]]:
        """An array to fill, whose values the buffer has afterwards."""
        return contextlib.nullcontext(self.read(buffer))


class CardArena:
    """One block of a card's memory, with the methods of `HostArena`."""

    on_card = True

    def __init__(self, size: int) -> None:
        jt.gc()  # or Jittor would keep a smaller arena beside this one
        # In rows, as one axis of a Var holds less than 2^31 elements.
        self._var = allocate((size // 1024 + 1, 256), "float32")
        self.address = address(self._var)

    def read(self, buffer: Buffer) -> NDArray[Any]:
        values = np.empty(buffer.shape, buffer.dtype)
        _transfer(_DOWNLOAD, self._var, buffer.offset, values.nbytes, values.ctypes.data)
        return values

    @contextlib.contextmanager
    def writing(self, buffer: Buffer) -> Iterator[NDArray[Any]]:
        values = np.empty(buffer.shape, buffer.dtype)
        yield values
        _transfer(_UPLOAD, self._var, buffer.offset, values.nbytes, values.ctypes.data)


def on_card() -> bool:
    return bool(jt.flags.use_cuda)


def new_arena(size: int) -> HostArena | CardArena:
    return CardArena(size) if on_card() else HostArena(size)
