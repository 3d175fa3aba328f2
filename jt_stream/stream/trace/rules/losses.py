"""Streaming rules for the functions that read class numbers: cross-entropy and one-hot codes."""

from __future__ import annotations

import re
from typing import Any

import jittor as jt
from jittor import nn

from ....expressions.tree import nodes_of
from ...ir import ops
from ...ir.graph import ancestry
from ..dispatch import rule
from ..pointwise import as_map
from ..proxy import Proxy, is_map
from ..recording import ClassUse, Value, recording, refuse

#: Replayed calls that hand a target's values on as they are.
KEEP_VALUES = re.compile(r"(pick|reshape|cast|u?int(8|16|32|64)|float(32|64))\(")


def note_classes(labels: Proxy, count: int, ignore_index: int | None, divides: bool) -> None:
    """Note how a call uses the target's class numbers, so that they can be checked."""

    def is_target(value: Value) -> bool:
        return isinstance(value.op, ops.Input) and value.op.name == "target"

    def keeps_values(op: ops.Op | None) -> bool:
        if isinstance(op, ops.Pointwise):
            names = {node.op for node in nodes_of([op.expression])}
            return op.bounds == ops.UNBOUNDED and names <= {"map", "trunc"}
        if isinstance(op, ops.Opaque):
            return bool(KEEP_VALUES.match(op.text))
        return op is None or isinstance(op, ops.Gather)

    first, *between = ancestry([labels.value], lambda value: value.inputs)
    if any(map(is_target, ancestry([labels.value], lambda value: value.operands))):
        is_direct = is_target(first) and all(keeps_values(value.op) for value in between)
        recording().class_uses.append(ClassUse(count, ignore_index, divides, is_direct))


@rule(nn.one_hot)
def _one_hot(_: Any, x: Any, num_classes: int = -1) -> Any:
    if num_classes < 1:
        refuse("counts the classes in a mask that is never whole. Pass num_classes.")
    note_classes(x, num_classes, None, divides=False)
    return (x.unsqueeze(-1) == jt.arange(num_classes)).cast(x.dtype)


@rule(nn.cross_entropy_loss)
def _cross_entropy(
    _: Any,
    output: Any,
    target: Any,
    weight: jt.Var | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Any:
    """Record cross-entropy per pixel. A label that names no class is left out, as in Jittor."""
    ndims = 2, 4, 2 + recording().spatial_ndim
    if not is_map(output) or output.ndim not in ndims or 1 in output.layout.dims:
        refuse(
            "takes cross-entropy of a map of shape (N, classes, H, W) or (pixels, classes), and "
            f"gets {output.layout if is_map(output) else tuple(output.shape)}."
        )
    batch, classes, *size = output.shape
    pixels = [n for n in (batch, *size) if n > 1]
    if [n for n in target.shape if n > 1] != pixels and (
        min(target.ndim, output.ndim) > 2 or target.numel() * classes != output.numel()
    ):
        refuse(
            f"takes one class number per pixel, as a target of shape {(batch, *size)}, and "
            f"gets {tuple(target.shape)}. Save a mask in grey or with a palette, at the size "
            "of the output."
        )
    if weight is not None and tuple(weight.shape) != (classes,):
        refuse(f"has {classes} classes, and weights of shape {tuple(weight.shape)}.")
    labels, by_class = target.reshape([batch, 1, *size]), [1, -1, *[1] * len(size)]
    if is_map(labels):
        note_classes(labels, classes, ignore_index, divides=reduction == "mean")
    else:
        labels = as_map(labels, output.layout)
    numbers = [-(2**30) if number == ignore_index else number for number in range(classes)]
    chosen = (labels == jt.array(numbers).reshape(by_class)).cast(output.dtype)
    if weight is not None:
        chosen = chosen * weight.cast(output.dtype).reshape(by_class)
    shifted = output - output.max(1, keepdims=True).stop_grad()
    surprise = shifted.exp().sum(1, keepdims=True).log() - shifted
    loss = (surprise * chosen).sum(1, keepdims=True)
    if reduction not in ("sum", "mean"):
        return loss.reshape(target.shape)
    if reduction == "sum":
        return loss.sum()
    return loss.sum() / chosen.sum(1, keepdims=True).sum()
