"""Follows which tensors share memory, so that a write through one view is seen through all others.

The graph has no memory to write to. So only a *root*, a tensor that is no view, has a value. A view
is computed from its base whenever the root has changed, and a write to a view becomes a new value
of the root.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..stream.trace.recording import refuse

aten = torch.ops.aten


class View(NamedTuple):
    """How a tensor was taken from its base: as `op(base, *args)`."""

    base: torch.Tensor
    op: Any
    args: tuple[Any, ...]
    #: Whether the gradient ends here, as after `detach` or under `no_grad`.
    is_detached: bool


def _reshaped(view: View, new: torch.Tensor) -> torch.Tensor:
    if new.numel() != view.base.numel():
        refuse("writes to an expanded tensor, whose elements share memory. Clone it first.")
    return new.reshape(view.base.shape)


def _permuted(view: View, new: torch.Tensor) -> torch.Tensor:
    order = [dim % new.ndim for dim in view.args[0]]
    return new.permute([order.index(dim) for dim in range(new.ndim)])


#: For each kind of view, what gives the base's new value from the view's new value.
_INVERSES: dict[Any, Callable[[View, torch.Tensor], torch.Tensor]] = {
    **dict.fromkeys((aten.view, aten._reshape_alias, aten.squeeze, aten.unsqueeze), _reshaped),
    **dict.fromkeys((aten.alias, aten.detach, aten.expand, aten.lift_fresh), _reshaped),
    **dict.fromkeys((aten.t, aten.transpose), lambda view, new: view.op(new, *view.args)),
    aten.permute: _permuted,
    aten.slice: lambda view, new: aten.slice_scatter(view.base, new, *view.args),
    aten.select: lambda view, new: aten.select_scatter(view.base, new, *view.args),
}


class Aliases:
    """The views that were taken during one trace, by the identity of their tensors."""

    def __init__(self) -> None:
        self._views: dict[int, tuple[torch.Tensor, View]] = {}

    def add(self, tensor: torch.Tensor, view: View) -> None:
        if tensor is not view.base:
            self._views[id(tensor)] = tensor, view

    def view_of(self, tensor: torch.Tensor) -> View | None:
        found = self._views.get(id(tensor))
        return found[1] if found else None

    def chain(self, tensor: torch.Tensor) -> Iterator[View]:
        """Yield the views that lead from a tensor back to its root."""
        while view := self.view_of(tensor):
            yield view
            tensor = view.base

    def root(self, tensor: torch.Tensor) -> torch.Tensor:
        for view in self.chain(tensor):
            tensor = view.base
        return tensor

    def written(self, tensor: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        """Return what a tensor's root holds after `new` has been written to the tensor."""
        for view in self.chain(tensor):
            if view.op.overloadpacket not in _INVERSES:
                refuse(f"writes through a view that {view.op} made. Clone the view first.")
            new = _INVERSES[view.op.overloadpacket](view, new)
        return new


def byte_range(tensor: torch.Tensor) -> range:
    """Return the addresses between which an ordinary tensor's elements lie."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    length = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return range(tensor.data_ptr(), tensor.data_ptr() + length)
