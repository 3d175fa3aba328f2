"""Which nodes run in which sweep over the image, and which maps wait in between. No Jittor.

A node that needs a statistic of the whole image runs in a later *phase* than the node that gathers
it. All phases use one grid, so a tile stores what it holds of a map and later takes just that back.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from .grid import Layer


@dataclass(frozen=True)
class Phase:
    """All by index: of maps, or for `readers` and the keys of `loads`, of phases."""

    nodes: list[int] = field(default_factory=list)
    sources: set[int] = field(default_factory=set)
    #: The maps that it takes from each earlier phase.
    loads: dict[int, set[int]] = field(default_factory=dict)
    #: Its maps that later phases take, and those phases.
    stores: set[int] = field(default_factory=set)
    readers: set[int] = field(default_factory=set)

    @property
    def maps(self) -> set[int]:
        return self.sources.union(self.nodes, *self.loads.values())


def split_into_phases(layers: Sequence[Layer]) -> list[Phase]:
    phases = [Phase() for _ in range(max(layer.phase for layer in layers) + 1)]
    for index, layer in enumerate(layers):
        phase = phases[layer.phase]
        if layer.inputs:
            phase.nodes.append(index)
        for source in layer.inputs:
            maker = layers[source].phase
            if not layers[source].inputs:
                phase.sources.add(source)
            elif maker != layer.phase:
                phase.loads.setdefault(maker, set()).add(source)
                phases[maker].stores.add(source)
                phases[maker].readers.add(layer.phase)
    return phases
