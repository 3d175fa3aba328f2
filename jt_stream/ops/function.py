"""The base class of this package's `jt.Function`s, and small helpers for Vars."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from .threads import grad_is_off

Grads = Sequence[jt.Var | None]


def trainable(value: Any) -> bool:
    """Return whether a value is a float Var that takes a gradient."""
    return isinstance(value, jt.Var) and value.dtype.is_float() and not value.is_stop_grad()


def are_plain(*values: Any) -> bool:
    """Return whether all values are real Vars or None, not tracing or per-sample stand-ins."""
    return all(value is None or type(value) is jt.Var for value in values)


def derived(result: jt.Var, *sources: Any) -> jt.Var:
    """Return `result`, with its gradient stopped if no source is trainable. Jittor omits this."""
    return result if any(map(trainable, sources)) else result.stop_grad()


def snapshot(var: jt.Var) -> jt.Var:
    """Return a handle on a Var's current value and gradient path, safe from later `assign`s."""
    return derived(var.clone(), var)


def cast(var: jt.Var, dtype: Any) -> jt.Var:
    """Convert a Var to `dtype`, whatever Jittor's mixed-precision flags say."""
    if str(var.dtype) == str(dtype):
        return var
    # Jittor converts the half types to and from float32 alone.
    with jt.flag_scope(amp_reg=0):
        is_half = "16" in f"{var.dtype}{dtype}"
        return derived((var.float32() if is_half else var).cast(dtype), var)


def float32_value(number: float) -> float:
    """Round a number to float32, as Jittor's ops do with a Python number in every dtype."""
    return float(np.float32(number))


def from_numpy(array: NDArray[Any], dtype: str) -> jt.Var:
    """Return an array as a Var of `dtype`. Jittor would compile a cast, or narrow 64-bit types."""
    return jt.array64(np.ascontiguousarray(array, dtype)).sync(False, False)


@contextlib.contextmanager
def substituted(variables: Sequence[jt.Var], values: Iterable[jt.Var]) -> Iterator[None]:
    """Give `variables` other values inside the block. Assignments to them there are dropped."""
    pairs = [(a, snapshot(b).name(a.name())) for a, b in zip(variables, values, strict=True)]
    for variable, other in pairs:
        variable.swap(other)
    try:
        yield
    finally:
        for variable, other in reversed(pairs):
            variable.swap(other)


class FirstOrder(jt.Function):
    """A Function that raises if its gradient is differentiated again.

    Jittor would take the missing second derivative for zero. Use each instance for one call only.
    `wanted` says which arguments need a gradient.
    """

    def __call__(self, *args: Any) -> Any:
        held = [snapshot(arg) if isinstance(arg, jt.Var) else arg for arg in args]
        self.wanted = [trainable(arg) for arg in held]
        self._sources = [arg for arg in held if trainable(arg)]
        return self.execute(*held) if grad_is_off() else super().__call__(*held)

    def grad(self, *upstream: jt.Var | None) -> Grads:
        given = [grad for grad in upstream if grad is not None]
        if not given:
            return [None] * len(self.wanted)
        return _NoSecondDerivative(self.backward(upstream))(*given, *self._sources)

    def backward(self, upstream: Grads) -> Grads:
        """Return a gradient per argument, given one per result. None means unused or unwanted."""
        raise NotImplementedError


class _NoSecondDerivative(jt.Function):
    """Passes gradients through unchanged, and raises if they are differentiated."""

    def __init__(self, results: Grads) -> None:
        self._results = results

    def execute(self, *sources: jt.Var) -> Grads:
        results, self._results = self._results, ()
        return results

    def grad(self, *upstream: jt.Var | None) -> None:
        raise NotImplementedError(
            "jt_stream gives first derivatives only, and this loss depends on a gradient. "
            "Call stop_grad() on that gradient, or use stock Jittor layers on a whole image."
        )
