"""`Stream`, the module that users wrap around their own."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import jittor as jt
import psutil

from ..kernels.launch import in_place_scope, on_gpu
from ..ops.arguments import Size, integers, pair
from ..ops.function import trainable
from .graph import Graph, build_graph
from .plan import Plan, format_bytes
from .source import Source, per_channel
from .sweep import Sweep
from .symbol import Value, is_symbol
from .trace import trace

DEFAULT_TILE = 768
MAX_SIDE = 2**24


class Stream(jt.Module):
    """Runs `module` on an image tile by tile, with the results and gradients of a whole-image run.

    Call it on a `jt.Var`, a NumPy array or memory map (NCHW), or the result of `open_image`. uint8
    and uint16 pixels are divided by 255 and 65535, and then all become `(x - mean) / std`. `tile`
    is an int or (rows, columns), in pixels of the image; it sets the memory used, not the result.

    A module that cannot be streamed exactly raises `UnstreamableError` before any pixel is read.
    The parameters are the module's own, under the same names.
    """

    def __init__(
        self,
        module: jt.Module,
        tile: Size | None = None,
        *,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
    ) -> None:
        if not isinstance(module, jt.Module) or isinstance(module, jt.Function):
            raise TypeError(
                f"Stream takes a jt.Module, not {type(module).__name__}. Put a list of layers or a "
                "function in a jt.nn.Sequential."
            )
        self._module = module
        self._tile = pair("tile", DEFAULT_TILE if tile is None else tile, most=MAX_SIDE)
        self._mean, self._std = per_channel("mean", mean, 0), per_channel("std", std, 1)

    def execute(self, image: Any) -> jt.Var:
        if is_symbol(image):
            raise ValueError("a Stream cannot run inside another. Wrap the outer module only.")
        source = Source(image, self._mean, self._std)
        with in_place_scope():
            graph = self._graph(source.shape, source)
            plan = graph.plan(self._tile)
            self._check_before_work(graph, plan, source)
            return Sweep(graph, plan, source).run()

    def plan(self, shape: Sequence[int]) -> Plan:
        """The plan for an image of shape (N, C, H, W) or (C, H, W). Print it for a summary."""
        sizes = integers("shape", shape, (3, 4), least=1)
        with in_place_scope():
            return self._graph((1, *sizes)[-4:], None).plan(self._tile)

    def _graph(self, shape: tuple[int, ...], source: Source | None) -> Graph:
        if max(shape[2:]) > MAX_SIDE:
            raise ValueError(
                f"the image is {shape[2]} x {shape[3]}; the limit is {MAX_SIDE:,} a side"
            )
        var = source.var if source else None
        floats = {str(p.dtype) for p in self._module.parameters() if p.dtype.is_float()}
        if halves := floats - {"float32", "float64"}:
            raise TypeError(
                f"Stream computes in float32 or float64, not {min(halves)}. Call module.float32()."
            )
        if source and (var is not None or not floats):
            floats.add(source.dtype)  # an array is narrowed to the module's dtype, as by jt.array
        image = Value(None, (), shape, "float64" if "float64" in floats else "float32")
        image.stopped = var is not None and var.dtype.is_float() and var.is_stop_grad()
        output = trace(self._module, image)
        return build_graph(image, output, bool(source and source.learns) and not image.stopped)

    def _check_before_work(self, graph: Graph, plan: Plan, source: Source) -> None:
        training = graph.links[-1].learns and not jt.flags.no_grad
        need = plan.peak_bytes if training else plan.output_bytes
        seams = plan.resident_seam_bytes if training else 0
        host = psutil.virtual_memory().total + psutil.swap_memory().total
        budgets = {"machine": (need, host)}
        if on_gpu() and (card := jt.get_mem_info().total_cuda_ram):
            budgets = {"machine": (seams, host), "GPU": (need - seams, card)}
        for place, (wanted, have) in budgets.items():
            if wanted > have:
                raise MemoryError(
                    f"this pass needs about {format_bytes(wanted)} and the {place} has "
                    f"{format_bytes(have)}. Seams shrink with a larger tile and a tile's "
                    f"activations with a smaller one; the output shrinks with the module's stride."
                    f"\n{plan}"
                )
        parameters = self._module.parameters()
        frozen = not any(map(trainable, parameters)) and (parameters or not source.learns)
        if frozen and not jt.flags.no_grad:
            warnings.warn(
                "the streamed module has nothing to train, though gradients are on. module.eval() "
                "stops all gradients in Jittor: to train with fixed norm statistics use "
                "module.train() and js.freeze_norm_stats(module); for inference use jt.no_grad().",
                stacklevel=4,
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
