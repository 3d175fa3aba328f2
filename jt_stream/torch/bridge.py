"""Jittor Functions whose values and gradients PyTorch computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jittor as jt
import torch

from ..ops.function import FirstOrder, Grads, cast
from ..ops.threads import grad_is_off
from .exchange import Spec, to_tensor, to_var

Tensors = Sequence[torch.Tensor]


class Differentiated(FirstOrder):
    """Takes a Var for each of `inputs`, and gives the `outputs` that PyTorch made of those."""

    def __init__(self, inputs: Tensors, outputs: Tensors) -> None:
        self.inputs, self.outputs = inputs, outputs

    def execute(self, *variables: jt.Var) -> list[jt.Var]:
        self.dtypes = [var.dtype for var in variables]
        return list(map(to_var, self.outputs))

    def backward(self, upstream: Grads) -> Grads:
        seeds = [
            (output, to_tensor(grad, Spec.of(output), output.device))
            for output, grad in zip(self.outputs, upstream, strict=True)
            if grad is not None and output.requires_grad
        ]
        learned = [i for i, x in enumerate(self.inputs) if self.wanted[i] and x.requires_grad]
        grads: list[jt.Var | None] = [None] * len(self.inputs)
        if seeds and learned:
            outputs, given = zip(*seeds, strict=True)
            inputs = [self.inputs[i] for i in learned]
            found = torch.autograd.grad(outputs, inputs, given, True, materialize_grads=True)
            for i, grad in zip(learned, found, strict=True):
                grads[i] = cast(to_var(grad), self.dtypes[i])
        return grads


def differentiated(variables: Sequence[jt.Var], inputs: Tensors, outputs: Tensors) -> list[jt.Var]:
    """Return the `outputs` as Vars, with gradients for the `variables` behind `inputs`."""
    if grad_is_off() or not any(output.requires_grad for output in outputs):
        return [to_var(output).stop_grad() for output in outputs]
    results = Differentiated(inputs, outputs)(*variables)
    pairs = zip(results, outputs, strict=True)
    return [var if output.requires_grad else var.stop_grad() for var, output in pairs]


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor with this one's gradient, which later changes in place do not move."""
    with torch.enable_grad():
        return tensor if tensor.is_leaf else tensor.clone()


def as_leaf(var: jt.Var, spec: Spec, device: torch.device) -> torch.Tensor:
    """Copy a Var to a tensor that requires a gradient if the Var does."""
    learns = spec.dtype.is_floating_point and not (var.is_stop_grad() or grad_is_off())
    return to_tensor(var, spec, device).requires_grad_(learns)


def in_pytorch(
    function: Callable[..., Tensors],
    variables: Sequence[jt.Var],
    specs: Sequence[Spec],
    device: torch.device,
) -> list[jt.Var]:
    """Call a PyTorch function on Vars, which it sees as tensors of these specs."""
    inputs = [as_leaf(var, spec, device) for var, spec in zip(variables, specs, strict=True)]
    with torch.enable_grad():
        return differentiated(variables, inputs, function(*inputs))
