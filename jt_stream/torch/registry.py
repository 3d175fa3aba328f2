"""The tables of rules for ATen's operations, and what rules use to record their results."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch

from .exchange import Spec
from .values import Entry, Values

Body = TypeVar("Body", bound=Callable[..., Any])
#: The tables are keyed by an operation's name, or by "name.overload".
RULES: dict[str, Callable[..., Any]] = {}
REWRITES: dict[str, Callable[..., Any]] = {}
#: The operations whose rules can make a map of constants and summaries alone.
GROWING: set[str] = set()
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
VALUES: ContextVar[Values] = ContextVar("values")


class Call(NamedTuple):
    """The operation that a rule answers, and the specs that its results must have."""

    op: Any
    results: list[Spec]

    @property
    def shape(self) -> list[int]:
        """The shape of the Var for the first result."""
        return list(self.results[0].var_shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0].dtype


def rule(names: str, grows: bool = False) -> Callable[[Body], Body]:
    """Register `body(call, *args, **kwargs)` for these operations, where an operand is a map.

    The body gets every argument of the operation's schema, and returns tensors or Jittor values.
    If the operation `grows`, the body is also called for a result as large as a map.
    """

    def register(body: Body) -> Body:
        RULES.update(dict.fromkeys(names.split(), body))
        GROWING.update(names.split() if grows else ())
        return body

    return register


def rewrite(names: str) -> Callable[[Body], Body]:
    """Register `body(op, *args, **kwargs)`, which writes these operations in terms of others.

    It sees every call, also on ordinary tensors, and returns NotImplemented to pass.
    """

    def register(body: Body) -> Body:
        REWRITES.update(dict.fromkeys(names.split(), body))
        return body

    return register


def decomposed(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a composite operation's own definition. `op.decompose` would prefer the compiler's."""
    return op._op_dk(COMPOSITE, *args, **kwargs)


def var(tensor: torch.Tensor | None) -> Any:
    """Return the proxy or the Var for a tensor."""
    return None if tensor is None else VALUES.get().take(tensor)


def is_map(tensor: Any) -> bool:
    """Return whether an argument is a tensor that is computed tile by tile."""
    return VALUES.get().is_map(tensor)


def learns(tensor: torch.Tensor) -> bool:
    """Return whether a gradient passes through a tensor. An adopted one's own flag does not say."""
    return VALUES.get().learns(tensor)


def as_tensor(value: Any, dtype: torch.dtype, *sources: torch.Tensor) -> torch.Tensor:
    """Return a traced tensor for a Jittor value, whose gradient goes to these tensors."""
    values, bits = VALUES.get(), 0
    for source in sources:
        bits |= values.read(source).sources
    if bits and not torch.is_grad_enabled():
        value, bits = value.clone().stop_grad(), 0
    return values.new(Entry(value, bits), Spec.contiguous(tuple(value.shape), dtype))
