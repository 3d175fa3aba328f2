"""Runs a PyTorch function under the tracer, and records what it stores in its module."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._pytree import TreeSpec, tree_flatten

from ..intercept.nests import substitute
from ..ops.function import snapshot
from ..stream.trace.proxy import is_map
from ..stream.trace.record import Invocation, constant, summary
from ..stream.trace.recording import recording, refuse
from .exchange import Spec
from .tracer import Tracer
from .values import Entry, Host, Place

#: A layer, and the name of one of its buffers or plain attributes.
Attribute: TypeAlias = tuple[torch.nn.Module, str]
_ABSENT = object()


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
    _require_traceable(module)
    tracer, before = Tracer(host, drops), _attributes(module)
    values = tracer.values

    def tensor(own: Any) -> Any:
        return values.new(own.entry, own.spec) if isinstance(own, Argument) else own

    def result(own: Any) -> Any:
        if dataclasses.is_dataclass(own):
            refuse(f"returns a {type(own).__name__}. Return tensors in tuples, lists and dicts.")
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
            for place, own in _changed(module, before):
                is_held = isinstance(own, torch.Tensor) and place[1] in place[0]._buffers
                if is_held or (isinstance(own, torch.Tensor) and values.is_traced(own)):
                    _store_later(host, place, values.read(own), Spec.of(own))
                else:
                    _later(functools.partial(_put, place, own))
    finally:
        values.close()
        for place, _ in _changed(module, before):
            _put(place, before.get(place, _ABSENT))
    return parts, structure


def _require_traceable(module: torch.nn.Module) -> None:
    for path, layer in module.named_modules():
        name = path or type(layer).__name__
        if torch.is_grad_enabled() and (layer._backward_hooks or layer._backward_pre_hooks):
            refuse(
                f"has a backward hook on '{name}', which would need a gradient that never exists "
                "whole. Remove the hook, or hook a parameter instead."
            )
        if isinstance(layer, LazyModuleMixin) and layer.has_uninitialized_params():
            refuse(f"has no weights yet in '{name}'. Call the module once on a small image first.")


def _attributes(module: torch.nn.Module) -> dict[Attribute, Any]:
    """Return the buffers and the plain attributes of all layers."""
    layers = ((layer, vars(layer) | layer._buffers) for layer in module.modules())
    return {(layer, name): own for layer, members in layers for name, own in members.items()}


def _changed(
    module: torch.nn.Module, before: Mapping[Attribute, Any]
) -> list[tuple[Attribute, Any]]:
    now = _attributes(module).items()
    return [(place, own) for place, own in now if own is not before.get(place, _ABSENT)]


def _put(place: Attribute, value: Any) -> None:
    layer, name = place
    members = layer._buffers if name in layer._buffers else vars(layer)
    if value is not _ABSENT:
        members[name] = value
    elif name in layer._buffers:  # it stays registered, for the value that it is to get
        members[name] = None
    else:
        del members[name]


def _later(action: Callable[..., Any], *operands: Any) -> None:
    """Have the engine call a function on these summaries, once the streamed pass has succeeded."""
    constants = tuple(map(constant, operands))

    def run(_: Any, given: Any) -> None:
        action(*map(snapshot, given))

    call = Invocation(run, f"store({'<constant 0>' * len(constants)})", constants)
    recording().effects.append(summary(call).value)


def _store_later(host: Host, place: Place, entry: Entry, spec: Spec) -> None:
    """Have the host keep a summary or a constant. What got a map is left with no numbers."""
    if not (is_map(entry.value) or isinstance(entry.value, str)):
        _later(functools.partial(host.store, place, spec=spec, sources=entry.sources), entry.value)
    elif isinstance(place, tuple):
        _later(lambda: _put(place, entry.recipe and entry.recipe()))
    elif spec.dtype.is_floating_point:
        _later(
            lambda: place.data.copy_(entry.recipe()) if entry.recipe else place.data.fill_(math.nan)
        )
