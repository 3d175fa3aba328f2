"""`Executor`: runs the phases of a graph in turn, and has Jittor compute summaries in between."""

from __future__ import annotations

from typing import Any

import jittor as jt

from ...ops.function import cast, derived
from ..ir import ops
from ..ir.graph import ancestry
from ..plan.stages import made_by
from ..storage.source import Source
from ..storage.store import Store
from .forward import Execution, ForwardPass
from .function import GradientSlot, PhaseFunction, shaped_like


class Executor:
    def __init__(self, execution: Execution) -> None:
        self._execution, self._graph = execution, execution.schedule.graph
        #: The value of each constant and summary, once it is known.
        self._known: dict[int, Any] = {}
        #: For each phase: the store of each map that it loads, and a gradient slot and a token for
        #: each earlier phase that made one.
        self._stored: list[dict[int, Store]] = [{} for _ in execution.schedule.phases]
        self._makers: list[dict[int, tuple[GradientSlot, jt.Var]]] = [
            {} for _ in execution.schedule.phases
        ]

    def run(self) -> list[Any]:
        """Run all phases, and return the values of the graph's outputs."""
        with self._execution.stores.cleaning_up():
            for number in range(len(self._execution.schedule.phases)):
                self._run_phase(number)
        for index in self._graph.effects:  # last, so that a failed call changes nothing
            self._value(index)
        return list(map(self._value, self._graph.outputs))

    def _run_phase(self, number: int) -> None:
        execution, phase = self._execution, self._execution.schedule.phases[number]
        # Drop our references, so that a store is freed with the last phase that uses it.
        stored, self._stored[number] = self._stored[number], {}
        makers, self._makers[number] = self._makers[number], {}
        if phase.stores:
            stored |= dict.fromkeys(phase.stores, execution.stores.maps())
        for index in set(phase.sources) - execution.sources.keys():
            (var,) = self._constants(execution.schedule.stages[index].node)
            execution.sources[index] = Source("constant", var)
        outgoing = [own for own in execution.schedule.stored_maps if own.maker == number]
        sweep, later = ForwardPass(execution, number, stored), [GradientSlot() for _ in outgoing]
        results = PhaseFunction(sweep, {k: slot for k, (slot, _) in makers.items()}, later)(
            *(execution.sources[index].var for index in phase.sources),
            *(var for index in phase.steps for var in self._constants(sweep.stages[index].node)),
            *(token for _, token in makers.values()),
        )
        for index, result in zip(sweep.reducers, results, strict=False):
            self._set_value(sweep.stages[index].node, result)
        tokens = results[len(sweep.reducers) :]
        for (_, reader, maps), slot, token in zip(outgoing, later, tokens, strict=True):
            self._stored[reader] |= {i: stored[made_by(sweep.stages, i)] for i in maps}
            self._makers[reader][number] = slot, token

    def _constants(self, index: int) -> list[jt.Var | None]:
        node = self._graph.nodes[index]
        constants = list(map(self._value, node.constants))
        if isinstance(node.op, ops.Replay):
            return constants
        return [var if var is None else cast(var, self._graph.dtype) for var in constants]

    def _value(self, wanted: int | None) -> Any:
        if wanted is None:
            return None
        nodes, known = self._graph.nodes, self._known
        for index in ancestry([wanted], lambda i: () if i in known else nodes[i].operands):
            if index not in known:  # a reducer's value is known once its phase has run
                op, operands = nodes[index].op, list(map(self._value, nodes[index].constants))
                if isinstance(op, ops.Constant):
                    known[index] = self._execution.objects[op.var]
                elif isinstance(op, ops.SummaryOp):
                    self._set_value(index, self._execution.objects[op.function]([], operands))
                else:
                    known[index] = derived(_folded(op, *operands), *operands)
        return known[wanted]

    def _set_value(self, index: int, result: Any) -> None:
        if isinstance(result, jt.Var) and not self._graph.requires_grad[index]:
            result = result.clone().stop_grad()  # a call may return its operand itself
        self._known[index] = result


def _folded(op: ops.Op, first: jt.Var, scale: Any = None, shift: Any = None) -> jt.Var:
    if isinstance(op, ops.FoldWeight):
        return first * scale.reshape([-1, *[1] * (first.ndim - 1)])
    assert isinstance(op, ops.FoldBias)
    scaled = first if scale is None else first * shaped_like(scale, first)
    return scaled if shift is None else scaled + shaped_like(shift, first)
