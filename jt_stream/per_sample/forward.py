"""Runs an unmodified model once, so that any number of backward passes can fill an accumulator."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jittor as jt
import numpy as np

from ..images import Image
from ..intercept.nests import leaves, substitute
from ..intercept.sites import owners_of
from ..ops.function import Grads, derived, from_numpy, substituted, trainable
from ..stream.module import Stream
from . import elementwise, layers  # noqa: F401  (importing them registers the rules)
from .accumulators import Accumulator
from .tracked import RULES, NoRule, Tracked, is_tracked

REMEDY = "Freeze it with stop_grad(), or use it in a way that docs/per-sample.md lists."


class _Outlet(jt.Function):
    """Gives these values, and hands the index and gradient of each to `receive`."""

    def __init__(self, values: Sequence[jt.Var], receive: Callable[[int, jt.Var], None]) -> None:
        self._values, self._receive = values, receive

    def __call__(self, root: jt.Var) -> Any:
        return super().__call__(root.clone())  # Jittor lets our None wipe the root's gradient

    def execute(self, _: jt.Var) -> list[jt.Var]:
        values, self._values = self._values, ()
        return list(values)

    def grad(self, *upstream: jt.Var | None) -> None:
        for index, grad in enumerate(upstream):
            if grad is not None:
                self._receive(index, grad)


class _Seed(jt.Function):
    """A stand-in loss, whose gradient by each of its arguments is given."""

    def __init__(self, grads: Grads) -> None:
        self._grads = grads

    def execute(self, *_: jt.Var) -> jt.Var:
        return jt.zeros(1)

    def grad(self, _: jt.Var) -> Grads:
        return self._grads


class Book:
    """What the graph's Functions share. It holds no Var made by them, so they can be freed."""

    def __init__(self) -> None:
        #: Every use of a parameter takes this in, so its gradient draws Jittor through them all.
        self.root = from_numpy(np.zeros((1, 1)), "float32")
        self.uses: Counter[str] = Counter()
        self.strays: set[str] = set()
        self.accumulator: Any = None

    def use(self, name: str) -> jt.Var:
        self.uses[name] += 1
        return self.root

    def copies(self, name: str, value: jt.Var, count: int) -> jt.Var:
        outlet = _Outlet(
            [value.broadcast([count, *value.shape])], lambda _, g: self.accumulator.add(name, g)
        )
        return outlet(self.use(name))[0]


def _forget_tracked(model: jt.Module) -> None:
    """What a layer computed from a parameter and kept becomes a plain value."""
    for layer in model.modules():
        vars(layer).update({k: v.value for k, v in vars(layer).items() if is_tracked(v)})


class Forward:
    def __init__(self, model: jt.Module, inputs: Sequence[Any], count: int) -> None:
        self.count, self._book = count, Book()
        self._patch: Any = None
        by_id = {id(p): (name, p) for name, p in reversed(model.named_parameters()) if trainable(p)}
        self.parameters = dict(reversed(by_id.values()))
        self._values = {name: p.detach().stop_grad() for name, p in self.parameters.items()}
        objects: dict[int, Any] = {id(p): self._tracked(n) for n, p in self.parameters.items()}
        objects[id(Stream.execute)] = lambda stream, *args, **kw: self._stream(stream, *args, **kw)
        # A parameter that the model reaches in another way, as through a list, tells on itself.
        with self._alarmed(self._book.root, self._book.strays):
            try:
                with RULES.active([*owners_of(model), Stream], objects) as self._patch:
                    self.output = model(*inputs)
                if any(map(is_tracked, leaves(self.output))):
                    raise NoRule("meets no Var whose first axis is the batch", self.output)
            except NoRule as error:
                raise ValueError(f"No per-sample gradient: {error}. {REMEDY}") from error
            finally:
                self._patch = None
                _forget_tracked(model)
        self.outputs = [part for part in leaves(self.output) if isinstance(part, jt.Var)]
        if not self.outputs or any(y.shape[0] != count for y in self.outputs):
            shapes = ", ".join(str(tuple(y.shape)) for y in self.outputs)
            raise ValueError(
                f"the model must return Vars whose first axis is the batch of {count}, not {shapes}"
            )

    def _alarmed(self, root: jt.Var, strays: set[str]) -> contextlib.AbstractContextManager[None]:
        """A parameter used inside adds its name to `strays`, when the root's gradient is taken."""
        names = list(self._values)
        alarms = _Outlet(list(self._values.values()), lambda i, _: strays.add(names[i]))(root)
        return substituted(list(self.parameters.values()), alarms)

    @contextlib.contextmanager
    def watched(self, culprit: str) -> Iterator[jt.Var]:
        """Refuses any use of a parameter inside. Gradients taken there must include the root's."""
        root, strays = from_numpy(np.zeros((1, 1)), "float32"), set[str]()
        with self._alarmed(root, strays):
            yield root
        if strays:
            raise ValueError(
                f"No per-sample gradient: {culprit} {', '.join(map(repr, sorted(strays)))}. Apply "
                "it inside the model, and leave weight decay to the optimiser."
            )

    def _tracked(self, name: str) -> Tracked:
        value = self._values[name]
        tracked = Tracked(
            value, functools.partial(self._book.copies, name, value, self.count), [name], self.count
        )
        tracked.owner = self._book
        return tracked

    def _stream(self, stream: Stream, image: Any, **arguments: Any) -> Any:
        """Each sample is streamed alone, with parameters of its own."""
        with self._patch.suspended():
            own = {id(p) for p in stream.parameters()}
            names = [name for name, p in self.parameters.items() if id(p) in own]
            self._book.uses.update(names)
            results = [
                self._stream_one(stream, names, row, image, arguments) for row in range(self.count)
            ]
        joined = (jt.concat(parts) for parts in zip(*map(leaves, results), strict=True))
        return substitute(results[0], lambda _: next(joined))

    def _stream_one(
        self, stream: Stream, names: Sequence[str], row: int, image: Any, arguments: Any
    ) -> Any:
        book = self._book

        def sample(part: Any) -> Any:
            if isinstance(part, Image) or not hasattr(part, "shape"):
                return part
            if part.shape[0] != self.count:
                raise ValueError(
                    f"a Stream gets {part.shape[0]} samples, and the batch has {self.count}"
                )
            return (
                derived(part[row : row + 1], part)
                if isinstance(part, jt.Var)
                else part[row : row + 1]
            )

        outlet = _Outlet(
            [self._values[n] for n in names],
            lambda i, g: book.accumulator.add(names[i], g.unsqueeze(0), row),
        )
        with substituted([self.parameters[name] for name in names], outlet(book.root)):
            own = {k: v if k == "mask" else substitute(v, sample) for k, v in arguments.items()}
            return stream(sample(image), **own)

    def backward(
        self,
        kind: type[Accumulator],
        upstream: Grads,
        targets: Sequence[jt.Var] = (),
        keep: bool = False,
    ) -> tuple[Any, list[jt.Var]]:
        """A accumulator, filled from the outputs' gradients, and the gradients of `targets`."""
        book = self._book
        book.accumulator = accumulator = kind(self._values, book.uses, self.count)
        # Zeros for the targets, or Jittor would warn of any that the outputs do not reach.
        seed = _Seed([*upstream, *(jt.zeros_like(var) for var in (book.root, *targets))])
        grads = jt.grad(seed(*self.outputs, book.root, *targets), [book.root, *targets], keep)
        book.accumulator = None
        if book.strays:
            names = ", ".join(map(repr, sorted(book.strays)))
            raise ValueError(
                f"No per-sample gradient: the model also holds {names} in a list or closure. {REMEDY}"
            )
        return accumulator, grads[1:]
