"""Refuses a pass that cannot fit in memory or on the scratch disk, before it starts."""

from __future__ import annotations

import jittor as jt
import psutil

from ..kernels.launch import on_gpu
from .plan import Plan, format_bytes
from .scratch import require_room


def require_resources(plan: Plan, training: bool, folder: str) -> None:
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
    if waiting.on_disk:
        require_room(folder, waiting.on_disk)
