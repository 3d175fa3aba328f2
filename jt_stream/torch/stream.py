"""`Stream`, the PyTorch module that users wrap around their own."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..ops.arguments import Size
from ..stream import module as jittor_side
from ..stream.engine import Engine
from ..stream.plan.report import Plan
from .call import Program, StreamedCall, compute_dtype, device_of, on_host
from .exchange import dtype_name, use_device

#: A Stream shares these tables with its module, so that PyTorch's walks find the module's names.
_SHARED = (
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"),
    "_load_state_dict_post_hooks",
)


class Stream(torch.nn.Module):
    """Runs `module` on an image tile by tile, with the results and gradients of a whole-image run.

    The arguments are those of `jt_stream.Stream`, with tensors wherever that takes Vars, and a
    `loss` that is written in PyTorch. The parameters, buffers, submodules, mode and `state_dict`
    are the module's own. Under `torch.autocast`, activations are stored in its dtype unless
    `dtype` names another, and results keep the parameters' dtype.

    A module that cannot be streamed exactly raises `UnstreamableError` before any pixel is read.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        tile: Size | None = None,
        *,
        memory: str | int | None = None,
        mean: Any = None,
        std: Any = None,
        dtype: Any = None,
        scratch: str | os.PathLike[str] | None = None,
        mask: Any = None,
        distribute: str | None = None,
        tf32: bool = True,
        normalise: str | None = None,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(
                f"jt_stream.torch.Stream takes a torch.nn.Module, not {type(module).__name__}. For "
                "a Jittor module, use jt_stream.Stream."
            )
        super().__init__()
        settings: dict[str, Any] = {
            **{"tile": tile, "memory": memory, "mean": on_host(mean), "std": on_host(std)},
            **{"dtype": dtype and dtype_name(dtype), "scratch": scratch, "mask": on_host(mask)},
            **{"distribute": distribute, "tf32": tf32, "normalise": normalise},
        }
        self.__dict__.update({name: vars(module)[name] for name in _SHARED})
        self.__dict__.update(_module=module, _settings=settings, _engines={})
        del self.__dict__["training"]
        self._engine(settings["dtype"])  # which checks the settings

    def _engine(self, dtype: str | None) -> Engine:
        """Return the engine that stores activations in this dtype, on the module's device."""
        device = device_of(self._module)
        if (dtype, device) not in self._engines:
            use_device(device)
            stream = jittor_side.Stream(Program(self._module), **self._settings | {"dtype": dtype})
            self._engines[dtype, device] = jittor_side.engine_of(stream)
        return self._engines[dtype, device]

    def _prepare(self, dtype: str | None) -> Engine:
        """Return the engine for a call, with room in its budget for what PyTorch holds."""
        engine, device = self._engine(dtype), device_of(self._module)
        if (budget := engine.compiler.budget) and not budget.reserved:
            # A step's gradients exist in both frameworks for a moment.
            budget.reserved = sum(own.nbytes for own in self.parameters())
            if device.type == "cuda":
                torch.cuda.empty_cache()
                budget.reserved += torch.cuda.memory_reserved(device)
        return engine

    def forward(
        self,
        *args: Any,
        target: Any = None,
        loss: Callable[[Any, torch.Tensor], Any] | None = None,
        out: Any = None,
        mask: Any = None,
        **named: Any,
    ) -> Any:
        """Return `module(*args, **named)`, or with a `target`, `loss(that, target)`."""
        module, kind = self._module, device_of(self._module).type
        target = jittor_side.route_keywords(module.forward, args, named, target, loss, mask)
        dtype = self._settings["dtype"]
        if not dtype and torch.is_autocast_enabled(kind) and compute_dtype(module) == "float32":
            dtype = dtype_name(torch.get_autocast_dtype(kind))
        with torch.autocast(kind, enabled=False):
            call = StreamedCall(module, args, named, target, loss)
            return call.run(self._prepare(dtype), out, on_host(mask))

    def plan(self, shape: Sequence[int], *shapes: Sequence[int], axes: int | None = None) -> Plan:
        """Return the plan for inputs of these shapes, as `jt_stream.Stream.plan` does."""
        given = jittor_side.input_shapes(shape, *shapes, axes=axes)
        engine = self._prepare(self._settings["dtype"])
        device = device_of(self._module)
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            return Plan(dataclasses.replace(engine, module=Program(self._module)).schedule(*given))

    def unwrap(self) -> torch.nn.Module:
        """Return the module that is streamed: the very object, not a copy."""
        return self._module

    # In all that follows, a Stream is the module inside it.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_module" not in vars(self):
            return super().__getattr__(name)
        return getattr(self._module, name)

    def _is_own(self, name: str) -> bool:
        if name in vars(self) or "_module" not in vars(self):
            return True
        return not hasattr(self._module, name) or hasattr(type(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_own(name):
            super().__setattr__(name, value)
        else:
            setattr(self._module, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_engines": {}}

    def train(self, mode: bool = True) -> Stream:
        self._module.train(mode)
        return self

    def apply(self, fn: Any) -> Stream:
        self._module.apply(fn)
        return self

    def _apply(self, fn: Any, recurse: bool = True) -> Stream:
        self._module._apply(fn, recurse)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._module._load_from_state_dict(*args, **kwargs)

    def _replicate_for_data_parallel(self) -> Stream:
        raise TypeError("DataParallel cannot run a Stream. Use DistributedDataParallel.")
