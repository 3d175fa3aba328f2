"""Lowers any operation. One that takes a volume by sheets sees them as the samples of an image."""

from __future__ import annotations

from ....kernels.operands import Epilogue
from ...ir import ops
from ...plan.regions import Region
from .base import Inputs, Scope, Targets, backward, forward
from .tile_buffer import TileBuffer, narrowed


def _level(x: TileBuffer, cell: Region, across: int) -> Region:
    """What x holds of the cell's sheets."""
    return Region(cell[axis] if axis == across else own for axis, own in enumerate(x.region))


def _sheets(x: TileBuffer, cell: Region, across: int) -> TileBuffer:
    if x.region.area:
        view = x.crop(_level(x, cell, across)).view.sheets(across)
    else:
        view = x.view.sheets(across).nothing(cell[across].size)
    return TileBuffer(view, Region(own for axis, own in enumerate(x.region) if axis != across))


def lower_forward(scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    if (across := ops.across_of(scope.stage.op)) is not None:
        *inputs, out = (_sheets(x, out.region, across) for x in (*inputs, out))
    forward(scope.stage.op, scope, inputs, out)


def lower_backward(scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets) -> None:
    if (across := ops.across_of(scope.stage.op)) is None:
        backward(scope.stage.op, scope, inputs, grad, targets)
        return

    def on_sheets(number: int) -> Epilogue | None:
        if not (target := targets(number)):
            return None
        part = narrowed(target, inputs[number], _level(inputs[number], grad.region, across))
        return part.through(lambda view: view.sheets(across))

    *flat, own = (_sheets(x, grad.region, across) for x in (*inputs, grad))
    backward(scope.stage.op, scope, flat, own, on_sheets)
