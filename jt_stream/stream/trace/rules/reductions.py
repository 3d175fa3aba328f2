"""Streaming rules for sums, means and extremes over the image, pooling heads and dense losses."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import jittor as jt
from jittor import nn

from ....intercept.interceptor import primitives
from ....ops.pooling import shared_max, softmax_pool
from ...ir import ops
from ...ir.graph import ancestry
from ..proxy import Proxy, is_map
from ..record import (
    record_pointwise,
    record_reducer,
    require_nchw,
    rule,
)
from ..recording import GLOBAL_MEND, ClassUse, Value, recording, refuse
from .layout import Packing

OPERATIONS = {
    "add": ("sum", "reduce_add"),
    "mean": ("mean",),
    "maximum": ("max", "reduce_maximum"),
    "minimum": ("min", "reduce_minimum"),
}
#: Replayed calls that hand a target's values on as they are.
KEEP_VALUES = re.compile(
    r"(as_target|getitem|reshape|transposed?|clone|copy|cast|u?int(8|16|32|64)|float(32|64))\("
)


def _dimensions(dim: Any = (), keepdims: Any = False, **named: Any) -> tuple[list[int], bool]:
    """Jittor takes each of the two under two names."""
    dim, keepdims = named.pop("dims", dim), named.pop("keepdim", keepdims)
    if named:
        raise TypeError(f"unexpected argument {min(named)!r}")
    return list(dim) if hasattr(dim, "__len__") else [dim], bool(keepdims)


def _reduce(operation: str, x: Proxy, dims: Sequence[int], keepdims: bool) -> Proxy | None:
    """The summary, if this reduces over the rows and columns both."""
    value, rank = x.value, x.ndim
    if any(not -rank <= dim < rank for dim in dims):
        refuse(f"reduces axes {tuple(dims)} of a map that has {rank}.")
    reduced = {dim % rank for dim in dims} or set(range(rank))
    spatial, merged = value.spec.layout.spatial, value.op is None
    if not reduced.issuperset(spatial):
        return None
    others = [axis for axis in range(rank) if axis not in spatial]
    kept = [1 if axis in reduced else n for axis, n in enumerate(value.shape)]
    shape = kept if keepdims else [kept[axis] for axis in others if axis not in reduced]
    dtype, count = value.dtype, math.prod(value.shape[axis] for axis in reduced)
    if "float" not in dtype and operation == "mean":
        dtype = "float32"
    elif "float" not in dtype and operation == "add":  # Jittor's int32 would overflow on a slide
        dtype = "int64" if dtype == "int64" or count * 255 >= 2**31 else "int32"
    elif dtype == "bool":
        dtype = "int32"
    kind = {"add": ops.Sum, "mean": ops.Mean, "maximum": ops.Max, "minimum": ops.Min}[operation]
    lead = tuple(value.shape[axis] for axis in others)
    op = kind(lead, tuple(i for i, axis in enumerate(others) if axis in reduced))
    source = value.inputs[0] if merged else value
    planes = Packing.of(source).pack(Proxy(source), "float32")
    if merged and value.stopped:
        planes = planes.clone().stop_grad()
    return record_reducer(op, [planes], shape or (1,), dtype)


def _reduction_rule(operation: str, *names: str) -> None:
    @rule(*primitives(*names))
    def _named(function: Any, x: Proxy, *args: Any, **kwargs: Any) -> Any:
        result = _reduce(operation, x, *_dimensions(*args, **kwargs))
        return record_pointwise(function, x, *args, **kwargs) if result is None else result


for _operation, _names in OPERATIONS.items():
    _reduction_rule(_operation, *_names)


@rule(*primitives("reduce"))
def _any_reduction(function: Any, x: Proxy, op: Any, *args: Any, **kwargs: Any) -> Any:
    operation = {"sum": "add", "max": "maximum", "min": "minimum"}.get(str(op), str(op))
    if operation in OPERATIONS:
        result = _reduce(operation, x, *_dimensions(*args, **kwargs))
        if result is not None:
            return result
    return record_pointwise(function, x, op, *args, **kwargs)


@rule(nn.AdaptiveAvgPool2d.execute, nn.AdaptiveMaxPool2d.execute)
def _adaptive_pool(execute: Any, layer: Any, x: Proxy) -> Any:
    if layer.output_size not in (1, (1, 1), [1, 1]):
        refuse(f"pools to {layer.output_size} cells, where only 1 streams. {GLOBAL_MEND}")
    return execute(layer, x)


@rule(jt.var, jt.std)
def _spread(function: Any, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    result = function(x, *args, **kwargs)
    if recording().masked and not is_map(result):
        refuse(f"calls {function.__name__}, which counts masked pixels too. Write it with mean().")
    return result


@rule(softmax_pool)
def _softmax_pool(_: Any, x: Proxy, scores: Proxy) -> Proxy:
    require_nchw(x.value)
    require_nchw(scores.value)
    return record_reducer(ops.SoftmaxPool(), [x, scores], x.value.shape[:2], x.value.dtype)


def _note_classes(labels: Proxy, count: int, ignore_index: int | None, divides: bool) -> None:
    def is_target(value: Value) -> bool:
        return isinstance(value.op, ops.Input) and value.op.name == "target"

    def keeps_values(op: ops.Op | None) -> bool:
        return op == ops.Clamp() or (
            isinstance(op, ops.PointwiseOp) and bool(KEEP_VALUES.match(op.text))
        )

    first, *between = ancestry([labels.value], lambda value: value.operands)
    if any(map(is_target, (first, *between))):
        is_direct = is_target(first) and all(keeps_values(value.op) for value in between)
        recording().class_uses.append(ClassUse(count, ignore_index, divides, is_direct))


@rule(nn.one_hot)
def _one_hot(_: Any, x: Any, num_classes: int = -1) -> Any:
    if num_classes < 1:
        refuse("counts the classes in a mask that is never whole. Pass num_classes.")
    _note_classes(x, num_classes, None, divides=False)
    return (x.unsqueeze(-1) == jt.arange(num_classes)).cast(x.dtype)


@rule(shared_max)
def _shared_max(_: Any, x: Proxy) -> Proxy:
    require_nchw(x.value)
    planes = x.value.shape[:2]
    return record_reducer(ops.SharedMax(planes, ()), [x], planes, x.value.dtype)


@rule(nn.cross_entropy_loss)
def _cross_entropy(
    _: Any,
    output: Any,
    target: Any,
    weight: jt.Var | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Any:
    """Along the channels of each pixel. A label that names no class is left out, as in Jittor."""
    if not (is_map(output) and is_map(target)):
        refuse("compares a map with a Var held whole. Pass the mask to the Stream as target=.")
    require_nchw(output.value)
    batch, classes, height, width = output.shape
    if tuple(target.shape) not in ((batch, height, width), (batch, 1, height, width)):
        refuse(
            f"takes one class number per pixel, as a target of shape {(batch, height, width)}, and "
            f"gets {tuple(target.shape)}. Save a mask in grey or with a palette, at the size "
            "of the output."
        )
    if weight is not None and tuple(weight.shape) != (classes,):
        refuse(f"has {classes} classes, and weights of shape {tuple(weight.shape)}.")
    _note_classes(target, classes, ignore_index, divides=reduction == "mean")
    labels = target if target.ndim == 4 else target.unsqueeze(1)
    numbers = [-(2**30) if number == ignore_index else number for number in range(classes)]
    chosen = (labels == jt.array(numbers).reshape([1, -1, 1, 1])).cast(output.dtype)
    if weight is not None:
        chosen = chosen * weight.cast(output.dtype).reshape([1, -1, 1, 1])
    shifted = output - output.max(1, keepdims=True).stop_grad()
    surprise = shifted.exp().sum(1, keepdims=True).log() - shifted
    loss = (surprise * chosen).sum(1, keepdims=True)
    if reduction not in ("sum", "mean"):
        return loss.reshape(target.shape)
    if reduction == "sum":
        return loss.sum()
    return loss.sum() / chosen.sum(1, keepdims=True).sum()
