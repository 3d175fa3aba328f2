"""What all nodes share. Each computes one cell of its map, and the gradients from it.

A node sees all that its tile holds of each input, and whatever lies outside that is the padding at
the true border of the image. Gradients are taken with respect to a map *before* its clamp: the
epilogues that `backward` writes to apply that gate and add to what is there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jittor as jt

from ....kernels.copy import copy, narrow
from ....kernels.operands import UNBOUNDED, Epilogue
from ...plan.axis_maps import Region, WindowMap
from ..tile_buffer import TileBuffer

#: Gives the epilogue for what the tile holds of one input, or None if it needs no gradient.
Epilogues = Callable[[int], Epilogue | None]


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
    def rules(self) -> tuple[WindowMap, WindowMap]:
        return WindowMap(), WindowMap()

    def footprint(self, channels: int) -> tuple[int, int]:
        """Values per pixel that `forward` keeps for `backward`, and that either needs briefly."""
        return 0, 0

    def forward(
        self, state: State, inputs: Sequence[TileBuffer], out: TileBuffer, keep: bool
    ) -> Any:
        """Write the cell `out`. With `keep`, the result is handed to `backward` as `kept`."""
        raise NotImplementedError

    def backward(
        self,
        state: State,
        inputs: Sequence[TileBuffer],
        grad: TileBuffer,
        epilogues: Epilogues,
        kept: Any,
    ) -> None:
        """Pass the cell's gradient on to the inputs' epilogues and the state's sums."""
        raise NotImplementedError


def pass_on(grad: TileBuffer, source: TileBuffer, epilogue: Epilogue | None) -> None:
    if epilogue:
        copy(grad.view, epilogue, at=source.position(grad.region))


def write_grad(
    source: TileBuffer, region: Region, epilogue: Epilogue | None, write: Callable[[Epilogue], None]
) -> None:
    """For kernels that `write` exactly `region` of an input's gradient, and none of the rest."""
    if epilogue and region == source.region:
        write(epilogue)
    elif epilogue:
        part = source.like(region)
        write(Epilogue(part.view))
        pass_on(part, source, epilogue)
