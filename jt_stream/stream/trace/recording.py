"""What a running trace has noted so far, and how a rule refuses.

Jittor lets `stop_grad` and `assign` change a Var that others have already read, so a `Value` can
change until the trace ends. The tracer then freezes the values into a graph.
"""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import jittor as jt

from ...ops.threads import grad_is_off
from ..ir.ops import Op, Opaque
from ..ir.spec import TensorSpec

UNKNOWN_REMEDY = (
    "Write it with supported operations, declare its layer with js.register_layer (see "
    "docs/layers.md for both), or apply it to the streamed output."
)
GLOBAL_REMEDY = (
    "End the streamed module before it and apply it to the streamed output, as in "
    "`head(js.Stream(backbone)(image))`."
)


class Refusal(Exception):
    """Says what a layer does that cannot be streamed, and what to do about it."""


class ClassUse(NamedTuple):
    """A call that takes class numbers from the target."""

    classes: int
    ignore_index: int | None
    #: Whether the call divides by the number of pixels that name a class.
    divides: bool
    #: Whether the call gets the target's own values, with no arithmetic between.
    is_direct: bool


@dataclass
class Recording:
    """The state of one running trace."""

    #: The dtype of arithmetic.
    dtype: str = "float32"
    #: Whether a mask will leave positions out of the statistics.
    masked: bool = False
    module: jt.Module | None = None
    #: The messages so far if all refusals are being collected, or None to stop at the first.
    obstacles: list[str] | None = None
    #: The spatial axes of the image, as `Graph.spatial_ndim` counts them.
    spatial_ndim: int = 2
    #: How many rules are running.
    depth: int = 0
    #: The Vars, functions and arrays that operations name by their index.
    objects: list[Any] = field(default_factory=list)
    #: The refusals that were raised, kept in case the module catches them.
    refusals: list[Refusal] = field(default_factory=list)
    #: Summaries that move running statistics.
    effects: list[Value] = field(default_factory=list)
    class_uses: list[ClassUse] = field(default_factory=list)
    #: The spatial sizes of all maps so far.
    sizes: set[tuple[int, ...]] = field(default_factory=set)
    #: A cache of `planes.gathered`, so that each gather is recorded once.
    gathered: dict[Any, Value] = field(default_factory=dict)
    #: The notes of plain Vars, by `Var.id`. A proxy holds its own `note`.
    notes: dict[int, Any] = field(default_factory=dict)
    #: By Python's `id`, the Vars in which something from the image was stored.
    adopted: dict[int, Any] = field(default_factory=dict)
    #: Python's `id` of each Var that the module held at the start, and the next `Var.id` then.
    held: set[int] = field(default_factory=set)
    first_id: int = 0

    @property
    def axes(self) -> int:
        """The number of spatial axes of each value. A signal has two, with a single row."""
        return max(self.spatial_ndim, 2)

    def keep(self, item: Any) -> int:
        """Store an object for an operation to refer to, and return its index."""
        self.objects.append(item)
        return len(self.objects) - 1


RECORDING: ContextVar[Recording] = ContextVar("recording")


def recording() -> Recording:
    """Return the running trace's state, or a throwaway one for a proxy that outlived its trace."""
    return RECORDING.get(None) or Recording()


def refuse(reason: str) -> NoReturn:
    refusal = Refusal(reason)
    recording().refusals.append(refusal)
    raise refusal


@dataclass(eq=False)
class Value:
    """A map, a summary or a constant. Without an `op`, it is an *alias* of its one input.

    An alias costs nothing, and lets a view of a map stop its own gradient.
    """

    op: Op | None
    spec: TensorSpec
    inputs: tuple[Value, ...] = ()
    constants: tuple[Value | None, ...] = ()
    stopped: bool = field(default_factory=grad_is_off)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> str:
        return self.spec.dtype

    @property
    def size(self) -> tuple[int, ...]:
        return self.spec.size

    @property
    def operands(self) -> tuple[Value, ...]:
        return *self.inputs, *filter(None, self.constants)

    def alias(self) -> Value:
        return Value(None, self.spec, (self,))

    @property
    def root(self) -> Value:
        """The value at the end of a chain of aliases."""
        value = self
        while value.op is None:
            (value,) = value.inputs
        return value

    @property
    def is_replayed(self) -> bool:
        return isinstance(self.root.op, Opaque)
