"""Turns a trace into the list of nodes that sweeps run."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jittor as jt
import numpy as np

from ...ops.function import trainable
from ..exec.lowering.base import Node
from ..exec.lowering.replay import Replay
from ..exec.reducers.outputs import Reducer
from ..exec.reducers.statistics import Attention, Extreme
from ..plan.grid import Layer, cut
from ..plan.report import Plan, Sizes
from ..trace.outputs import Outputs
from ..trace.proxy import Value
from .passes import phase_of, simplify


class Link(NamedTuple):
    """A node in its place. `learns` says whether a gradient of its map leads to anything wanted."""

    node: Node
    layer: Layer
    value: Value
    #: The dtype in which its map is stored.
    dtype: str
    learns: bool


@dataclass(frozen=True)
class Graph:
    """The first links are the sources, from the image on. Summaries are computed between phases."""

    links: tuple[Link, ...]
    #: Whether each summary learns.
    summaries: dict[Value, bool]
    outputs: Outputs
    effects: Sequence[Value]
    #: Of arithmetic, weights and results. Maps are stored as the image is.
    dtype: str

    @property
    def trains(self) -> bool:
        """Whether a backward pass may follow."""
        learns = any(link.learns for link in self.links if isinstance(link.node, Reducer))
        return learns and not jt.flags.no_grad

    def plan(self, tile: tuple[int, int], kept_in_memory: int) -> Plan:
        constants = [c for link in self.links for c in link.node.constants if c is not None]
        sizes = Sizes(
            batch=self.links[0].value.shape[0],
            itemsize=_itemsize(self.links[0].dtype),
            wide_itemsize=_itemsize(self.dtype),
            parameters=sum(math.prod(constant.shape) for constant in constants),
            output_shapes=self.outputs.shapes,
            output_values=self.outputs.assembled_values,
        )
        layers = tuple(link.layer for link in self.links)
        return Plan(layers, cut(layers, tile), sizes, tile, kept_in_memory)


def _itemsize(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def build_graph(
    sources: dict[Value, bool], outputs: Outputs, effects: Sequence[Value], stored: str
) -> Graph:
    """Consumes the traced values. All maps between nodes are NCHW.

    `sources` says for the image, and then for any other, whether its gradient is wanted. The maps
    that our kernels read are of the dtype `stored`.
    """
    image = next(iter(sources))
    values = simplify([image, *outputs.values, *effects])
    values.sort(key=lambda value: value not in sources)
    narrow = {image} | {
        x for value in values if _has_one_dtype(value) for x in (value, *value.inputs)
    }
    phases: dict[Value, int] = {}
    learns: dict[Value, bool] = {}
    places: dict[Value, int] = {}
    links: list[Link] = []
    for value in values:
        phases[value], maker = phase_of(value, phases), value.maker
        wanted = sources.get(value) or any(learns[need] for need in value.needs)
        wanted = wanted or any(map(trainable, maker.constants if maker else ()))
        learns[value] = wanted and not value.stopped and "float" in value.dtype
        if value.is_summary and not isinstance(maker, Reducer):
            continue
        node = maker if isinstance(maker, Node) else Node()
        dtype = stored if value in narrow else image.dtype
        inputs = tuple(places[source] for source in value.inputs)
        if isinstance(node, Extreme):
            node = dataclasses.replace(node, gate=links[inputs[0]].node.bounds)
        if isinstance(node, Reducer):
            layer = Layer(0, value.inputs[0].size, inputs, phase=phases[value] - 1)
        else:
            channels = value.shape[1] * _itemsize(dtype) // _itemsize(stored)
            kept, temporary = node.footprint(channels)
            temporary *= _itemsize(image.dtype) // _itemsize(stored)
            layer = Layer(channels, value.size, inputs, node.rules, kept, temporary, phases[value])
        places[value] = len(links)
        links.append(Link(node, layer, value, dtype, learns[value]))
    summaries = {value: learns[value] for value in values if value.is_summary}
    return Graph(tuple(links), summaries, outputs, effects, image.dtype)


def _has_one_dtype(value: Value) -> bool:
    """Whether its node needs all its maps in one dtype. Others keep losses and labels unrounded."""
    node: Any = value.maker
    return isinstance(node, Attention) or (
        isinstance(node, Node) and not isinstance(node, Replay | Reducer)
    )
