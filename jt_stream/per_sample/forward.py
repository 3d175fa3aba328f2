"""`ForwardPass`, which runs a model once with hooks that catch per-sample gradients."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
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


class _GradientHook(jt.Function):
    """Returns `values`, and in the backward pass calls `receive(index, gradient)` for each."""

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


class _VjpSeed(jt.Function):
    """A dummy loss with given gradients, which makes `jt.grad` a vector-Jacobian product."""

    def __init__(self, grads: Grads) -> None:
        self._grads = grads

    def execute(self, *_: jt.Var) -> jt.Var:
        return jt.zeros(1)

    def grad(self, _: jt.Var) -> Grads:
        return self._grads


class HookState:
    """The state that one pass's hooks share. It holds none of their Vars, so they are freed."""

    def __init__(self) -> None:
        #: A dummy input of every hook. Asking for its gradient makes Jittor run them all.
        self.root = from_numpy(np.zeros((1, 1)), "float32")
        self.uses: Counter[str] = Counter()
        #: The parameters that the model used without going through their `Tracked` stand-in.
        self.untracked: set[str] = set()
        self.accumulator: Any = None

    def use(self, name: str) -> jt.Var:
        """Count one use of a parameter, and return the root for that use's hook."""
        self.uses[name] += 1
        return self.root

    def copies(self, name: str, value: jt.Var, count: int) -> jt.Var:
        """Return a copy of a parameter for each sample, whose gradient goes to the accumulator."""
        copies = value.broadcast([count, *value.shape])
        hook = _GradientHook([copies], lambda _, grad: self.accumulator.add(name, grad))
        return hook(self.use(name))[0]


def map_vars(nest: Any, change: Callable[[jt.Var], Any]) -> Any:
    """Apply `change` to each Var in a nest, and leave the other leaves as they are."""
    return substitute(nest, lambda leaf: change(leaf) if isinstance(leaf, jt.Var) else leaf)


def _forget_tracked(model: jt.Module) -> None:
    """Replace the `Tracked` values that layers stored in their attributes by plain Vars."""
    for layer in model.modules():
        vars(layer).update({k: v.value for k, v in vars(layer).items() if is_tracked(v)})


class ForwardPass:
    """One run of a model on `count` samples. `backward` can then be called more than once."""

    def __init__(self, model: jt.Module, inputs: Sequence[Any], count: int) -> None:
        self.count, self._hooks = count, HookState()
        self._patch: Any = None
        by_id = {id(p): (name, p) for name, p in reversed(model.named_parameters()) if trainable(p)}
        self.parameters = dict(reversed(by_id.values()))
        self._values = {name: p.detach().stop_grad() for name, p in self.parameters.items()}
        objects: dict[int, Any] = {id(p): self._tracked(n) for n, p in self.parameters.items()}
        objects[id(Stream.execute)] = lambda stream, *args, **kw: self._stream(stream, *args, **kw)
        # Detect a parameter that the model reaches in another way, such as through a list.
        with self._detecting_uses(self._hooks.root, self._hooks.untracked):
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

    def _detecting_uses(self, root: jt.Var, used: set[str]) -> AbstractContextManager[None]:
        """Hook all parameters in a block. Taking the root's gradient fills in the names `used`."""
        names = list(self._values)
        hook = _GradientHook(list(self._values.values()), lambda i, _: used.add(names[i]))
        return substituted(list(self.parameters.values()), hook(root))

    @contextmanager
    def forbidding_parameters(self, culprit: str) -> Iterator[jt.Var]:
        """Refuse any use of a parameter in a block, which must take the yielded root's gradient."""
        root, used = from_numpy(np.zeros((1, 1)), "float32"), set[str]()
        with self._detecting_uses(root, used):
            yield root
        if used:
            raise ValueError(
                f"No per-sample gradient: {culprit} {', '.join(map(repr, sorted(used)))}. Apply "
                "it inside the model, and leave weight decay to the optimiser."
            )

    def _tracked(self, name: str) -> Tracked:
        value = self._values[name]
        copies = functools.partial(self._hooks.copies, name, value, self.count)
        tracked = Tracked(value, copies, [name], self.count)
        tracked.hooks = self._hooks
        return tracked

    def _stream(self, stream: Stream, image: Any, **arguments: Any) -> Any:
        """Replace `Stream.execute`: stream each sample alone, with its own hooked parameters."""
        with self._patch.suspended():
            own = {id(p) for p in stream.parameters()}
            names = [name for name, p in self.parameters.items() if id(p) in own]
            self._hooks.uses.update(names)
            results = [
                self._stream_one(stream, names, row, image, arguments) for row in range(self.count)
            ]
        joined = (jt.concat(parts) for parts in zip(*map(leaves, results), strict=True))
        return substitute(results[0], lambda _: next(joined))

    def _stream_one(
        self, stream: Stream, names: Sequence[str], row: int, image: Any, arguments: Any
    ) -> Any:
        hooks = self._hooks

        def sample(part: Any) -> Any:
            if isinstance(part, Image) or not hasattr(part, "shape"):
                return part
            if part.shape[0] != self.count:
                raise ValueError(
                    f"a Stream gets {part.shape[0]} samples, and the batch has {self.count}"
                )
            one = part[row : row + 1]
            return derived(one, part) if isinstance(part, jt.Var) else one

        hook = _GradientHook(
            [self._values[n] for n in names],
            lambda i, g: hooks.accumulator.add(names[i], g.unsqueeze(0), row),
        )
        with substituted([self.parameters[name] for name in names], hook(hooks.root)):
            own = {k: v if k == "mask" else substitute(v, sample) for k, v in arguments.items()}
            return stream(sample(image), **own)

    def backward(
        self,
        kind: type[Accumulator],
        upstream: Grads,
        targets: Sequence[jt.Var] = (),
        keep: bool = False,
    ) -> tuple[Any, list[jt.Var]]:
        """Backpropagate `upstream`. Return an accumulator of `kind` and the targets' gradients."""
        hooks = self._hooks
        hooks.accumulator = accumulator = kind(self._values, hooks.uses, self.count)
        # Zeros for the targets, or Jittor would warn of any that the outputs do not reach.
        seed = _VjpSeed([*upstream, *(jt.zeros_like(var) for var in (hooks.root, *targets))])
        grads = jt.grad(seed(*self.outputs, hooks.root, *targets), [hooks.root, *targets], keep)
        hooks.accumulator = None
        if hooks.untracked:
            names = ", ".join(map(repr, sorted(hooks.untracked)))
            raise ValueError(
                f"No per-sample gradient: the model also holds {names} in a list or closure. "
                f"{REMEDY}"
            )
        return accumulator, grads[1:]
