"""Runs an unmodified module on proxies, to learn what it does to images of one shape."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jittor as jt

from ...intercept.nests import leaves, substitute
from ...intercept.sites import owners_of
from ...ops.threads import grad_is_off
from ..errors import UnstreamableError, axes_hint
from ..ir import ops
from ..ir.graph import Graph, ancestry
from ..ir.node import Node
from . import rules  # noqa: F401  (importing them registers them)
from .factors import Factors
from .obstacles import message
from .outputs import Outputs
from .planes import as_dtype, planes
from .proxy import RULES, Proxy, forwarded, is_map, is_proxy, refuse_selection
from .record import with_rule
from .recording import RECORDING, ClassUse, Recording, Refusal, Value, recording
from .selections import is_selection
from .stores import check_adoptions, stores_of

_PLAIN = (jt.Var, str, int, float, type(None))


class Trace(NamedTuple):
    """The result of tracing a call."""

    graph: Graph
    #: The Vars, functions and arrays that the graph names.
    objects: Sequence[Any]
    #: Turns the values of the graph's outputs into what the module returned.
    restore: Callable[[Sequence[Any]], Any]
    class_uses: Sequence[ClassUse]


@dataclass(frozen=True, eq=False)
class Tiled:
    """An argument that is read tile by tile."""

    node: Node
    #: The dtype that the module or the loss sees, if it differs from that of the tiles.
    dtype: str | None = None
    has_channels: bool = True
    spatial_ndim: int = 2

    def proxy(self, value: Value) -> Proxy:
        recording().sizes.add(value.size)
        shape = *value.shape[: 1 + self.has_channels], *value.size[-self.spatial_ndim :]
        layout = Factors.planar(value.shape).reshape(shape)
        return Proxy(as_dtype(value, self.dtype or value.dtype), layout)


class Call(NamedTuple):
    """A call to trace: `module(*args, **kwargs)`, followed by `loss(result, target)` if given."""

    module: jt.Module
    #: The args and kwargs.
    arguments: Any
    #: The argument by which tiles are cut.
    image: Tiled
    loss: Callable[[Any, jt.Var], Any] | None = None
    target: Tiled | None = None


def trace(call: Call, out: Any, masked: bool) -> Trace:
    """Trace a call into a graph. `out` is as `Stream` takes it."""
    with _recorded(call, masked, None) as state:
        image, result = _run(call, state)
        outputs = Outputs(result, out)
        graph = _freeze(image, outputs.values, state.effects)
        used = {node.op.var for node in graph.nodes if isinstance(node.op, ops.Constant)}
        objects = [
            None if isinstance(item, jt.Var) and index not in used else item
            for index, item in enumerate(state.objects)
        ]
        return Trace(graph, objects, outputs.restore, state.class_uses)


def collect_refusals(call: Call, masked: bool) -> list[str]:
    """Return the message of every refusal, as far as the module can be traced past them."""
    found: list[str] = []
    with _recorded(call, masked, found) as state:
        try:
            _run(call, state)
        except UnstreamableError as error:
            if not found or isinstance(error.__cause__, Refusal):  # not a placeholder's fault
                found.append(str(error))
    return list(dict.fromkeys(found))


@contextlib.contextmanager
def _recorded(call: Call, masked: bool, obstacles: list[str] | None) -> Iterator[Recording]:
    state = Recording(
        call.image.node.spec.dtype, masked, call.module, obstacles, call.image.spatial_ndim
    )
    token = RECORDING.set(state)
    try:
        yield state
    finally:
        RECORDING.reset(token)
        # A later sync would compute their lazy Vars, however large.
        state.objects.clear()
        state.notes.clear()


def _run(call: Call, state: Recording) -> tuple[Value, Any]:
    """Call the module on proxies, and return the image's value and the result."""
    tiled = [x for x in leaves((call.arguments, call.target)) if isinstance(x, Tiled)]
    values = {x: Value(x.node.op, x.node.spec, stopped=x.node.stopped) for x in tiled}
    (args, kwargs), target = substitute(
        (call.arguments, call.target), lambda x: x.proxy(values[x]) if isinstance(x, Tiled) else x
    )
    module, loss = call.module, call.loss
    try:
        _check_arguments(module, args, kwargs)
        with stores_of(module, state):
            with RULES.active(owners_of(module, loss), callers=(module, loss)):
                result = module(*args, **kwargs)
                result = with_rule(loss)(result, target) if loss else result
            result = substitute(result, forwarded)
            check_adoptions()
        if state.refusals:  # the module caught it, and may have gone another way than usual
            raise state.refusals[0]
        _check_result(result)
    except Exception as error:
        text = message(module, error, list(traceback.walk_tb(error.__traceback__)))
        shape = call.image.node.spec.shape
        if hint := axes_hint((*shape[:2], *shape[-state.spatial_ndim :])):
            text += f"\n  {hint}"
        _forget_locals(error)
        raise UnstreamableError(text) from error
    return values[call.image], result


def _freeze(image: Value, outputs: Sequence[Value], effects: Sequence[Value]) -> Graph:
    """Turn the recorded values into an immutable graph, without aliases."""
    places: dict[Value, int] = {}
    nodes: list[Node] = []
    for value in ancestry([image, *outputs, *effects], lambda value: value.operands):
        inputs = tuple(places[source] for source in value.inputs)
        op = value.op or _stopping(value, nodes[inputs[0]])
        places[value] = len(nodes) if op else inputs[0]
        if op:
            constants = tuple(None if c is None else places[c] for c in value.constants)
            nodes.append(Node(op, value.spec, inputs, constants, value.stopped))
    place = places.__getitem__
    ends = tuple(map(place, outputs)), tuple(map(place, effects))
    return Graph(tuple(nodes), *ends, image.dtype, recording().spatial_ndim)


def _stopping(alias: Value, source: Node) -> ops.Op | None:
    """Return the copy that an alias needs if it stops a gradient, or else None."""
    if not alias.stopped or source.stopped or grad_is_off() or "float" not in alias.dtype:
        return None
    if alias.is_replayed:
        return ops.Opaque(recording().keep(lambda maps, _: maps[0].clone()), "clone(<map 0>)")
    return ops.Pointwise.copy(alias.shape[1])


def _check_arguments(module: jt.Module, args: Sequence[Any], kwargs: Any) -> None:
    if type(module).__call__ is not jt.Module.__call__:  # a hook may change them
        return
    signature = inspect.signature(module.execute, follow_wrapped=False)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise Refusal(
            f"gets other inputs than it takes: {type(module).__name__}.execute takes "
            f"({', '.join(signature.parameters)}), and is called with {len(args) + len(kwargs)}: "
            f"{error}. A target goes in target=, and a plan or check takes a shape for each."
        ) from None


def _check_result(result: Any) -> None:
    parts = leaves(result)
    for part in parts:
        if is_selection(part):
            refuse_selection()
        elif is_map(part):
            planes(part)  # which refuses a pool's indices
        elif not isinstance(part, _PLAIN):
            raise Refusal(
                f"returns a {type(part).__name__}. Return Vars, alone or in tuples, lists and "
                "dicts."
            )
    if not any(map(is_proxy, parts)):
        raise Refusal("returns nothing that is computed from the image.")


def _forget_locals(error: Exception) -> None:
    """Clear an error's frames, whose image-sized lazy Vars a later sync would compute."""
    traceback.clear_frames(error.__traceback__)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        frame.f_locals  # noqa: B018  (reading it refreshes the copy that the last read left)
