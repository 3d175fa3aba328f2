"""The pass that decides all fusion. The backward pass differentiates the fused nodes."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...expressions import functions
from ...expressions.tree import REDUCTIONS, Expr, nodes_of, of_constant, of_map, substituted
from . import ops
from .graph import Graph, ancestry
from .node import Node
from .ops import UNBOUNDED

#: Limits on one fused kernel, which keep it within a GPU's registers.
MOST_MAPS, MOST_CONSTANTS, MOST_OPERATIONS = 4, 6, 64
#: A cheap map is recomputed in up to this many kernels, instead of being stored.
MOST_COPIES = 3


def fuse(graph: Graph) -> Graph:
    return _merge_expressions(_fold_into_convolutions(_group_replays(graph)))


def _group_replays(graph: Graph) -> Graph:
    """Merge each group of connected opaque functions into a `Replay` of its last result."""
    old = graph.nodes
    loose = {index for index, node in enumerate(old) if isinstance(node.op, ops.Opaque)}
    read = {i for index, node in enumerate(old) if index not in loose for i in node.inputs}
    inner = loose - read

    def group(last: int) -> Node:
        behind = ancestry(old[last].inputs, lambda i: old[i].inputs if i in inner else ())
        inputs = [index for index in behind if index not in inner]
        members = [index for index in behind if index in inner] + [last]
        places = {index: place for place, index in enumerate((*inputs, *members))}
        program = []
        for op, spec, operands, constants, stopped, _ in (old[index] for index in members):
            assert isinstance(op, ops.Opaque)
            own, width = tuple(places[index] for index in operands), spec.planes
            program.append(ops.Instruction(op, own, len(constants), stopped, width))
        return old[last]._replace(
            op=ops.Replay(tuple(program)),
            inputs=tuple(inputs),
            constants=tuple(c for index in members for c in old[index].constants),
        )

    grouped = loose & read
    return graph.rebuilt([group(i) if i in grouped else node for i, node in enumerate(old)])


def _fold_into_convolutions(graph: Graph) -> Graph:
    """Fold scales, sums and clamps into the convolution before them, if it has no other reader."""
    nodes = list(graph.nodes)  # folded weights are appended
    for index, node in enumerate(graph.nodes):
        for side, source in enumerate(node.inputs if isinstance(node.op, ops.Pointwise) else ()):
            first, is_shared = nodes[source], len(graph.readers[source]) > 1
            if is_shared or first.stopped > node.stopped or first.spec != node.spec:
                continue
            if graph.phases[source] < graph.phases[index]:  # its inputs would have to be stored
                continue
            is_fixed = not any(graph.phases[own] for own in node.constants if own is not None)
            if is_fixed and (fused := _folded(nodes, first, node)):
                inputs = first.inputs + node.inputs[:side] + node.inputs[side + 1 :]
                nodes[index] = fused._replace(inputs=inputs, stopped=node.stopped)
                break
    return graph.rebuilt(nodes)


def _merged_bounds(first: ops.Bounds, then: ops.Bounds) -> ops.Bounds | None:
    """Return the bounds of one clamp that does the work of two, or None if there are none."""
    low, high = max(first[0], then[0]), min(first[1], then[1])
    return (low, high) if low < high else None


def _folded(nodes: list[Node], first: Node, then: Node) -> Node | None:
    """Return one convolution that does the work of `first` and `then`, or None if none can."""
    op, after, channels = first.op, then.op, then.spec.shape[1]
    if not (isinstance(op, ops.Convolution) and isinstance(after, ops.Pointwise)):
        return None
    if after.is_copy:
        bounds = _merged_bounds(op.bounds, after.bounds)
        return bounds and first.with_op(bounds=bounds)
    if op.bounds != UNBOUNDED or len(first.inputs) > 1:
        return None
    x, a, b = of_map(0, channels), of_constant(0, channels), of_constant(1, channels)
    if after.expression is x + of_map(1, channels):
        return first if op.window.covers_own_position else None  # see `ops.Convolution`
    forms = {x * a: (0, None), x + a: (None, 0), x * a + b: (0, 1)}
    specs = [nodes[index].spec for index in then.constants if index is not None]
    if after.expression not in forms:
        return None
    if any(math.prod(spec.shape) != channels or "float" not in spec.dtype for spec in specs):
        return None

    def fold(kind: ops.Op, *operands: int | None) -> int:
        specs = [nodes[index].spec for index in operands if index is not None]
        dtype = max(spec.dtype for spec in specs)  # "float64" sorts after "float32"
        nodes.append(Node(kind, specs[0]._replace(dtype=dtype), constants=operands))
        return len(nodes) - 1

    scale, shift = (own if own is None else then.constants[own] for own in forms[after.expression])
    weight, bias = first.constants
    bias = shift if bias is None else fold(ops.FoldBias(), bias, scale, shift)
    weight = weight if scale is None else fold(ops.FoldWeight(), weight, scale)
    return first._replace(constants=(weight, bias))


def _reduces(tree: Expr, kinds: tuple[str, ...] = REDUCTIONS) -> bool:
    return any(node.op in kinds for node in nodes_of([functions.expanded(tree)]))


def _inlined(graph: Graph) -> set[int]:
    """Return the pointwise maps that are computed inside their readers' kernels.

    A map is inlined if it ends up in a single kernel of its own phase, or if it is *cheap*: a
    function of one stored map, channel by channel. That map is then kept between phases instead.
    """
    nodes, readers = graph.nodes, graph.readers

    def takes_trees(op: ops.Op) -> bool:
        # A maximum compares its operands with its result, and two copies may round differently.
        return isinstance(op, ops.Pointwise | ops.Sum) and not _reduces(op.expression, ("max",))

    #: For each candidate: the stored maps that it depends on, and whether it reduces channels.
    behind: dict[int, tuple[set[int], bool]] = {}
    for index, (op, _, inputs, *_) in enumerate(nodes):
        if isinstance(op, ops.Pointwise) and all(takes_trees(nodes[i].op) for i in readers[index]):
            parts = [behind.get(source, ({source}, False)) for source in inputs]
            maps = set[int]().union(*(own for own, _ in parts))
            behind[index] = maps, _reduces(op.expression) or any(own for _, own in parts)
    kernels: dict[int, set[int]] = {}
    for index in reversed(behind):
        own = set[int]().union(*(kernels.get(reader, {reader}) for reader in readers[index]))
        phases = set(map(graph.computed_in, own))
        is_cheap = len(behind[index][0]) == 1 and not behind[index][1] and len(own) <= MOST_COPIES
        if is_cheap or (len(own) == 1 and phases == {graph.phases[index]}):
            kernels[index] = own
    return set(kernels)


class _BoundExpression(NamedTuple):
    """An expression, with the nodes that its maps and constants stand for."""

    expression: Expr
    inputs: tuple[int, ...]
    constants: tuple[int, ...]

    @property
    def fits_one_kernel(self) -> bool:
        trees = nodes_of([functions.expanded(self.expression)])
        widths = {tree.value if tree.op in REDUCTIONS else tree.channels for tree in trees}
        counts = len(self.inputs), len(self.constants), len(trees)
        limits = MOST_MAPS, MOST_CONSTANTS, MOST_OPERATIONS
        return len(widths - {1}) <= 1 and all(map(int.__le__, counts, limits))


def _bind(nodes: list[Node], node: Node, inlined: set[int]) -> _BoundExpression:
    """Return a node's expression, with the expressions of its `inlined` inputs substituted."""
    inputs: dict[int, int] = {}
    constants: dict[int | None, int] = {}

    def written_out(own: Node, inner: set[int]) -> Expr:
        def value_of(source: int) -> Expr:
            op, spec, _, _, stopped, _ = nodes[source]
            if source not in inner:
                return of_map(inputs.setdefault(source, len(inputs)), spec.shape[1])
            tree = functions.clamped(written_out(nodes[source], set()), *ops.bounds_of(op))
            return functions.stopped(tree) if stopped or "float" not in spec.dtype else tree

        assert isinstance(own.op, ops.Pointwise | ops.Sum)
        maps = dict(enumerate(map(value_of, own.inputs)))
        places = {k: constants.setdefault(c, len(constants)) for k, c in enumerate(own.constants)}
        return substituted(own.op.expression, maps, places)

    expression = written_out(node, inlined)
    return _BoundExpression(expression, tuple(inputs), tuple(c for c in constants if c is not None))


def _merge_expressions(graph: Graph) -> Graph:
    """Make one kernel of each group of pointwise maps, with the sum that follows it."""
    nodes, inlined = list(graph.nodes), _inlined(graph)
    for index, node in enumerate(graph.nodes):
        op, own = node.op, inlined.intersection(node.inputs)
        if not isinstance(op, ops.Pointwise | ops.Sum):
            continue
        first = nodes[node.inputs[0]]
        if own and isinstance(op, ops.Pointwise) and op.is_copy and first.stopped <= node.stopped:
            bounds = _merged_bounds(ops.bounds_of(first.op), op.bounds)
            if bounds and first.spec.dtype == node.spec.dtype:  # a clamp becomes the epilogue
                nodes[index] = first.with_op(bounds=bounds)._replace(stopped=node.stopped)
                continue
        bound = _bind(nodes, node, own)
        if not bound.fits_one_kernel:
            bound = _bind(nodes, node, set())
        leads = any(graph.requires_grad[source] for source in (*bound.inputs, *bound.constants))
        nodes[index] = node.with_op(expression=bound.expression)._replace(
            inputs=bound.inputs,
            constants=bound.constants,
            stopped=node.stopped or leads > graph.requires_grad[index],
        )
    return graph.rebuilt(nodes)
