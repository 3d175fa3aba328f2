"""Runs a PyTorch function under the tracer, and records what it stores in its module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import TreeSpec, tree_flatten

from ..intercept.nests import substitute
from ..ops.function import snapshot
from ..stream.trace.proxy import is_map
from ..stream.trace.record import Invocation, constant, summary
from ..stream.trace.recording import recording, refuse
from .exchange import Spec
from .shapes import Traced
from .tracer import Tracer
from .values import Entry, Host, Place


class Argument:
    """Stands for a tensor that Jittor holds, among the arguments of `trace_call`."""

    def __init__(self, value: Any, sources: int, dtype: torch.dtype | None = None) -> None:
        """By default the tensor has the value's dtype, or int64 for any integers."""
        name = str(value.dtype)
        self.entry = Entry(value, sources)
        dtype = dtype or getattr(torch, "int64" if "int" in name else name)
        self.spec = Spec.contiguous(tuple(value.shape), dtype)


class Result:
    """Stands for a traced tensor among the results of `trace_call`."""

    def __init__(self, entry: Entry, spec: Spec) -> None:
        self.value, self.sources, self.spec = entry.value, entry.sources, spec


def trace_call(
    function: Callable[..., Any],
    arguments: Any,
    module: torch.nn.Module,
    host: Host,
    drops: bool = True,
) -> tuple[list[Any], TreeSpec]:
    """Trace `function(*arguments)`, which runs `module`. Return its result, flattened.

    The module is left as it was. What it stores is handed to the host after the streamed pass.
    """
    if torch.is_grad_enabled():
        _refuse_backward_hooks(module)
    tracer, before = Tracer(host, drops), {(*place,): own for *place, own in _attributes(module)}
    values = tracer.values

    def tensor(own: Any) -> Any:
        return values.new(own.entry, own.spec) if isinstance(own, Argument) else own

    def result(own: Any) -> Any:
        if not (isinstance(own, torch.Tensor) and values.is_traced(own)):
            return own
        if isinstance((entry := values.read(own)).value, str):
            refuse(entry.value)
        return Result(entry, Spec.of(own))

    try:
        with tracer.active():
            parts, structure = tree_flatten(function(*substitute(arguments, tensor)))
            parts = list(map(result, parts))
            for place, entry in values.stores():
                _store_later(host, place, entry, Spec.of(place))
            for layer, name, own in _attributes(module):
                is_changed = own is not before.get((layer, name))
                if is_changed and (values.is_traced(own) or name in layer._buffers):
                    _store_later(host, (layer, name), values.read(own), Spec.of(own))
    finally:
        values.close()
        _restore(module, before)
    return parts, structure


def _refuse_backward_hooks(module: torch.nn.Module) -> None:
    for name, layer in module.named_modules():
        if layer._backward_hooks or layer._backward_pre_hooks:
            refuse(
                f"has a backward hook on '{name or type(layer).__name__}', which would need a "
                "gradient that never exists whole. Remove the hook, or hook a parameter instead."
            )


def _attributes(module: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str, torch.Tensor]]:
    """Yield each buffer and each tensor that a layer holds as a plain attribute."""
    for layer in module.modules():
        for name, own in (*vars(layer).items(), *layer._buffers.items()):
            if isinstance(own, torch.Tensor):
                yield layer, name, own


def _restore(module: torch.nn.Module, before: Mapping[Any, torch.Tensor]) -> None:
    """Put back the buffers that were replaced, and take traced tensors out of the attributes."""
    for layer, name, own in list(_attributes(module)):
        old = before.get((layer, name))
        if own is not old and (isinstance(own, Traced) or name in layer._buffers):
            setattr(layer, name, old)


def _store_later(host: Host, place: Place, entry: Entry, spec: Spec) -> None:
    """Have the host keep a summary after the pass. An attribute that got a map gets None."""
    if is_map(entry.value) or isinstance(entry.value, str):
        call = Invocation(lambda *_: setattr(place[0], place[1], None), "forget()", ())
    else:
        store = functools.partial(host.store, place, spec=spec, sources=entry.sources)
        operand = constant(entry.value)
        call = Invocation(lambda _, own: store(snapshot(own[0])), "store(<constant 0>)", (operand,))
    recording().effects.append(summary(call).value)
