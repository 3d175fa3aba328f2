"""Turns traced values into the list of nodes that a sweep runs, merging what one kernel can do."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jittor as jt
import numpy as np

from ..kernels.operands import UNBOUNDED
from ..ops.function import cast, derived, trainable
from .nodes import POINT, Convolution, Node
from .plan import Layer, Plan, make_plan
from .pointwise import Instruction, Pointwise, Step
from .record import record_step
from .symbol import Symbol, Value


class Link(NamedTuple):
    """A node in its place. `learns` says whether a gradient of its map leads to anything wanted."""

    node: Node
    layer: Layer
    batch: int
    learns: bool


@dataclass(frozen=True)
class Graph:
    """`links[0]` is the image and `links[-1]` the output, which `restore` gives its traced form."""

    links: tuple[Link, ...]
    dtype: str
    restore: Callable[[jt.Var], jt.Var]

    def plan(self, tile: tuple[int, int]) -> Plan:
        constants = [c for link in self.links for c in link.node.constants if c is not None]
        return make_plan(
            [link.layer for link in self.links],
            tile,
            batch=self.links[0].batch,
            itemsize=np.dtype(self.dtype).itemsize,
            parameters=sum(constant.numel() for constant in constants),
        )


def build_graph(image: Value, output: Value, image_learns: bool) -> Graph:
    """Consumes the traced values. All maps between nodes are NCHW, in the image's dtype."""
    output, restore = _as_nchw(output, image)
    _group_steps(output)
    values = _merge_convolutions(_ancestry(output, lambda value: True))
    places = {value: index for index, value in enumerate(values)}
    links = [Link(Node(), Layer(image.shape[1], image.size), image.shape[0], image_learns)]
    for value in values[1:]:
        node, channels = value.maker, value.shape[1]
        assert isinstance(node, Node)
        if isinstance(node, Convolution):
            weight, bias = (c if c is None else cast(c, image.dtype) for c in node.constants)
            node = dataclasses.replace(node, weight=weight, bias=bias)
        inputs = tuple(places[source] for source in value.inputs)
        learns = any(map(trainable, node.constants)) or any(links[i].learns for i in inputs)
        layer = Layer(channels, value.size, inputs, node.rules, *node.footprint(channels))
        links.append(Link(node, layer, value.shape[0], learns and not value.stopped))
    return Graph(tuple(links), image.dtype, restore)


def _as_nchw(output: Value, image: Value) -> tuple[Value, Callable[[jt.Var], jt.Var]]:
    dtype = output.dtype
    if output is image:  # the image is never a tile's own, so give the output a node
        return Value(Convolution(POINT), (image,), image.shape, dtype), lambda y: y
    if output.is_nchw:
        return output, lambda y: cast(y, dtype)
    order = [axis for axis in range(len(output.shape)) if axis not in output.axes] + [*output.axes]
    permuted = [output.shape[axis] for axis in order]
    leading = [permuted[0], math.prod(permuted[1:-2])] if len(order) > 2 else [1, 1]

    def pack(x: jt.Var) -> jt.Var:
        x = x.transpose(order)
        return x.reshape([*leading, x.shape[-2], x.shape[-1]])

    def restore(y: jt.Var) -> jt.Var:
        return cast(y.reshape(permuted).transpose(np.argsort(order).tolist()), dtype)

    return record_step(pack, Symbol(output)).value, restore


def _ancestry(last: Value, enter: Callable[[Value], bool]) -> list[Value]:
    """`last` and all that it needs, each after its inputs. Stops at what `enter` rejects."""
    done: dict[Value, None] = {}
    stack = [last]
    while stack:
        value = stack[-1]
        waiting = (
            [v for v in value.inputs if v not in done] if value is last or enter(value) else []
        )
        if waiting:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def _group_steps(output: Value) -> None:
    """Give each step whose map a node reads a `Pointwise` node, of all the steps behind it."""
    values = _ancestry(output, lambda value: True)
    stored = {output} | {v for v in values if not isinstance(v.maker, Step)}
    stored |= {source for v in values if isinstance(v.maker, Node) for source in v.inputs}
    for value in values:
        if value in stored and isinstance(value.maker, Step):
            behind = _ancestry(value, lambda v: v not in stored)
            inputs = [v for v in behind[:-1] if v in stored]
            steps = [v for v in behind[:-1] if v not in stored] + [value]
            value.maker, value.inputs = _program(inputs, steps), tuple(inputs)


def _program(inputs: Sequence[Value], steps: Sequence[Value]) -> Pointwise:
    places = {value: index for index, value in enumerate((*inputs, *steps))}
    program = []
    for value in steps:
        assert isinstance(value.maker, Step)
        operands = tuple(places[source] for source in value.inputs)
        channels = math.prod(value.shape) // math.prod(value.size) // inputs[0].shape[0]
        program.append(Instruction(value.maker, operands, value.stopped, channels))
    return Pointwise(tuple(program))


def _merge_convolutions(values: list[Value]) -> list[Value]:
    """Fold norms, scales, sums and clamps into the convolution before, if only they read it."""
    readers = Counter(source for value in values for source in value.inputs)
    absorbed = set()
    for value in values:
        for side, source in enumerate(value.inputs):
            if readers[source] > 1 or (source.stopped and not value.stopped):
                continue
            if merged := _merge(source, value, side):
                others = value.inputs[:side] + value.inputs[side + 1 :]
                value.maker, value.inputs = merged, source.inputs + others
                absorbed.add(source)
                break
    return [value for value in values if value not in absorbed]


def _merge(source: Value, value: Value, side: int) -> Convolution | None:
    first, then = source.maker, value.maker
    if not (isinstance(first, Convolution) and isinstance(then, Convolution)):
        return None
    channels = value.shape[1]
    per_channel = then.groups == channels == source.shape[1] and then.window == POINT
    if then.weight is not None and not (per_channel and value.size == source.size and side == 0):
        return None
    first_adds, then_adds = len(source.inputs) > 1, len(value.inputs) > 1
    if first.bounds != UNBOUNDED:
        low, high = max(first.bounds[0], then.bounds[0]), min(first.bounds[1], then.bounds[1])
        only_clamps = then.weight is None and not then_adds and low < high
        return dataclasses.replace(first, bounds=(low, high)) if only_clamps else None
    if first_adds and (then_adds or then.weight is not None):
        return None
    if then.weight is None:
        return dataclasses.replace(first, bounds=then.bounds)
    if first.weight is None:
        return then
    weight = derived(first.weight * then.weight, first.weight, then.weight)
    bias: Any = then.bias
    if first.bias is not None:
        scaled = first.bias * then.weight.reshape([channels])
        bias = derived(scaled if bias is None else scaled + bias, first.bias, then.weight, bias)
    return dataclasses.replace(first, weight=weight, bias=bias, bounds=then.bounds)
