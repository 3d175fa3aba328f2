"""`register_layer`, which streams a user's own layer without tracing its code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import jittor as jt

from ....intercept.nests import leaves
from ....ops.arguments import Size, integers, sizes
from ....ops.function import substituted
from ...ir import ops
from ..dispatch import rule
from ..planes import kernel_value
from ..proxy import Proxy, is_map
from ..record import constant
from ..recording import recording, refuse
from .convolutions import planar_floats

Layer = TypeVar("Layer", bound=type)


def register_layer(layer_class: Layer, reach: Size = 0) -> Layer:
    """Let `Stream` run a layer that it cannot see into, such as one with `jt.code`, tile by tile.

    You promise that `execute` turns maps (N, C, *size) of one size into one of that size, and that
    an output pixel depends only on the inputs within `reach` along each axis, on the border of the
    map, and on Vars that the layer holds: not on its place, on chance or on earlier calls.
    `js.check` tests that promise. Returns the class, so it can be a decorator.
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, jt.Module)):
        raise TypeError(f"register_layer takes a subclass of jt.Module, not {layer_class!r}")
    if issubclass(layer_class, jt.Function) or "execute" not in vars(layer_class):
        raise TypeError(
            f"{layer_class.__name__} must be a jt.Module with an execute of its own. For a "
            "jt.Function, register the module that calls it."
        )
    sizes("reach", reach, len(integers("reach", reach, (1, 2, 3), 0)), least=0)

    @rule(vars(layer_class)["execute"])
    def _opaque(execute: Any, layer: jt.Module, *maps: Any) -> Any:
        is_signal = recording().spatial_ndim == 1
        if is_signal and all(map(is_map, maps)) and {x.ndim for x in maps} == {3}:
            rows = [x.unsqueeze(2) for x in maps]
            result = _record(_on_rows(execute), layer, rows, (0, *sizes("reach", reach, 1, 0)))
            return result[:, :, 0]
        return _record(execute, layer, maps, sizes("reach", reach, recording().axes, least=0))

    return layer_class


def _on_rows(execute: Any) -> Any:
    """Wrap a 1-D layer's `execute` so that it takes each row of a 2-D tile as a sample."""

    def run(layer: jt.Module, *maps: jt.Var) -> jt.Var:
        batch, _, height, width = maps[0].shape
        rows = (x.transpose(0, 2, 1, 3).reshape([batch * height, -1, width]) for x in maps)
        y = execute(layer, *rows)
        return y.reshape([batch, height, -1, y.shape[-1]]).transpose(0, 2, 1, 3)

    return run


def _record(execute: Any, layer: jt.Module, maps: Sequence[Any], reach: tuple[int, ...]) -> Any:
    if not all(map(is_map, maps)) or len({x.layout.shape[2:] for x in maps}) > 1:
        refuse("is registered, so it must be called with maps of one size and nothing else.")
    values = [planar_floats(x, len(reach)) for x in maps]
    held = _variables(layer)

    def run(inputs: Sequence[jt.Var], constants: Sequence[jt.Var]) -> Any:
        with substituted(held, constants):
            return execute(layer, *inputs)

    size = tuple(2 * own + 2 + axis for axis, own in enumerate(reach))
    tried = run([jt.zeros([*list(x.shape)[:2], *size], x.dtype) for x in maps], held)
    shape = tuple(tried.shape) if isinstance(tried, jt.Var) else ()
    if shape[:1] + shape[2:] != (maps[0].shape[0], *size):
        refuse(f"is registered, so it must keep the batch and size, {size}, but gives {shape}.")
    operands = tuple(range(len(maps)))
    text = f"{type(layer).__name__}({', '.join(f'<map {i}>' for i in operands)})"
    op = ops.Opaque(recording().keep(run), text)
    program = (ops.Instruction(op, operands, len(held), False, shape[0] * shape[1]),)
    group = ops.Replay(program, reach)
    return Proxy(kernel_value(group, values, [*map(constant, held)], shape[1]))


def _variables(layer: jt.Module) -> list[jt.Var]:
    """Return all Vars of a layer, even those in lists or private names that `parameters` omits."""
    found = [vars(part) for part in layer.modules()], layer.parameters()
    return list({id(var): var for var in leaves(found) if isinstance(var, jt.Var)}.values())
