"""Blocks of host or GPU memory with raw addresses, for the programs that the native loop runs."""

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
from .transfers import gpu_block, shared_transfers

#: The scratch space that comes with each GPU arena, for cuDNN or for partial sums.
WORKSPACE_BYTES = 272 * 2**20

#: A callback for a buffer's values. An array from host memory is valid only during the call.
Receiver = Callable[[NDArray[Any]], None]


def uses_gpu_memory() -> bool:
    """Return whether buffers live on a GPU, and so need transfers to and from NumPy.

    `launch.on_gpu` says which kernels are compiled. Both follow `jt.flags.use_cuda`, and differ
    only in tests that emulate CUDA kernels on host memory.
    """
    return cuda_runtime.is_in_use()


def address(var: jt.Var) -> int:
    """Return a Var's address on the device in use. It is valid until Jittor moves the Var."""
    if uses_gpu_memory():
        return cuda_runtime.runtime().address(var)
    return int(var.sync(False, False).raw_ptr)


def zeros(shape: tuple[int, ...], dtype: str) -> jt.Var:
    """Return a zeroed Var that already has memory, for kernels to add to."""
    var = allocate(shape, dtype)
    if uses_gpu_memory():
        cuda_runtime.runtime().clear(address(var), var.nbytes)
    else:
        var.data[...] = 0
    return var


def upload(array: NDArray[Any], dtype: str) -> jt.Var:
    """Copy an array to a Var without a gradient. Unlike `jt.array`, do not wait for the GPU."""
    values = np.ascontiguousarray(array, dtype)
    if not uses_gpu_memory():
        return jt.array64(values).stop_grad().sync(False, False)
    var = allocate(values.shape, dtype)
    shared_transfers().upload(values, address(var))
    return var


def download(var: jt.Var, part: tuple[int, ...] = ()) -> NDArray[Any]:
    """Return `var[part]` as an array, for reading only. `Var.numpy` would move it off the GPU."""
    values: NDArray[Any]
    if not uses_gpu_memory():
        values = var.data[part]
    elif var.sync(False, False).location() != "device":
        values = var.numpy()[part]
    else:
        lead, shape = tuple(var.shape)[: len(part)], tuple(var.shape)[len(part) :]
        values = np.empty(shape, str(var.dtype))
        offset = int(np.ravel_multi_index(part, lead)) * values.nbytes if part else 0
        shared_transfers().download(address(var) + offset, values, lambda: None)
        shared_transfers().finish()
    return values


class HostMemory:
    """A block of host memory, aligned to a cache line. Untouched pages cost nothing."""

    def __init__(self, size: int, values: NDArray[Any] | None = None) -> None:
        """Allocate `size` bytes or, given `values`, wrap that array without a copy."""
        if values is None:
            block = np.empty(size + 64, np.uint8)
            values = block[-block.ctypes.data % 64 :][:size]
        self.bytes = values.reshape(-1).view(np.uint8)
        self.address = self.bytes.ctypes.data

    def view(self, buffer: Buffer) -> NDArray[Any]:
        return np.ndarray(buffer.shape, buffer.dtype, self.bytes, buffer.offset)

    def read(self, buffer: Buffer, receiver: Receiver) -> None:
        """Pass a buffer's current values to `receiver`. A GPU may wait until the next `finish`."""
        receiver(self.view(buffer))

    def writing(self, buffer: Buffer) -> contextlib.AbstractContextManager[NDArray[Any]]:
        """Yield an array to fill. The buffer holds its values when the block ends."""
        return contextlib.nullcontext(self.view(buffer))


class GpuMemory:
    """A block of GPU memory, with asynchronous versions of `HostMemory`'s methods.

    The block may be dropped while the kernels' stream still uses it.
    """

    def __init__(self, size: int) -> None:
        self._var, self.address = gpu_block(size)

    def read(self, buffer: Buffer, receiver: Receiver) -> None:
        values = np.empty(buffer.shape, buffer.dtype)
        shared_transfers().download(self.address + buffer.offset, values, lambda: receiver(values))

    @contextlib.contextmanager
    def writing(self, buffer: Buffer) -> Iterator[NDArray[Any]]:
        values = np.empty(buffer.shape, buffer.dtype)
        yield values
        shared_transfers().upload(values, self.address + buffer.offset)


Memory = HostMemory | GpuMemory


class Spot(NamedTuple):
    """A buffer together with the block of memory that holds it."""

    memory: Memory
    buffer: Buffer

    @property
    def address(self) -> int:
        return self.memory.address + self.buffer.offset

    def fill(self, values: NDArray[Any]) -> None:
        """Upload an array of as many bytes as the buffer, which must be on a GPU."""
        shared_transfers().upload(values, self.address)


def holding(values: NDArray[Any]) -> Memory:
    """Return device memory that holds a contiguous array. On a CPU the array is not copied."""
    if not uses_gpu_memory():
        return HostMemory(values.nbytes, values)
    block = GpuMemory(values.nbytes)
    shared_transfers().upload(values, block.address)
    return block


def to_upload(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """Return an array for any thread to fill, which `holding` takes without a copy on the host."""
    return (
        shared_transfers().pinned_array(shape, dtype)
        if uses_gpu_memory()
        else np.empty(shape, dtype)
    )


class HostArena(HostMemory):
    """The memory in which a pass runs its programs on a CPU."""

    uses_gpu_memory, queue = False, 0

    def finish(self) -> None:
        """Wait until every `read` has called its receiver."""

    def abandon(self) -> None:
        """Cancel the pending calls to receivers."""


class GpuArena(GpuMemory):
    """The memory in which a pass runs its programs on a GPU, with the kernels' workspace."""

    uses_gpu_memory = True

    def __init__(self, size: int) -> None:
        jt.gc()
        transfers, start = shared_transfers(), cuda_runtime.runtime().take(WORKSPACE_BYTES + size)
        weakref.finalize(self, cuda_runtime.runtime().free, start).atexit = False
        self.address = start + WORKSPACE_BYTES
        self._queue = (ctypes.c_uint64 * 3)(transfers.stream, start, WORKSPACE_BYTES)
        #: The address of the kernels' `Queue` struct, which `cuda/common.py` declares.
        self.queue = ctypes.addressof(self._queue)
        self.finish, self.abandon = transfers.finish, transfers.abandon


Arena = HostArena | GpuArena


def new_arena(size: int) -> Arena:
    return GpuArena(size) if uses_gpu_memory() else HostArena(size)
