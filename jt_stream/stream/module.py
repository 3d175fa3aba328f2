"""`Stream`, the module that users wrap around their own."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..images.base import MAX_SIDE, Image
from ..kernels.launch import FLOATS, in_place_scope
from ..ops.arguments import Size, integers, pair
from ..ops.function import trainable
from .exec.executor import Executor
from .exec.job import Job
from .exec.process_group import ProcessGroup
from .ir.graph import Graph, build_graph
from .plan.mask import Mask
from .plan.memory.policy import Budget, parse_bytes, without_budget
from .plan.report import Plan
from .storage.source import Source, image_source, per_channel, target_source
from .trace.outputs import Outputs
from .trace.proxy import Proxy, Value, is_proxy, leaves
from .trace.record import record_step, with_rule
from .trace.tracer import trace


class Stream(jt.Module):
    """Runs `module` on an image tile by tile, with the results and gradients of a whole-image run.

    Call it on a `jt.Var`, a NumPy array or memory map (NCHW), or the result of `open_image`. uint8
    and uint16 pixels are divided by 255 and 65535, and then all become `(x - mean) / std`. `tile`
    is an int or (rows, columns), in pixels of the image; it sets the memory used, not the result.
    Without one it follows from `memory`, such as "2GB" for the whole process, or from what is free.
    `dtype` "float16" or "bfloat16" stores activations in half precision. `scratch` is the folder
    for what does not stay in memory, by default the system's temporary one. `mask` is the default
    of each call. With `distribute="blocks"`, the ranks of an MPI job share the work on each image.

    A module that cannot be streamed exactly raises `UnstreamableError` before any pixel is read.
    The parameters are the module's own, under the same names.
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
    ) -> None:
        if not isinstance(module, jt.Module) or isinstance(module, jt.Function):
            raise TypeError(
                f"Stream takes a jt.Module, not {type(module).__name__}. Put a list of layers or a "
                "function in a jt.nn.Sequential."
            )
        self._module = module
        self._tile = None if tile is None else pair("tile", tile, most=MAX_SIDE)
        self._budget = None if memory is None else Budget(parse_bytes(memory))
        self._mean, self._std = per_channel("mean", mean, 0), per_channel("std", std, 1)
        self._dtype = None if dtype is None else getattr(dtype, "__name__", str(dtype))
        if self._dtype not in (None, *FLOATS):
            raise ValueError(f"dtype must be one of {', '.join(FLOATS)}, not {dtype!r}")
        self._scratch = None if scratch is None else os.fspath(scratch)
        if self._scratch is not None and not os.path.isdir(self._scratch):
            raise NotADirectoryError(f"scratch={self._scratch!r} is not a folder. Create it first.")
        if distribute not in (None, "blocks"):
            raise ValueError(f'distribute must be "blocks" or None, not {distribute!r}')
        self._mask, self._shared = mask, distribute is not None

    def execute(
        self,
        image: Any,
        *,
        target: Any = None,
        loss: Callable[[Any, jt.Var], Any] | None = None,
        out: Any = None,
        mask: Any = None,
    ) -> Any:
        """`module(image)`, or with a `target` that is read like the image, `loss(that, target)`.

        With `out`, an array or memory map, the result is written there and has no gradient. `mask`
        is "tissue", or an array or opened image of any resolution. Positions that it leaves out are
        zero in returned maps, count in no pooling, statistic or loss, and are not computed.
        """
        return self._call(image, target, loss, out, mask=mask)[0]

    def _call(
        self,
        image: Any,
        target: Any = None,
        loss: Any = None,
        out: Any = None,
        gradient: NDArray[Any] | None = None,
        mask: Any = None,
    ) -> tuple[Any, jt.Var | None]:
        """The result, and a Var whose gradient, when taken, adds the image's to `gradient`."""
        if is_proxy(image):
            raise ValueError("a Stream cannot run inside another. Wrap the outer module only.")
        if (target is None) != (loss is None) or not (loss is None or callable(loss)):
            raise TypeError(
                "pass both target= and loss=, a function of (output, target), or neither"
            )
        arrays = [
            [x for x in leaves(side) if isinstance(x, np.ndarray)]
            for side in (out, (image, target))
        ]
        if any(itertools.starmap(np.may_share_memory, itertools.product(*arrays))):
            raise ValueError(
                "out shares memory with an input, which later tiles still read. Use another array."
            )
        with in_place_scope(), contextlib.nullcontext() if out is None else jt.no_grad():
            sources, dense = [image_source(image, self._mean, self._std)], None
            handle = None if gradient is None else sources[0].send_gradient_to(gradient)
            if loss is not None:
                sources.append(target_source(target))
                dense = _Dense(sources[1], isinstance(target, Image) or target.ndim == 4, loss)
            mask, group = self._mask if mask is None else mask, ProcessGroup(self._shared)
            if gradient is not None and group.size > 1:
                raise ValueError("saliency does not share an image. Leave distribute= out for it.")
            graph = self._graph(sources[0].shape, sources[0], dense, out, mask is not None)
            kept = None if mask is None else Mask.of(mask, image)
            for source in sources:
                source.mask = kept
            plan = self._plan(graph, sum(source.cache_bytes for source in sources))
            if group.size > 1:
                plan = _agreed(group, graph, plan, sources, kept)
            job = Job(graph, plan, sources, self._scratch or tempfile.gettempdir(), kept, group)
            if gradient is None:
                self._warn_if_frozen(sources[0])
            return Executor(graph, job).run(), handle

    def plan(self, shape: Sequence[int]) -> Plan:
        """The plan for an image of shape (N, C, H, W) or (C, H, W). Print it for a summary."""
        sizes = integers("shape", shape, (3, 4), least=1)
        return self._plan_for((1, *sizes)[-4:], 0)

    def _plan_for(self, shape: tuple[int, ...], cache: int) -> Plan:
        with in_place_scope():
            return self._plan(self._graph(shape), cache)

    def _plan(self, graph: Graph, cache: int) -> Plan:
        if self._budget:
            return self._budget.choose(graph.plan, self._tile, cache)
        return without_budget(graph.plan, self._tile)

    def _graph(
        self,
        shape: tuple[int, ...],
        source: Source | None = None,
        dense: _Dense | None = None,
        out: Any = None,
        masked: bool = False,
    ) -> Graph:
        if max(shape[2:]) > MAX_SIDE:
            raise ValueError(
                f"the image is {shape[2]} x {shape[3]}; the limit is {MAX_SIDE:,} a side"
            )
        wide = self._compute_dtype(source)
        image = _traced(shape, wide, source)
        sources = {image: bool(source and source.learns)}
        if dense:
            target = _traced(dense.source.shape, wide, dense.source)
            sources[target] = dense.source.learns

        def run() -> Any:
            result = self._module(Proxy(image))
            return dense.apply(result, target) if dense else result

        result, effects = trace(self._module, run, dense and dense.loss, masked)
        return build_graph(sources, Outputs(result, out, wide), effects, self._dtype or wide)

    def _compute_dtype(self, source: Source | None) -> str:
        floats = {str(p.dtype) for p in self._module.parameters() if p.dtype.is_float()}
        if halves := floats - {"float32", "float64"}:
            raise TypeError(
                f"parameters must be float32 or float64, not {min(halves)}. Call module.float32(), "
                f"and pass dtype={min(halves)!r} to Stream for activations of that type."
            )
        if source and (source.is_var or not floats):
            floats.add(source.dtype)  # an array is narrowed to the module's dtype, as by jt.array
        wide = "float64" if "float64" in floats else "float32"
        if self._dtype and FLOATS[self._dtype][1] != wide:
            needed = FLOATS[self._dtype][1]
            raise TypeError(
                f"dtype={self._dtype!r} goes with {needed} parameters and images, not {wide}. "
                f"Call module.{needed}(), or leave dtype out."
            )
        return wide

    def _warn_if_frozen(self, source: Source) -> None:
        parameters = self._module.parameters()
        frozen = not any(map(trainable, parameters)) and (parameters or not source.learns)
        if frozen and not jt.flags.no_grad:
            warnings.warn(
                "the streamed module has nothing to train, though gradients are on. module.eval() "
                "stops all gradients in Jittor: to train with fixed norm statistics use "
                "module.train() and js.freeze_norm_stats(module); for inference use jt.no_grad().",
                stacklevel=5,
            )

    # To Jittor's walks over parameters, a Stream is the module inside it.

    def dfs(
        self, parents: Any, k: Any, callback: Any, callback_leave: Any = None, recurse: bool = True
    ) -> None:
        self._module.dfs(parents, k, callback, callback_leave, recurse)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("__") or key == "_module":
            raise AttributeError(key)
        return getattr(self._module, key)

    def train(self) -> Stream:
        self._module.train()
        return self

    def eval(self) -> Stream:
        self._module.eval()
        return self


def _agreed(
    group: ProcessGroup, graph: Graph, plan: Plan, sources: Sequence[Source], mask: Mask | None
) -> Plan:
    """The plan with the smallest tile that a rank chose, once all are seen to have one task."""
    group.require_equal("image and target", [source.fingerprint() for source in sources])
    group.require_equal(
        "mask", mask and (mask.pixels.shape, zlib.crc32(np.packbits(mask.pixels).data))
    )
    group.require_equal("module, in the same mode", [(x.layer, x.learns) for x in graph.links])
    tile = min(group.gather(plan.tile))
    return plan if tile == plan.tile else graph.plan(tile, plan._kept_in_memory)


def _traced(shape: tuple[int, ...], dtype: str, source: Source | None) -> Value:
    var = source.var if source else None
    stopped = var is not None and var.dtype.is_float() and var.is_stop_grad()
    return Value(None, (), shape, dtype, stopped=stopped)


class _Dense(NamedTuple):
    """A loss against a target that is read tile by tile."""

    source: Source
    has_channels: bool
    loss: Callable[[Any, jt.Var], Any]

    def apply(self, result: Any, target: Value) -> Any:
        """The loss sees integers as int32. This step also keeps the target in full precision."""
        dtype = target.dtype if "float" in self.source.dtype else "int32"
        seen = record_step(
            lambda v: (v if self.has_channels else v[:, 0]).cast(dtype), Proxy(target)
        )
        return with_rule(self.loss)(result, seen)
