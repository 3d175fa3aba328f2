"""`Workspace`: the memory of one pass over the tiles, in which it runs their programs."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jittor as jt

from ...kernels.calls.launch import allocate
from ...kernels.calls.native import CallTable, Linkage
from ...kernels.calls.operands import Buffer
from ...kernels.device import memory
from ...kernels.device.memory import Spot
from ...ops.function import cast
from ..counters import COUNTS
from ..plan.memory.arena import Name
from ..plan.stages import Stage
from ..storage.arenas import Block
from .program import RETAINED, Replay, Reserve, TileProgram, Transfer
from .replay import replay, replay_backward


class Constants(NamedTuple):
    """The Vars that one stage reads whole, and which of them need a gradient."""

    values: Sequence[jt.Var | None]
    wanted: tuple[bool, ...]


class TileHost(Protocol):
    """What a program asks of the pass that runs it, for the tile at hand."""

    def load(self, name: Name, place: Spot) -> Spot:
        """Return where a buffer is: in its own memory, or else copied to `place`."""

    def save(self, transfer: Transfer, place: Spot) -> tuple[Spot, Callable[[], None]]:
        """Return where a buffer is to be written, and the function to call once it has been."""

    def value(self, name: Name) -> int:
        """Return the value of a `Variable`."""


class Workspace:
    def __init__(
        self,
        block: Block,
        stages: Sequence[Stage],
        objects: Sequence[Any],
        constants: Mapping[int, Constants],
        given: Mapping[Name, jt.Var],
    ) -> None:
        """`given` has the Vars of all slots but constants and those that the workspace makes."""
        self._stages, self._objects, self.constants = stages, objects, constants
        self._block, self._arena = block, block.arena
        self._vars = dict(given)
        self._addresses: dict[Name | None, int] = {None: self._arena.address}
        self._replayed: dict[Any, jt.Var] = {}
        #: The float64 sum of each constant's gradient, from the first tile that adds to it.
        self.totals: dict[tuple[int, int], jt.Var] = {}

    def run(self, program: TileProgram, host: TileHost, key: Hashable) -> None:
        """Run a program on one tile. `key` names the memory of that tile's retained maps."""
        start, arena = time.perf_counter(), self._arena
        self._addresses[RETAINED] = arena.address + self._block.place(key, program.retained_bytes)
        spots = {own.name: host.load(own.name, Spot(arena, own.place)) for own in program.loads}
        saved = {own.name: host.save(own, Spot(arena, own.place)) for own in program.saves}
        spots |= {name: spot for name, (spot, _) in saved.items()}
        slots = [
            spots[slot].address
            if slot in spots
            else self._addresses.get(slot) or self._bind(program, slot)
            for slot in program.slots
        ]
        values = [
            self._vars[name].numel() if name in self._vars else host.value(name)
            for name in program.variables
        ]
        COUNTS["host seconds"] += time.perf_counter() - start
        linkage = Linkage(program.kernels, slots, values, arena.queue)
        start, in_kernels = time.perf_counter(), 0.0
        for step in program.steps:
            if isinstance(step, CallTable):
                in_kernels += step.run(linkage)
                continue
            fresh = self._reserve(step) if isinstance(step, Reserve) else self._replay(step)
            for slot, var in fresh.items():
                linkage.slots[program.slots.index(slot)] = memory.address(var)
            self._replayed |= fresh
        self._replayed.clear()
        for _, take in saved.values():
            take()
        COUNTS["kernel seconds"] += in_kernels
        COUNTS["host seconds"] += time.perf_counter() - start - in_kernels
        COUNTS.update(program.counts)

    def _bind(self, program: TileProgram, name: Name) -> int:
        """Return the address of a slot's Var, making it if needed. A replay's are bound later."""
        buffer: Any = program.buffers.get(name)
        if name.kind == "constant":
            self._vars[name] = self.constants[name.of].values[name.part]
        elif name.kind == "total":
            self._vars[name] = self.totals[name[1:]] = memory.zeros(buffer.shape, buffer.dtype)
        elif name.kind == "table":
            table = self._stages[name.of].op.table(name.part)
            self._vars[name] = memory.upload(table, buffer.dtype)
        elif name in program.recipes:
            self._vars[name] = program.recipes[name](*self.constants[name.of].values)
        elif name not in self._vars:
            return 0
        if buffer:
            _require_fit(self._vars[name], buffer)
        address = self._addresses[name] = memory.address(self._vars[name])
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
        pairs: list[Any] = [pair for pair in zip(step.results, results, strict=False) if pair[0]]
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
    """Raise unless a Var has the size and dtype that were traced, which kernels trust."""
    if (var.nbytes, str(var.dtype)) != (buffer.nbytes, buffer.dtype):
        raise ValueError(
            f"a Var that the streamed module computes is {var.dtype}{list(var.shape)}, and was "
            f"{buffer.dtype}{list(buffer.shape)} when traced. Its shape must not depend on values."
        )
