"""Passes from graph to graph, after which each map is the work of one kernel or one replay."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable

from . import ops
from .graph import Graph, ancestry
from .node import Node
from .ops import UNBOUNDED
from .sheets import split_into_sheets


def optimise(graph: Graph, stored: str) -> Graph:
    """All passes, in order. The maps that kernels read are stored in the dtype `stored`."""
    return set_storage(fuse(group_pointwise(split_into_sheets(graph))), stored)


def group_pointwise(graph: Graph) -> Graph:
    """Make each pointwise operation that a kernel reads a group, with all those behind it."""
    old = graph.nodes
    loose = {index for index, node in enumerate(old) if isinstance(node.op, ops.PointwiseOp)}
    read = {i for index, node in enumerate(old) if index not in loose for i in node.inputs}
    inner = loose - read

    def group(last: int) -> Node:
        behind = ancestry(old[last].inputs, lambda i: old[i].inputs if i in inner else ())
        inputs = [index for index in behind if index not in inner]
        members = [index for index in behind if index in inner] + [last]
        places = {index: place for place, index in enumerate((*inputs, *members))}
        program = []
        for op, spec, operands, constants, stopped, _ in (old[index] for index in members):
            assert isinstance(op, ops.PointwiseOp)
            own, width = tuple(places[index] for index in operands), spec.planes
            program.append(ops.Instruction(op, own, len(constants), stopped, width))
        return old[last]._replace(
            op=ops.PointwiseGroup(tuple(program)),
            inputs=tuple(inputs),
            constants=tuple(c for index in members for c in old[index].constants),
        )

    grouped = loose & read
    return graph.rebuilt([group(i) if i in grouped else node for i, node in enumerate(old)])


def fuse(graph: Graph) -> Graph:
    """Fold scales, sums and clamps into the node before them, if nothing else reads that."""
    readers = Counter(index for node in graph.nodes for index in node.inputs)
    nodes = list(graph.nodes)  # folded weights are appended
    for index, node in enumerate(graph.nodes):
        for side, source in enumerate(node.inputs):
            if readers[source] > 1 or nodes[source].stopped > node.stopped:
                continue
            if graph.phases[source] < graph.phases[index]:  # its inputs would wait in its place
                continue
            if fused := _fused(nodes, nodes[source], node, side):
                inputs = nodes[source].inputs + node.inputs[:side] + node.inputs[side + 1 :]
                nodes[index] = fused._replace(spec=node.spec, inputs=inputs, stopped=node.stopped)
                break
    return graph.rebuilt(nodes)


def _fused(nodes: list[Node], first: Node, then: Node, side: int) -> Node | None:
    """A node with the operation and constants that do the work of both, if there is one."""
    before, after = first.op, then.op
    if not isinstance(before, ops.Convolution | ops.Scale | ops.Add | ops.Clamp):
        return None
    if not isinstance(after, ops.Convolution | ops.Add | ops.Clamp):
        return None
    if before.bounds != UNBOUNDED:
        low, high = max(before.bounds[0], after.bounds[0]), min(before.bounds[1], after.bounds[1])
        if isinstance(after, ops.Clamp) and low < high:
            return first._replace(op=dataclasses.replace(before, bounds=(low, high)))
        return None
    if len(first.inputs) > 1 and not isinstance(after, ops.Clamp):
        return None
    if isinstance(before, ops.Convolution) and isinstance(after, ops.Add):
        if not before.window.covers_own_position:  # which is where the second input is read
            return None
    elif isinstance(after, ops.Convolution):
        point = after.window == ops.Window.point(len(after.window.kernel))
        per_channel = point and after.groups == then.spec.shape[1] == first.spec.shape[1]
        if side or not per_channel or then.spec.shape != first.spec.shape:
            return None
    if isinstance(before, ops.Clamp):
        return then
    op = dataclasses.replace(before, bounds=after.bounds)
    if not isinstance(after, ops.Convolution):
        return first._replace(op=op)
    if not isinstance(before, ops.Convolution):
        return None

    def fold(kind: ops.Op, *operands: int | None) -> int:
        specs = [nodes[index].spec for index in operands if index is not None]
        dtype = max(spec.dtype for spec in specs)  # float64 beside float32
        nodes.append(Node(kind, specs[0]._replace(dtype=dtype), constants=operands))
        return len(nodes) - 1

    (weight, bias), (scale, shift) = first.constants, then.constants
    bias = shift if bias is None else fold(ops.FoldBias(), bias, scale, shift)
    weight = weight if after.shifts_only else fold(ops.FoldWeight(), weight, scale)
    shifts_only = before.shifts_only and after.shifts_only
    op = dataclasses.replace(before, bounds=after.bounds, shifts_only=shifts_only)
    return first._replace(op=op, constants=(weight, bias))


def _minds_ties(op: ops.Op) -> bool:
    if isinstance(op, ops.Bins):
        return op.kind in ("max", "first")
    return isinstance(op, ops.Max | ops.Winners) and not isinstance(op, ops.SoftmaxShift)


def choose_methods(graph: Graph, method_for: Callable[..., str]) -> Graph:
    """Give each convolution its `method_for(window, groups, channels read, output shape, dtype)`.

    Those that feed a maximum over the image, or a pool's indices, stay direct. Winograd's algorithm
    rounds equal windows differently, as a library may in tiles of different shapes, and that breaks
    their ties. Ties that share one gradient are left to the libraries. Convolutions that feed a
    norm over the image keep a direct forward pass in place of Winograd's: the norm magnifies
    rounding, which then flips ReLUs.
    """
    nodes = list(graph.nodes)

    def feeding(wanted: Callable[[ops.Op], bool]) -> set[int]:
        found = [index for index, node in enumerate(nodes) if wanted(node.op)]
        return set(ancestry(found, lambda index: nodes[index].inputs))

    normalised, tied = feeding(lambda op: isinstance(op, ops.Moments)), feeding(_minds_ties)
    direct = feeding(lambda op: _minds_ties(op) and not isinstance(op, ops.SharedMax))
    for index, (op, spec, inputs, *_) in enumerate(graph.nodes):
        if index in direct or not isinstance(op, ops.Convolution | ops.TransposedConvolution):
            continue
        source, is_transposed = nodes[inputs[0]].spec, isinstance(op, ops.TransposedConvolution)
        read, written = (spec, source) if is_transposed else (source, spec)
        batch, outs, *depth, height, width = written.shape
        flat = ops.Window(*(own[-2:] for own in op.window))  # a volume's are applied by slices
        shape = batch * math.prod(depth), outs, height, width
        method = method_for(flat, op.groups, read.shape[1], shape, spec.dtype)
        if method == "winograd" and (is_transposed or index in tied):
            continue
        op = dataclasses.replace(op, method=method)
        if isinstance(op, ops.Convolution) and method == "winograd" and index in normalised:
            op = dataclasses.replace(op, direct_forward=True)
        nodes[index] = nodes[index]._replace(op=op)
    return dataclasses.replace(graph, nodes=tuple(nodes))


def set_storage(graph: Graph, stored: str) -> Graph:
    """Give each map the dtype in which tiles hold it.

    Most kernels need all their maps in one dtype, which is narrow if one of them comes from an
    image. Other maps stay wide, so that losses and labels are not rounded.
    """
    seen: set[int] = set()
    joined: dict[int, set[int]] = defaultdict(set)
    for index, node in enumerate(graph.nodes):
        is_image = isinstance(node.op, ops.Input) and node.op.is_image
        if is_image or seen.intersection(node.inputs):
            seen.add(index)
        any_dtypes = isinstance(node.op, ops.PointwiseGroup | ops.Resample | ops.Reducer)
        for source in node.inputs if isinstance(node.op, ops.SoftmaxPool) or not any_dtypes else ():
            joined[index].add(source)
            joined[source].add(index)
    narrow = fresh = {0} | seen.intersection(joined)
    while fresh := {other for index in fresh for other in joined[index]} - narrow:
        narrow = narrow | fresh

    def held(index: int, node: Node) -> Node:
        if not node.spec.is_map or isinstance(node.op, ops.Reducer):
            return node
        spec = node.spec._replace(dtype=stored if index in narrow else graph.dtype)
        return node._replace(spec=spec, stopped=node.stopped or "float" not in node.spec.dtype)

    return dataclasses.replace(graph, nodes=tuple(held(*pair) for pair in enumerate(graph.nodes)))
