"""The engine: takes a streamed call through its steps, which are trace, compile and run."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..kernels.calls.launch import FLOATS, in_place_scope
from ..ops.function import substituted
from ..ops.threads import TURN, grad_is_off, inferring
from .arguments.call import TracedCall
from .arguments.inputs import Inputs, placeholders
from .compiler import Compiler
from .distributed import agreed_schedule
from .exec.executor import Executor
from .exec.forward import Execution
from .exec.pixels import Pixels
from .exec.process_group import ProcessGroup
from .exec.tiles import Tiles
from .ir.ops import Input, Reducer
from .plan.schedule import Schedule
from .storage import arenas
from .storage.store import Stores
from .trace.tracer import Call, collect_refusals, trace


@dataclasses.dataclass(frozen=True, eq=False)
class Engine:
    """A module with the settings of its `Stream`, already checked."""

    module: jt.Module
    compiler: Compiler
    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    normalise: str | None
    mask: Any
    #: Whether the ranks of an MPI job share each image.
    shared: bool
    #: The classes that the targets of earlier calls had.
    classes_seen: set[float] = dataclasses.field(default_factory=set)

    def compiling(self, **settings: Any) -> Engine:
        """Return a copy of this engine whose compiler has other settings."""
        return dataclasses.replace(self, compiler=dataclasses.replace(self.compiler, **settings))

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
        """Stream the module, and return its result with a handle on the first image.

        The handle is None without `gradient`. Otherwise, taking the handle's gradient adds the
        image's gradient to that array.
        """
        mask, group = self.mask if mask is None else mask, ProcessGroup(self.shared)
        if gradient is not None and group.size > 1:
            raise ValueError("saliency does not share an image. Leave distribute= out for it.")
        with TURN, in_place_scope(), contextlib.nullcontext() if out is None else inferring():
            inputs = Inputs(args, kwargs or {}, self.mean, self.std, self.normalise)
            handle = None if gradient is None else inputs.sources[0].send_gradient_to(gradient)
            wide, scratch = self._compute_dtype(inputs), self.compiler.scratch
            call = TracedCall(
                self.module, inputs, wide, scratch, target=target, loss=loss, out=out, mask=mask
            )
            graph = self.compiler.run_passes(call.trace.graph)
            cache = sum(source.cache_bytes for source in call.sources.values())
            masked = call.mask is not None or group.size > 1
            chosen = self.compiler.schedule(graph, masked, cache, group)
            if group.size > 1:
                chosen = agreed_schedule(group, chosen, call.sources.values(), call.mask)
            call.check_classes(chosen.tile, self.classes_seen)
            return call.finish(self._run(chosen, call, group, cache), not group.rank), handle

    def _run(
        self, chosen: Schedule, call: TracedCall, group: ProcessGroup, cache: int
    ) -> list[Any]:
        """Run the forward pass of a schedule, and return the values of its graph's outputs."""
        stages, tiles, compiler = chosen.stages, Tiles(chosen, call.mask, group), self.compiler
        trains = any(s.requires_grad for s in stages if isinstance(s.op, Reducer))
        trains = trains and not grad_is_off()
        chosen = compiler.use_spare_memory(chosen, trains, cache)
        stores = Stores(compiler.require_fit(chosen, trains, tiles.share), compiler.scratch_folder)
        sizes = chosen.arena_bytes(trains), chosen.retained_bytes
        lease = arenas.Lease(compiler, *sizes, exact=compiler.budget is not None)
        names = {i: s.op.name for i, s in enumerate(stages) if isinstance(s.op, Input)}
        sources = {i: call.sources[name] for i, name in names.items() if name in call.sources}
        pixels, objects = Pixels(sources, tiles.grid, stores), call.trace.objects
        return Executor(
            Execution(chosen, objects, sources, pixels, tiles, stores, lease, group)
        ).run()

    def schedule(self, *shapes: tuple[int, ...], cache: int = 0) -> Schedule:
        """Schedule a training step on inputs of these shapes, whose readers hold `cache` bytes."""
        with self._dry_run(shapes) as call:
            masked = self.mask is not None
            graph = self.compiler.run_passes(trace(call, None, masked).graph)
            chosen = self.compiler.schedule(graph, masked, cache, ProcessGroup(False))
            return self.compiler.use_spare_memory(chosen, True, cache)

    def obstacles(self, *shapes: tuple[int, ...]) -> list[str]:
        """Return the message of every refusal that can be found for inputs of these shapes."""
        with self._dry_run(shapes) as call:
            return collect_refusals(call, self.mask is not None)

    @contextlib.contextmanager
    def _dry_run(self, shapes: Sequence[tuple[int, ...]]) -> Iterator[Call]:
        """Give a call on placeholders. What the module assigns to its Vars meanwhile is dropped."""
        parameters, wide = self.module.parameters(), self._compute_dtype(None)
        with TURN, in_place_scope(), substituted(parameters, parameters):
            inputs = Inputs(placeholders(shapes, wide), {}, np.zeros(1), np.ones(1))
            yield Call(self.module, *inputs.traced(wide))

    def _compute_dtype(self, inputs: Inputs | None) -> str:
        """Return the dtype of arithmetic: float64 if a parameter or a Var has it, else float32."""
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
        if (stored := self.compiler.dtype) and FLOATS[stored][1] != wide:
            needed = FLOATS[stored][1]
            raise TypeError(
                f"dtype={stored!r} goes with {needed} parameters and images, not {wide}. "
                f"Call module.{needed}(), or leave dtype out."
            )
        return wide
