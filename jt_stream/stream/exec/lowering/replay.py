"""Lowers a replay: kernels copy its maps to Vars, and Jittor's results back."""

from __future__ import annotations

from collections.abc import Sequence

from ....kernels.calls.operands import Buffer, Epilogue
from ....kernels.movement.border import extend
from ....kernels.movement.copy import convert, copy
from ...ir import ops
from ...plan.regions import Region, Span
from ..program import Replay, Reserve
from .base import Inputs, Scope, Targets, backward, forward
from .tile_buffer import TileBuffer, pass_on


def _seen(op: ops.Replay, source: TileBuffer, cell: Region) -> Region:
    """Return the region that a replay reads: the cell, and as much of its reach as the map has."""
    sides = zip(source.region, cell, op.reach or (0,) * len(cell), strict=True)
    return Region(Span(held.clamp(a - r), held.clamp(b + r)) for held, (a, b), r in sides)


def _vars(op: ops.Replay, scope: Scope, kind: str, maps: Inputs, seen: Region) -> list[TileBuffer]:
    """Return for each map a buffer that is a whole Var in the dtype of arithmetic.

    Jittor compiles anew for an axis of length 1, so a per-pixel replay doubles a single row or
    column.
    """
    least = 1 if any(op.reach) else 2
    region = Region.at(seen.corner, (*seen.shape[:-2], *(max(n, least) for n in seen.shape[-2:])))

    def as_var(part: int, planes: tuple[int, int]) -> TileBuffer:
        buffer = scope.outside(kind, part, (*planes, *region.shape))
        return TileBuffer.new(planes, region, scope.wide, False, lambda *_: buffer)

    return [as_var(part, x.view.planes) for part, x in enumerate(maps)]


def _fill(scope: Scope, wholes: Inputs, inputs: Inputs, seen: Region) -> None:
    for whole, x in zip(wholes, inputs, strict=True):
        part, target = x.crop(seen), Epilogue(whole.view)
        if whole.region == seen:
            convert(part.view, target)
        else:
            view = part.cast(scope.wide).view
            extend(view, target, (), seen.shape, ((), ()), reflect=False, back=False)


def _buffers(maps: Sequence[TileBuffer]) -> tuple[Buffer, ...]:
    return tuple(x.buffer for x in maps)


@forward.register
def _replay(op: ops.Replay, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    seen = _seen(op, inputs[0], out.region)
    maps = _vars(op, scope, "operand", inputs, seen)
    (result,) = _vars(op, scope, "result", [out], seen)
    scope.program.add(Reserve(_buffers(maps)))
    _fill(scope, maps, inputs, seen)
    scope.program.add(Replay(scope.number, _buffers(maps), None, (result.buffer,)))
    convert(result.crop(out.region).view, Epilogue(out.view))


@backward.register
def _replay_back(
    op: ops.Replay, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    seen = _seen(op, inputs[0], grad.region)
    maps, results = (_vars(op, scope, kind, inputs, seen) for kind in ("operand", "map gradient"))
    (upstream,) = _vars(op, scope, "upstream", [grad], seen)
    scope.program.add(Reserve(_buffers([*maps, upstream])))
    _fill(scope, maps, inputs, seen)
    copy(grad.view, Epilogue(upstream.view), at=upstream.position(grad.region))
    epilogues = list(map(targets, range(len(inputs))))
    wanted = (r.buffer if to else None for r, to in zip(results, epilogues, strict=True))
    scope.program.add(Replay(scope.number, _buffers(maps), upstream.buffer, tuple(wanted)))
    for result, x, epilogue in zip(results, inputs, epilogues, strict=True):
        if epilogue:
            pass_on(result.crop(seen), x, epilogue)
