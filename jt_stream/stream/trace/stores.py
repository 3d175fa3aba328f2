"""Handles proxies that a module stores: in Vars, as `total += x` does, and in attributes.

A Var cannot turn into a proxy, so it is *adopted*: every rule takes the proxy in its place. Stored
summaries are written when the streamed call has succeeded.
"""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jittor as jt

from ...intercept.nests import leaves
from ...ops.function import snapshot
from .proxy import Proxy, forwarded, is_map, is_proxy
from .record import Invocation, summary
from .recording import Recording, recording, refuse


class Adoption(NamedTuple):
    """A Var in which a proxy was stored."""

    var: jt.Var
    proxy: Proxy
    #: The Var's former value. During the trace the Var holds a blank that nothing may read.
    before: jt.Var
    is_fresh: bool


def store(target: Any, x: Proxy) -> Any:
    """Record `target.assign(x)`, where the target is a Var or a proxy."""
    if is_proxy(target):
        return target.assign(x)
    state = recording()
    is_fresh = target.id > state.first_id and id(target) not in state.held
    if target.is_stop_grad():  # as Jittor does
        x.stop_grad()
    blank = jt.empty(x.layout.shape, x.dtype)
    target.swap(blank)
    state.adopted[id(target)] = Adoption(target, x.copy_handle(), blank, is_fresh)
    _check(state.adopted[id(target)])
    return target


def _check(adoption: Adoption) -> None:
    if is_map(adoption.proxy) and not adoption.is_fresh:
        refuse(
            "stores a map in a Var that was there before the call, which would have to hold all of "
            "it. Store it in a new Var, or return it."
        )


def check_adoptions() -> None:
    """Refuse if something without a rule has read an adopted Var, or computed it."""
    for adoption in recording().adopted.values():
        _check(adoption)
        if not re.search(r":o0:s0\b", adoption.var.debug_msg()):
            refuse(
                "stores something from the image in a Var, and then reads that in a way that "
                "cannot be followed. Build the result with jt.concat or `a = a + b`."
            )


def _write_later(write: Callable[[jt.Var], Any], x: Proxy) -> None:
    def run(_: Any, given: Any) -> None:
        write(snapshot(given[0]).sync(False, False))

    recording().effects.append(summary(Invocation(run, "store(<constant 0>)", (x.value,))).value)


@contextlib.contextmanager
def stores_of(module: jt.Module, state: Recording) -> Iterator[None]:
    """Remove the proxies from the module and from all adopted Vars when the block ends."""
    before = {id(layer): dict(vars(layer)) for layer in module.modules()}
    state.held = {id(own) for own in leaves(list(before.values())) if type(own) is jt.Var}
    state.first_id = jt.empty([1]).id
    try:
        yield
    finally:
        for layer in module.modules():
            _clear(layer, before.get(id(layer), {}))
        for var, proxy, own, _ in state.adopted.values():
            var.swap(own)
            if not is_map(proxy):
                _write_later(var.update, proxy)
        state.adopted.clear()


def _clear(layer: jt.Module, before: dict[str, Any]) -> None:
    """Remove the proxies from a layer's attributes, which Jittor would take for parameters."""
    for name, value in list(vars(layer).items()):
        if is_map(forwarded(value)) and id(value) not in recording().held:
            setattr(layer, name, None)
            warnings.warn(
                f"{type(layer).__name__}.{name} is set to None: a map that a streamed layer keeps "
                "has no values. Return it from the module to get them.",
                stacklevel=2,
            )
        elif is_proxy(value):
            setattr(layer, name, before.get(name))
            _write_later(functools.partial(setattr, layer, name), value)
