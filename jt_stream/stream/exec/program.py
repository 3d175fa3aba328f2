"""`TileProgram`: the work on one tile, as kernel calls over offsets in an arena.

Calls name their memory by *slots*, to which the pass gives addresses before the program runs. So a
program is one native call, unless Jittor has to replay functions that have no kernel.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ...kernels.calls.launch import Call, Kernel
from ...kernels.calls.native import CallTable, Symbols
from ...kernels.calls.operands import Buffer, Variable
from ..plan.memory.arena import ArenaLayout, Name, Place, aligned

#: The slot of the maps that one tile retains from its forward program for its backward program.
RETAINED = Name("retained", 0)
#: A function that makes a Var, such as rearranged filters, from a stage's constants.
Recipe = Callable[..., Any]


class Transfer(NamedTuple):
    """A buffer that the pass fills before the program runs, or takes afterwards.

    A buffer with its own memory on the device is used in place. Any other is copied through `place`
    in the arena. `strips` are the parts of a seam.
    """

    name: Name
    place: Buffer
    strips: tuple[Buffer, ...] = ()


class Reserve(NamedTuple):
    """A step that allocates the Vars which kernels fill for a replay, and frees the last ones."""

    buffers: tuple[Buffer, ...]


class Replay(NamedTuple):
    """A step in which Jittor runs a stage's replay on `maps`, into the slot of `results[0]`.

    With an `upstream` gradient, `results` instead gets the gradient of each map that needs one.
    """

    stage: int
    maps: tuple[Buffer, ...]
    upstream: Buffer | None
    results: tuple[Buffer | None, ...]


Step = CallTable | Reserve | Replay


class TileProgram(NamedTuple):
    loads: tuple[Transfer, ...]
    steps: tuple[Step, ...]
    saves: tuple[Transfer, ...]
    #: The kernels, slots and variables that the calls refer to by number. Slot None is the arena.
    kernels: tuple[Kernel, ...]
    slots: tuple[Any, ...]
    variables: tuple[Any, ...]
    #: The buffer of each slot that is a Var kept by the pass, and the recipes that make some.
    buffers: Mapping[Any, Buffer]
    recipes: Mapping[Any, Recipe]
    retained_bytes: int
    #: What one run adds to the counters.
    counts: Mapping[str, int]

    @property
    def nbytes(self) -> int:
        tables = sum(step.nbytes for step in self.steps if isinstance(step, CallTable))
        return tables + 400 * (len(self.loads) + len(self.saves) + len(self.slots))


class ProgramBuilder:
    """Records the kernel launches and the other steps of a program, in order."""

    def __init__(self, layout: ArenaLayout, retained: Iterable[tuple[Name, int]]) -> None:
        """`retained` has the size of each buffer that lies in the tile's own memory."""
        self._places, self._retained, self._retained_bytes = dict(layout.places), set[Name](), 0
        for name, size in retained:
            self._places[name] = Place(self._retained_bytes, size)
            self._retained.add(name)
            self._retained_bytes += size
        self._steps: list[Step] = []
        self._calls: list[Call] = []
        self._symbols, self._buffers = Symbols(), dict[Any, Buffer]()
        self._recipes: dict[Any, Recipe] = {}
        self._loads, self._saves = dict[Name, Transfer](), dict[Name, Transfer]()
        self._free = self._end = 0
        self.counts: Counter[str] = Counter()

    def begin(self, step: int) -> None:
        """Start a step of the arena's layout, with all its scratch free."""
        self._free, size = self._places[Name("scratch", step)]
        self._end = self._free + size

    def scratch(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        buffer = Buffer(None, self._free, shape, dtype)
        self._free += aligned(buffer.nbytes)
        assert self._free <= self._end, "a step takes more scratch than the plan gives it"
        return buffer

    def placed(self, name: Name, shape: tuple[int, ...], dtype: str) -> Buffer:
        """Return the buffer with this name in the arena, or among the retained maps."""
        offset, size = self._places[name]
        buffer = Buffer(RETAINED if name in self._retained else None, offset, shape, dtype)
        assert buffer.nbytes <= size, f"{name} is larger than its place in the arena"
        return buffer

    def load(
        self, name: Name, shape: tuple[int, ...], dtype: str, place: Name | None = None
    ) -> Buffer:
        """Return a buffer that the pass fills. Without a `place`, it needs its own memory."""
        buffer = Buffer(name, 0, shape, dtype)
        self._loads[name] = Transfer(name, self.placed(place, shape, dtype) if place else buffer)
        return buffer

    def save(
        self, name: Name, shape: tuple[int, ...], dtype: str, strips: tuple[Buffer, ...] = ()
    ) -> Buffer:
        """Return a buffer that the pass takes after the program has run."""
        self._saves[name] = Transfer(name, self.placed(name, shape, dtype), strips)
        return Buffer(name, 0, shape, dtype)

    def whole(self, name: Name, dtype: str) -> Buffer:
        """Return the buffer of a Var that the pass keeps, whose size depends on the image's."""
        return Buffer(name, 0, (Variable(name),), dtype)

    def outside(
        self, name: Name, shape: tuple[int, ...], dtype: str, recipe: Recipe | None = None
    ) -> Buffer:
        """Return the buffer of a Var that the pass keeps outside the arena under this name."""
        assert math.prod(shape)
        buffer = self._buffers[name] = Buffer(name, 0, shape, dtype)
        if recipe:
            self._recipes[name] = recipe
        return buffer

    def record(self, call: Call) -> None:
        self._calls.append(call)

    def add(self, step: Step) -> None:
        self._close_segment()
        self._steps.append(step)

    def _close_segment(self) -> None:
        if self._calls:
            self._steps.append(CallTable(self._calls, self._symbols))
            self.counts["kernel calls"] += len(self._calls)
            self.counts["native calls"] += 1
            self.counts["bytes moved"] += sum(call.traffic for call in self._calls)
            self.counts.update(f"calls of {call.function}" for call in self._calls)
            self._calls = []

    def finish(self) -> TileProgram:
        self._close_segment()
        symbols = self._symbols
        return TileProgram(
            tuple(self._loads.values()),
            tuple(self._steps),
            tuple(self._saves.values()),
            tuple(symbols.kernels),
            tuple(symbols.slots),
            tuple(symbols.variables),
            self._buffers,
            self._recipes,
            self._retained_bytes,
            dict(self.counts),
        )
