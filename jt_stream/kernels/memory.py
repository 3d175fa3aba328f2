"""Memory by address, on the host or on a card, for the programs that the native loop runs."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from . import card
from .bus import CardMemory, bus
from .launch import allocate
from .operands import Buffer

#: Behind an arena on a card: packed maps and the libraries' workspace, or partial sums.
WORKSPACE_BYTES = 272 * 2**20

#: Takes the values of buffers. They last until it returns, unless an array owns its memory.
Receiver = Callable[[Sequence[NDArray[Any]]], None]


def on_card() -> bool:
    return card.is_in_use()


def address(var: jt.Var) -> int:
    """Where a Var's values lie on the device in use. It holds until Jittor moves the Var."""
    return card.runtime().address(var) if on_card() else int(var.sync(False, False).raw_ptr)


def zeros(shape: tuple[int, ...], dtype: str) -> jt.Var:
    """A Var with memory of its own, to which kernels can add."""
    var = allocate(shape, dtype)
    if on_card():
        card.runtime().clear(address(var), var.nbytes)
    else:
        var.data[...] = 0
    return var


def upload(array: NDArray[Any], dtype: str) -> jt.Var:
    """A Var without a gradient. For `jt.array`, the host would wait until the card is idle."""
    values = np.ascontiguousarray(array, dtype)
    if not on_card():
        return jt.array64(values).stop_grad().sync(False, False)
    var = allocate(values.shape, dtype)
    bus().upload(values, address(var))
    return var


def download(var: jt.Var) -> NDArray[Any]:
    """The values, to read. `Var.numpy` would move them off the card for good."""
    values: NDArray[Any]
    if not on_card():
        values = var.data
    elif var.sync(False, False).location() != "device":
        values = var.numpy()
    else:
        values = np.empty(tuple(var.shape), str(var.dtype))
        bus().download(address(var), values, lambda: None)
        bus().finish()
    return values


class Draft:
    """An `array` on the host that becomes a Var, on a CPU without a copy."""

    def __init__(self, shape: tuple[int, ...], dtype: str, zeroed: bool) -> None:
        self._var = None if on_card() else allocate(shape, dtype)
        self.array = np.empty(shape, dtype) if self._var is None else self._var.data
        if zeroed:
            self.array[...] = 0

    def finish(self) -> jt.Var:
        return upload(self.array, self.array.dtype.name) if self._var is None else self._var


class HostArena:
    """One block of host memory. Pages that no program touches cost nothing."""

    on_card, queue = False, 0

    def __init__(self, size: int) -> None:
        block = np.empty(size + 64, np.uint8)
        self._bytes = block[-block.ctypes.data % 64 :][:size]
        self.address = self._bytes.ctypes.data

    def view(self, buffer: Buffer) -> NDArray[Any]:
        return np.ndarray(buffer.shape, buffer.dtype, self._bytes, buffer.offset)

    def read(self, buffers: Sequence[Buffer], receiver: Receiver) -> None:
        """Hand over the values that the buffers have now: at once, or by the next `finish`."""
        receiver([self.view(buffer) for buffer in buffers])

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        self.view(buffer)[...] = values

    def writing(self, buffer: Buffer) -> contextlib.AbstractContextManager[NDArray[Any]]:
        """An array to fill, whose values the buffer has afterwards."""
        return contextlib.nullcontext(self.view(buffer))

    def finish(self) -> None:
        pass

    def abandon(self) -> None:
        """No receiver that is still waiting will be called."""


class CardArena:
    """One block of a card's memory, with the methods of `HostArena`. Only `finish` waits."""

    on_card = True

    def __init__(self, size: int) -> None:
        jt.gc()
        self._bus, start = bus(), card.runtime().take(WORKSPACE_BYTES + size)
        weakref.finalize(self, card.runtime().free, start).atexit = False
        self.address = start + WORKSPACE_BYTES
        self._queue = (ctypes.c_uint64 * 3)(self._bus.stream, start, WORKSPACE_BYTES)
        #: The address of the `Queue` of `cuda/common.py`.
        self.queue = ctypes.addressof(self._queue)
        self.finish, self.abandon = self._bus.finish, self._bus.abandon

    def read(self, buffers: Sequence[Buffer], receiver: Receiver) -> None:
        arrays = [np.empty(buffer.shape, buffer.dtype) for buffer in buffers]
        for buffer, array in zip(buffers, arrays, strict=True):
            then = (lambda: receiver(arrays)) if array is arrays[-1] else lambda: None
            self._bus.download(self.address + buffer.offset, array, then)

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        values = np.broadcast_to(np.asarray(values, buffer.dtype), buffer.shape)
        self._bus.upload(values, self.address + buffer.offset)

    @contextlib.contextmanager
    def writing(self, buffer: Buffer) -> Iterator[NDArray[Any]]:
        values = np.empty(buffer.shape, buffer.dtype)
        yield values
        self.write(buffer, values)

    def copy_out(self, buffer: Buffer) -> CardMemory:
        copy = CardMemory(buffer.nbytes)
        self._copy(copy.address, self.address + buffer.offset, buffer.nbytes)
        return copy

    def copy_in(self, buffer: Buffer, copy: CardMemory) -> None:
        self._copy(self.address + buffer.offset, copy.address, buffer.nbytes)

    def _copy(self, target: int, source: int, size: int) -> None:
        card.runtime().copy(card.ACROSS, target, source, size, self._bus.stream)


Arena = HostArena | CardArena


def new_arena(size: int) -> Arena:
    return CardArena(size) if on_card() else HostArena(size)
