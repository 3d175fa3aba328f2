"""The training loop: each batch passes through a short list of steps."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jittor as jt

from ..intercept.nests import leaves
from ..ops.function import substituted


@dataclass
class Batch:
    """One batch, and what the steps have computed from it. `warming` is set in a warm-up."""

    x: Any
    y: Any
    warming: bool = False
    output: Any = None
    loss: Any = None
    activations: dict[str, jt.Var] = field(default_factory=dict)


class Step:
    """The base of steps that keep state. A step without state can be any function of a `Batch`."""

    def __call__(self, batch: Batch) -> None:
        raise NotImplementedError

    def summary(self) -> dict[str, float]:
        """Return this step's measures of the pass that has just ended."""
        return {}

    def preserved(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context that restores this step's state on exit, for a warm-up."""
        return contextlib.nullcontext()


@contextlib.contextmanager
def restoring(variables: Sequence[jt.Var], owner: Any = None, *names: str) -> Iterator[None]:
    """Restore the `variables`, and the attributes `names` of the owner, when the block ends."""
    before = {name: getattr(owner, name) for name in names}
    try:
        with substituted(variables, variables):
            yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


class OptimiserStep(Step):
    """The base of steps that change optimisers, whose state a warm-up must restore."""

    def __init__(self, *optimizers: jt.optim.Optimizer) -> None:
        self.optimizers = optimizers

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers:
                counts = [name for name, value in vars(optimizer).items() if isinstance(value, int)]
                held = {id(v): v for v in leaves(optimizer.param_groups) if isinstance(v, jt.Var)}
                stack.enter_context(restoring(list(held.values()), optimizer, *counts))
            yield


class Optimise(OptimiserStep):
    """Calls `step()` on each optimiser."""

    def __call__(self, batch: Batch) -> None:
        for optimizer in self.optimizers:
            optimizer.step()


class Loop:
    """Calls its steps in order on each batch."""

    def __init__(self, *steps: Callable[[Batch], None]) -> None:
        for step in steps:
            if not callable(step):
                raise TypeError(f"a step must be a function of a Batch, not {type(step).__name__}")
        self.steps = list(steps)

    def run(self, batches: Iterable[tuple[Any, Any]]) -> dict[str, float]:
        """Run one pass over (input, target) pairs. Return the steps' measures and "seconds"."""
        return self._run(batches, warming=False)

    def warm_up(self, batches: Any) -> None:
        """Compile a pass's kernels, then restore each `Step`. Plain functions are not undone."""
        if hasattr(batches, "examples"):
            examples = batches.examples()
        elif isinstance(batches, list):
            examples = [*batches[:1], *batches[-1:]]
        else:
            examples = itertools.islice(batches, 1)
        with contextlib.ExitStack() as stack:
            for step in self.steps:
                if isinstance(step, Step):
                    stack.enter_context(step.preserved())
            # Run twice: the first step compiles other kernels, with lazy initial values fused in.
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
    """Prints a row for each call of `add`, under headings, and keeps the rows in `rows`."""

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []

    def add(self, **columns: Any) -> None:
        """Print a row. A dict, such as the result of `Loop.run`, gives one column per entry."""
        row: dict[str, Any] = {}
        for name, value in columns.items():
            if isinstance(value, Mapping):
                row |= {f"{name} {key}": entry for key, entry in value.items()}
            else:
                row[name] = value
        if not self.rows or row.keys() != self.rows[-1].keys():
            print("  ".join(f"{name:>8}" for name in row))
        cells = {name: f"{v:.4g}" if isinstance(v, float) else str(v) for name, v in row.items()}
        print("  ".join(cell.rjust(max(len(name), 8)) for name, cell in cells.items()), flush=True)
        self.rows.append(row)
