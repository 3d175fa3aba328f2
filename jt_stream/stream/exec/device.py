"""What Jittor knows of the device, for the memory policy, which does not import it."""

from __future__ import annotations

import os

import jittor as jt

from ...kernels.launch import on_gpu
from ..plan.memory.policy import Device
from ..storage.arenas import spare_bytes


def current_device() -> Device:
    threads = len(os.sched_getaffinity(0))  # OpenMP's default
    info = jt.get_mem_info()
    return Device(on_gpu(), info.total_cuda_ram, info.total_cpu_used + spare_bytes(), threads)
