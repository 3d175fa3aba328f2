"""What Jittor and CUDA know of the device, for the memory policy, which imports neither."""

from __future__ import annotations

import os

import jittor as jt

from ...kernels import bus, card, memory
from ...ops import ranks
from ..plan.memory.card import Card
from ..plan.memory.policy import Host
from ..storage import arenas


def _cores() -> int:
    return len(os.sched_getaffinity(0))  # OpenMP's default


def current_host() -> Host:
    return Host(jt.get_mem_info().total_cpu_used + arenas.spare_bytes(), _cores())


def current_card() -> Card:
    """After all that is cached has been given back, which waits for the card."""
    arenas.release()
    jt.gc()
    # Seams that are being spilled have a copy on the card too, and no more than the ring holds.
    return Card(card.runtime().free_bytes(), memory.WORKSPACE_BYTES + 2 * bus.RING_BYTES)


def reading_threads() -> int:
    """On a CPU the kernels have the cores. A card needs one, for its launches."""
    return max(_cores() // ranks.on_this_machine() - 1, 1) if memory.on_card() else 1
