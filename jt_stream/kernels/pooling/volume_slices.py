"""Volumes as the CPU's kernels for images take them.

A *stack* is one sample of a volume, seen as a batch of images: its slices, or the depth and width
of each of its rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..calls.operands import Epilogue, View


def stack_of(view: View, across: int = 0) -> View:
    """The slices of a view of one sample, or `across` the axis 1, the sheets through its rows."""
    assert view.samples == 1
    if across:
        view = view._replace(slice=view.row, depth=view.height, row=view.slice, height=view.depth)
    return view._replace(sample=view.slice, samples=view.depth, depth=1)


def of_samples(*operands: Any, always: bool = False) -> Iterator[Any]:
    """These views and epilogues as stacks, for each sample in turn.

    Unless `always`, those of a single slice come once, as they are.
    """
    if operands[0].depth == 1 and not always:
        yield operands
        return
    for sample in range(operands[0].samples):

        def own(view: View, sample: int = sample) -> View:
            return stack_of(view.take(range(sample, sample + 1)))

        yield [x.through(own) if isinstance(x, Epilogue) else own(x) for x in operands]
