"""Runs an unmodified module on a proxy, to learn what it does to an image of one shape."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jittor as jt

from ...intercept.nests import leaves
from ...intercept.sites import owners_of
from ..errors import UnstreamableError
from ..ir.graph import Graph, ancestry
from ..ir.node import Node
from ..ir.ops import Constant
from . import rules  # noqa: F401  (importing them registers them)
from .outputs import Outputs
from .proxy import RULES, Proxy, is_proxy
from .record import record_pointwise, with_rule
from .recording import RECORDING, UNKNOWN_MEND, ClassUse, Recording, Refusal, Value

_PLAIN = (jt.Var, str, int, float, type(None))


class Trace(NamedTuple):
    graph: Graph
    #: The Vars, functions and arrays that the graph names.
    objects: Sequence[Any]
    #: Turns the values of the graph's outputs into what the module returned.
    restore: Callable[[Sequence[Any]], Any]
    class_uses: Sequence[ClassUse]


class DenseLoss(NamedTuple):
    """`loss(output, target)`, for a target that is read tile by tile."""

    loss: Callable[[Any, jt.Var], Any]
    target: Node
    #: The target as the loss sees it.
    dtype: str
    has_channels: bool

    def apply(self, output: Any) -> Any:
        dtype, has_channels = self.dtype, self.has_channels

        def as_target(v: jt.Var) -> jt.Var:  # being replayed also keeps it in full precision
            return (v if has_channels else v[:, 0]).cast(dtype)

        return with_rule(self.loss)(output, record_pointwise(as_target, Proxy(_value(self.target))))


def _value(node: Node) -> Value:
    assert not node.operands
    return Value(node.op, node.spec, stopped=node.stopped)


def trace(module: jt.Module, image: Node, dense: DenseLoss | None, out: Any, masked: bool) -> Trace:
    """The graph of `module(image)`, or of the dense loss of that. `out` is as `Stream` takes it."""
    first = Recording(masked)
    try:
        return _trace(module, image, dense, out, first)
    except (UnstreamableError, TypeError):
        if not first.summarised:
            raise
    # What follows a pool over the whole map may need it as a map of one pixel.
    return _trace(module, image, dense, out, Recording(masked, may_summarise=False))


def _trace(
    module: jt.Module, image: Node, dense: DenseLoss | None, out: Any, recording: Recording
) -> Trace:
    token, source = RECORDING.set(recording), _value(image)
    try:
        outputs = Outputs(_run(module, source, dense, recording), out, image.spec.dtype)
        graph = _freeze(source, outputs.values, recording.effects)
        used = {node.op.var for node in graph.nodes if isinstance(node.op, Constant)}
        objects = [
            None if isinstance(item, jt.Var) and index not in used else item
            for index, item in enumerate(recording.objects)
        ]
        return Trace(graph, objects, outputs.restore, recording.class_uses)
    finally:
        RECORDING.reset(token)
        recording.objects.clear()  # a later sync would compute its lazy Vars, however large


def _run(module: jt.Module, image: Value, dense: DenseLoss | None, recording: Recording) -> Any:
    try:
        with RULES.active(owners_of(module, dense and dense.loss)):
            result = module(Proxy(image))
            result = dense.apply(result) if dense else result
        if recording.refusals:  # the module caught it, and may have gone another way than usual
            raise recording.refusals[0]
        _check_result(result)
    except Exception as error:
        message = f"Cannot stream {_culprit(module, error)}: {_reason(error)}"
        _forget_locals(error)
        raise UnstreamableError(message) from error
    finally:
        _forget_proxies(module)
    return result


def _freeze(image: Value, outputs: Sequence[Value], effects: Sequence[Value]) -> Graph:
    places: dict[Value, int] = {}
    nodes: list[Node] = []
    for value in ancestry([image, *outputs, *effects], lambda value: value.operands):
        assert value.op is not None, "a merged layout is only ever reduced"
        inputs = tuple(places[source] for source in value.inputs)
        constants = tuple(None if c is None else places[c] for c in value.constants)
        places[value] = len(nodes)
        nodes.append(Node(value.op, value.spec, inputs, constants, value.stopped))
    place = places.__getitem__
    return Graph(tuple(nodes), tuple(map(place, outputs)), tuple(map(place, effects)), image.dtype)


def _forget_proxies(module: jt.Module) -> None:
    """Jittor would take one that a layer kept for a parameter."""
    for layer in module.modules():
        for name in [name for name, value in vars(layer).items() if is_proxy(value)]:
            setattr(layer, name, None)
            warnings.warn(
                f"{type(layer).__name__}.{name} is set to None: what a streamed layer keeps of the "
                "image has no values. Return it from the module to get them.",
                stacklevel=2,
            )


def _check_result(result: Any) -> None:
    parts = leaves(result)
    for part in parts:
        if is_proxy(part):
            part.value.layout  # noqa: B018  (this refuses merged rows and columns)
        elif not isinstance(part, _PLAIN):
            raise Refusal(
                f"returns a {type(part).__name__}. Return Vars, alone or in tuples, lists and "
                "dicts."
            )
    if not any(map(is_proxy, parts)):
        raise Refusal("returns nothing that is computed from the image.")


def _forget_locals(error: Exception) -> None:
    """The frames may hold lazy Vars as large as the image, which a later sync would compute."""
    traceback.clear_frames(error.__traceback__)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        frame.f_locals  # noqa: B018  (reading it refreshes the copy that the last read left)


def _reason(error: Exception) -> str:
    if isinstance(error, Refusal):
        return f"it {error}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    reason = str(error).partition("Failed reason")[2]
    if "Wrong inputs arguments" in str(error) and (not reason or "is_type<" in reason):
        return f"`{frame.line}` uses an operation that has no streaming rule. {UNKNOWN_MEND}"
    return f"{type(error).__name__}: {str(error) or frame.line}"


def _culprit(module: jt.Module, error: Exception) -> str:
    """The innermost layer that was running."""
    paths = {id(layer): path for path, layer in reversed(module.named_modules())}
    name = type(module).__name__
    for frame, _ in traceback.walk_tb(error.__traceback__):
        layer = frame.f_locals.get("self")
        path = paths.get(id(layer))
        if path and not path.rpartition(".")[2].startswith("_"):
            name = f"layer '{path}' ({type(layer).__name__})"
    return name
