"""Memory policy on the host: the tile that fits a CPU's budget, and what goes to disk."""

from __future__ import annotations

import contextlib
import math
import shutil
from collections.abc import Callable
from typing import NamedTuple

import psutil

from ...ir.ops import Output
from ..grid import TooManyTiles
from ..schedule import Schedule
from .machine import available_bytes
from .units import format_bytes
from .waiting import Waiting

#: Stored maps go to scratch files beyond this many bytes, and seams beyond an eighth of it.
KEPT_IN_MEMORY = 250_000_000
#: The tile sides to try in turn, and how many of those that fit a budget are compared.
SIDES, COMPARED = (2048, 1536, 1280, 1024, 768, 640, 512, 384, 256, 192, 128, 96, 64), 6
#: With no budget, the side shrinks from the first towards the second until the arena and that many
#: copies of the weights fit these bytes. On 2 Zen 5 cores, ConvNeXt-T's step in bfloat16 takes
#: 2.9 s at 768 and 2.6 s at 1024.
DEFAULT_SIDES, TRAINING_COPIES, DEFAULT_BYTES = (1024, 384), 5, 2_500_000_000
#: The factor and the bytes by which Jittor's allocator and its libraries exceed the planned peak.
SLACK, EXTRA = 1.25, 120_000_000
#: Copies of each parameter that an optimiser holds at the height of its step.
OPTIMISER_COPIES = 5
#: With no budget, this share of the free memory goes to retained maps and to what would be on disk.
SPARE_SHARE = 0.25
DISK_REMEDY = "Free some space, or point scratch= or TMPDIR at a larger disk."

Side = int | tuple[int, ...]
#: Makes a schedule from a tile and the bytes of stored maps that may stay in memory.
Scheduler = Callable[[Side, int], Schedule]


class Host(NamedTuple):
    #: The host memory of Jittor's allocator and of the spare arena, which the next step can use.
    reusable_bytes: int = 0
    threads: int = 1


def step_bytes(schedule: Schedule) -> float:
    """Return the memory that a training step with an optimiser adds to the process."""
    optimiser = OPTIMISER_COPIES * schedule.constant_bytes
    exact = schedule.retained_bytes
    return (schedule.peak_bytes - exact) * SLACK + exact + optimiser + EXTRA


def spend_spare(plain: Schedule, training: bool, free: float, held: int) -> Schedule:
    """Spend a share of the `free` memory on what would go to disk, and then on retained maps.

    This applies without a budget. Earlier calls still occupy `held` bytes for their backward
    passes.
    """
    room = min(free * SPARE_SHARE, free / 2 - step_bytes(plain)) - held
    chosen = plain.keeping_off_disk(room)
    return chosen.retaining(room - sum(chosen.waiting(True).kept)) if training else chosen


class Budget:
    """A limit on the memory of the whole process."""

    def __init__(self, total: int) -> None:
        self.total, self.is_measured = total, False
        #: Bytes that another framework will take, besides what is measured. Set before `measure`.
        self.reserved = 0
        self._taken, self._free = 0, math.inf

    def measure(self, host: Host, processes: int) -> None:
        """Record the memory in use and free. This is done once, so that all steps choose alike."""
        self.is_measured, self._free = True, free_bytes(host) / processes
        self._taken = psutil.Process().memory_info().rss + self.reserved

    def _left(self, schedule: Schedule, cache: int) -> float:
        return self.total - self._taken - cache - step_bytes(schedule)

    def spend(self, plain: Schedule, host: Host, cache: int, free: float = 0) -> Schedule:
        """Like `spend_spare`, with what a step leaves of the budget and of half of `free`."""
        cache += plain.unplanned_bytes(host.threads)

        def left_by(own: Schedule) -> float:
            return min(self._left(own, cache), (free or self._free) / 2 - step_bytes(own))

        kept = plain.keeping_off_disk(left_by(plain) / SLACK - plain.limit)
        room = left_by(plain := kept if left_by(kept) >= 0 else plain)
        first = plain.retaining(room)
        # Retained maps leave the arena, which makes room for more.
        freed = max(plain.arena_bytes(True) - first.arena_bytes(True), 0) * SLACK
        options = plain.retaining(room + freed), first
        return next((own for own in options if self._left(own, cache) >= 0), plain)

    def choose(
        self, scheduler: Scheduler, tile: Side | None, host: Host, cache: int, training: bool
    ) -> Schedule:
        """Choose the fastest of the largest tiles that fit beside an image cache of `cache` bytes.

        A smaller tile has more seams, but leaves room for `spend`. A prediction gets the tile of
        a training step, but a given `tile` only has to fit its forward pass.
        """
        fitting: list[Schedule] = []
        least = math.inf
        with contextlib.suppress(TooManyTiles):
            for side in [tile] if tile else SIDES:
                if len(fitting) == COMPARED:
                    break
                for kept in (min(KEPT_IN_MEMORY, self.total // 10), 0):
                    candidate = scheduler(side, kept)
                    unused = candidate.arena_bytes(True) - candidate.arena_bytes(
                        training or not tile
                    )
                    left = self._left(candidate, cache) + unused * SLACK
                    least = min(least, self.total - left)
                    if left >= 0:
                        fitting.append(candidate)
                        break
        if fitting:
            # Ignore how much is free right now, because the choice of tile changes the rounding.
            return min(fitting, key=lambda own: self.spend(own, host, cache, math.inf).work)
        if least == math.inf:
            scheduler(tile or SIDES[0], 0)  # raises, as even that makes too many tiles
        taken = f", of which the process already takes {format_bytes(self._taken)}"
        raise too_small(self.total, tile, least, taken)


def too_small(total: int, tile: Side | None, least: float, remark: str = "") -> MemoryError:
    enough = math.ceil(least * 1.02 / 1e7) * 10  # another process starts a little differently
    return MemoryError(
        f"a budget of {format_bytes(total)} is too small for this module and image"
        f"{f' at tile {tile}' if tile else ''}. The least that would do is {enough}MB{remark}."
    )


def without_budget(scheduler: Scheduler, tile: Side | None, host: Host) -> Schedule:
    """Schedule with the given tile, or else with the largest default tile that fits."""
    if tile:
        return scheduler(tile, KEPT_IN_MEMORY)
    free, usual = free_bytes(host), scheduler(DEFAULT_SIDES[0], KEPT_IN_MEMORY)
    if 2 * usual.output_bytes < free:  # otherwise no tile would help
        with contextlib.suppress(TooManyTiles):
            trains = not _writes_out(usual)
            for side in SIDES[SIDES.index(DEFAULT_SIDES[0]) :]:
                candidate = scheduler(side, KEPT_IN_MEMORY)
                held = candidate.arena_bytes(trains) + TRAINING_COPIES * candidate.constant_bytes
                modest = held <= DEFAULT_BYTES or side <= DEFAULT_SIDES[1]
                if modest and step_bytes(candidate) <= free:
                    return candidate
    return usual


def _writes_out(schedule: Schedule) -> bool:
    ops = (stage.op for stage in schedule.stages)
    return any(isinstance(op, Output) and op.array is not None for op in ops)


def free_bytes(host: Host) -> float:
    return available_bytes() + host.reusable_bytes


def require_memory(schedule: Schedule, wanted: float, have: float, place: str) -> None:
    if wanted > have:
        raise MemoryError(
            f"this pass needs about {format_bytes(wanted)} and the {place} has "
            f"{format_bytes(have)}. Seams shrink with a larger tile and a tile's activations "
            "with a smaller one. An output need not be in memory: pool it inside the module, "
            f"or pass out= or target=.\n{schedule}"
        )


def fitted(
    schedule: Schedule, training: bool, uses_gpu_memory: bool, folder: str, share: float
) -> Waiting:
    """Return where seams and maps wait, or raise if the host's memory or disk is too small.

    `share` is the fraction of the tiles that this process visits and writes to `folder`.
    """
    waiting = schedule.waiting(training)
    whole = schedule.output_bytes + schedule.held_bytes + waiting.resident
    host = psutil.virtual_memory().total + psutil.swap_memory().total
    need = schedule.peak_bytes if training and not uses_gpu_memory else whole
    require_memory(schedule, need, host, "machine")
    if waiting.on_disk and waiting.on_disk * share > disk_free(folder):
        # This is a last resort: writing seams costs far less than the extra forward pass of blocks.
        leaner = waiting._replace(block=math.isqrt(waiting.tiles[0]), spills_rows=training)
        waiting = min(waiting, leaner, key=lambda choice: choice.on_disk)
        advice = " A larger tile has fewer seams, and frozen norms store no maps."
        require_room(folder, waiting.on_disk * share, advice)
    return waiting


def disk_free(folder: str) -> int:
    return shutil.disk_usage(folder).free


def require_room(folder: str, size: float, advice: str = "") -> None:
    free = disk_free(folder)
    if free < size:
        raise OSError(
            f"this pass keeps {format_bytes(size)} of scratch files in {folder}, which has "
            f"{format_bytes(free)} free. {DISK_REMEDY}{advice}"
        )
