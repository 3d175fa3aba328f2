"""Which stages run in which sweep over the image, and which maps wait in between.

A stage that needs a statistic of the whole image runs in a later *phase* than the reducer that
gathers it. All phases use one grid, so a tile stores what it holds of a map and later takes just
that back.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .stages import Stage, made_by


class Phase(NamedTuple):
    """Stages are given by index, in order."""

    #: The stages that it computes, and the sources that they read.
    steps: tuple[int, ...]
    sources: tuple[int, ...]
    #: The maps that it takes from earlier phases, and its own that later phases take.
    loads: tuple[int, ...]
    stores: tuple[int, ...]
    #: How many later phases take each of the `stores`.
    takers: tuple[int, ...]

    @property
    def stages(self) -> list[int]:
        """All that it computes or reads."""
        return sorted((*self.steps, *self.sources, *self.loads))


class StoredMaps(NamedTuple):
    """The maps that pass from one phase to a later one, as that knows them."""

    maker: int
    reader: int
    maps: tuple[int, ...]


def split_into_phases(stages: Sequence[Stage]) -> tuple[tuple[Phase, ...], tuple[StoredMaps, ...]]:
    steps: list[list[int]] = [[] for _ in range(max(stage.phase for stage in stages) + 1)]
    sources: list[set[int]] = [set() for _ in steps]
    passed: dict[tuple[int, int], set[int]] = {}
    for index, stage in enumerate(stages):
        if stage.inputs:
            steps[stage.phase].append(index)
        for source in stage.inputs:
            if not stages[made_by(stages, source)].inputs:
                sources[stage.phase].add(source)
            elif stages[source].phase != stage.phase:
                passed.setdefault((stages[source].phase, stage.phase), set()).add(source)
    handovers = tuple(StoredMaps(*pair, tuple(sorted(passed[pair]))) for pair in sorted(passed))

    def phase(number: int) -> Phase:
        loads = {index for h in handovers if h.reader == number for index in h.maps}
        taken = ({made_by(stages, i) for i in h.maps} for h in handovers if h.maker == number)
        stores = Counter(index for maps in taken for index in maps)
        parts = [sorted(part) for part in (steps[number], sources[number], loads, stores)]
        return Phase(*map(tuple, [*parts, [stores[index] for index in parts[-1]]]))

    return tuple(map(phase, range(len(steps)))), handovers
