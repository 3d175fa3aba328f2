"""The training loop: each batch passes through a short list of steps."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jittor as jt

from ..ops.function import substituted


@dataclass
class Batch:
    """What the steps pass along. In a warm-up, `warming` is set."""

    x: Any
    y: Any
    warming: bool = False
    output: Any = None
    loss: Any = None
    activations: dict[str, jt.Var] = field(default_factory=dict)


class Step:
    """Any function of a `Batch` serves as a step. One that keeps state has these methods too."""

    def __call__(self, batch: Batch) -> None:
        raise NotImplementedError

    def summary(self) -> dict[str, float]:
        """Its measures of the pass that has just ended."""
        return {}

    def preserved(self) -> contextlib.AbstractContextManager[Any]:
        """Undoes, on leaving, what calls inside have changed."""
        return contextlib.nullcontext()


@contextlib.contextmanager
def restoring(variables: Sequence[jt.Var], owner: Any = None, *names: str) -> Iterator[None]:
    """On leaving, these Vars and the owner's attributes have their old values."""
    before = {name: getattr(owner, name) for name in names}
    try:
        with substituted(variables, variables):
            yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


class Loop:
    def __init__(self, *steps: Callable[[Batch], None]) -> None:
        for step in steps:
            if not callable(step):
                raise TypeError(f"a step must be a function of a Batch, not {type(step).__name__}")
        self.steps = list(steps)

    def run(self, batches: Iterable[tuple[Any, Any]]) -> dict[str, float]:
        """One pass over pairs of input and target. Returns the steps' measures, and its seconds."""
        return self._run(batches, warming=False)

    def warm_up(self, batches: Any) -> None:
        """Compile all that a pass needs, and change nothing but what plain functions change."""
        if hasattr(batches, "examples"):
            examples = batches.examples()
        else:
            examples = (
                [*batches[:1], *batches[-1:]]
                if isinstance(batches, list)
                else itertools.islice(batches, 1)
            )
        with contextlib.ExitStack() as stack:
            for step in self.steps:
                if isinstance(step, Step):
                    stack.enter_context(step.preserved())
            # Twice, as a first step has lazy initial values fused into its kernels.
            self._run(itertools.chain(*[list(examples)] * 2), warming=True)

    def _run(self, batches: Iterable[tuple[Any, Any]], warming: bool) -> dict[str, float]:
        start = time.perf_counter()
        for x, y in batches:
            batch = Batch(x, y, warming)
            for step in self.steps:
                step(batch)
            del batch
            jt.sync_all()  # launches the graph, which keeps memory flat; it waits for no GPU
        jt.sync_all(True)
        found = [step.summary() for step in self.steps if isinstance(step, Step)]
        measures = {name: value for summary in found for name, value in summary.items()}
        return measures | {"seconds": time.perf_counter() - start}


class Table:
    """Prints a row for each call of `add`, under headings, and keeps the `rows`."""

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []

    def add(self, **columns: Any) -> None:
        """A dict, such as the result of `Loop.run`, gives a column for each of its entries."""
        row: dict[str, Any] = {}
        for name, value in columns.items():
            row |= (
                {f"{name} {k}": v for k, v in value.items()}
                if isinstance(value, Mapping)
                else {name: value}
            )
        if not self.rows or row.keys() != self.rows[-1].keys():
            print("  ".join(f"{name:>8}" for name in row))
        cells = (
            f"{value:.4g}" if isinstance(value, float) else str(value) for value in row.values()
        )
        print(
            "  ".join(c.rjust(max(len(name), 8)) for name, c in zip(row, cells, strict=True)),
            flush=True,
        )
        self.rows.append(row)
