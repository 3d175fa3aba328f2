"""`Traced`, the tensor without values, and the specs of an operation's results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch._prims_common import suggest_memory_format

from ..intercept.nests import substitute
from ..stream.trace.recording import refuse
from .exchange import Spec

aten = torch.ops.aten


class Traced(torch.Tensor):
    """A tensor that depends on the image. It has the shape, strides and dtype that PyTorch would
    give it, and the tracer knows its value by its identity."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    #: Says whether a gradient passes through a tensor now, while its trace runs.
    learns: Callable[[torch.Tensor], bool]

    def __new__(cls, spec: Spec, device: torch.device) -> Traced:
        return torch.Tensor._make_wrapper_subclass(
            cls, spec.shape, strides=spec.stride, dtype=spec.dtype, device=device
        )

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "this tensor was kept from inside a streamed call, as by a hook, and has no values. "
            "Return it from the module to get them."
        )

    @property
    def requires_grad(self) -> bool:
        return self.learns(self)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Traced:
        return self if requires_grad == self.requires_grad else self.register_hook()

    def register_hook(self, *_: Any) -> NoReturn:
        refuse(
            "asks for the gradient of a tensor inside the streamed module, which never exists "
            "whole. Use js.saliency, or split the model into two Streams at that tensor."
        )

    retain_grad = register_hook

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Any) -> None:
        refuse("assigns to `.data` of a tensor that comes from the image. Make a new tensor.")

    def __format__(self, _: str) -> str:
        return repr(self)

    def __repr__(self, **_: Any) -> str:
        return f"<traced tensor {self.dtype}{list(self.shape)}, without values>"


class _List(tuple[Any, ...]):
    """A list among an operation's arguments, in a form that can be hashed."""


def _frozen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Spec.of(value)
    if isinstance(value, list | tuple):
        return _List(map(_frozen, value))
    return type(value), value  # 1, 1.0 and True are equal, and promote to different dtypes


def _on_meta(value: Any) -> Any:
    if isinstance(value, Spec):
        return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")
    if isinstance(value, _List):
        return list(map(_on_meta, value))
    return torch.device("meta") if value[0] is torch.device else value[1]


def result_specs(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return an operation's result with a `Spec` for each tensor. PyTorch checks the arguments."""
    named = tuple((name, _frozen(value)) for name, value in kwargs.items())
    return _result_specs(op, _frozen(args), named, torch.get_default_dtype())


@functools.lru_cache(16384)
def _result_specs(op: Any, frozen: Any, named: Any, default_dtype: torch.dtype) -> Any:
    args, kwargs = _on_meta(frozen), {name: _on_meta(value) for name, value in named}
    if any(own.name == "device" and own.kwarg_only for own in op._schema.arguments):
        kwargs["device"] = "meta"
    # Whether a view is possible depends on strides, and those on the device. It always is here.
    result = (aten.reshape.default if op is aten.view.default else op)(*args, **kwargs)
    if op is aten.convolution.default:  # the meta device forgets that real ones keep the format
        formats = {suggest_memory_format(own) for own in args[:2]} - {torch.contiguous_format}
        result = result.contiguous(memory_format=formats.pop()) if formats else result
    return substitute(result, lambda own: Spec.of(own) if isinstance(own, torch.Tensor) else own)


def specs_in(result: Any) -> list[Spec]:
    """Return the specs among what `result_specs` gave."""
    if isinstance(result, Spec):
        return [result]
    return [own for own in result if own is not None] if isinstance(result, list | tuple) else []
