"""Lowers the operations that change a map's grid: resampling, unfolding, folding and unpooling."""

from __future__ import annotations

from ....kernels.calls.operands import Epilogue, View, Window
from ....kernels.movement import resample
from ....kernels.pooling import unfold
from ...ir import ops
from ...plan.regions import Region
from .base import Inputs, Scope, Targets, backward, forward
from .tile_buffer import TileBuffer, narrowed
from .windows import local_window


def _passes(op: ops.Resample, scope: Scope, x: TileBuffer, back: bool, target: Epilogue) -> None:
    """Resample `x` into `target`. Both have the same length along each axis without a matrix."""
    corners = scope.variables("held", scope.stage.inputs[0]), scope.variables("cell")
    ours, theirs = corners[::-1] if back else corners
    passes, ndim = op.passes[::-1] if back else op.passes, len(op.bands)
    for axes in passes:
        bands: list[resample.AxisTables | None] = [None] * ndim
        shape = list(x.region.shape)
        for axis in axes:
            spans, weights = (scope.table(4 * axis + 2 * back + part) for part in (0, 1))
            bands[axis] = resample.AxisTables(spans, weights, ours[axis], theirs[axis])
            shape[axis] = target.out.size[axis - ndim]
        result = None if axes is passes[-1] else x.like(Region.at([0] * ndim, shape), scope.wide)
        resample.resample(x.view, bands, Epilogue(result.view) if result else target)
        x = result or x


def _part_read(op: ops.Resample, x: TileBuffer, cell: Region) -> Region:
    """Return the held span along each resampled axis, and the cell's span along the others."""
    spans = zip(op.bands, x.region, cell, strict=True)
    return Region(held if bands else own for bands, held, own in spans)


@forward.register
def _resample(op: ops.Resample, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    (x,) = inputs
    if x.region.area:
        _passes(op, scope, x.crop(_part_read(op, x, out.region)), False, Epilogue(out.view))
    else:
        out.filled(0)


@backward.register
def _resample_back(
    op: ops.Resample, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    (x,) = inputs
    if target := targets(0):
        _passes(op, scope, grad, True, narrowed(target, x, _part_read(op, x, grad.region)))


@forward.register
def _unfold(op: ops.Unfold, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    unfold.unfold(inputs[0].view, local_window(op.window, inputs[0]), Epilogue(out.view), op.fill)


@backward.register
def _unfold_back(
    op: ops.Unfold, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    if target := targets(0):
        unfold.fold(grad.view, local_window(op.window, inputs[0]), target)


@forward.register
def _fold(op: ops.Fold, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    unfold.fold(inputs[0].view, local_window(op.window, inputs[0], -1), Epilogue(out.view))


@backward.register
def _fold_back(
    op: ops.Fold, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    if target := targets(0):
        unfold.unfold(grad.view, local_window(op.window, inputs[0], -1), target)


@forward.register
def _winners(op: ops.Winners, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    unfold.winners(inputs[0].view, local_window(op.window, inputs[0]), Epilogue(out.view))


def _put(op: ops.Unpool, scope: Scope, x: View, taps: View, back: bool, to: Epilogue) -> None:
    values, winners = (scope.variables("held", source) for source in scope.stage.inputs)
    cell, (old, new) = scope.variables("cell"), op.widths
    corners = (cell, winners, values) if back else (values, winners, cell)
    windows = Window(*op.window), Window(*op.pool)
    unfold.unpool(x, taps, windows, (old, new), corners, back, to)


@forward.register
def _unpool(op: ops.Unpool, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    _put(op, scope, inputs[0].view, inputs[1].view, False, Epilogue(out.view))


@backward.register
def _unpool_back(
    op: ops.Unpool, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    if target := targets(0):
        _put(op, scope, grad.view, inputs[1].view, True, target)
