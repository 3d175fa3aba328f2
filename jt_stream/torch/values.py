"""`Values`: what each tensor of a running trace stands for in Jittor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import jittor as jt
import torch

from ..stream.trace.proxy import is_map
from ..stream.trace.recording import refuse
from .aliases import Aliases, View, byte_range
from .exchange import Spec
from .shapes import Traced

#: Where a module keeps something: in a tensor, or under a name of one of its layers.
Place: TypeAlias = torch.Tensor | tuple[torch.nn.Module, str]


class Entry(NamedTuple):
    """The value of a tensor at one moment."""

    #: A proxy or a Var. A string stands for a value that cannot be had, and says why.
    value: Any
    #: A bit for each of the host's Vars that a gradient of this value reaches.
    sources: int = 0
    #: Computes the whole tensor in PyTorch, if it is a large constant that was kept as a map.
    recipe: Callable[[], torch.Tensor] | None = None


class Host(Protocol):
    """What connects a trace to the autograd around it, which is PyTorch's or Jittor's."""

    device: torch.device

    def lift(self, tensor: torch.Tensor) -> Entry:
        """Return an ordinary tensor as a Var whose gradient finds its way back."""

    def store(self, place: Place, var: jt.Var, spec: Spec, sources: int) -> None:
        """Keep what the module has stored. This is called once the streamed pass has succeeded."""


class Values:
    """Tensors are *ordinary*, with values in PyTorch, or *traced*, with a value here.

    An ordinary tensor is *adopted*, and traced from then on, when something from the image is
    written to it. `evaluate` computes a view from its base, and `in_pytorch` gives a context in
    which operations are not traced.
    """

    def __init__(
        self,
        host: Host,
        evaluate: Callable[[View, Spec], Entry],
        in_pytorch: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self.host, self.aliases = host, Aliases()
        self._evaluate, self._in_pytorch = evaluate, in_pytorch
        #: The `sources` of all values that the running rule has taken.
        self.sources_read = 0
        # Each table is keyed by a tensor's id, and holds the tensor so that the id stays its own.
        self._roots: dict[int, tuple[torch.Tensor, Entry]] = {}
        self._lifted: dict[int, tuple[torch.Tensor, Entry]] = {}
        self._made: dict[int, torch.Tensor] = {}
        #: For each view that was read: the root's entry at the time, and the view's own.
        self._read: dict[int, tuple[Entry, Entry]] = {}
        #: The earlier values of tensors that were there before the call, and that PyTorch changed.
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        #: The memory of the adopted tensors, by the address of its storage.
        self._stale: dict[int, list[range]] = {}

    def is_traced(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, Traced) or id(self.aliases.root(tensor)) in self._roots

    def learns(self, tensor: torch.Tensor) -> bool:
        """Return whether a gradient passes through a tensor, as `requires_grad` would say."""
        if not vars(self) or any(view.is_detached for view in self.aliases.chain(tensor)):
            return False
        found = self._roots.get(id(root := self.aliases.root(tensor)))
        return bool(
            found[1].sources if found else not isinstance(root, Traced) and root.requires_grad
        )

    def is_map(self, tensor: Any) -> bool:
        is_traced = isinstance(tensor, torch.Tensor) and self.is_traced(tensor)
        return is_traced and is_map(self.read(tensor).value)

    def new(self, entry: Entry, spec: Spec, view: View | None = None) -> Traced:
        """Return a traced tensor with this value. It is a root, or else the given view."""
        tensor = Traced(spec, self.host.device)
        tensor.learns = self.learns
        if view:
            self.aliases.add(tensor, view)
            self._read[id(tensor)] = self._current(self.aliases.root(tensor)), entry
        else:
            self._roots[id(tensor)] = tensor, entry
        return tensor

    def read(self, tensor: torch.Tensor) -> Entry:
        """Return a tensor's present value."""
        view = self.aliases.view_of(tensor)
        if not (view and self.is_traced(tensor)):
            return self._current(tensor)
        root, known = self._current(self.aliases.root(tensor)), self._read.get(id(tensor))
        if not known or known[0] is not root:
            known = self._read[id(tensor)] = root, self._evaluate(view, Spec.of(tensor))
        return known[1]

    def take(self, tensor: torch.Tensor) -> Any:
        """Return the proxy or Var for a tensor, from which a rule is to compute its result."""
        value, sources, _ = self.read(tensor)
        if isinstance(value, str):
            refuse(value)
        self.sources_read |= sources
        return value

    def _current(self, tensor: torch.Tensor) -> Entry:
        if found := self._roots.get(id(tensor)) or self._lifted.get(id(tensor)):
            return found[1]
        if isinstance(tensor, Traced):
            refuse("reads a tensor that an earlier streamed call left, which has no values.")
        self.require_current(tensor)
        with self._in_pytorch():
            self._lifted[id(tensor)] = tensor, (entry := self.host.lift(tensor))
        return entry

    def write(self, tensor: torch.Tensor, new: torch.Tensor) -> None:
        """Give a tensor, and so its root and the root's other views, the value of `new`."""
        root = self.aliases.root(tensor)
        is_new = isinstance(root, Traced) or id(root) in self._made
        is_detached = any(view.is_detached for view in self.aliases.chain(tensor))
        if is_detached or not torch.is_grad_enabled():
            if self.learns(root) or (is_new and self.learns(new)):
                refuse(
                    "writes to a tensor behind autograd's back, through `.data`, `detach()` or "
                    "`no_grad`. Compute a new tensor, as in `x + (y - x).detach()`."
                )
            new = new.detach()
        entry = self.read(self.aliases.written(tensor, new))
        if is_map(entry.value) and not is_new:
            refuse(
                "stores a map in a tensor that was there before the call, which would have to hold "
                "all of it. Store it in a new tensor, or return it."
            )
        if not self.is_traced(root):
            self._stale.setdefault(root.untyped_storage().data_ptr(), []).append(byte_range(root))
        self._roots[id(root)] = root, entry

    def require_current(self, tensor: torch.Tensor) -> None:
        """Refuse an ordinary tensor that shares an adopted tensor's memory in an unseen way."""
        if not self._stale or tensor.layout != torch.strided:
            return
        for stale in self._stale.get(tensor.untyped_storage().data_ptr(), ()):
            own = byte_range(tensor)
            if max(own.start, stale.start) < min(own.stop, stale.stop):
                refuse(
                    "writes something from the image to a tensor, and then reads that through "
                    "another that shares its memory. Read the tensor that was written."
                )

    def note_made(self, tensor: torch.Tensor) -> None:
        """Note an ordinary tensor that the module has made in this call."""
        self._made[id(tensor)] = tensor

    def note_change(self, tensor: torch.Tensor, changes_values: bool) -> None:
        """Note that PyTorch is about to change an ordinary tensor's values, or else its shape."""
        root = self.aliases.root(tensor)
        self._lifted.clear()
        if changes_values and id(root) not in self._made and id(root) not in self._saved:
            self._saved[id(root)] = root, root.detach().clone()

    def stores(self) -> Iterator[tuple[torch.Tensor, Entry]]:
        """Yield each ordinary tensor that is to get a new value after the pass, with that value."""
        adopted = {key: own for key, (own, _) in self._roots.items() if not isinstance(own, Traced)}
        for tensor in (adopted | {key: own for key, (own, _) in self._saved.items()}).values():
            yield tensor, self.read(tensor)

    def close(self) -> None:
        """Put back what PyTorch changed, since a call may be traced twice, or fail, or not run."""
        for tensor, before in self._saved.values():
            tensor.data.copy_(before)
        # The tracer and its values refer to each other, and would keep a copy of every weight.
        vars(self).clear()
