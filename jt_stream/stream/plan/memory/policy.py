"""Chooses the tile from a budget of memory."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path

import jittor as jt
import psutil

from ....kernels.launch import on_gpu
from ....kernels.operands import Pair
from ..grid import TooManyTiles
from ..report import Plan, format_bytes

#: Maps between phases of more bytes than this wait in scratch files, and seams of an eighth of it.
KEPT_IN_MEMORY = 250_000_000
#: Tried in turn. Beyond the one for no budget they are no faster, but they have fewer seams.
SIDES = (2048, 1536, 1280, 1024, 768, 640, 512, 384, 256, 192, 128, 96, 64)
UNBUDGETED_SIDE = 768
#: What Jittor's allocator and the libraries that a step loads add to the plan's peak.
SLACK, EXTRA = 1.25, 120_000_000
#: Copies of each parameter that an optimiser holds at the height of its step.
OPTIMISER_COPIES = 5
UNITS = {
    "": 1,
    "k": 1e3,
    "m": 1e6,
    "g": 1e9,
    "t": 1e12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}


def parse_bytes(amount: str | float) -> int:
    found = re.fullmatch(
        r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+) *([kmgt]i?|)b?", str(amount).strip().lower()
    )
    if not found or float(found[1]) * UNITS[found[2]] < 1e6:
        raise ValueError(f"memory must be a size such as '2GB' or '1500MB', not {amount!r}")
    return int(float(found[1]) * UNITS[found[2]])


class Budget:
    """For the whole process, or on a GPU for the card."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._taken: int | None = None

    def choose(self, plan: Callable[[Pair, int], Plan], tile: Pair | None, cache: int) -> Plan:
        """`plan` takes a tile and the bytes that may wait in memory. A reader holds `cache`."""
        jt.gc()  # blocks cut for another image's tiles would stay beside the new ones
        if self._taken is None:  # once, so that the choice does not wander from step to step
            self._taken = 0 if on_gpu() else psutil.Process().memory_info().rss
        least = math.inf
        for sides in [tile] if tile else [(side, side) for side in SIDES]:
            with (
                contextlib.suppress(TooManyTiles) if least < math.inf else contextlib.nullcontext()
            ):
                for kept in (min(KEPT_IN_MEMORY, self.total // 10), 0):
                    candidate = plan(sides, kept)
                    need = self._taken + step_bytes(candidate) + (0 if on_gpu() else cache)
                    if need <= self.total:
                        return candidate
                    least = min(least, need)
        enough = math.ceil(least * 1.02 / 1e7) * 10  # another process starts a little differently
        raise MemoryError(
            f"a budget of {format_bytes(self.total)} is too small for this module and image"
            f"{f' at tile {tile}' if tile else ''}. The least that would do is {enough}MB, of "
            f"which the process already takes {format_bytes(self._taken)}."
        )


def step_bytes(plan: Plan) -> float:
    sizes = plan._sizes
    waiting = plan._training.resident if on_gpu() else 0
    optimiser = OPTIMISER_COPIES * sizes.parameters * sizes.wide_itemsize
    return (plan.peak_bytes - waiting) * SLACK + optimiser + EXTRA


def without_budget(plan: Callable[[Pair, int], Plan], tile: Pair | None) -> Plan:
    """With no tile either, the usual one, or a smaller one if that is what fits."""
    if tile:
        return plan(tile, KEPT_IN_MEMORY)
    if on_gpu():
        free = jt.get_mem_info().total_cuda_ram or math.inf
    else:  # Jittor's own blocks are free for the next step too
        free = min(psutil.virtual_memory().available, _left_in_container())
        free += jt.get_mem_info().total_cpu_used
    usual = plan((UNBUDGETED_SIDE, UNBUDGETED_SIDE), KEPT_IN_MEMORY)
    if 2 * usual.output_bytes < free:  # or no tile would help
        with contextlib.suppress(TooManyTiles):
            for side in SIDES[SIDES.index(UNBUDGETED_SIDE) :]:
                candidate = usual if side == UNBUDGETED_SIDE else plan((side, side), KEPT_IN_MEMORY)
                if step_bytes(candidate) <= free:
                    return candidate
    return usual


def _left_in_container() -> float:
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # no such limit
        return math.inf
    return limit - int(psutil.Process().memory_info().rss)
