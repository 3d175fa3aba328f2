"""Measures the host and the GPU for the memory policy, which imports neither Jittor nor CUDA."""

from __future__ import annotations

import os

import jittor as jt

from ...kernels.device import cuda_runtime, memory, transfers
from ...ops import ranks
from ..plan.memory.gpu import Gpu
from ..plan.memory.policy import Host
from ..storage import arenas


def _cores() -> int:
    return len(os.sched_getaffinity(0))  # OpenMP's default


def current_host() -> Host:
    return Host(jt.get_mem_info().total_cpu_used + arenas.spare_bytes(), _cores())


def current_gpu() -> Gpu:
    """Measure the GPU's free memory, after freeing all caches. This waits for the GPU."""
    arenas.release()
    jt.gc()
    # Seams that are being spilled have a copy on the GPU too, and no more than the ring holds.
    fixed_bytes = memory.WORKSPACE_BYTES + 2 * transfers.RING_BYTES
    return Gpu(cuda_runtime.runtime().free_bytes(), fixed_bytes)


def reading_threads() -> int:
    """Return the threads that read pixels: one on a CPU, and all cores but one beside a GPU."""
    return max(_cores() // ranks.on_this_machine() - 1, 1) if memory.uses_gpu_memory() else 1
