"""Prints a graph: one line for each map and summary, with constants named where they are used."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ...expressions.tree import Expr, as_text
from . import ops
from .node import Node
from .spec import AXIS_NAMES


def format_graph(nodes: Sequence[Node], phases: Sequence[int], outputs: Sequence[int]) -> str:
    names: list[str] = []
    lines: list[tuple[int, str]] = []
    for node, phase in zip(nodes, phases, strict=True):
        constants = [None if index is None else names[index] for index in node.constants]
        if isinstance(node.op, ops.Constant):
            names.append(node.op.name or f"const{list(node.spec.shape)}")
        elif isinstance(node.op, ops.FoldWeight | ops.FoldBias):
            first, scale, shift = (*constants, None)[:3]
            first = f"({first})" if " + " in str(first) and scale else first
            names.append(f"{first}" + f" * {scale}" * bool(scale) + f" + {shift}" * bool(shift))
        else:
            call = _call(node, [names[index] for index in node.inputs], constants)
            names.append(f"%{len(lines)}")
            stop = " stop_grad" if node.stopped and node.operands else ""
            sweep = phase - isinstance(node.op, ops.Reducer)
            lines.append((sweep, f"  {names[-1]}: {node.spec} = {call}{stop}"))
    text = []
    for sweep in sorted({sweep for sweep, _ in lines}):
        text.append("at the end:" if sweep == max(phases) else f"phase {sweep + 1}:")
        text += [line for own, line in lines if own == sweep]
    return "\n".join([*text, "return " + ", ".join(names[index] for index in outputs)])


def _call(node: Node, inputs: Sequence[str], constants: Sequence[str | None]) -> str:
    op = node.op
    if isinstance(op, ops.Input):
        return f"as_map({constants[0]})" if constants else op.name
    if isinstance(op, ops.SummaryOp | ops.Opaque):
        return _filled(op.text, inputs, constants)
    if isinstance(op, ops.Replay):
        return _replay(op, inputs, constants)
    named = [f"{role}={name}" for role, name in zip(op.roles, constants, strict=False) if name]
    if isinstance(op, ops.Pointwise | ops.Sum):
        operands = {"map": inputs, "constant": constants}
        inputs = [as_text(op.expression, lambda leaf: str(operands[leaf.op][leaf.value]))]
    name = re.sub("(?<=.)([A-Z])", r"_\1", type(op).__name__).lower()
    return f"{name}({', '.join([*inputs, *named, *_attributes(op)])})"


def _filled(text: str, maps: Sequence[str], constants: Sequence[str | None]) -> str:
    """Replace the placeholders `<map 0>`, `<constant 0>` and so on with the operands' names."""
    operands = {"map": maps, "constant": constants}
    return re.sub(r"<(map|constant) (\d+)>", lambda m: str(operands[m[1]][int(m[2])]), text)


def _replay(op: ops.Replay, inputs: Sequence[str], constants: Sequence[str | None]) -> str:
    names, calls, taken = list(inputs), [], 0
    for number, instruction in enumerate(op.program):
        own = constants[taken : taken + instruction.constants]
        call = _filled(instruction.op.text, [names[i] for i in instruction.operands], own)
        names.append(f"t{number}")
        calls.append(call if number == len(op.program) - 1 else f"{names[-1]} = {call}")
        taken += instruction.constants
    reach = f", reach={_value(op.reach)}" if any(op.reach) else ""
    return f"replay({'; '.join(calls)}{reach})"


def _attributes(op: ops.Op) -> Iterator[str]:
    """Yield `name=value` for each attribute of an operation that differs from its default."""
    for field in dataclasses.fields(op):
        value = getattr(op, field.name)
        if field.name == "bands":
            names = AXIS_NAMES[-len(value) :]
            yield from (f"{names[axis]}={bands}" for axis, bands in enumerate(value) if bands)
        elif field.name == "across" and value is not None:
            yield f"across={'dh'[value]}"
        elif field.name == "pool" or isinstance(value, Expr):
            continue
        elif isinstance(value, ops.WindowSpec):
            point = ops.WindowSpec.point(len(value.kernel))
            for name, own, usual in zip(value._fields, value, point, strict=True):
                if own != usual or name == "kernel":
                    yield f"{name}={_value(own)}"
        elif field.name == "bounds" and value != field.default:
            yield "clamp=[{:g}, {:g}]".format(*value)
        elif field.name == "axes" and value:
            yield f"axes={list(value)}"
        elif value not in (field.default, ()) and field.name != "lead":
            yield f"{field.name}={_value(value)}"


def _value(value: Any) -> str:
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
