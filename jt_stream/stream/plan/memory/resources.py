"""Fits a pass to the scratch disk, and refuses one that cannot fit there or in memory."""

from __future__ import annotations

import math
import shutil

import jittor as jt
import psutil

from ....kernels.launch import on_gpu
from ....ops import ranks
from ...storage.scratch import require_room
from ..report import Plan, Waiting, format_bytes


def fitted(plan: Plan, training: bool, folder: str, share: float = 1.0) -> Waiting:
    """What waits where, in a pass over this share of the tiles."""
    waiting = plan._training if training else plan._inference
    need = plan.peak_bytes if training else plan.output_bytes + waiting.resident
    host = psutil.virtual_memory().total + psutil.swap_memory().total
    budgets = {"machine": (need, host)}
    if on_gpu() and (card := jt.get_mem_info().total_cuda_ram):
        budgets = {"machine": (waiting.resident, host), "GPU": (need - waiting.resident, card)}
    for place, (wanted, have) in budgets.items():
        if wanted > have:
            raise MemoryError(
                f"this pass needs about {format_bytes(wanted)} and the {place} has "
                f"{format_bytes(have)}. Seams shrink with a larger tile and a tile's activations "
                "with a smaller one. An output need not be in memory: pool it inside the module, "
                f"or pass out= or target=.\n{plan}"
            )
    share *= ranks.on_this_machine()  # they write as much to the same disk
    if waiting.on_disk and waiting.on_disk * share > shutil.disk_usage(folder).free:
        # Only now: writing seams costs far less than the forward pass that blocks add.
        leaner = waiting._replace(block=math.isqrt(plan.tiles[0]), spills_rows=training)
        waiting = min(waiting, leaner, key=lambda choice: choice.on_disk)
        advice = " A larger tile has fewer seams, and frozen norms store no maps."
        require_room(folder, waiting.on_disk * share, advice)
    return waiting
