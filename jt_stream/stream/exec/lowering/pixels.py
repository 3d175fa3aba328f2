"""Lowers the operations that treat each pixel alone: expressions, and work across planes."""

from __future__ import annotations

from collections.abc import Sequence

from ....expressions.derivatives import gradients
from ....expressions.functions import clamped
from ....expressions.tree import Expr, of_map
from ....kernels.calls.operands import Epilogue, Table, View
from ....kernels.generated.pointwise import Term, evaluate
from ....kernels.movement import pixels
from ....kernels.movement.copy import convert
from ...ir import ops
from ...plan.regions import Region
from .base import Inputs, Scope, Targets, backward, forward
from .tile_buffer import TileBuffer, narrowed, pass_on


def cells_of(inputs: Inputs, cell: Region) -> list[View]:
    return [x.crop(cell).view for x in inputs]


def pass_back(
    tree: Expr,
    upstream: Expr,
    scope: Scope,
    inputs: Inputs,
    cell: Region,
    targets: Targets,
    more: tuple[Sequence[View], Sequence[Table]],
) -> None:
    """Record one kernel that gives the inputs and constants of an expression their gradients.

    The `upstream` gradient reads `more` maps and constants, numbered after the stage's own.
    """
    found, tables = gradients(tree, upstream), scope.tables(tree)
    epilogues = ((number, targets(number)) for number in range(len(inputs)) if number in found.maps)
    results = [(found.maps[k], narrowed(to, inputs[k], cell)) for k, to in epilogues if to]
    terms = [
        Term(term, channels, own._replace(var=Table.of(scope.total(position), 1).var))
        for position, own in enumerate(tables)
        if scope.wanted[position]
        for term, channels in found.constants.get(position, ())
    ]
    if results or terms:
        maps, corner = [*cells_of(inputs, cell), *more[0]], scope.variables("cell")
        evaluate(maps, [*tables, *more[1]], results, terms, corner)


@forward.register
def _evaluate(op: ops.Pointwise, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    maps, to = cells_of(inputs, out.region), Epilogue(out.view, bounds=op.bounds)
    if op.is_copy:
        convert(maps[0], to)
    else:
        tables, corner = scope.tables(op.expression), scope.variables("cell")
        evaluate(maps, tables, [(op.expression, to)], corner=corner)


@backward.register
def _evaluate_back(
    op: ops.Pointwise, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    tree = clamped(op.expression, *op.bounds) if scope.stage.gates_itself else op.expression
    if tree.op == "map":
        pass_on(grad, inputs[0], targets(0))
    else:
        upstream = of_map(len(inputs), tree.channels)
        pass_back(tree, upstream, scope, inputs, grad.region, targets, ([grad.view], []))


@forward.register
def _reorder(op: ops.Reorder, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    convert(inputs[0].crop(out.region).view, Epilogue(out.view))


@backward.register
def _reorder_back(
    op: ops.Reorder, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    pass_on(grad, inputs[0], targets(0))


@forward.register
def _gather(op: ops.Gather, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    (x,) = cells_of(inputs, out.region)
    pixels.gather(x, scope.table(0), scope.table(1), Epilogue(out.view))


@backward.register
def _gather_back(
    op: ops.Gather, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    if target := targets(0):
        to = narrowed(target, inputs[0], grad.region)
        pixels.gather(grad.view, scope.table(2), scope.table(3), to)


@forward.register
def _multiply(op: ops.PixelProduct, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    a, b = (view.one_sample() for view in cells_of(inputs, out.region))
    sizes = op.rows, op.inner, op.columns
    pixels.multiply(a, b, sizes, (False, False), Epilogue(out.view.one_sample()))


@backward.register
def _multiply_back(
    op: ops.PixelProduct, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    a, b, dy = (view.one_sample() for view in cells_of([*inputs, grad], grad.region))
    products = (
        (dy, b, (op.rows, op.columns, op.inner), (False, True)),
        (a, dy, (op.inner, op.rows, op.columns), (True, False)),
    )
    for number, (x, product) in enumerate(zip(inputs, products, strict=True)):
        if target := targets(number):
            pixels.multiply(*product, narrowed(target, x, grad.region).through(View.one_sample))
