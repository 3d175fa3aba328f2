"""Splits the stages into phases, and finds the maps that are stored between them.

A *phase* is one sweep over the image. A stage that needs a statistic of the whole image runs in a
later phase than the reducer that computes it. All phases use one grid, so a tile stores what it
holds of a map, and the same tile of a later phase loads it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .stages import Stage, made_by


class Phase(NamedTuple):
    """One sweep over the image. Its stages are given by index, in ascending order."""

    #: The stages that the phase computes, and the sources that they read.
    steps: tuple[int, ...]
    sources: tuple[int, ...]
    #: The maps that it loads from earlier phases, and those that it stores for later ones.
    loads: tuple[int, ...]
    stores: tuple[int, ...]
    #: For each of the `stores`, the number of later phases that load it.
    reader_counts: tuple[int, ...]

    @property
    def stages(self) -> list[int]:
        """All stages that the phase computes or reads."""
        return sorted((*self.steps, *self.sources, *self.loads))


class StoredMaps(NamedTuple):
    """The maps that phase `maker` stores for phase `reader`, as stages that the reader reads."""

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
    stored_maps = tuple(StoredMaps(*pair, tuple(sorted(passed[pair]))) for pair in sorted(passed))

    def phase(number: int) -> Phase:
        loads = {index for own in stored_maps if own.reader == number for index in own.maps}
        made = (own.maps for own in stored_maps if own.maker == number)
        stores = Counter(index for maps in made for index in {made_by(stages, i) for i in maps})
        parts = [sorted(part) for part in (steps[number], sources[number], loads, stores)]
        return Phase(*map(tuple, [*parts, [stores[index] for index in parts[-1]]]))

    return tuple(map(phase, range(len(steps)))), stored_maps
