"""`HostReducer`: takes in what tiles measure of their cells, and has a result when all have."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ....kernels.memory import download
from ...ir.spec import TensorSpec
from ...plan.regions import Region
from ...plan.stages import Stage
from ..process_group import ProcessGroup


class Cell(NamedTuple):
    region: Region
    #: The positions that a mask keeps, or None for all.
    kept: NDArray[np.bool_] | None

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.region.area if self.kept is None else int(np.count_nonzero(self.kept))


class Seed(NamedTuple):
    """A reducer's gradient, as the backward programs take it."""

    #: Tells whether a cell may get any gradient.
    reaches: Callable[[Region], bool]
    #: What kernels spread over a cell.
    tables: Sequence[jt.Var] = ()
    #: Or else, writes to an array a cell's gradient, or that of each of its planes' extremes.
    fill: Any = None


class HostReducer:
    #: What the programs join their cells to, if the host is not to gather them.
    running: jt.Var | None = None

    def __init__(self, op: Any, result: TensorSpec, source: Stage, wide: str) -> None:
        """`source` is its first input, and `wide` the dtype of arithmetic."""
        self.op, self.spec, self.source, self.wide = op, result, source, wide

    def start(self, selected: bool, group: ProcessGroup) -> None:
        """If tiles are `selected`, some cells will never be gathered."""

    def gather(self, measures: Sequence[NDArray[Any]], cell: Cell) -> None:
        """Take in one cell. The arrays are not ours to keep."""
        raise NotImplementedError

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
