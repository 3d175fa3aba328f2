"""Memory by address, on the host or on a GPU, for the programs that the native loop runs."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..calls.launch import allocate
from ..calls.operands import Buffer
from . import cuda_runtime
from .transfers import bus, gpu_block

#: Behind an arena on a GPU: cuDNN's workspace, or partial sums.
WORKSPACE_BYTES = 272 * 2**20

#: Takes the values of a buffer. Those of a host's arena last until it returns.
Receiver = Callable[[NDArray[Any]], None]


def uses_gpu_memory() -> bool:
    return cuda_runtime.is_in_use()


def address(var: jt.Var) -> int:
    """Where a Var's values lie on the device in use. It holds until Jittor moves the Var."""
    return (
        cuda_runtime.runtime().address(var)
        if uses_gpu_memory()
        else int(var.sync(False, False).raw_ptr)
    )


def zeros(shape: tuple[int, ...], dtype: str) -> jt.Var:
    """A Var with memory of its own, to which kernels can add."""
    var = allocate(shape, dtype)
    if uses_gpu_memory():
        cuda_runtime.runtime().clear(address(var), var.nbytes)
    else:
        var.data[...] = 0
    return var


def upload(array: NDArray[Any], dtype: str) -> jt.Var:
    """A Var without a gradient. For `jt.array`, the host would wait until the GPU is idle."""
    values = np.ascontiguousarray(array, dtype)
    if not uses_gpu_memory():
        return jt.array64(values).stop_grad().sync(False, False)
    var = allocate(values.shape, dtype)
    bus().upload(values, address(var))
    return var


def download(var: jt.Var, part: tuple[int, ...] = ()) -> NDArray[Any]:
    """The values of `var[part]`, to read. `Var.numpy` would move them off the GPU for good."""
    values: NDArray[Any]
    if not uses_gpu_memory():
        values = var.data[part]
    elif var.sync(False, False).location() != "device":
        values = var.numpy()[part]
    else:
        lead, shape = tuple(var.shape)[: len(part)], tuple(var.shape)[len(part) :]
        values = np.empty(shape, str(var.dtype))
        offset = int(np.ravel_multi_index(part, lead)) * values.nbytes if part else 0
        bus().download(address(var) + offset, values, lambda: None)
        bus().finish()
    return values


class HostMemory:
    """A block of host memory, on a cache line. Pages that nothing touches cost nothing."""

    def __init__(self, size: int, values: NDArray[Any] | None = None) -> None:
        """With `values`, it is their own memory."""
        if values is None:
            block = np.empty(size + 64, np.uint8)
            values = block[-block.ctypes.data % 64 :][:size]
        self.bytes = values.reshape(-1).view(np.uint8)
        self.address = self.bytes.ctypes.data

    def view(self, buffer: Buffer) -> NDArray[Any]:
        return np.ndarray(buffer.shape, buffer.dtype, self.bytes, buffer.offset)

    def read(self, buffer: Buffer, receiver: Receiver) -> None:
        """Hand over the values that a buffer has now: at once, or by the arena's next `finish`."""
        receiver(self.view(buffer))

    def writing(self, buffer: Buffer) -> contextlib.AbstractContextManager[NDArray[Any]]:
        """An array to fill, whose values the buffer has afterwards."""
        return contextlib.nullcontext(self.view(buffer))


class GpuMemory:
    """A block of a GPU's memory, with the methods of `HostMemory`. None of them waits.

    It may be dropped while the kernels' stream still uses it.
    """

    def __init__(self, size: int) -> None:
        self._var, self.address = gpu_block(size)

    def read(self, buffer: Buffer, receiver: Receiver) -> None:
        values = np.empty(buffer.shape, buffer.dtype)
        bus().download(self.address + buffer.offset, values, lambda: receiver(values))

    @contextlib.contextmanager
    def writing(self, buffer: Buffer) -> Iterator[NDArray[Any]]:
        values = np.empty(buffer.shape, buffer.dtype)
        yield values
        bus().upload(values, self.address + buffer.offset)


Memory = HostMemory | GpuMemory


class Spot(NamedTuple):
    """A buffer in a block of memory."""

    memory: Memory
    buffer: Buffer

    @property
    def address(self) -> int:
        return self.memory.address + self.buffer.offset

    def fill(self, values: NDArray[Any]) -> None:
        """On a GPU. The array has as many bytes as the buffer."""
        bus().upload(values, self.address)


def holding(values: NDArray[Any]) -> Memory:
    """Memory on the device in use with the values of a contiguous array. On a CPU, it is theirs."""
    if not uses_gpu_memory():
        return HostMemory(values.nbytes, values)
    block = GpuMemory(values.nbytes)
    bus().upload(values, block.address)
    return block


def to_upload(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """An array to fill, from any thread, which `holding` takes without a copy on the host."""
    return bus().pinned_array(shape, dtype) if uses_gpu_memory() else np.empty(shape, dtype)


class HostArena(HostMemory):
    """The memory in which a pass runs its programs on a CPU."""

    uses_gpu_memory, queue = False, 0

    def finish(self) -> None:
        """Wait until all that was read has been handed over."""

    def abandon(self) -> None:
        """No receiver that is still waiting will be called."""


class GpuArena(GpuMemory):
    """The memory in which a pass runs its programs on a GPU, with the kernels' workspace."""

    uses_gpu_memory = True

    def __init__(self, size: int) -> None:
        jt.gc()
        transfers, start = bus(), cuda_runtime.runtime().take(WORKSPACE_BYTES + size)
        weakref.finalize(self, cuda_runtime.runtime().free, start).atexit = False
        self.address = start + WORKSPACE_BYTES
        self._queue = (ctypes.c_uint64 * 3)(transfers.stream, start, WORKSPACE_BYTES)
        #: The address of the `Queue` of `cuda/common.py`.
        self.queue = ctypes.addressof(self._queue)
        self.finish, self.abandon = transfers.finish, transfers.abandon


Arena = HostArena | GpuArena


def new_arena(size: int) -> Arena:
    return GpuArena(size) if uses_gpu_memory() else HostArena(size)
