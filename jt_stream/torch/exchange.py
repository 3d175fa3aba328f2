"""Copies values between PyTorch's tensors and Jittor's Vars. On a GPU they never leave it."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
import torch

from ..kernels.calls.launch import allocate
from ..kernels.device.memory import address, download, uses_gpu_memory
from ..ops.function import from_numpy

_HALVES = torch.float16, torch.bfloat16


class Spec(NamedTuple):
    """All that is known of a tensor without its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Spec:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    def contiguous(cls, shape: Any, dtype: torch.dtype) -> Spec:
        strides = np.cumprod([1, *tuple(shape)[:0:-1]])[::-1].tolist()
        return cls(tuple(shape), tuple(strides[: len(shape)]), dtype)

    @property
    def var_shape(self) -> tuple[int, ...]:
        """The shape of the Var that holds such a tensor. Jittor has no scalars."""
        return self.shape or (1,)

    @property
    def var_dtype(self) -> str:
        """The dtype of the Var that holds such a tensor. Half types are widened."""
        return "float32" if self.dtype in _HALVES else dtype_name(self.dtype)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def use_device(device: torch.device) -> None:
    """Have Jittor work on the GPU that holds a module, or raise if it cannot."""
    if device.type == "cpu":
        return
    if device.type != "cuda" or not jt.has_cuda:
        raise RuntimeError(
            f"the module is on {device}, where Jittor cannot run. Move it to the CPU, or run "
            "`jt-stream doctor` to learn what Jittor needs for an NVIDIA GPU."
        )
    if device.index != max(jt.flags.device_id, 0):
        raise RuntimeError(
            f"the module is on {device}, and Jittor works on the first GPU that a process sees. "
            f"Start this process with CUDA_VISIBLE_DEVICES={device.index}, and use cuda:0."
        )
    if not jt.flags.use_cuda:
        jt.flags.use_cuda = 1


def _over_gpu_memory(var: jt.Var) -> torch.Tensor:
    """Return a tensor that shares a Var's GPU memory, once Jittor has finished with that."""
    start, typestr = address(var), np.dtype(str(var.dtype)).str
    torch.cuda.synchronize()  # the two frameworks have streams of their own
    interface = {"shape": tuple(var.shape), "typestr": typestr, "data": (start, False)}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface | {"version": 2}))


def to_var(tensor: torch.Tensor) -> jt.Var:
    """Copy a tensor to a new Var, which can take a gradient."""
    spec = Spec.of(tensor)
    values = tensor.detach().to(getattr(torch, spec.var_dtype)).reshape(spec.var_shape)
    if not (values.is_cuda and values.numel() and uses_gpu_memory()):
        return from_numpy(values.cpu().numpy(), spec.var_dtype)
    var = allocate(spec.var_shape, spec.var_dtype).start_grad()
    _over_gpu_memory(var).copy_(values)
    torch.cuda.synchronize()
    return var


def to_tensor(var: jt.Var, spec: Spec, device: torch.device) -> torch.Tensor:
    """Copy a Var to a new, contiguous tensor with the spec's shape and dtype."""
    if not var.numel():
        return torch.empty(spec.shape, dtype=spec.dtype, device=device)
    if device.type == "cuda" and uses_gpu_memory():
        tensor = _over_gpu_memory(var).reshape(spec.shape).to(spec.dtype, copy=True)
        torch.cuda.synchronize()
        return tensor
    return torch.tensor(download(var).reshape(spec.shape), dtype=spec.dtype, device=device)
