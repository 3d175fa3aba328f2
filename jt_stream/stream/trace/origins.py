"""Notes how large constants and summaries grew from small ones, such as a grid from two ranges.

Jittor is lazy, so the large Var is not computed yet. When it meets a map, `spread` repeats its
steps on maps, tile by tile, and the whole Var is never computed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import jittor as jt

from ...intercept.nests import leaves, substitute
from .proxy import ARITHMETIC, COMPARISONS, Proxy, is_proxy
from .record import constant, reshaped
from .recording import recording

#: The primitives that combine matching elements of their operands, after broadcasting.
ELEMENTWISE = frozenset(
    """
    unary cast bool int8 int16 int32 int64 uint8 float32 float64 abs negative logical_not
    bitwise_not log exp sqrt round floor ceil round_int floor_int ceil_int sin asin arcsin sinh
    asinh arcsinh tan atan arctan tanh atanh arctanh cos acos arccos cosh acosh arccosh sigmoid erf
    erfinv safe_clip binary add subtract sub multiply mul divide div floor_divide mod pow maximum
    minimum less less_equal greater greater_equal equal not_equal logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor ternary ternary_out_hint __neg__ __abs__
    """.split()  # noqa: SIM905
    + [f"__{side}{name}__" for name in ARITHMETIC for side in ("", "r")]
    + [f"__{name}__" for name in COMPARISONS]
)
RESHAPES = frozenset(["reshape", "clone", "copy", "getitem"])
_GROWING = ELEMENTWISE | {"broadcast", "broadcast_var", "resize", "index", "empty"}
REPEATABLE = _GROWING | RESHAPES | {"transpose", "concat"}
#: `jt.concat`, whose decorator hides its name. The list keeps it from being intercepted.
_CONCAT = [jt.concat]
#: A Var with fewer values than this is simply computed.
FEW_VALUES = 256


@dataclass(eq=False)
class Origin:
    """The call that made a Var, with its operands as summaries. `part` picks among its results."""

    function: Any
    args: Any
    kwargs: dict[str, Any]
    part: int
    #: The maps already made from this call, by layout and gradient mode.
    spread: dict[Any, Proxy | None] = field(default_factory=dict)


class Item:
    """Marks the result of `holder[3]`. Jittor may pass an assignment to it on to the holder."""


def as_tuple(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def item_note(index: Any) -> Item | None:
    entries = as_tuple(index)
    return Item() if len(entries) == 1 and isinstance(entries[0], Integral) else None


def name_of(function: Any) -> str:
    return "concat" if function in _CONCAT else str(function.__name__)


def is_computed(var: jt.Var) -> bool:
    return ":s1:" in var.debug_msg()


def note_of(var: Any) -> Any:
    """Return the note that says how a proxy or Var came about, if it has a valid one."""
    if is_proxy(var):
        return var.note
    note, module = recording().notes.get(var.id), recording().module
    if isinstance(note, Origin) and is_computed(var):  # and perhaps written to, through `data`
        return None
    # A parameter that is made on the first call needs a gradient of its own.
    if note and module is not None and not var.is_stop_grad():
        return None if any(var is parameter for parameter in module.parameters()) else note
    return note


def held(var: Any) -> Any:
    """Snapshot a Var or summary as a summary, which later assignments leave unchanged."""
    if is_proxy(var):
        return var.copy_handle()
    return Proxy(constant(var), note=note_of(var)) if isinstance(var, jt.Var) else var


def _adds_axes_only(index: Any) -> bool:
    entries = as_tuple(index)
    return all(e is None or e is ... or (type(e) is slice and e == slice(None)) for e in entries)


def note_call(function: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
    """Note the origin of a call's results if they, or their operands, grew from smaller Vars."""
    name, note = name_of(function), None
    if name not in REPEATABLE:
        return
    results = [own for own in leaves(result) if isinstance(own, jt.Var)]
    operands = [own for own in leaves((args, kwargs)) if isinstance(own, jt.Var)]
    if name.startswith("broadcast"):
        operands = operands[:1]  # the second operand gives only its shape
    if name == "getitem" and not _adds_axes_only(args[1]):
        note = item_note(args[1])
    elif results and (is_proxy(results[0]) or results[0].numel() >= FEW_VALUES):
        grew = name in _GROWING and all(own.numel() < results[0].numel() for own in operands)
        if grew or any(isinstance(note_of(own), Origin) for own in operands):
            args, kwargs = substitute((args, kwargs), held)
            for part, own in enumerate(results):
                _put(own, Origin(function, args, kwargs, part))
    if note:
        _put(results[0], note)


def _put(var: Any, note: Any) -> None:
    if is_proxy(var):
        var.note = note
    else:
        recording().notes[var.id] = note


def in_shape(operand: Any, shape: Sequence[int]) -> Any:
    """Reshape a constant or a summary, and keep its origin."""
    result = reshaped(operand, shape)
    note_call(jt.reshape, (operand,), {}, result)
    return result
