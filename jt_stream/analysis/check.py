"""Compares a module's streamed results with those of stock Jittor on a whole, small image."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..intercept.nests import leaves
from ..ops.arguments import Size
from ..ops.foreign import Foreign
from ..ops.function import derived, from_numpy, substituted, trainable
from ..stream.errors import UnstreamableError
from ..stream.module import Stream, engine_of, input_shapes
from ..stream.plan.memory.units import format_bytes
from ..stream.plan.report import Plan
from ..stream.trace.rules.pixels import chance_layers

#: In float64 the floor is Jittor's, which keeps some constants in float32, such as a mean's factor.
#: In float32 a ReLU or a pooling winner may flip, and with it a whole term of a gradient.
TOLERANCES = {"float64": 1e-5, "float32": 2e-2}
#: An error is relative to at least this share of the largest array of its kind, since some
#: gradients, such as that of a bias before a norm, are zero but for rounding.
NEGLIGIBLE = {"float64": 1e-2, "float32": 1e-3}
MAX_WHOLE_BYTES = 2_000_000_000
SHAPE = (2, 3, 131, 163)
#: Sizes to try next, for modules that need a multiple of their stride, ImageNet's size, or more.
OTHER_SIZES = (128, 160), (224, 224), (256, 320)
DEFAULT_SHAPES: dict[int | None, tuple[int, ...]] = {1: (2, 1, 2048), 3: (1, 1, 32, 48, 48)}

Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class Report:
    """The relative L2 `errors` of a check, by name. It is true if all are within `tolerance`."""

    errors: dict[str, float]
    tolerance: float

    def __bool__(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())

    def __str__(self) -> str:
        width = max(map(len, self.errors)) + 2
        verdicts = {name: error <= self.tolerance for name, error in self.errors.items()}
        lines = [f"{'':<{width}}relative error"]
        for name, error in self.errors.items():
            lines.append(f"{name:<{width}}{error:<9.1e}{'ok' if verdicts[name] else 'DIFFERS'}")
        count = sum(verdicts.values())
        return "\n".join([*lines, f"{count} of {len(verdicts)} agree within {self.tolerance:.0e}"])


def check(
    module: jt.Module,
    shape: Sequence[int] = SHAPE,
    *shapes: Sequence[int],
    tile: Size | None = None,
    dtype: str = "float64",
    axes: int | None = None,
) -> Report:
    """Run a module on a random image of `shape`, streamed and whole, and print how they compare.

    `shapes` are the shapes of further inputs. Outputs, all gradients and running statistics are
    compared, in `dtype`, with dropout and stochastic depth off. The tile is chosen to suit the
    module, and so is the image if the default does not. A module that cannot be streamed raises
    `UnstreamableError`, with all the obstacles that can be found. The module is left as it was. The
    whole image always runs on the CPU. `axes` is as for `Stream.plan`, and without a shape it
    chooses a small signal or volume of one channel.
    """
    if dtype not in TOLERANCES:
        raise ValueError(f"dtype must be float64 or float32, not {dtype!r}")
    shape = DEFAULT_SHAPES.get(axes, SHAPE) if shape is SHAPE else shape
    given = input_shapes(shape, *shapes, axes=axes)
    ndim = len(given[0]) - 2
    others: list[Shapes] = [[(*SHAPE[:2], *size)] for size in OTHER_SIZES]
    given, usual = _suitable(module, [given, *others] if given == [SHAPE] else [given])
    stream = Stream(module, tile or _tile(usual, given), tf32=False)
    plan = stream.plan(*given, axes=ndim)
    if (need := plan.whole_image_bytes) > MAX_WHOLE_BYTES:
        raise ValueError(
            f"the whole-image run at {given[0]} would take {format_bytes(need)} or more, and the "
            f"limit is {format_bytes(MAX_WHOLE_BYTES)}. A few hundred pixels a side are enough."
        )
    print(" and ".join(map(str, given)), f"in {' x '.join(map(str, plan.tiles))} tiles", flush=True)
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=own) for own in given]
    with _without_dropout(module), jt.enable_grad():
        got = _results(stream, module, inputs, dtype)
        with _on_cpu(module):
            want = _results(module, module, inputs, dtype)
    errors = {}
    for kind, expected in zip(got, want, strict=True):
        sizes = {name: float(np.linalg.norm(array)) for name, array in expected.items()}
        floor = max([*sizes.values(), 1e-300]) * NEGLIGIBLE[dtype]
        for name, array in expected.items():
            errors[name] = float(np.linalg.norm(kind[name] - array) / max(sizes[name], floor))
    report = Report(errors, TOLERANCES[dtype])
    print(report)
    return report


def _suitable(module: jt.Module, choices: Sequence[Shapes]) -> tuple[Shapes, Plan]:
    """Return the first shapes that stream, and their plan. Prefer sides of 3 strides or more."""
    stream, obstacles, small = Stream(module), [], []
    for shapes in choices:
        if found := engine_of(stream).obstacles(*shapes):
            obstacles.append(found)
            continue
        plan = stream.plan(*shapes, axes=len(shapes[0]) - 2)
        if 3 * max(plan.stride) <= min(shapes[0][2:]):
            return shapes, plan
        small.append((shapes, plan))
    if small:
        return small[-1]
    fewest = min(obstacles, key=len)
    raise UnstreamableError("\n".join(fewest))


def _tile(plan: Plan, shapes: Shapes) -> tuple[int, ...]:
    """Choose a tile that takes about three steps to cover each side and half a receptive field."""
    tile = []
    sides = max((own[2:] for own in shapes if len(own) == len(shapes[0])), key=math.prod)
    for side, stride, field in zip(sides, plan.stride, plan.receptive_field, strict=True):
        unit = math.ceil(stride)
        most = max((side - 1) // unit * unit, 1)  # a tile as long as the side would cut nothing
        tile.append(min(math.ceil((side + field / 2) / 3 / unit) * unit, most))
    return tuple(tile)


@contextlib.contextmanager
def _without_dropout(module: jt.Module) -> Iterator[None]:
    """Turn off dropout and stochastic depth for a block."""
    with contextlib.ExitStack() as undo:
        for layer in chance_layers(module):
            undo.callback(setattr, layer, "p", layer.p)
            layer.p = 0
        for layer in module.modules():
            if isinstance(layer, Foreign):
                undo.callback(setattr, layer, "is_deterministic", layer.is_deterministic)
                layer.is_deterministic = True
        yield


@contextlib.contextmanager
def _on_cpu(module: jt.Module) -> Iterator[None]:
    """Run a block on the CPU. On a GPU, Jittor rounds to TF32 and its float64 products fail."""
    with contextlib.ExitStack() as undo, jt.flag_scope(use_cuda=0):
        for layer in module.modules():  # a depthwise Conv built for a GPU has no CPU gradient
            if isinstance(layer, jt.nn.Conv) and "depthwise_conv" in vars(layer):
                undo.callback(setattr, layer, "depthwise_conv", vars(layer).pop("depthwise_conv"))
        yield


def _results(
    run: Callable[..., Any], module: jt.Module, inputs: Sequence[NDArray[Any]], dtype: str
) -> list[dict[str, NDArray[Any]]]:
    """Run the model, and return its outputs, gradients and running statistics, each by name."""
    named = {name: p for name, p in module.named_parameters() if p.dtype.is_float()}
    copies = [derived(from_numpy(p.numpy(), dtype), p) for p in named.values()]
    with substituted(list(named.values()), copies):
        given = [from_numpy(own, dtype) for own in inputs]
        targets = {f"input {i}" if i > 1 else "image": x for i, x in enumerate(given, 1)}
        targets |= {name: p for name, p in named.items() if trainable(p)}
        outputs = [part for part in leaves(run(*given)) if isinstance(part, jt.Var)]
        jt.sync(outputs)
        rng = np.random.default_rng(1)
        terms = [y * from_numpy(rng.normal(size=tuple(y.shape)), dtype) for y in outputs]
        grads = jt.grad(sum(term.sum() for term in terms), list(targets.values()))
        kinds = (
            {f"output {i}" if len(outputs) > 1 else "output": y for i, y in enumerate(outputs)},
            {f"gradient of {name}": grad for name, grad in zip(targets, grads, strict=True)},
            {name: p for name, p in named.items() if ".running_" in f".{name}"},
        )
        jt.sync([var for kind in kinds for var in kind.values()])
        return [{name: var.numpy().astype(float) for name, var in kind.items()} for kind in kinds]
