"""What a running trace has noted so far, and how a rule refuses.

Jittor lets `stop_grad` and `assign` change a Var that others have already read, so a `Value` can
change until the trace ends. The tracer then freezes the values into a graph.
"""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import jittor as jt

from ..ir.layout import Layout, TensorSpec
from ..ir.ops import Op

UNKNOWN_MEND = (
    "Write it with supported operations, declare its layer with js.register_layer (see "
    "docs/layers.md for both), or apply it to the streamed output."
)
GLOBAL_MEND = (
    "End the streamed module before it and apply it to the streamed output, as in "
    "`head(js.Stream(backbone)(image))`."
)


class Refusal(Exception):
    """What a layer does that cannot be streamed, and what to do about it."""


class ClassUse(NamedTuple):
    """A call that takes class numbers from the target."""

    classes: int
    ignore_index: int | None
    #: Whether it divides by the pixels that name a class.
    divides: bool
    #: Whether it gets the target's own values, with no arithmetic between.
    is_direct: bool


@dataclass
class Recording:
    #: Whether a mask will leave positions out of the statistics.
    masked: bool = False
    #: Whether a pool over a whole map may become a summary, and whether one did.
    may_summarise: bool = True
    summarised: bool = False
    #: The Vars, functions and arrays that operations name by their index.
    objects: list[Any] = field(default_factory=list)
    #: Kept in case the module catches them.
    refusals: list[Refusal] = field(default_factory=list)
    #: Summaries that move running statistics.
    effects: list[Value] = field(default_factory=list)
    class_uses: list[ClassUse] = field(default_factory=list)

    def keep(self, item: Any) -> int:
        self.objects.append(item)
        return len(self.objects) - 1


RECORDING: ContextVar[Recording] = ContextVar("recording")


def recording() -> Recording:
    """That of the running trace. What is done to a proxy that outlived its trace is dropped."""
    return RECORDING.get(None) or Recording()


def refuse(reason: str) -> NoReturn:
    refusal = Refusal(reason)
    recording().refusals.append(refusal)
    raise refusal


@dataclass(eq=False)
class Value:
    """A map, a summary or a constant. Without an `op`, it is its one input in another layout."""

    op: Op | None
    spec: TensorSpec
    inputs: tuple[Value, ...] = ()
    constants: tuple[Value | None, ...] = ()
    stopped: bool = field(default_factory=lambda: bool(jt.flags.no_grad))
    #: For a map with its channels last, the same map as NCHW, which our kernels can take.
    twin: Value | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> str:
        return self.spec.dtype

    @property
    def layout(self) -> Layout:
        """Refuses a map whose rows and columns are merged. `spec.layout` does not."""
        if not self.spec.layout.is_apart:
            refuse(
                "merges the rows and columns, and then does more than a sum, mean or extreme over "
                "them. Leave those two axes whole."
            )
        return self.spec.layout

    @property
    def spatial(self) -> tuple[int, ...]:
        return self.layout.spatial

    @property
    def size(self) -> tuple[int, int]:
        height, width = self.layout.size
        return height, width

    @property
    def is_nchw(self) -> bool:
        return self.spec.layout.is_planar

    @property
    def operands(self) -> tuple[Value, ...]:
        return *self.inputs, *filter(None, self.constants)

    def stop(self) -> None:
        self.stopped = True
        if self.twin:
            self.twin.stop()
