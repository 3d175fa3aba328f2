"""The two ways in which a rule records a call: as a node, or as a step that Jittor will replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jittor as jt
import numpy as np

from ..kernels.operands import Pair
from ..ops.function import snapshot
from .nodes import Node
from .pointwise import Step
from .symbol import Symbol, Value, is_symbol, leaves, refuse

#: Steps are tried on lazy Vars with this many rows and columns, which are never computed. Where the
#: two primes turn up in the result shows where its rows and columns are.
PROBE_SIZE = (100_003, 100_019)

GLOBAL_MEND = (
    "End the streamed module before it and apply it to the streamed output, as in "
    "`head(js.Stream(backbone)(image))`."
)


def record_node(
    node: Node, inputs: Sequence[Symbol], channels: int | None = None, size: Pair | None = None
) -> Symbol:
    """The result has the first input's channels and size unless others are given."""
    values = tuple(x.value for x in inputs)
    for value in values:
        require_nchw(value)
    first = values[0]
    shape = (first.shape[0], channels or first.shape[1], *(size or first.size))
    return Symbol(Value(node, values, shape, first.dtype))


def require_nchw(value: Value) -> None:
    if not value.is_nchw:
        refuse(
            f"slides a window over a map of shape {value.shape} whose rows and columns are axes "
            f"{value.axes}. Permute it back to NCHW first."
        )
    if not value.dtype.startswith("float"):
        refuse(f"slides a window over a {value.dtype} map. Cast it to a float type first.")


class _Slot(NamedTuple):
    is_map: bool
    position: int


def _substitute(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_substitute(item, change) for item in value)
    if type(value) is dict:
        return {key: _substitute(item, change) for key, item in value.items()}
    return change(value)


def _probe(value: Value) -> jt.Var:
    shape = list(value.shape)
    shape[value.axes[0]], shape[value.axes[1]] = PROBE_SIZE
    return jt.empty(shape, value.dtype)


def record_step(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Symbol:
    """Record `function(*args, **kwargs)`, which must not move values between pixels."""
    maps: list[Value] = []
    constants: list[jt.Var] = []

    def to_slot(value: Any) -> Any:
        if is_symbol(value):
            maps.append(value.value)
            return _Slot(True, len(maps) - 1)
        if isinstance(value, np.ndarray):
            value = jt.array(value).stop_grad()
        if isinstance(value, jt.Var):
            constants.append(snapshot(value))
            return _Slot(False, len(constants) - 1)
        return value

    template = _substitute((args, kwargs), to_slot)

    def replay(maps: Sequence[jt.Var], constants: Sequence[jt.Var]) -> jt.Var:
        def from_slot(value: Any) -> Any:
            if isinstance(value, _Slot):
                return (maps if value.is_map else constants)[value.position]
            return value

        args, kwargs = _substitute(template, from_slot)
        return function(*args, **kwargs)

    size = maps[0].size
    if any(value.size != size for value in maps):
        sizes = " and ".join(sorted({"{} x {}".format(*value.size) for value in maps}))
        refuse(f"combines maps of different sizes, {sizes}. Pad or crop them to one size.")
    shape, dtype = _try_out(replay, maps, constants)
    if any(shape.count(length) != 1 for length in PROBE_SIZE):
        refuse(
            f"mixes different pixels, as global pooling or a softmax over space does. {GLOBAL_MEND}"
        )
    axes = shape.index(PROBE_SIZE[0]), shape.index(PROBE_SIZE[1])
    shape[axes[0]], shape[axes[1]] = size
    return Symbol(Value(Step(replay, tuple(constants)), tuple(maps), tuple(shape), dtype, axes))


def _try_out(
    replay: Callable[..., jt.Var], maps: Sequence[Value], constants: Sequence[jt.Var]
) -> tuple[list[int], str]:
    try:
        result = replay([_probe(value) for value in maps], constants)
        return list(result.shape), str(result.dtype)
    except (RuntimeError, AssertionError):
        pass  # refused below, outside the handler, so that no traceback keeps a probe alive
    shapes = ", ".join(str(tuple(x.shape)) for x in (*maps, *constants))
    refuse(
        f"combines shapes {shapes}, which do not fit at every image size. A Var that is not from "
        "the image must not vary over rows or columns (as noise or a position code does): give "
        "it length 1 on those axes."
    )


def involves_image(args: Any, kwargs: Any) -> bool:
    return any(map(is_symbol, leaves((args, kwargs))))
