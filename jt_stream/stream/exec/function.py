"""One phase of a streamed call, as a Function that Jittor can differentiate."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jittor as jt
import numpy as np

from ...kernels.launch import allocate, in_place_scope
from ...ops.function import FirstOrder, Grads, cast
from ..storage.store import Gradients
from .backward import BackwardPass, Seed
from .forward import ForwardPass
from .loss_scale import gains
from .lowering.base import State


class PhaseFunction(FirstOrder):
    """Takes the Vars of the phase's sources, its nodes' constants, and a token per handover taken.

    Gives the results of its ends, and a token per handover given. Maps and their gradients go by
    those handovers. The tokens make Jittor keep the phases in order, and the gradient of one says
    that its reader has just left gradients there.
    """

    def __init__(self, walk: ForwardPass) -> None:
        self.walk = walk

    def execute(self, *arguments: jt.Var | None) -> list[jt.Var | None]:
        self.arguments, walk = arguments, self.walk
        with jt.no_grad():
            states = self._states()
            constants = [constant for state in states.values() for constant in state.constants]
            walk.job.group.require_alike("weights and random numbers", constants)
            for index, end in walk.ends.items() if walk.job.partial else ():
                end.clear(states[index], walk.job.dtype, walk.job.group)
            walk.forward(states)
            for index, end in walk.ends.items() if walk.job.group.size > 1 else ():
                end.share(states[index], walk.job.group, walk.job.owners(index))
            results = [end.result(states[index]) for index, end in walk.ends.items()]
        self.found = [found for _, found in results]
        return [*(var for var, _ in results), *(_token() for _ in walk.given)]

    def _states(self) -> dict[int, State]:
        # One sync, so that Jittor evaluates all folded weights before any kernel runs.
        jt.sync([var for var in self.arguments if var is not None], False, False)
        states, start = {}, len(self.walk.phase.sources)
        for index in self.walk.phase.nodes:
            stop = start + len(self.walk.links[index].node.constants)
            states[index] = State(self.arguments[start:stop], self.wanted[start:stop])
            start = stop
        return states

    def backward(self, upstream: Grads) -> Grads:
        walk = self.walk
        given = {
            index: (found, grad)
            for index, found, grad in zip(walk.ends, self.found, upstream, strict=False)
            if grad is not None and walk.links[index].learns
        }
        later = []
        for handover, token in zip(walk.given, upstream[len(walk.ends) :], strict=True):
            if token is not None and handover.gradients:
                later.append(handover.gradients)
            handover.gradients = None
        if not walk.keeps_seams or not (given or later):
            return [None] * len(self.wanted)
        walk.job.group.require_alike("loss", [grad for _, grad in given.values()])
        with in_place_scope(), walk.job.cleaning_up():
            with jt.no_grad():
                back = self._walk_back(given, later)
            return self._gradients(back)

    def _walk_back(self, given: Mapping[int, Any], later: Sequence[Gradients]) -> BackwardPass:
        """In float16, again with a smaller gain for as long as something overflows."""
        walk, half = self.walk, self.walk.links[0].dtype == "float16"
        tries: Iterable[float] = [1.0]
        if half:
            sizes = [walk.ends[index].magnitude(*pair) for index, pair in given.items()]
            tries = gains([*sizes, *(left.largest / left.gain for left in later)])
        for gain in tries:
            seeds = {
                index: Seed(
                    walk.ends[index].prepare(found, grad, gain, walk.job.dtype),
                    walk.ends[index].reach(found, grad),
                )
                for index, (found, grad) in given.items()
            }
            back = BackwardPass(walk, self._states(), seeds, later, gain)
            with np.errstate(invalid="ignore"):
                back.run()
            if not half or back.is_finite():
                break
        return back

    def _gradients(self, back: BackwardPass) -> Grads:
        walk, grads = self.walk, []
        for index in sorted(walk.phase.sources):
            total, var = back.source_grads.get(index), walk.job.sources[index].var
            if total is not None:
                walk.job.group.add_up_map(total)
            grads.append(None if total is None or var is None else cast(total, var.dtype))
        for index in walk.phase.nodes:  # each node's sums and arranged filters are freed in turn
            walk.job.group.add_up(back.states[index])
            grads += back.states.pop(index).gradients(back.gain)
        for handover, left in zip(walk.taken, back.left, strict=True):
            handover.gradients = left if left.indices else None
            grads.append(_token() if left.indices else None)
        return grads


def _token() -> jt.Var:
    return allocate((1, 1), "float32")
