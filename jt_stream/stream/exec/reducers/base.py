"""`HostReducer`: keeps the Var to which tiles add their cells, and has a result when all have."""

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
    #: What kernels spread over a cell.
    tables: Sequence[jt.Var] = ()


class HostReducer:
    #: What the programs add their cells to, unless the host is to `gather` them.
    running: jt.Var | None = None

    def __init__(self, op: Any, result: TensorSpec, source: Stage, wide: str) -> None:
        """`source` is its first input, and `wide` the dtype of arithmetic."""
        self.op, self.spec, self.source, self.wide = op, result, source, wide

    def start(self, selected: bool, group: ProcessGroup) -> None:
        """If tiles are `selected`, some cells will never be gathered."""

    def gather(self, values: NDArray[Any], cell: Region) -> None:
        """Take in one cell. The array is not ours to keep."""
        raise NotImplementedError

    def note(self, cell: Region) -> None:
        """Called when a program has added a cell to the running Var."""

    def share(self, group: ProcessGroup, owners: Iterable[tuple[Region, int]]) -> None:
        """Take in what the other ranks gathered. `owners` has each cell and its rank."""
        raise NotImplementedError

    def result(self) -> jt.Var | None:
        raise NotImplementedError

    def magnitude(self, upstream: jt.Var) -> float:
        """About the largest gradient that the input will get, before any loss scale."""
        return float(np.abs(numbers(upstream)).max())

    def seed(self, upstream: jt.Var, loss_scale: float) -> Seed:
        """For the gradient `upstream * loss_scale` of the result."""
        raise NotImplementedError


def numbers(var: jt.Var) -> NDArray[np.float64]:
    return download(var).astype(np.float64)
