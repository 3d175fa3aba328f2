"""`Stream`, the module that users wrap around their own."""

from __future__ import annotations

import gc
import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jittor as jt
import numpy as np

from ..images.base import MAX_SIDE
from ..kernels.calls.launch import FLOATS
from ..ops.arguments import Size, integers, per_channel, sizes
from ..ops.foreign import is_pytorch_module
from ..ops.function import trainable
from ..ops.threads import grad_is_off
from .compiler import Compiler
from .engine import Engine
from .plan.memory.policy import Budget
from .plan.memory.units import parse_bytes
from .plan.report import Plan
from .plan.schedule import Schedule

#: The attributes that belong to a Stream itself, besides those with two leading underscores, in
#: which Jittor keeps hooks.
_OWN = ("_engine", "_may_warn", "_requires_grad")
#: Stands for the first input when all are passed by name.
_BY_NAME = object()


class Stream(jt.Module):
    """Runs `module` on an image tile by tile, with the results and gradients of a whole-image run.

    Call it on a `jt.Var`, a NumPy array or a memory map, of images (N, C, H, W), volumes
    (N, C, D, H, W) or signals (N, C, L), or on the result of `open_image` or `open_volume`. uint8
    and uint16 pixels are divided by 255 and 65535, an opened volume keeps its file's values, and
    then all become `(x - mean) / std`. `tile` is an int or one for each axis, in pixels of the
    image; it sets the memory used, not the result.
    Without one it follows from the module, or from `memory`, such as "2GB" for the whole process.
    Memory that the tile leaves over keeps activations, so that the backward pass recomputes less.
    `dtype` "float16" or "bfloat16" stores activations in half precision. `scratch` is the folder
    for what does not stay in memory, by default the system's temporary one. `mask` is the default
    of each call. With `distribute="blocks"`, the ranks of an MPI job share the work on each image.
    On a GPU, `memory` counts the GPU, and float32 convolutions round their inputs to 11 bits, as
    Jittor's do, unless `tf32=False`. `normalise` says whether `mean` and `std` apply to "all"
    images of a call that have the first one's channels, or to the "first" alone.

    A module that cannot be streamed exactly raises `UnstreamableError` before any pixel is read.
    The parameters and attributes are the module's own, to read, replace and delete. A subclass
    keeps an attribute for itself only if the module has none of that name.
    """

    def __init__(
        self,
        module: jt.Module,
        tile: Size | None = None,
        *,
        memory: str | int | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        dtype: Any = None,
        scratch: str | os.PathLike[str] | None = None,
        mask: Any = None,
        distribute: str | None = None,
        tf32: bool = True,
        normalise: str | None = None,
    ) -> None:
        if is_pytorch_module(module):
            raise TypeError(
                f"{type(module).__name__} is a PyTorch module. Train it with "
                "jt_stream.torch.Stream(module), or wrap it in js.from_torch(module) for js.Stream "
                "and js.check."
            )
        if not isinstance(module, jt.Module) or isinstance(module, jt.Function):
            raise TypeError(
                f"Stream takes a jt.Module, not {type(module).__name__}. Put a list of layers or a "
                "function in a jt.nn.Sequential."
            )
        dtype = None if dtype is None else getattr(dtype, "__name__", str(dtype))
        if dtype not in (None, *FLOATS):
            raise ValueError(f"dtype must be one of {', '.join(FLOATS)}, not {dtype!r}")
        folder = None if scratch is None else os.fspath(scratch)
        if folder is not None and not os.path.isdir(folder):
            raise NotADirectoryError(f"scratch={folder!r} is not a folder. Create it first.")
        if distribute not in (None, "blocks"):
            raise ValueError(f'distribute must be "blocks" or None, not {distribute!r}')
        if normalise not in (None, "all", "first"):
            raise ValueError(f'normalise must be "all", "first" or None, not {normalise!r}')
        self._may_warn = True
        if tile is not None:
            tile = sizes("tile", tile, len(integers("tile", tile, (1, 2, 3), 1)), most=MAX_SIDE)
        budget = None if memory is None else Budget(parse_bytes(memory))
        self._engine = Engine(
            module,
            Compiler(tile, budget, dtype, folder, bool(tf32)),
            per_channel("mean", mean, 0),
            per_channel("std", std, 1),
            normalise,
            mask,
            shared=distribute is not None,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_by_name = not args and "image" not in kwargs and type(self).execute is Stream.execute
        return super().__call__(*((_BY_NAME,) if is_by_name and kwargs else args), **kwargs)

    def execute(
        self,
        image: Any,
        *inputs: Any,
        target: Any = None,
        loss: Callable[[Any, jt.Var], Any] | None = None,
        out: Any = None,
        mask: Any = None,
        **named: Any,
    ) -> Any:
        """Return `module(image, *inputs, **named)`, or with a `target`, `loss(that, target)`.

        Every image among the arguments is read tile by tile, as is the target. With `out`, an
        array, a memory map or the path of a .tif or .nii.gz, the result is written there and has no
        gradient. `mask` is "tissue", a .geojson file, or an array or opened image of any
        resolution. Positions that it leaves out are zero in returned maps, count in no pooling,
        statistic or loss, and are not computed. The same goes for the missing pixels of an opened
        image or a masked array.
        """
        module = self._engine.module
        if self._may_warn and out is None and not grad_is_off():
            self._may_warn = False
            _warn_if_frozen(module)
        args = inputs if image is _BY_NAME else (image, *inputs)
        target = route_keywords(module.execute, args, named, target, loss, mask)
        return self._engine.call(args, named, target=target, loss=loss, out=out, mask=mask)[0]

    def plan(self, shape: Sequence[int], *shapes: Sequence[int], axes: int | None = None) -> Plan:
        """Return the plan for an image of shape (N, C, H, W) or (C, H, W). Print it for a summary.

        A shape of five numbers is a volume's. For a shorter shape of a volume, or for a signal,
        give the number of spatial `axes`. `shapes` are those of the module's further inputs.
        """
        return Plan(self._engine.schedule(*input_shapes(shape, *shapes, axes=axes)))

    def unwrap(self) -> jt.Module:
        """Return the module that is streamed: the very object, not a copy."""
        return self._engine.module

    # To Jittor's walks over parameters, and for attributes, a Stream is the module inside it.

    def dfs(
        self, parents: Any, k: Any, callback: Any, callback_leave: Any = None, recurse: bool = True
    ) -> None:
        self._engine.module.dfs(parents, k, callback, callback_leave, recurse)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("__") or key == "_engine":
            raise AttributeError(key)
        return getattr(self._engine.module, key)

    def _is_own(self, key: str) -> bool:
        if key.startswith("__") or key in (*_OWN, *vars(self)) or "_engine" not in vars(self):
            return True
        if hasattr(type(self), key):
            return key not in vars(self._engine.module)
        return type(self) is not Stream and not hasattr(self._engine.module, key)

    def __setattr__(self, key: str, value: Any) -> None:
        if self._is_own(key):
            super().__setattr__(key, value)
        else:
            setattr(self._engine.module, key, value)

    def __delattr__(self, key: str) -> None:
        if self._is_own(key):
            super().__delattr__(key)
        else:
            delattr(self._engine.module, key)

    def register_buffer(self, *args: Any, **kwargs: Any) -> Any:
        return self._engine.module.register_buffer(*args, **kwargs)

    def train(self) -> Stream:
        self._engine.module.train()
        return self

    def eval(self) -> Stream:
        self._may_warn = False
        self._engine.module.eval()
        return self


def input_shapes(*shapes: Any, axes: int | None = None) -> list[tuple[int, ...]]:
    """Check the shapes that a user gives, singly or in a list, and give each image a batch axis."""
    if axes not in (None, 1, 2, 3):
        raise ValueError(
            f"axes must be 1 for a signal, 2 for an image or 3 for a volume, not {axes!r}"
        )
    if len(shapes) == 1 and isinstance(shapes[0], list | tuple) and np.ndim(shapes[0][:1]) == 2:
        shapes = tuple(shapes[0])
    first = integers("shape", shapes[0], (axes + 1, axes + 2) if axes else (3, 4, 5), 1)
    ndim = axes or max(len(first) - 2, 2)
    others = [integers("shape", own, (1, 2, 3, 4, 5), 1) for own in shapes[1:]]
    return [
        (1, *own) if len(own) == ndim + 1 and (ndim > 1 or not number) else own
        for number, own in enumerate([first, *others])
    ]


def route_keywords(
    forward: Callable[..., Any],
    args: Sequence[Any],
    named: dict[str, Any],
    target: Any,
    loss: Any,
    mask: Any,
) -> Any:
    """Settle `target=` and `mask=` for a module whose `forward` has parameters of those names.

    A target without a loss moves to the `named` arguments. Returns the target that is left.
    """
    if target is None and mask is None:
        return None
    parameters = list(inspect.signature(forward).parameters)
    if mask is not None and "mask" in parameters[len(args) :]:
        raise TypeError(
            "mask= chooses what a Stream computes, and the module takes a mask too. Pass the "
            "module's by position, or give the Stream its own when you make it."
        )
    if target is not None and loss is None and "target" in parameters:
        named["target"], target = target, None
    return target


def engine_of(stream: Stream) -> Engine:
    """Return a stream's engine, for our own packages that need more than `Stream` shows."""
    return stream._engine


def keep_tile(stream: Stream, chosen: Schedule) -> None:
    """Make a stream use this schedule's tile from now on, whatever the image."""
    stream._engine = stream._engine.compiling(tile=chosen.by_axis(chosen.tile))


def _warn_if_frozen(module: jt.Module) -> None:
    """Warn a user who called `eval()` to fix the norms, which in Jittor stops all training."""
    parameters = module.parameters()
    if any(map(trainable, parameters)):
        return
    own = set(map(id, parameters))
    optimisers = (o for o in gc.get_objects() if issubclass(type(o), jt.optim.Optimizer))
    groups = (
        group for optimiser in optimisers for group in vars(optimiser).get("param_groups", ())
    )
    if any(id(parameter) in own for group in groups for parameter in group["params"]):
        warnings.warn(
            "the streamed module has nothing to train, though an optimiser holds its parameters. "
            "module.eval() stops all gradients in Jittor: to train with fixed norm statistics use "
            "module.train() and js.freeze_norm_stats(module); for inference use jt.no_grad().",
            stacklevel=5,
        )
