"""Memory policy on a GPU: the tile that fits its free memory, and what stays on it."""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

from ..grid import TooManyTiles
from ..schedule import Schedule
from . import policy
from .policy import Scheduler, Side

#: The tile sides to try, in turn. The pixels of a larger tile would not fit the upload ring.
SIDES = (4096, 3072, *policy.SIDES)
#: The share of free memory that a pass may plan with, and up to which retained maps may fill it.
USABLE, RETAINING = 0.9, 0.5
#: Estimates, not yet measured on a GPU: what Jittor's allocator adds to its blocks, and what cuDNN
#: takes for its handle and kernels.
SLACK, LIBRARY_BYTES = 1.1, 200_000_000
#: For maps of this many elements or more, cuDNN has only its slowest kernels.
LIBRARY_ELEMENTS = 2**31


class Gpu(NamedTuple):
    free_bytes: int
    #: The bytes that every pass takes, whatever its size.
    fixed_bytes: int


class GpuBudget:
    """A GPU's memory as measured at a Stream's first call, so that every step chooses alike.

    `total` is the user's limit for the GPU. What is spilled waits in `host_bytes`, then on disk.
    """

    def __init__(self, total: int | None, gpu: Gpu, host_bytes: float) -> None:
        self._given, self._gpu, self._limit = total, gpu, int(host_bytes / 4)
        self._total = min(total or math.inf, gpu.free_bytes * USABLE)

    def step_bytes(self, schedule: Schedule, training: bool = True) -> float:
        """Return the GPU memory that a pass takes, including an optimiser if it is `training`."""
        waiting = schedule.waiting(training)
        if training:
            own = schedule.peak_bytes - waiting.resident
            own += policy.OPTIMISER_COPIES * schedule.constant_bytes
        else:
            own = schedule.arena_bytes(False) + schedule.constant_bytes + sum(waiting.kept)
            own += schedule.output_bytes + schedule.held_bytes
        return own * SLACK + self._gpu.fixed_bytes + LIBRARY_BYTES

    def choose(self, scheduler: Scheduler, tile: Side | None) -> Schedule:
        """Choose the largest tile that leaves free all that waits, or else half of the budget."""
        fitting: list[Schedule] = []
        leanest = first = scheduler(tile or SIDES[0], self._limit)
        with contextlib.suppress(TooManyTiles):
            for side in [tile] if tile else SIDES:
                candidate = scheduler(side, self._limit)
                if not tile and candidate.largest_frame >= LIBRARY_ELEMENTS:
                    continue
                waiting = candidate.waiting(True)._replace(pixels=0).on_gpu(math.inf)
                left = self._total - self.step_bytes(candidate)
                if left >= min(sum(waiting.kept) * SLACK, self._total / 2):
                    return candidate
                fitting += [candidate] * (left >= 0)
                leanest = min(leanest, candidate, key=self.step_bytes)
                if len(fitting) == 3:  # smaller tiles would cost more than spilling does
                    break
        if self._given and (least := self.step_bytes(leanest)) > self._given:
            raise policy.too_small(self._given, tile, least, " of the GPU's memory")
        if fitting:
            return fitting[0]
        return (
            first if 2 * first.output_bytes > self._total else leanest
        )  # it may fit for inference

    def spend(self, plain: Schedule, training: bool, held: int) -> Schedule:
        """Spend the memory that the tile leaves on seams, stored maps, pixels and retained maps.

        Earlier calls still occupy `held` bytes, for backward passes that are to come.
        """
        total = self._total - held * SLACK
        chosen = plain.keeping_on_gpu((total - self.step_bytes(plain, training)) / SLACK)
        if not training:
            return chosen
        most = min(total, self._gpu.free_bytes * RETAINING)
        return chosen.retaining((most - self.step_bytes(chosen)) / SLACK)

    def require_fit(self, schedule: Schedule, training: bool) -> None:
        need = self.step_bytes(schedule, training)
        policy.require_memory(schedule, need, self._gpu.free_bytes, "GPU's free memory")
