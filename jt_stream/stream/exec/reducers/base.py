"""`HostReducer`: keeps the Var to which tiles add their cells, and turns it into the result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ....kernels.device.memory import download
from ...ir.spec import TensorSpec
from ...plan.regions import Region
from ...plan.stages import Stage
from ..process_group import ProcessGroup


class Seed(NamedTuple):
    """A reducer's gradient, as the backward programs take it."""

    #: Tells whether a cell may get any gradient.
    reaches: Callable[[Region], bool]
    #: The Vars from which kernels compute a cell's gradient.
    tables: Sequence[jt.Var] = ()


class HostReducer:
    #: The Var to which programs add their cells, or None if the host is to `write` them.
    running: jt.Var | None = None

    def __init__(self, op: Any, result: TensorSpec, source: Stage, wide: str) -> None:
        """`source` is the reducer's first input, and `wide` the dtype of arithmetic."""
        self.op, self.spec, self.source, self.wide = op, result, source, wide

    def start(self, selected: bool, group: ProcessGroup) -> None:
        """Prepare for a forward pass. If tiles are `selected`, some cells will never arrive."""

    def write(self, values: NDArray[Any], cell: Region) -> None:
        """Take one cell on the host. `values` is only valid during the call."""
        raise NotImplementedError

    def cell_added(self, cell: Region) -> None:
        """Note that a program has added a cell to the `running` Var."""

    def merge_ranks(self, group: ProcessGroup, owners: Iterable[tuple[Region, int]]) -> None:
        """Merge in the other ranks' cells. `owners` has each cell and the rank that computed it."""
        raise NotImplementedError

    def result(self) -> jt.Var | None:
        raise NotImplementedError

    def magnitude(self, upstream: jt.Var) -> float:
        """Estimate the largest gradient that the input will get, before any loss scale."""
        return float(np.abs(as_float64(upstream)).max())

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        """Return the seed for a gradient of `upstream * loss_scale` in the result."""
        raise NotImplementedError


def as_float64(var: jt.Var) -> NDArray[np.float64]:
    return download(var).astype(np.float64)
