"""`PhaseFunction`: one phase of a streamed call, as a Function that Jittor can differentiate."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import jittor as jt
import numpy as np

from ...kernels.calls.launch import allocate, in_place_scope
from ...kernels.movement.copy import narrow
from ...ops.function import FirstOrder, Grads, cast
from ...ops.threads import TURN
from ..counters import COUNTS
from .backward import BackwardPass, MapGradients
from .forward import ForwardPass
from .loss_scale import loss_scales
from .workspace import Constants


@dataclass
class GradientSlot:
    """Where a phase leaves its gradients for the maps of one earlier phase."""

    gradients: MapGradients | None = None


class PhaseFunction(FirstOrder):
    """One phase as a Function of its sources, its constants and a token per earlier phase.

    It returns its reducers' results, and a token for each later phase that reads its maps. The maps
    and their gradients travel through stores. The tokens make Jittor keep the phases in order, and
    a token's gradient signals that the later phase has just filled its `GradientSlot`.
    """

    def __init__(
        self, sweep: ForwardPass, earlier: Mapping[int, GradientSlot], later: Sequence[GradientSlot]
    ) -> None:
        self.sweep, self.earlier, self.later = sweep, earlier, later

    def execute(self, *arguments: jt.Var | None) -> list[jt.Var | None]:
        self.arguments, sweep = arguments, self.sweep
        group, tiles = sweep.execution.group, sweep.execution.tiles
        constants = self._constants()
        variables = [var for own in constants.values() for var in own.values]
        sources = (sweep.execution.sources[index] for index in sweep.phase.sources)
        variables += [source.var for source in sources if source.name == "constant"]
        group.require_alike("weights and random numbers", variables)
        for reducer in sweep.reducers.values():
            reducer.start(tiles.selected, group)
        sweep.run(constants)
        if group.size > 1:
            for index, reducer in sweep.reducers.items():
                reducer.merge_ranks(group, tiles.owners(index))
        results = [reducer.result() for reducer in sweep.reducers.values()]
        return [*results, *(_token() for _ in self.later)]

    def _constants(self) -> dict[int, Constants]:
        # One sync, so that Jittor evaluates all folded weights before any kernel runs.
        jt.sync([var for var in self.arguments if var is not None], False, False)
        found, start = {}, len(self.sweep.phase.sources)
        for index in self.sweep.phase.steps:
            own = slice(start, start := start + len(self.sweep.stages[index].constants))
            found[index] = Constants(self.arguments[own], tuple(self.wanted[own]))
        return found

    def backward(self, upstream: Grads) -> Grads:
        sweep, count = self.sweep, len(self.sweep.reducers)
        given = {
            index: grad
            for index, grad in zip(sweep.reducers, upstream[:count], strict=True)
            if grad is not None and sweep.stages[index].requires_grad
        }
        later = []
        for slot, token in zip(self.later, upstream[count:], strict=True):
            if token is not None and slot.gradients:
                later.append(slot.gradients)
            slot.gradients = None
        if not sweep.keeps_seams or not (given or later):
            return [None] * len(self.wanted)
        sweep.execution.group.require_alike("loss", given.values())
        with TURN, in_place_scope(), sweep.execution.stores.cleaning_up():
            constants = self._constants()
            back = self._run_backward(constants, given, later)
            return self._gradients(back, constants)

    def _run_backward(
        self,
        constants: Mapping[int, Constants],
        given: Mapping[int, jt.Var],
        later: Sequence[MapGradients],
    ) -> BackwardPass:
        """Run the backward pass. In float16, repeat it at smaller loss scales if it overflows."""
        reducers, half = self.sweep.reducers, self.sweep.stages[0].dtype == "float16"
        tries: Iterable[float] = [1.0]
        if half:
            sizes = [reducers[index].magnitude(grad) for index, grad in given.items()]
            tries = loss_scales([*sizes, *(left.largest / left.loss_scale for left in later)])
        for number, scale in enumerate(tries):
            COUNTS["passes repeated"] += bool(number)
            seeds = {index: reducers[index].seed(grad, scale) for index, grad in given.items()}
            back = BackwardPass(self.sweep, seeds, later, scale)
            with np.errstate(invalid="ignore"):
                back.run(constants)
            if not half or back.is_finite():
                break
        return back

    def _gradients(self, back: BackwardPass, constants: Mapping[int, Constants]) -> Grads:
        execution, grads = self.sweep.execution, []
        for index in self.sweep.phase.sources:
            total, var = back.source_grads.get(index), execution.sources[index].var
            if total is not None:
                total = execution.group.summed(total, tuple(total.shape))
            grads.append(None if total is None or var is None else cast(total, var.dtype))
        for index, own in constants.items():  # each total is freed in turn
            for position, (var, wanted) in enumerate(zip(*own, strict=True)):
                total = back.totals.pop((index, position), None)
                grads.append(self._gradient(var, total, back.loss_scale) if wanted else None)
        for maker, slot in self.earlier.items():
            slot.gradients = back.left[maker] if back.left[maker].keys else None
            grads.append(_token() if slot.gradients else None)
        return grads

    def _gradient(self, constant: jt.Var, total: jt.Var | None, loss_scale: float) -> jt.Var:
        total = self.sweep.execution.group.summed(total, tuple(constant.shape))
        if total is None:
            return jt.zeros_like(constant)
        grad = narrow(total, str(constant.dtype), 1 / loss_scale)
        return shaped_like(grad, constant).sync(False, False)


def shaped_like(var: jt.Var, other: jt.Var) -> jt.Var:
    return var if var.shape == other.shape else var.reshape(other.shape)


def _token() -> jt.Var:
    return allocate((1, 1), "float32")
