"""Accumulators for the backward pass, which keep, measure or sum per-sample gradients."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..expressions.tree import of_map
from ..kernels.calls.operands import Table, View
from ..kernels.generated.pointwise import Term, evaluate
from ..ops.function import cast


class Accumulator:
    """Adds up the per-sample gradients of each use of each parameter, and keeps them all."""

    #: Whether only the sum over the samples matters, so that one row may hold it.
    sums = False

    def __init__(self, parameters: Mapping[str, jt.Var], uses: Counter[str], count: int) -> None:
        self.parameters, self.uses, self.count = parameters, uses, count
        self._held: dict[str, dict[int | None, jt.Var]] = defaultdict(dict)

    def add(self, name: str, grad: jt.Var, row: int | None = None) -> None:
        """Add a gradient of shape (N, *parameter), or (1, *parameter) for the sample `row`."""
        parameter, held = self.parameters[name], self._held[name]
        grad = cast(grad, parameter.dtype).reshape([grad.shape[0], *parameter.shape])
        held[row] = held[row] + grad if row in held else grad

    def _take(self, name: str) -> jt.Var:
        """Remove and return a parameter's gradients, with zeros for samples that gave none."""
        parameter, held = self.parameters[name], self._held.pop(name, {})
        parts = [held.pop(None)] if None in held else []
        if held or not parts:
            zeros = jt.zeros([1, *parameter.shape], parameter.dtype)
            rows = [held.get(row, zeros) for row in range(self.count)]
            shape = [self.count, *parameter.shape]
            parts.append(jt.concat(rows) if held else zeros.broadcast(shape))
        return (parts[0] if len(parts) == 1 else parts[0] + parts[1]).stop_grad()

    def gradients(self) -> dict[str, jt.Var]:
        return {name: self._take(name) for name in self.parameters}


class Norms(Accumulator):
    """Keeps only each sample's squared norm. A shared parameter is held until all uses are in."""

    def __init__(self, parameters: Mapping[str, jt.Var], uses: Counter[str], count: int) -> None:
        super().__init__(parameters, uses, count)
        self._squares = np.zeros(count)

    def add(self, name: str, grad: jt.Var, row: int | None = None) -> None:
        if self.uses[name] > 1:
            super().add(name, grad, row)
        else:
            self._measure(grad, slice(None) if row is None else slice(row, row + 1))

    def _measure(self, grad: jt.Var, rows: slice) -> None:
        flat = View.of(grad.reshape([grad.shape[0], 1, 1, -1]).sync(False, False))
        squares, value = jt.empty(flat.planes, "float64"), of_map(0, 1)
        evaluate([flat], terms=[Term(value * value, 1, Table.of(squares, 1))], add=False)
        self._squares[rows] += squares.numpy()[:, 0]

    def norms(self) -> NDArray[np.float64]:
        for name in list(self._held):
            self._measure(self._take(name), slice(None))
        return np.sqrt(self._squares)


class Sums(Accumulator):
    """Keeps only the sum of the gradients over the samples."""

    sums = True

    def add(self, name: str, grad: jt.Var, row: int | None = None) -> None:
        super().add(name, grad.sum(0, keepdims=True) if grad.shape[0] > 1 else grad)
        self._held[name][None].sync(False, False)

    def gradients(self) -> dict[str, jt.Var]:
        self.count = 1
        return {name: self._take(name).reshape(p.shape) for name, p in self.parameters.items()}
