"""`Workspace`: the memory of one pass over the tiles, in which it runs their programs."""

from __future__ import annotations

import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jittor as jt

from ...kernels import memory, winograd
from ...kernels.launch import allocate
from ...kernels.native import CallTable, Linkage
from ...kernels.operands import Buffer
from ...ops.function import cast
from ..counters import COUNTS
from ..plan.memory.arena import Name
from ..plan.stages import Stage
from ..storage.arenas import Block
from .program import RETAINED, Load, Replay, Reserve, Save, TileProgram
from .replay import replay, replay_backward


class Constants(NamedTuple):
    """The Vars that one stage reads whole, and which of them need a gradient."""

    values: Sequence[jt.Var | None]
    wanted: tuple[bool, ...]


class Host(Protocol):
    """What a program asks of the pass that runs it, for the tile at hand."""

    def load(self, step: Load, arena: memory.Arena) -> None: ...

    def save(self, step: Save, arena: memory.Arena) -> None: ...

    def corner(self, name: Name) -> int: ...


class Workspace:
    def __init__(
        self,
        block: Block,
        stages: Sequence[Stage],
        objects: Sequence[Any],
        constants: Mapping[int, Constants],
        given: Mapping[Name, jt.Var],
    ) -> None:
        """`given` has the Vars of the slots that are neither constants nor made here."""
        self._stages, self._objects, self.constants = stages, objects, constants
        self._block, self._arena = block, block.arena
        self._vars = dict(given)
        self._addresses: dict[Name | None, int] = {None: self._arena.address}
        self._replayed: dict[Any, jt.Var] = {}
        #: The float64 sum of each constant's gradient, from the first tile that adds to it.
        self.totals: dict[tuple[int, int], jt.Var] = {}

    def run(self, program: TileProgram, host: Host, key: Hashable) -> None:
        """`key` names the memory in which the tile has its retained maps."""
        addresses, retained = self._addresses, self._block.place(key, program.retained_bytes)
        addresses[RETAINED] = self._arena.address + retained

        def in_arena(buffer: Buffer) -> Buffer:
            return buffer._replace(offset=buffer.offset + retained) if buffer.slot else buffer

        slots = [addresses.get(slot) or self._bind(program.buffers[slot]) for slot in program.slots]
        values, arena = list(map(host.corner, program.variables)), self._arena
        linkage = Linkage(program.kernels, slots, values, arena.queue)
        for step in program.steps:
            if isinstance(step, CallTable):
                COUNTS["kernel seconds"] += step.run(linkage)
                continue
            start = time.perf_counter()
            if isinstance(step, Load):
                host.load(step, arena)
            elif isinstance(step, Save):
                host.save(step._replace(buffers=tuple(map(in_arena, step.buffers))), arena)
            else:
                fresh = self._reserve(step) if isinstance(step, Reserve) else self._replay(step)
                for slot, var in fresh.items():
                    linkage.slots[program.slots.index(slot)] = memory.address(var)
                self._replayed |= fresh
            COUNTS["host seconds"] += time.perf_counter() - start
        self._replayed.clear()
        COUNTS.update(program.counts)

    def _bind(self, buffer: Buffer) -> int:
        """The address of a slot's Var. The Vars of a replay get theirs when they are made."""
        name: Any = buffer.slot
        start = time.perf_counter()
        if name.kind == "constant":
            self._vars[name] = self.constants[name.of].values[name.part]
        elif name.kind == "total":
            self._vars[name] = self.totals[name[1:]] = memory.zeros(buffer.shape, buffer.dtype)
        elif name.kind == "table":
            table = self._stages[name.of].op.table(name.part)
            self._vars[name] = memory.upload(table, buffer.dtype)
        elif name.kind == "arranged":
            weight: Any = self.constants[name.of].values[0]
            tap, back = divmod(name.part, 2)
            self._vars[name] = winograd.arrange(
                weight[tap] if weight.ndim > 4 else weight, bool(back)
            )
        elif name not in self._vars:
            return 0
        _require_fit(self._vars[name], buffer)
        address = self._addresses[name] = memory.address(self._vars[name])
        COUNTS["host seconds"] += time.perf_counter() - start
        return address

    def _reserve(self, step: Reserve) -> dict[Any, jt.Var]:
        self._replayed.clear()
        return {buffer.slot: allocate(buffer.shape, buffer.dtype) for buffer in step.buffers}

    def _replay(self, step: Replay) -> dict[Any, jt.Var]:
        stage = self._stages[step.stage]
        group: Any = stage.op
        maps = [self._replayed[buffer.slot] for buffer in step.maps]
        constants, wanted = self.constants[step.stage]
        results: Sequence[Any]
        if step.upstream is None:
            results = [replay(stage, self._objects, maps, constants)]
        else:
            upstream = self._replayed[step.upstream.slot]
            wanted = *(buffer is not None for buffer in step.results), *wanted
            results = replay_backward(stage, self._objects, (maps, constants), upstream, wanted)
            for position, grad in enumerate(results[len(maps) :]):
                if grad is not None:
                    self._add(step.stage, position, cast(grad, "float64"))
        pairs: list[tuple[Buffer, Any]] = [
            (b, var) for b, var in zip(step.results, results, strict=False) if b
        ]
        for buffer, var in pairs:
            if tuple(var.shape) != buffer.shape:
                raise ValueError(
                    f"{group.program[-1].op.text.partition('(')[0]} gives the shape "
                    f"{tuple(var.shape)} on a tile, where {buffer.shape} follows from its trace. "
                    "A layer must keep the batch and the size at every size."
                )
        return {buffer.slot: var for buffer, var in pairs}

    def _add(self, stage: int, position: int, term: jt.Var) -> None:
        total = self.totals.get((stage, position))
        self.totals[stage, position] = (term if total is None else total + term).sync(False, False)


def _require_fit(var: jt.Var, buffer: Buffer) -> None:
    """Kernels trust the shapes that the trace found."""
    if (var.nbytes, str(var.dtype)) != (buffer.nbytes, buffer.dtype):
        raise ValueError(
            f"a Var that the streamed module computes is {var.dtype}{list(var.shape)}, and was "
            f"{buffer.dtype}{list(buffer.shape)} when traced. Its shape must not depend on values."
        )
