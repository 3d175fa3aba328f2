"""Runs the phases of a graph in turn, and between them has Jittor compute the summaries."""

from __future__ import annotations

from typing import Any

import jittor as jt

from ...ops.function import cast
from ..ir.graph import Graph
from ..storage.store import Handover, Store
from ..trace.proxy import Value, ancestry
from .forward import ForwardPass
from .function import PhaseFunction
from .job import Job
from .lowering.replay import Replay, Step


class Executor:
    def __init__(self, graph: Graph, job: Job) -> None:
        self._graph, self._job = graph, job
        self._known: dict[Value, Any] = {}
        #: By reading phase, each with its token.
        self._handovers: list[list[tuple[Handover, jt.Var]]] = [[] for _ in job.phases]

    def run(self) -> Any:
        with self._job.cleaning_up():
            for number in range(len(self._job.phases)):
                self._sweep(number)
        for value in self._graph.effects:  # last, so that a failed call changes nothing
            self._compute(value)
        return self._graph.outputs.restore(self._compute)

    def _sweep(self, number: int) -> None:
        job, phase = self._job, self._job.phases[number]
        taken, self._handovers[number] = self._handovers[number], []
        readers = sorted(phase.readers)
        maps = Store(job.map_file() if readers else None)
        given = [Handover(maps, job.phases[reader].loads[number]) for reader in readers]
        walk = ForwardPass(job, number, [handover for handover, _ in taken], given)
        results = PhaseFunction(walk)(
            *(job.sources[index].var for index in sorted(phase.sources)),
            *(constant for index in phase.nodes for constant in self._constants(index)),
            *(token for _, token in taken),
        )
        for index, result in zip(walk.ends, results, strict=False):
            self._learn(job.links[index].value, result)
        for reader, handover, token in zip(readers, given, results[len(walk.ends) :], strict=True):
            self._handovers[reader].append((handover, token))

    def _constants(self, index: int) -> list[jt.Var | None]:
        node = self._job.links[index].node
        constants = list(map(self._compute, node.constants))
        if isinstance(node, Replay):
            return constants
        return [c if c is None else cast(c, self._graph.dtype) for c in constants]

    def _compute(self, wanted: Any) -> Any:
        if not isinstance(wanted, Value):
            return wanted
        for value in ancestry([wanted], lambda v: () if v in self._known else v.needs):
            if value not in self._known:  # those of ends are known once their phase has run
                assert isinstance(value.maker, Step)
                operands = list(map(self._compute, value.maker.constants))
                self._learn(value, value.maker.function([], operands))
        return self._known[wanted]

    def _learn(self, value: Value, result: Any) -> None:
        if isinstance(result, jt.Var) and not self._graph.summaries[value]:
            result = result.clone().stop_grad()  # a step may return its operand itself
        self._known[value] = result
