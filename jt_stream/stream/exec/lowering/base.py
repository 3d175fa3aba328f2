"""What all nodes share. Each computes one cell of its map, and the gradients from it.

A node sees all that its tile holds of each input, and whatever lies outside that is the padding at
the true border of the image. Gradients are taken with respect to a map *before* its clamp: the
sinks that `backward` writes to apply that gate and add to what is there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jittor as jt

from ....kernels.copy import copy, narrow
from ....kernels.operands import UNBOUNDED, Sink
from ...plan.axis_maps import Region, Slide
from ..tile_buffer import Piece

#: Gives the sink for all that the tile holds of one input, or None if no gradient is wanted there.
Sinks = Callable[[int], Sink | None]


class State:
    """What a node keeps during one pass over the image: its constants and their gradients."""

    def __init__(self, constants: Sequence[jt.Var | None], wanted: Sequence[bool]) -> None:
        self.constants, self.wanted = constants, wanted
        #: Whatever the node prepares once for all tiles, or gathers over them.
        self.memo: Any = None
        #: What it notes of single cells.
        self.marks: dict[Region, Any] = {}
        #: The float64 sum of each constant's gradient, from the first tile that adds to it.
        self.sums: list[jt.Var | None] = [None] * len(constants)

    def gradients(self, gain: float) -> list[jt.Var | None]:
        """`gain` is the power of two by which the pass scaled its gradients."""

        def gradient(constant: jt.Var, total: jt.Var | None) -> jt.Var:
            if total is None:
                return jt.zeros_like(constant)
            return narrow(total, str(constant.dtype), 1 / gain).sync(False, False)

        parts = zip(self.constants, self.sums, self.wanted, strict=True)
        return [gradient(constant, total) if wanted else None for constant, total, wanted in parts]


class Node:
    bounds = UNBOUNDED

    @property
    def constants(self) -> tuple[Any, ...]:
        """What the node reads besides maps: Vars, None, or traced summaries of the image."""
        return ()

    @property
    def rules(self) -> tuple[Slide, Slide]:
        return Slide(), Slide()

    def footprint(self, channels: int) -> tuple[int, int]:
        """Values per pixel that `forward` keeps for `backward`, and that either needs briefly."""
        return 0, 0

    def forward(self, state: State, inputs: Sequence[Piece], out: Piece, keep: bool) -> Any:
        """Write the cell `out`. With `keep`, the result is handed to `backward` as `kept`."""
        raise NotImplementedError

    def backward(
        self, state: State, inputs: Sequence[Piece], grad: Piece, sinks: Sinks, kept: Any
    ) -> None:
        """Pass the cell's gradient on to the inputs' sinks and the state's sums."""
        raise NotImplementedError


def pass_on(grad: Piece, source: Piece, sink: Sink | None) -> None:
    if sink:
        copy(grad.view, sink, at=source.position(grad.region))


def write_grad(
    source: Piece, region: Region, sink: Sink | None, write: Callable[[Sink], None]
) -> None:
    """For kernels that `write` exactly `region` of an input's gradient, and none of the rest."""
    if sink and region == source.region:
        write(sink)
    elif sink:
        part = source.like(region)
        write(Sink(part.view))
        pass_on(part, source, sink)
