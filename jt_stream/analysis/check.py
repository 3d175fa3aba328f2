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
from ..ops.function import derived, from_numpy, substituted, trainable
from ..stream.errors import UnstreamableError
from ..stream.module import Stream, engine_of, input_shapes
from ..stream.plan.memory.units import format_bytes
from ..stream.plan.report import Plan
from ..stream.trace.rules.pixels import chance_layers

#: In float64 the floor is Jittor's, which keeps some constants in float32, such as a mean's factor.
#: In float32 a ReLU or a pooling winner may flip, and with it a whole term of a gradient.
TOLERANCES = {"float64": 1e-5, "float32": 2e-2}
#: An array this much smaller than the largest of its kind is judged against that share of it. Such
#: a gradient, as of a bias before a norm, is zero but for rounding.
NEGLIGIBLE = {"float64": 1e-2, "float32": 1e-3}
MAX_WHOLE_BYTES = 2_000_000_000
SHAPE = (2, 3, 131, 163)
#: For modules that need a side that their strides divide, the size of ImageNet, or a larger one.
OTHER_SIZES = (128, 160), (224, 224), (256, 320)
OTHER_NDIMS: dict[int | None, tuple[int, ...]] = {1: (2, 1, 2048), 3: (1, 1, 32, 48, 48)}

Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class Report:
    """`errors` are relative L2 errors, by name. It is true if all are within `tolerance`."""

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
    """Run the module on a random image of `shape`, streamed and whole, and print how they compare.

    `shapes` are those of further inputs. Outputs, all gradients and running statistics are
    compared, in `dtype`, with dropout and stochastic depth off. The tile follows from the module,
    as does the image if the usual one does not suit it. A module that cannot be streamed raises
    `UnstreamableError`, with all the obstacles that can be found. The module is left as it was.
    The whole image always runs on the CPU. `axes` is as for `Stream.plan`, and alone it chooses a
    small signal or volume of one channel.
    """
    if dtype not in TOLERANCES:
        raise ValueError(f"dtype must be float64 or float32, not {dtype!r}")
    given = input_shapes(
        OTHER_NDIMS.get(axes, SHAPE) if shape is SHAPE else shape, *shapes, axes=axes
    )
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
    with _without_chance(module), jt.enable_grad():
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
    """The first inputs that stream, with several positions of the coarsest map if any have."""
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
    """About a third of the way that tiles must go, which a wide receptive field makes longer."""
    tile = []
    sides = max((own[2:] for own in shapes if len(own) == len(shapes[0])), key=math.prod)
    for side, stride, field in zip(sides, plan.stride, plan.receptive_field, strict=True):
        unit = math.ceil(stride)
        most = max((side - 1) // unit * unit, 1)  # a tile as long as the side would cut nothing
        tile.append(min(math.ceil((side + field / 2) / 3 / unit) * unit, most))
    return tuple(tile)


@contextlib.contextmanager
def _without_chance(module: jt.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for layer in chance_layers(module):
            undo.callback(setattr, layer, "p", layer.p)
            layer.p = 0
        yield


@contextlib.contextmanager
def _on_cpu(module: jt.Module) -> Iterator[None]:
    """On a GPU, Jittor's float32 convolutions round to TF32 and its float64 products fail."""
    with contextlib.ExitStack() as undo, jt.flag_scope(use_cuda=0):
        for layer in module.modules():  # one that was built for a GPU has no gradient on a CPU
            if isinstance(layer, jt.nn.Conv) and "depthwise_conv" in vars(layer):
                undo.callback(setattr, layer, "depthwise_conv", vars(layer).pop("depthwise_conv"))
        yield


def _results(
    run: Callable[..., Any], module: jt.Module, inputs: Sequence[NDArray[Any]], dtype: str
) -> list[dict[str, NDArray[Any]]]:
    """The outputs, the gradients and the running statistics, each by name."""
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
