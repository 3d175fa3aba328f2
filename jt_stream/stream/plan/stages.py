"""Stages: the nodes of a graph that are computed tile by tile, as the planner sees them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..ir import ops
from ..ir.graph import Graph
from ..ir.spec import ITEMSIZES, PLANAR, stored_channels
from .axis_maps import WindowMap, axis_maps


class Stage(NamedTuple):
    """A map of shape (batch, channels, *size), or a reducer, which has its input's size.

    A stage without inputs is a *source*, such as the image. A reducer needs all its positions.
    """

    size: tuple[int, ...]
    inputs: tuple[int, ...] = ()
    axis_maps: tuple[WindowMap, ...] = ()
    op: ops.Op = ops.Op()
    batch: int = 1
    channels: int = 0
    dtype: str = "float32"
    #: The shape of each constant, if it is present.
    constants: tuple[tuple[int, ...] | None, ...] = ()
    requires_grad: bool = False
    phase: int = 0
    #: The stage's index in the graph.
    node: int = 0
    #: For a `Reload`, which is a source: the stage whose stored map it reads.
    origin: int | None = None
    memory_format: str = PLANAR
    #: Whether cuDNN convolves the map, and so also writes a part of its gradient.
    feeds_library: bool = False

    @property
    def planes(self) -> int:
        return self.batch * self.channels

    @property
    def stored_planes(self) -> int:
        """The number of values that a buffer holds for each position, with channel padding."""
        return self.batch * stored_channels(self.channels, self.memory_format)

    @property
    def pixel_bytes(self) -> int:
        return self.stored_planes * ITEMSIZES[self.dtype]

    @property
    def gates_itself(self) -> bool:
        """Whether the stage's own backward step applies the gradient of its clamp.

        Usually each reader does so as it passes a gradient back, but cuDNN cannot.
        """
        return self.feeds_library and ops.bounds_of(self.op) != ops.UNBOUNDED


def stages_of(graph: Graph) -> tuple[Stage, ...]:
    """Return the stages in the graph's order, so that stage 0 is the image."""
    stages: list[Stage] = []
    places: dict[int, int] = {}
    convolved = {node.inputs[0] for node in graph.nodes if ops.by_library(node.op)}
    for index, node in enumerate(graph.nodes):
        if not (node.inputs or node.spec.is_map):
            continue
        inputs, reduces = tuple(places[i] for i in node.inputs), isinstance(node.op, ops.Reducer)
        spec = graph.nodes[node.inputs[0]].spec if reduces else node.spec
        if isinstance(node.op, ops.Convolution):
            assert len(inputs) < 2 or node.op.window.covers_own_position
        origin, inputs = (inputs[0], ()) if isinstance(node.op, ops.Reload) else (None, inputs)
        constants = node.constants if inputs else ()  # a source's constant is read in tiles
        places[index] = len(stages)
        stages.append(
            Stage(
                spec.size,
                inputs,
                axis_maps(node.op, len(spec.size)),
                node.op,
                spec.shape[0],
                0 if reduces else spec.shape[1],
                spec.dtype,
                tuple(None if i is None else graph.nodes[i].spec.shape for i in constants),
                graph.requires_grad[index],
                graph.computed_in(index),
                index,
                origin,
                spec.memory_format,
                index in convolved,
            )
        )
    return tuple(stages)


def made_by(stages: Sequence[Stage], index: int) -> int:
    """Return the stage that computes a map: the origin of a reload, or else the stage itself."""
    origin = stages[index].origin
    return index if origin is None else origin
