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
#: Tried in turn. Beyond the one for no budget they are no faster, but they have fewer seams.
SIDES = (2048, 1536, 1280, 1024, 768, 640, 512, 384, 256, 192, 128, 96, 64)
UNBUDGETED_SIDE = 768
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
    #: The host memory of Jittor's allocator, which is free for the next step too.
    reusable_bytes: int = 0


def step_bytes(schedule: Schedule, device: Device) -> float:
    """What a training step with an optimiser adds to the process, or to the card."""
    on_host = schedule.waiting(True).resident if device.is_card else 0
    optimiser = OPTIMISER_COPIES * schedule.constant_bytes
    return (schedule.peak_bytes - on_host) * SLACK + optimiser + EXTRA


class Budget:
    """A limit for the whole process, or on a GPU for the card."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._taken: int | None = None

    def choose(
        self, scheduler: Scheduler, tile: Side | None, device: Device, cache: int
    ) -> Schedule:
        """The largest tile that fits, beside an image reader that holds `cache`."""
        if self._taken is None:  # once, so that the choice does not wander from step to step
            self._taken = 0 if device.is_card else psutil.Process().memory_info().rss
        fixed, least = self._taken + (0 if device.is_card else cache), math.inf
        for side in [tile] if tile else SIDES:
            with (
                contextlib.suppress(TooManyTiles) if least < math.inf else contextlib.nullcontext()
            ):
                for kept in (min(KEPT_IN_MEMORY, self.total // 10), 0):
                    candidate = scheduler(side, kept)
                    if (need := fixed + step_bytes(candidate, device)) <= self.total:
                        return candidate
                    least = min(least, need)
        enough = math.ceil(least * 1.02 / 1e7) * 10  # another process starts a little differently
        raise MemoryError(
            f"a budget of {format_bytes(self.total)} is too small for this module and image"
            f"{f' at tile {tile}' if tile else ''}. The least that would do is {enough}MB, of "
            f"which the process already takes {format_bytes(self._taken)}."
        )


def without_budget(scheduler: Scheduler, tile: Side | None, device: Device) -> Schedule:
    """With no tile either, the usual one, or a smaller one if that is what fits."""
    if tile:
        return scheduler(tile, KEPT_IN_MEMORY)
    if device.is_card:
        free = device.card_bytes or math.inf
    else:
        free = min(psutil.virtual_memory().available, _left_in_container()) + device.reusable_bytes
    usual = scheduler(UNBUDGETED_SIDE, KEPT_IN_MEMORY)
    if 2 * usual.output_bytes < free:  # or no tile would help
        with contextlib.suppress(TooManyTiles):
            for side in SIDES[SIDES.index(UNBUDGETED_SIDE) :]:
                candidate = scheduler(side, KEPT_IN_MEMORY)
                if step_bytes(candidate, device) <= free:
                    return candidate
    return usual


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
    need = schedule.peak_bytes if training else schedule.output_bytes + waiting.resident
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
