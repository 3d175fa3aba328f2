"""All that a tile program depends on beside its geometry, and so its key in the cache."""

from __future__ import annotations

from typing import NamedTuple

from ...plan.memory.arena import ArenaLayout, Name
from ...plan.phases import Phase
from ...plan.regions import Region
from ...plan.stages import Stage


class PhaseSpec(NamedTuple):
    """What all tiles of a pass have in common. It does not depend on the size of the image."""

    phase: Phase
    stages: tuple[tuple[int, Stage], ...]
    #: For each step, which of its constants need a gradient.
    wanted: tuple[tuple[bool, ...], ...]
    layout: ArenaLayout
    retained: tuple[int, ...]
    wide: str
    on_gpu: bool
    #: Whether a tile may hold more of a map than its cell and its seams fill.
    selected: bool
    #: The sources that are read from a whole Var, and those whose gradient is added to one.
    read_whole: frozenset[int]
    written_whole: frozenset[int]


class Piece(NamedTuple):
    """A region of a map that another tile has stored, and that tile's frame around it."""

    region: Region
    frame: Region


class Assembly(NamedTuple):
    """A reloaded map, or its gradient, in pieces. Regions count from the held region's corner."""

    name: Name
    #: The pieces that are on the device. Their slots are numbered from `first`.
    pieces: tuple[Piece, ...]
    first: int
    #: Whether other pieces are spilled, in which case the host fills the buffer first.
    is_spilled: bool


class ForwardTile(NamedTuple):
    #: The reducers whose cell in this tile is partly masked out.
    masked: frozenset[int] = frozenset()
    assemblies: tuple[Assembly, ...] = ()
    #: Whether this is a repeated forward sweep, which only recomputes the seams.
    seams_only: bool = False


class BackwardWork(NamedTuple):
    """What a backward pass does with each stage."""

    #: The stages that are differentiated, those that are recomputed, and those that are loaded.
    active: frozenset[int]
    computed: frozenset[int]
    loaded: frozenset[int]
    #: For each later phase that left gradients, the factor to this pass's loss scale.
    factors: tuple[float, ...]
    #: Whether the pass is in float16, and so measures the gradients that it leaves.
    is_scaled: bool


class BackwardTile(NamedTuple):
    work: BackwardWork
    #: The reducers that give this tile a gradient, and those whose cell is partly masked out.
    seeded: frozenset[int]
    masked: frozenset[int]
    assemblies: tuple[Assembly, ...]
    #: For each later phase, the maps whose gradients it left here.
    left: tuple[tuple[int, ...], ...]
    #: For each axis, the bytes of seam gradients that arrive.
    arriving: tuple[int, ...]
