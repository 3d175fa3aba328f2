"""Lowers reducers: kernels take in a cell, and in the backward pass spread a seed over it."""

from __future__ import annotations

import functools
import math

from ....expressions.derivatives import gradients
from ....expressions.tree import Expr, call, of_constant, of_map, where
from ....kernels.calls.launch import allocate
from ....kernels.calls.operands import Buffer, Epilogue, Table, Variable, View, Window
from ....kernels.convolution import methods
from ....kernels.generated.pointwise import Term, evaluate
from ....kernels.movement.copy import convert
from ....kernels.statistics import measures, running_statistics
from ...ir import ops
from ...plan.memory.arena import Name
from ...plan.regions import Region
from .base import Inputs, Scope, Targets, backward, forward
from .pixels import cells_of, pass_back
from .tile_buffer import TileBuffer, narrowed

POINT = Window((1, 1))


def _mask(scope: Scope, cell: Region) -> list[View]:
    """Return a view of the cell's mask for all samples, or no view if the whole cell is kept."""
    if not scope.is_masked:
        return []
    shape = 1, 1, math.prod(cell.shape[:-1]), cell.shape[-1]
    buffer = scope.program.load(Name("kept", scope.number), shape, "uint8")
    return [View.of(buffer, (1, 1, *cell.shape))._replace(sample=0)]


def _where_kept(scope: Scope, tree: Expr, position: int) -> Expr:
    """Return `tree` where the mask, which is the map at `position`, is true, and 0 elsewhere."""
    return where(of_map(position, 1), tree, 0) if scope.is_masked else tree


def _copy_masked(scope: Scope, source: View, cell: Region, to: Epilogue) -> None:
    """Copy a cell, with 0 where a mask leaves it out."""
    tree = _where_kept(scope, of_map(0, source.channels), 1)
    evaluate([source, *_mask(scope, cell)], results=[(tree, to)])


@forward.register
def _output(op: ops.Output, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    (x,), cell = cells_of(inputs, out.region), out.region
    if op.array is None:
        whole = scope.whole("running", x.planes, cell)
    else:
        save = functools.partial(scope.program.save, Name("result", scope.number))
        whole = TileBuffer.new(x.planes, cell, scope.wide, False, save).view
    _copy_masked(scope, x, cell, Epilogue(whole))


@backward.register
def _output_back(
    op: ops.Output, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    (x,), cell = inputs, grad.region
    if target := targets(0):
        _copy_masked(
            scope, scope.whole("seed", x.view.planes, cell), cell, narrowed(target, x, cell)
        )


def _running(scope: Scope) -> Buffer:
    return scope.program.whole(Name("running", scope.number), "float64")


def _seeds(scope: Scope, planes: tuple[int, int]) -> list[Table]:
    """Return the slope, level and centre that `running_statistics.seed` computes."""
    return [Table.of(scope.outside("seed", part, planes), planes[1]) for part in range(3)]


def _bins(op: ops.Statistic, scope: Scope) -> measures.Bins:
    windows = (op.kernel, op.stride) if isinstance(op, ops.Bins) else ()
    return measures.Bins(scope.variables("size"), scope.variables("cell"), *windows)


@forward.register
def _add_up(op: ops.Sum, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    channels = op.expression.channels
    maps = [*cells_of(inputs, out.region), *_mask(scope, out.region)]
    sums = allocate((scope.stage.batch, channels), "float64")
    term = Term(_where_kept(scope, op.expression, len(inputs)), channels, Table.of(sums, channels))
    evaluate(maps, scope.tables(op.expression), (), [term], scope.variables("cell"), add=False)
    running_statistics.join(op.kind, sums, Variable(Name("kept", scope.number)), _running(scope))


@backward.register
def _add_up_back(
    op: ops.Sum, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    tree, cell = op.expression, grad.region
    level = _seeds(scope, (scope.stage.batch, tree.channels))[1]
    upstream = _where_kept(scope, of_constant(len(scope.wanted), tree.channels), len(inputs))
    pass_back(tree, upstream, scope, inputs, cell, targets, (_mask(scope, cell), [level]))


@forward.register
def _measure(op: ops.Statistic, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    x, scores, *_ = *cells_of(inputs, out.region), None
    mask, sign = next(iter(_mask(scope, out.region)), None), getattr(op, "sign", 1)
    measures.measure(op.kind, x, _running(scope), mask, _bins(op, scope), scores, sign)


@backward.register
def _spread_over_bins(
    op: ops.Bins | ops.Max, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    (x,), cell = inputs, grad.region
    if not (target := targets(0)):
        return
    if isinstance(op, ops.Bins) and not target.add:
        target = target._replace(add=TileBuffer(target.out, x.region).filled(0).view)
    seeds = scope.program.whole(Name("seed", scope.number, 1), scope.wide), _running(scope)
    rule = getattr(op, "sign", 0), getattr(op, "ties", "") != "first"
    mask, to = next(iter(_mask(scope, cell)), None), narrowed(target, x, cell)
    measures.spread(x.crop(cell).view, mask, _bins(op, scope), *seeds, *rule, to)


@backward.register
def _spread_over_planes(
    op: ops.Moments | ops.SoftmaxPool,
    scope: Scope,
    inputs: Inputs,
    grad: TileBuffer,
    targets: Targets,
) -> None:
    cell, planes = grad.region, inputs[0].view.planes
    slope, level, centre = (of_constant(position, planes[1]) for position in range(3))
    line = (of_map(0, planes[1]) - centre) * slope
    if isinstance(op, ops.Moments):
        trees = {0: line + level}
    else:  # all channels of a sample have one level
        weight = call("exp", of_map(1, 1) - of_constant(1, 1))
        trees = gradients(weight * line, Expr("literal", value=1.0)).maps
    epilogues = [(number, targets(number)) for number in range(len(inputs))]
    results = [
        (_where_kept(scope, trees[number], len(inputs)), narrowed(to, inputs[number], cell))
        for number, to in epilogues
        if to
    ]
    if results:
        evaluate([*cells_of(inputs, cell), *_mask(scope, cell)], _seeds(scope, planes), results)


# A product over pixels is the filter gradient of a 1 x 1 convolution, whose two other passes give
# the product's gradients. It uses the dtype of arithmetic, since the weights of a softmax over an
# image are too small for half precision.


def _as_image(view: View) -> View:
    """View the planes of a dense map as the channels of one image."""
    return view.one_sample()._replace(depth=1, height=view.depth * view.height)


def _factors(scope: Scope, inputs: Inputs, cell: Region) -> list[View]:
    views = cells_of(inputs, cell)
    for number, (x, view) in enumerate(zip(inputs, views, strict=True)):
        if scope.is_masked or view.dtype != scope.wide or view.depth > 1:
            views[number] = x.like(cell, scope.wide).view
            _copy_masked(scope, view, cell, Epilogue(views[number]))
    return list(map(_as_image, views))


def _filter_shape(op: ops.Product, first: View, second: View) -> tuple[int, ...]:
    return first.channels, second.channels // op.groups, 1, 1


@forward.register
def _multiply(op: ops.Product, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    a, b = _factors(scope, inputs, out.region)
    sums = scope.program.outside(Name("running", scope.number), _filter_shape(op, a, b), "float64")
    methods.filter_grad(b, a, POINT, sums, scope.total(0, (a.channels,)), True)


@backward.register
def _multiply_back(
    op: ops.Product, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    cell = grad.region
    a, b = _factors(scope, inputs, cell)
    filters = methods.Filters(scope.outside("seed", 0, _filter_shape(op, a, b)), op.groups)
    for number, x in enumerate(inputs):
        if target := targets(number):
            part = x.like(cell, scope.wide).view
            filters.apply(a if number else b, POINT, bool(number), Epilogue(_as_image(part)))
            convert(part, narrowed(target, x, cell))
