"""The pass that chooses each map's memory format on a GPU: planar or channels last."""

from __future__ import annotations

import math

from . import ops
from .graph import Graph
from .node import Node
from .spec import CHANNEL_STEP, CHANNELS_LAST, PLANAR

#: The operations that read and write both formats at no extra cost.
_CONVERTING = ops.Input | ops.Pointwise | ops.Concat | ops.Gather | ops.Replay
#: A resampling takes all axes in one kernel if each value needs at most this many products.
MOST_TAPS = 64


def is_depthwise(node: Node, source: Node) -> bool:
    """Return whether `node` is a convolution with one filter for each channel of `source`."""
    is_convolution = isinstance(node.op, ops.AnyConvolution)
    groups = getattr(node.op, "groups", 0)
    return is_convolution and groups == node.spec.shape[1] == source.spec.shape[1]


def _format_needed(node: Node, source: Node) -> str | None:
    """Return the only format that a node's kernels take, or None if they take both."""
    if ops.by_library(node.op):
        return CHANNELS_LAST
    if is_depthwise(node, source):
        is_wide_volume = node.spec.shape[1] >= CHANNEL_STEP and len(node.spec.size) > 2
        return CHANNELS_LAST if is_wide_volume else None
    is_planar = ops.AnyConvolution | ops.PixelProduct | ops.Product
    return PLANAR if isinstance(node.op, is_planar) else None


def spread_formats(graph: Graph) -> Graph:
    """Give each map a memory format, and insert a `Reorder` where a reader needs the other.

    A kernel that converts for free writes what its readers need. Others keep their input's format.
    """
    nodes = list(graph.nodes)
    needs = [node.inputs and _format_needed(node, nodes[node.inputs[0]]) for node in nodes]
    wanted: dict[int, str] = {}
    for index, node in reversed(list(enumerate(graph.nodes))):
        passes_on = not isinstance(node.op, _CONVERTING) and wanted.get(index)
        if own := needs[index] or passes_on:
            wanted |= dict.fromkeys(node.inputs, own)  # the first reader decides
    reorders: dict[int, int] = {}

    def in_format(source: int, own: str) -> int:
        if nodes[source].spec.memory_format == own:
            return source
        if source not in reorders:
            reorders[source] = len(nodes)
            spec = nodes[source].spec._replace(memory_format=own)
            nodes.append(Node(ops.Reorder(), spec, (source,)))
        return reorders[source]

    for index, node in enumerate(graph.nodes):
        specs = [nodes[source].spec for source in node.inputs]
        if isinstance(node.op, _CONVERTING):
            is_last = any(spec.memory_format == CHANNELS_LAST for spec in specs)
            follows = is_last and node.spec.shape[1] >= CHANNEL_STEP
            own = wanted.get(index, CHANNELS_LAST if follows else PLANAR)
        elif specs and (needs[index] or not isinstance(node.op, ops.Reducer | ops.Unpool)):
            own = needs[index] or specs[0].memory_format
            node = node._replace(inputs=tuple(in_format(source, own) for source in node.inputs))
        else:
            own = specs[0].memory_format if specs else PLANAR
        if isinstance(node.op, ops.Resample) and _has_few_taps(node.op):
            node = node.with_op(at_once=True)
        if node.spec.is_map and not isinstance(node.op, ops.Reducer):
            node = node._replace(spec=node.spec._replace(memory_format=own))
        nodes[index] = node
    return graph.rebuilt(nodes)


def _has_few_taps(op: ops.Resample) -> bool:
    both = [(own, own.transposed) for own in op.bands if own]
    return all(math.prod(pair[k].weights.shape[1] for pair in both) <= MOST_TAPS for k in (0, 1))
