"""Exchanges between the ranks of one MPI job. Every rank makes the same calls in the same order."""

from __future__ import annotations

import os
import pickle
from typing import Any, TypeVar

import jittor as jt
import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")
#: The most elements in one message. This bounds temporary copies, and fits MPI's int counts.
CHUNK = 2**22


def on_this_machine() -> int:
    """Return how many ranks of the job run on this machine."""
    return int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1))


def broadcast(item: Item, root: int = 0) -> Item:
    """Return the `root` rank's item on every rank."""
    if jt.world_size == 1:
        return item
    data = np.frombuffer(bytearray(pickle.dumps(item if jt.rank == root else None)), np.uint8)
    length = np.array([len(data)], np.int64)
    jt.mpi.broadcast(length.view(np.uint8), root)
    data = data if jt.rank == root else np.empty(length[0], np.uint8)
    for start in range(0, len(data), CHUNK):
        jt.mpi.broadcast(data[start : start + CHUNK], root)
    received: Item = pickle.loads(data.data)
    return received


def gather(item: Item) -> list[Item]:
    """Return every rank's item, in rank order. This is also a barrier."""
    return [broadcast(item, root) for root in range(jt.world_size)]


def add_up(array: NDArray[Any]) -> None:
    """Replace a contiguous float32 or float64 array by its sum over the ranks."""
    assert array.flags.c_contiguous
    flat = array.reshape(1, -1)  # two axes, or Jittor would narrow a single float64
    for start in range(0, array.size if jt.world_size > 1 else 0, CHUNK):
        part = flat[:, start : start + CHUNK]
        part[...] = jt.array64(part).mpi_all_reduce("add").numpy()
