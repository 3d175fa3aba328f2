"""`Operation`: what the tracer needs to know about an ATen operation, read from its schema."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..intercept.nests import leaves
from .registry import COMPOSITE, GROWING, REWRITES, RULES

aten = torch.ops.aten

#: Composite operations that are decomposed when their result is as large as a map.
_GROWING_COMPOSITES = {"meshgrid", "expand_as", "broadcast_to", "tile", "rsub"}
_END_IT = "Write it with the operations in docs/pytorch.md, or apply it to the streamed output."
_MASK_IT = "Multiply by the condition or use torch.where, in place of selecting by it."


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(own.name, str(own.type)) for own in op._schema.arguments]


class Operation:
    """One overload of an ATen operation, with the rule or the rewrite that we have for it."""

    def __init__(self, op: Any) -> None:
        self.op, self.name = op, op.overloadpacket.__name__
        self._arguments, tags = op._schema.arguments, op.tags
        names = [op.__name__, self.name] if op.namespace == "aten" else []
        #: The places among the arguments that it writes to.
        self.written = [i for i, own in enumerate(self._arguments) if own.is_write]
        names = [own for own in names if not self.written or self.name.endswith("_")]
        self.rule = next((RULES[own] for own in names if own in RULES), None)
        self.rewrite = next((REWRITES[own] for own in names if own in REWRITES), None)
        self.is_resize = "upsample_" in self.name and not self.written
        self.grows = self.is_resize or not (GROWING | _GROWING_COMPOSITES).isdisjoint(names)
        is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), COMPOSITE)
        self.functional = None if torch.Tag.inplace_view in tags else self._functional_form()
        self.is_decomposed = is_composite and not (self.rule or self.functional)
        self.reads_values = torch.Tag.data_dependent_output in tags or self.name == "is_nonzero"
        self.has_unknown_shape = torch.Tag.dynamic_output_shape in tags and not self.rule
        self.remedy = _MASK_IT if self.has_unknown_shape else _END_IT
        self.detaches, self.is_fresh = self.name == "detach", self.name == "lift_fresh"
        takes_tensors = any("Tensor" in kind for _, kind in _signature(op))
        self.is_factory = self.name.endswith("_like") or not takes_tensors
        self.changes_shape = torch.Tag.inplace_view in tags
        self.is_dropout = self.name.rstrip("_").endswith("dropout") and is_composite

    def _functional_form(self) -> Any:
        """Return the overload that gives what this one writes to its first argument, or None."""
        if self.written != [0]:
            return None
        packet = getattr(aten, self.name.removesuffix("_"), None)
        overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
        same = (own for own in overloads if _signature(own) == _signature(self.op))
        return next((own for own in same if not own._schema.is_mutable), None)

    def complete(self, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return a call's arguments with the positional ones that it left at their defaults."""
        missing = (own for own in self._arguments[len(args) :] if not own.kwarg_only)
        return (*args, *(own.default_value for own in missing)), kwargs

    def written_tensors(self, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """Return the tensors of a completed call that it changes."""
        names = [self._arguments[i].name for i in self.written if i >= len(args)]
        return leaves([[args[i] for i in self.written if i < len(args)], *map(kwargs.get, names)])


operation_of = functools.cache(Operation)
