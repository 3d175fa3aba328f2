"""Evaluates expressions over maps, in one generated kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...expressions.tree import Expr, width_of
from ..calls.launch import FLOATS, Written, launch_anywhere
from ..calls.operands import Epilogue, Table, View, three
from .generator import Operand, Request, source_for


class Term(NamedTuple):
    """An expression to sum over all pixels, in each of `channels` channels.

    The sums go to the float64 `total`. Planes that share an entry of `total` are summed together.
    """

    tree: Expr
    channels: int
    total: Table


def evaluate(
    maps: Sequence[View],
    constants: Sequence[Table] = (),
    results: Sequence[tuple[Expr, Epilogue]] = (),
    terms: Sequence[Term] = (),
    corner: Sequence[Any] = (),
    add: bool = True,
) -> None:
    """Write each result through its epilogue, and sum each term into its total.

    Without `add`, the totals are overwritten. All views have the same size, and either one channel
    or a common number of channels. `corner` is where the views start in their whole maps, which
    dropout needs. Arithmetic is in float64 if the first map is.
    """
    views = [*maps, *(view for _, to in results for view in to.views)]
    widths = (*(to.out.channels for _, to in results), *(term.channels for term in terms))
    channels = max(width_of(*(tree for tree, _ in results), *(own.tree for own in terms)), *widths)
    samples, size = max(view.samples for view in views), views[0].size
    assert all(view.size == size for view in views)
    if not samples * math.prod(size):
        return
    channels_last = any(view.is_packed and view.channels == channels > 1 for view in views)

    def operand(*own: View) -> Operand:
        is_scattered = channels_last and not all(view.is_packed for view in own)
        return Operand(own[0].dtype, own[0].channels > 1, is_scattered)

    source = source_for(
        Request(
            tuple(map(operand, maps)),
            len(constants),
            tuple((tree, operand(*to.views)) for tree, to in results),
            tuple((term.tree, term.channels > 1) for term in terms),
            channels_last,
        )
    )
    dtypes = [view.dtype for view in views if view.dtype in FLOATS]
    dtype = next((own for own in dtypes if FLOATS[own][1] != own), dtypes[0])
    shape = _joined_rows if all(map(_is_dense, views)) and not source.uses_positions else _same
    size = shape(views[0]).size
    arguments = [
        samples,
        channels,
        *(shape(maps[position]) for position in source.maps),
        *(to.through(shape) for _, to in results),
        list(constants),
        list(source.numbers),
        list(source.thresholds),
        list(three(corner, 0)),
    ]
    totals = (Written(term.total) for term in terms)
    launch_anywhere(
        source.text, "evaluate", dtype, arguments, *size, add, *totals, channels_last=channels_last
    )


def _same(view: View) -> View:
    return view


def _is_dense(view: View) -> bool:
    return (view.height == 1 or view.row == view.width * view.column) and (
        view.depth == 1 or view.slice == view.height * view.width * view.column
    )


def _joined_rows(view: View) -> View:
    """View each contiguous plane as one long row, so that only its last vector is partial."""
    return view._replace(depth=1, height=1, width=math.prod(view.size))
