"""Memory policy: the tile that fits a budget, what goes to disk, and the passes that cannot fit."""

from __future__ import annotations

import contextlib
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from ..grid import TooManyTiles
from ..schedule import Schedule
from .units import format_bytes
from .waiting import Waiting

#: Maps between phases of more bytes than this wait in scratch files, and seams of an eighth of it.
KEPT_IN_MEMORY = 250_000_000
#: Tried in turn, until this many fit a budget.
SIDES, COMPARED = (2048, 1536, 1280, 1024, 768, 640, 512, 384, 256, 192, 128, 96, 64), 6
#: With no budget, the side shrinks from the first towards the second until the arena and that many
#: copies of the weights fit these bytes. A process with an optimiser then stays under 1.2 GB.
USUAL_SIDES, TRAINING_COPIES, USUAL_BYTES = (768, 384), 5, 850_000_000
#: What Jittor's allocator and the libraries that a step loads add to the plan's peak.
SLACK, EXTRA = 1.25, 120_000_000
#: Copies of each parameter that an optimiser holds at the height of its step.
OPTIMISER_COPIES = 5
DISK_MEND = "Free some space, or point scratch= or TMPDIR at a larger disk."

Side = int | tuple[int, ...]
#: Takes a tile, and the bytes that may wait in memory.
Scheduler = Callable[[Side, int], Schedule]


class Device(NamedTuple):
    """Where tiles are computed."""

    is_card: bool
    #: A card's memory, or 0 if that is unknown.
    card_bytes: int = 0
    #: The host memory of Jittor's allocator and of the spare arena, which the next step can use.
    reusable_bytes: int = 0
    threads: int = 1


def step_bytes(schedule: Schedule, device: Device) -> float:
    """What a training step with an optimiser adds to the process, or to the card."""
    on_host = schedule.waiting(True).resident if device.is_card else 0
    optimiser = OPTIMISER_COPIES * schedule.constant_bytes
    exact = schedule.retained_bytes
    return (schedule.peak_bytes - on_host - exact) * SLACK + exact + optimiser + EXTRA


class Budget:
    """A limit for the whole process, or on a GPU for the card."""

    def __init__(self, total: int) -> None:
        self.total, self.is_measured = total, False
        self._taken, self._free = 0, math.inf

    def measure(self, device: Device, processes: int) -> None:
        """Note what the process has. Once, so that choices do not wander from step to step."""
        self.is_measured, self._free = True, _free_bytes(device) / processes
        self._taken = 0 if device.is_card else psutil.Process().memory_info().rss

    def _left(self, schedule: Schedule, device: Device, cache: int) -> float:
        fixed = self._taken + (0 if device.is_card else cache)
        return self.total - fixed - step_bytes(schedule, device)

    def spend(self, plain: Schedule, device: Device, cache: int, free: float = 0) -> Schedule:
        """Retain maps in what a step leaves of the budget, and of half the `free` memory."""
        cache += plain.unplanned_bytes(device.threads)
        allowed = (free or self._free) / 2 - step_bytes(plain, device)
        room = min(self._left(plain, device, cache), allowed)
        first = plain.retaining(room)
        # Retained maps leave the arena, which makes room for more.
        freed = max(plain.arena_bytes(True) - first.arena_bytes(True), 0) * SLACK
        options = plain.retaining(room + freed), first
        return next((own for own in options if self._left(own, device, cache) >= 0), plain)

    def choose(
        self, scheduler: Scheduler, tile: Side | None, device: Device, cache: int
    ) -> Schedule:
        """The fastest of the largest tiles that fit, beside an image reader that holds `cache`.

        A smaller tile has more seams, but leaves room for `spend`.
        """
        fitting: list[Schedule] = []
        least = math.inf
        with contextlib.suppress(TooManyTiles):
            for side in [tile] if tile else SIDES:
                if len(fitting) == COMPARED:
                    break
                for kept in (min(KEPT_IN_MEMORY, self.total // 10), 0):
                    candidate = scheduler(side, kept)
                    least = min(least, self.total - (left := self._left(candidate, device, cache)))
                    if left >= 0:
                        fitting.append(candidate)
                        break
        if fitting:
            # Whatever is free today, since the tile shows in the rounding.
            return min(fitting, key=lambda own: self.spend(own, device, cache, math.inf).work)
        if least == math.inf:
            scheduler(tile or SIDES[0], 0)  # raises, as even that makes too many tiles
        enough = math.ceil(least * 1.02 / 1e7) * 10  # another process starts a little differently
        raise MemoryError(
            f"a budget of {format_bytes(self.total)} is too small for this module and image"
            f"{f' at tile {tile}' if tile else ''}. The least that would do is {enough}MB, of "
            f"which the process already takes {format_bytes(self._taken)}."
        )


def without_budget(scheduler: Scheduler, tile: Side | None, device: Device) -> Schedule:
    """With no tile either, the largest usual one, or a smaller one if that is what fits."""
    if tile:
        return scheduler(tile, KEPT_IN_MEMORY)
    free, usual = _free_bytes(device), scheduler(USUAL_SIDES[0], KEPT_IN_MEMORY)
    if 2 * usual.output_bytes < free:  # or no tile would help
        with contextlib.suppress(TooManyTiles):
            for side in SIDES[SIDES.index(USUAL_SIDES[0]) :]:
                candidate = scheduler(side, KEPT_IN_MEMORY)
                held = candidate.arena_bytes(True) + TRAINING_COPIES * candidate.constant_bytes
                modest = device.is_card or held <= USUAL_BYTES or side <= USUAL_SIDES[1]
                if modest and step_bytes(candidate, device) <= free:
                    return candidate
    return usual


def _free_bytes(device: Device) -> float:
    if device.is_card:
        return device.card_bytes or math.inf
    return min(psutil.virtual_memory().available, _left_in_container()) + device.reusable_bytes


def _left_in_container() -> float:
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # no such limit
        return math.inf
    return limit - int(psutil.Process().memory_info().rss)


def fitted(
    schedule: Schedule, training: bool, device: Device, folder: str, share: float
) -> Waiting:
    """What waits where, if a `share` of the tiles writes to the folder. Refuses what cannot fit."""
    waiting = schedule.waiting(training)
    whole = schedule.output_bytes + schedule.held_bytes + waiting.resident
    need = schedule.peak_bytes if training else whole
    host = psutil.virtual_memory().total + psutil.swap_memory().total
    budgets = {"machine": (need, host)}
    if device.is_card and device.card_bytes:
        on_host = waiting.resident
        budgets = {"machine": (on_host, host), "GPU": (need - on_host, device.card_bytes)}
    for place, (wanted, have) in budgets.items():
        if wanted > have:
            raise MemoryError(
                f"this pass needs about {format_bytes(wanted)} and the {place} has "
                f"{format_bytes(have)}. Seams shrink with a larger tile and a tile's activations "
                "with a smaller one. An output need not be in memory: pool it inside the module, "
                f"or pass out= or target=.\n{schedule}"
            )
    if waiting.on_disk and waiting.on_disk * share > shutil.disk_usage(folder).free:
        # Only now: writing seams costs far less than the forward pass that blocks add.
        leaner = waiting._replace(block=math.isqrt(waiting.tiles[0]), spills_rows=training)
        waiting = min(waiting, leaner, key=lambda choice: choice.on_disk)
        advice = " A larger tile has fewer seams, and frozen norms store no maps."
        require_room(folder, waiting.on_disk * share, advice)
    return waiting


def require_room(folder: str, size: float, advice: str = "") -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        raise OSError(
            f"this pass keeps {format_bytes(size)} of scratch files in {folder}, which has "
            f"{format_bytes(free)} free. {DISK_MEND}{advice}"
        )
