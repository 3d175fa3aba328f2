"""`Engine`: a module with its settings, and the steps of a streamed call: trace, plan and run."""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..images.opened import Opened
from ..intercept.nests import leaves, substitute
from ..kernels.calls.launch import FLOATS, in_place_scope, on_gpu
from ..kernels.convolution.depthwise import takes_ceiling
from ..kernels.convolution.methods import method_for
from ..kernels.device.memory import uses_gpu_memory
from ..ops import ranks
from ..ops.function import substituted
from ..ops.threads import TURN, grad_is_off, inferring
from .arguments.classes import check_classes
from .arguments.gaps import VALID, without_gaps
from .arguments.inputs import Inputs, placeholders, tiled
from .arguments.map_files import MapFile, is_path
from .arguments.masks import mask_from
from .arguments.targets import trace_target
from .exec.device import current_gpu, current_host
from .exec.executor import Executor
from .exec.forward import Execution
from .exec.pixels import Pixels
from .exec.process_group import ProcessGroup
from .exec.tiles import Tiles
from .ir.formats import spread_formats
from .ir.graph import Graph
from .ir.library_calls import fit_to_library
from .ir.ops import Input, Reducer
from .ir.passes import choose_methods, optimise
from .ir.pool_axes import split_pools_by_axis
from .ir.stored_maps import recompute_cheap_maps, reload_skips
from .plan.mask import Mask
from .plan.memory.gpu import GpuBudget
from .plan.memory.policy import (
    Budget,
    disk_free,
    fitted,
    free_bytes,
    spend_spare,
    step_bytes,
    without_budget,
)
from .plan.memory.waiting import Waiting
from .plan.schedule import Schedule, schedule
from .storage import arenas
from .storage.source import Source, shape_of
from .storage.store import Stores, bytes_kept
from .trace.tracer import Call, Trace, survey, trace


@dataclass(frozen=True, eq=False)
class Engine:
    """The fields are `Stream`'s arguments, checked."""

    module: jt.Module
    tile: tuple[int, ...] | None
    budget: Budget | None
    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    dtype: str | None
    scratch: str | None
    mask: Any
    shared: bool
    tf32: bool
    normalise: str | None
    #: The classes that earlier targets had.
    _classes_seen: set[float] = field(default_factory=set)

    def call(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        target: Any = None,
        loss: Callable[[Any, jt.Var], Any] | None = None,
        out: Any = None,
        mask: Any = None,
        gradient: NDArray[Any] | None = None,
    ) -> tuple[Any, jt.Var | None]:
        """The result, and a Var whose gradient, when taken, adds the image's to `gradient`."""
        _check_call((args, kwargs), target, loss, out)
        mask, group = self.mask if mask is None else mask, ProcessGroup(self.shared)
        if gradient is not None and group.size > 1:
            raise ValueError("saliency does not share an image. Leave distribute= out for it.")
        with TURN, in_place_scope(), contextlib.nullcontext() if out is None else inferring():
            inputs = Inputs(args, kwargs or {}, self.mean, self.std, self.normalise)
            handle = None if gradient is None else inputs.sources[0].send_gradient_to(gradient)
            sources, wide = {own.name: own for own in inputs.sources}, self._compute_dtype(inputs)
            ndim = inputs.sources[0].spatial_ndim
            given = leaves((args, kwargs, target, mask))
            out = substitute(
                out, lambda x: MapFile(x, inputs.image, given, self.scratch) if is_path(x) else x
            )
            files = [own for own in leaves(out) if isinstance(own, MapFile)]
            mask, gaps = _besides_gaps(mask, inputs.image), inputs.gaps

            def trace_with(labels: Source | None, has_gaps: bool = False) -> Trace:
                dense = tiled(labels, wide, len(shape_of(target)) == ndim + 2) if labels else None
                call = Call(self.module, *inputs.traced(wide), loss, dense)
                return self._trace(call, out, mask is not None or bool(gaps) or has_gaps)

            if loss is None:
                traced = trace_with(None)
            else:
                traced, sources["target"], valid = trace_target(
                    target, inputs.image, ndim, trace_with
                )
                gaps = [*gaps, valid] if valid else gaps
            kept = None if mask is None else mask_from(mask, inputs.image)
            kept = without_gaps(kept, gaps, bool(files))
            for source in sources.values():
                source.mask = kept
            cache = sum(source.cache_bytes for source in sources.values())
            chosen = self._schedule(traced.graph, kept is not None or group.size > 1, cache, group)
            if group.size > 1:
                chosen = _agreed(group, chosen, list(sources.values()), kept)
            if loss is not None:
                self._check_classes(traced, sources["target"], chosen.tile)
            results = self._run(chosen, traced, sources, kept, group, cache)
            for file in files if not group.rank else ():
                file.write(kept, inputs.valid)
            paths = {id(file.array): file.path for file in files}
            result = traced.restore(results)
            return substitute(result, lambda x: paths.get(id(x), x)) if files else result, handle

    def _check_classes(self, traced: Trace, target: Source, tile: Sequence[int]) -> None:
        uses = [use for use in traced.class_uses if use.is_direct and target.shape[1] == 1]
        if uses:  # of a loss with several terms, the cross-entropy knows best what is left out
            use = max(uses, key=lambda use: (use.ignore_index is not None, use.divides))
            check_classes(
                target, tile, use.classes, use.ignore_index, use.divides, self._classes_seen
            )

    def _run(
        self,
        chosen: Schedule,
        traced: Trace,
        sources: Mapping[str, Source],
        mask: Mask | None,
        group: ProcessGroup,
        cache: int,
    ) -> list[Any]:
        stages, tiles = chosen.stages, Tiles(chosen, mask, group)
        trains = any(s.requires_grad for s in stages if isinstance(s.op, Reducer))
        trains = trains and not grad_is_off()
        chosen = self._spending(chosen, trains, cache)
        waiting = self.require_fit(chosen, trains, tiles.share)
        sizes = chosen.arena_bytes(trains), chosen.retained_bytes
        lease = arenas.Lease(self, *sizes, exact=self.budget is not None)
        names = {i: s.op.name for i, s in enumerate(stages) if isinstance(s.op, Input)}
        by_stage = {i: sources[name] for i, name in names.items() if name in sources}
        stores = Stores(waiting, self._folder)
        pixels = Pixels(by_stage, tiles.grid, stores)
        execution = Execution(chosen, traced.objects, by_stage, pixels, tiles, stores, lease, group)
        return Executor(execution).run()

    def schedule(self, *shapes: tuple[int, ...], cache: int = 0) -> Schedule:
        """For inputs of these shapes, with a batch axis, whose readers hold `cache` bytes."""
        with self._dry_run():
            masked = self.mask is not None
            graph = self._trace(self._call_on(shapes), None, masked).graph
            return self._spending(
                self._schedule(graph, masked, cache, ProcessGroup(False)), True, cache
            )

    def obstacles(self, *shapes: tuple[int, ...]) -> list[str]:
        """The messages of all the refusals that can be found for inputs of these shapes."""
        with self._dry_run():
            return survey(self._call_on(shapes), self.mask is not None)

    @contextlib.contextmanager
    def _dry_run(self) -> Iterator[None]:
        """What the module assigns to its Vars meanwhile, such as a count of batches, is dropped."""
        parameters = self.module.parameters()
        with TURN, in_place_scope(), substituted(parameters, parameters):
            yield

    def _call_on(self, shapes: Sequence[tuple[int, ...]]) -> Call:
        wide = self._compute_dtype(None)
        inputs = Inputs(placeholders(shapes, wide), {}, np.zeros(1), np.ones(1))
        return Call(self.module, *inputs.traced(wide))

    @functools.cached_property
    def _host_bytes(self) -> float:
        """This rank's share of what is free at the first call, so that choices do not wander."""
        return free_bytes(current_host()) / ranks.on_this_machine()

    @functools.cached_property
    def _gpu(self) -> GpuBudget:
        total = self.budget.total if self.budget else None
        return GpuBudget(total, current_gpu(), self._host_bytes)

    def _spending(self, plain: Schedule, training: bool, cache: int) -> Schedule:
        if uses_gpu_memory():
            return self._gpu.spend(plain, training, bytes_kept())
        if not self.budget:
            return spend_spare(plain, training, self._host_bytes, bytes_kept())
        return self.budget.spend(plain, current_host(), cache + bytes_kept()) if training else plain

    def step_bytes(self, chosen: Schedule) -> float:
        """What a training step with an optimiser adds to the process, or to the GPU."""
        return self._gpu.step_bytes(chosen) if uses_gpu_memory() else step_bytes(chosen)

    def require_fit(self, chosen: Schedule, training: bool, share: float) -> Waiting:
        """What waits where, in a pass over a `share` of the tiles. Refuses what cannot fit."""
        if uses_gpu_memory():
            self._gpu.require_fit(chosen, training)
        share *= ranks.on_this_machine()  # they write as much to the same disk
        return fitted(chosen, training, uses_gpu_memory(), self._folder, share)

    @property
    def _folder(self) -> str:
        return self.scratch or tempfile.gettempdir()

    def _trace(self, call: Call, out: Any, masked: bool) -> Trace:
        traced = trace(call, out, masked)
        graph = optimise(traced.graph, self.dtype or traced.graph.dtype)
        graph = choose_methods(
            graph, functools.partial(method_for, tf32=self.tf32, channels_last=True)
        )
        if on_gpu():
            graph = spread_formats(fit_to_library(graph, takes_ceiling))
        else:
            graph = split_pools_by_axis(graph)
        return traced._replace(graph=graph)

    def _schedule(self, graph: Graph, masked: bool, cache: int, group: ProcessGroup) -> Schedule:
        """Where the disk is short, a volume's cheap maps are computed again and not stored.

        That shows in the rounding, which for an image never depends on the disk.
        """
        usual = self._tiled(reload_skips(graph), masked, cache)
        if graph.spatial_ndim < 3:
            return usual
        need = usual.waiting(training := not grad_is_off()).on_disk
        sharing = ranks.on_this_machine() / group.size  # the disk, and perhaps the image
        if not group.anywhere(bool(need) and need * max(sharing, 1) > disk_free(self._folder)):
            return usual
        lean = self._tiled(reload_skips(recompute_cheap_maps(graph)), masked, cache)
        return lean if group.anywhere(lean.waiting(training).on_disk < need) else usual

    def _tile_for(self, ndim: int) -> tuple[int, ...] | None:
        if self.tile and len(self.tile) not in (1, ndim):
            raise ValueError(
                f"tile={self.tile} has {len(self.tile)} sides, and this input has {ndim} spatial "
                "axes. Pass one side for each, or one int."
            )
        return self.tile and (1,) * (ndim == 1) + self.tile * (ndim // len(self.tile))

    def _tiled(self, graph: Graph, masked: bool, cache: int) -> Schedule:
        scheduler, tile = (
            functools.partial(schedule, graph, masked),
            self._tile_for(graph.spatial_ndim),
        )
        if uses_gpu_memory():
            return self._gpu.choose(scheduler, tile)
        if not self.budget:
            return without_budget(scheduler, tile, current_host())
        jt.gc()  # blocks that Jittor keeps from earlier steps would count against the budget
        if not self.budget.is_measured:
            arenas.release()
            self.budget.measure(current_host(), ranks.on_this_machine())
        return self.budget.choose(scheduler, tile, current_host(), cache)

    def _compute_dtype(self, inputs: Inputs | None) -> str:
        floats = {str(p.dtype) for p in self.module.parameters() if p.dtype.is_float()}
        if halves := floats - {"float32", "float64"}:
            raise TypeError(
                f"parameters must be float32 or float64, not {min(halves)}. Call module.float32(), "
                f"and pass dtype={min(halves)!r} to Stream for activations of that type."
            )
        # An array is narrowed to the module's dtype, as by jt.array.
        floats |= {
            own.dtype for own in (inputs.sources if inputs else ()) if own.is_var or not floats
        }
        wide = "float64" if "float64" in floats else "float32"
        if self.dtype and FLOATS[self.dtype][1] != wide:
            needed = FLOATS[self.dtype][1]
            raise TypeError(
                f"dtype={self.dtype!r} goes with {needed} parameters and images, not {wide}. "
                f"Call module.{needed}(), or leave dtype out."
            )
        return wide


def _besides_gaps(mask: Any, image: Any) -> Any:
    """The user's mask, or None for "valid", which asks for what every call does."""
    if not (isinstance(mask, str) and mask == VALID):
        return mask
    if not (isinstance(image, Opened) or np.ma.isMaskedArray(image)):
        raise TypeError(
            f'mask="{VALID}" needs an image from js.open_image or js.open_volume. For an array, '
            "pass np.ma.masked_invalid(array)."
        )
    return None


def _check_call(inputs: Any, target: Any, loss: Any, out: Any) -> None:
    if (target is None) != (loss is None) or not (loss is None or callable(loss)):
        raise TypeError("pass both target= and loss=, a function of (output, target), or neither")
    sides = out, (inputs, target)
    arrays = [[x for x in leaves(side) if isinstance(x, np.ndarray)] for side in sides]
    if any(itertools.starmap(np.may_share_memory, itertools.product(*arrays))):
        raise ValueError(
            "out shares memory with an input, which later tiles still read. Use another array."
        )


def _agreed(
    group: ProcessGroup, own: Schedule, sources: Sequence[Source], mask: Mask | None
) -> Schedule:
    """The schedule with the smallest tile that a rank chose, once all are seen to have one task."""
    group.require_equal("image and target", [source.fingerprint() for source in sources])
    checksum = mask and (mask.pixels.shape, zlib.crc32(np.packbits(mask.pixels).data))
    group.require_equal("mask", checksum)
    shapes = [(*s[:3], s.planes, s.phase, s.requires_grad) for s in own.stages]
    group.require_equal("module, in the same mode", shapes)
    return schedule(own.graph, own.masked, min(group.gather(own.tile)), own.limit)
