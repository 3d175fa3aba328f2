"""The compiler: runs the passes over a traced graph, and schedules it within the memory at hand."""

from __future__ import annotations

import functools
import tempfile
from dataclasses import dataclass

import jittor as jt

from ..kernels.calls.launch import on_gpu
from ..kernels.convolution.depthwise import takes_ceiling
from ..kernels.convolution.methods import method_for
from ..kernels.device.memory import uses_gpu_memory
from ..ops import ranks
from ..ops.threads import grad_is_off
from .exec.device import current_gpu, current_host
from .exec.process_group import ProcessGroup
from .ir.formats import spread_formats
from .ir.graph import Graph
from .ir.library_calls import fit_to_library
from .ir.passes import choose_methods, optimise
from .ir.pool_axes import split_pools_by_axis
from .ir.stored_maps import postpone_decoder, recompute_cheap_maps, reload_skips
from .plan.memory import policy
from .plan.memory.gpu import GpuBudget
from .plan.memory.policy import free_bytes
from .plan.memory.waiting import Waiting
from .plan.schedule import Schedule, schedule
from .storage import arenas
from .storage.store import bytes_kept


@dataclass(frozen=True, eq=False)
class Compiler:
    """Turns graphs into schedules. The fields are `Stream`'s arguments, already checked.

    Wherever a method takes `cache`, that is the bytes which the image readers hold.
    """

    tile: tuple[int, ...] | None
    budget: policy.Budget | None
    dtype: str | None
    scratch: str | None
    tf32: bool

    @property
    def scratch_folder(self) -> str:
        return self.scratch or tempfile.gettempdir()

    def run_passes(self, graph: Graph) -> Graph:
        """Fuse a traced graph, and fit it to the kernels of the device in use."""
        graph = optimise(graph, self.dtype or graph.dtype)
        graph = choose_methods(
            graph, functools.partial(method_for, tf32=self.tf32, channels_last=True)
        )
        if on_gpu():
            return spread_formats(fit_to_library(graph, takes_ceiling))
        return split_pools_by_axis(graph)

    def schedule(self, graph: Graph, masked: bool, cache: int, group: ProcessGroup) -> Schedule:
        """Choose the tile for a graph, and which of its maps are stored between phases.

        Where the disk is short, a volume's cheap maps are recomputed instead of stored. That shows
        in the rounding, which for a 2-D image never depends on the disk.
        """
        predicts_volume = graph.spatial_ndim == 3 and grad_is_off() and not masked
        if predicts_volume and (split := self._in_two_phases(graph, cache)):
            return split
        usual = self._choose_tile(reload_skips(graph), masked, cache)
        if graph.spatial_ndim < 3:
            return usual
        need = usual.waiting(training := not grad_is_off()).on_disk
        sharing = max(ranks.on_this_machine() / group.size, 1)  # the disk, and perhaps the image
        is_short = bool(need) and need * sharing > policy.disk_free(self.scratch_folder)
        if not group.anywhere(is_short):
            return usual
        lean = self._choose_tile(reload_skips(recompute_cheap_maps(graph)), masked, cache)
        return lean if group.anywhere(lean.waiting(training).on_disk < need) else usual

    def _in_two_phases(self, graph: Graph, cache: int) -> Schedule | None:
        """Schedule a prediction with its decoder in a second phase, if that takes less room.

        A deep U-Net's skips take less room as stored maps than as the margins of a single sweep.
        """

        def room(own: Schedule) -> int:
            waiting = own.waiting(False)
            return own.arena_bytes(False) + waiting.resident + waiting.on_disk

        if not (split := postpone_decoder(graph)):
            return None
        two = self._choose_tile(split, False, cache)
        return two if room(two) < room(schedule(graph, False, two.tile, two.limit)) else None

    def use_spare_memory(self, plain: Schedule, training: bool, cache: int) -> Schedule:
        """Return the schedule with as many maps retained as the memory left over can hold."""
        if uses_gpu_memory():
            return self._gpu_budget.spend(plain, training, bytes_kept())
        if not self.budget:
            return policy.spend_spare(plain, training, self._host_bytes, bytes_kept())
        return self.budget.spend(plain, current_host(), cache + bytes_kept()) if training else plain

    def step_bytes(self, chosen: Schedule) -> float:
        """Return the memory that a training step with an optimiser adds to the process or GPU."""
        if uses_gpu_memory():
            return self._gpu_budget.step_bytes(chosen)
        return policy.step_bytes(chosen)

    def require_fit(self, chosen: Schedule, training: bool, share: float) -> Waiting:
        """Place the buffers of a pass over a `share` of the tiles, or raise if they cannot fit."""
        if uses_gpu_memory():
            self._gpu_budget.require_fit(chosen, training)
        share *= ranks.on_this_machine()  # each writes as much to the same disk
        return policy.fitted(chosen, training, uses_gpu_memory(), self.scratch_folder, share)

    @functools.cached_property
    def _host_bytes(self) -> float:
        """This rank's share of the memory that is free at the first call, so that choices last."""
        return free_bytes(current_host()) / ranks.on_this_machine()

    @functools.cached_property
    def _gpu_budget(self) -> GpuBudget:
        total = max(self.budget.total - self.budget.reserved, 1) if self.budget else None
        return GpuBudget(total, current_gpu(), self._host_bytes)

    def _given_tile(self, ndim: int) -> tuple[int, ...] | None:
        """Return the user's tile with a side for each axis of the graph. A signal has one row."""
        if self.tile and len(self.tile) not in (1, ndim):
            raise ValueError(
                f"tile={self.tile} has {len(self.tile)} sides, and this input has {ndim} spatial "
                "axes. Pass one side for each, or one int."
            )
        return self.tile and (1,) * (ndim == 1) + self.tile * (ndim // len(self.tile))

    def _choose_tile(self, graph: Graph, masked: bool, cache: int) -> Schedule:
        scheduler = functools.partial(schedule, graph, masked)
        tile = self._given_tile(graph.spatial_ndim)
        if uses_gpu_memory():
            return self._gpu_budget.choose(scheduler, tile)
        if not self.budget:
            return policy.without_budget(scheduler, tile, current_host())
        jt.gc()  # blocks that Jittor keeps from earlier steps would count against the budget
        if not self.budget.is_measured:
            arenas.release()
            self.budget.measure(current_host(), ranks.on_this_machine())
        return self.budget.choose(scheduler, tile, current_host(), cache, not grad_is_off())
