"""Whole-image references in float64 PyTorch."""

import numpy as np
import torch

from jt_stream.intercept.nests import leaves
from tests.compare import to_array
from tests.whole import upstreams

EPS = float(np.float32(1e-5))  # a norm's, as Jittor adds it


def in_pytorch(function, parameters, pixels, used=range(9)):
    """Return the outputs of `function(parameters, image)` and all gradients, by name."""
    image = torch.tensor(pixels, requires_grad=True)
    outputs = [torch.atleast_1d(y) for y in leaves(function(parameters, image))]
    sum((y * torch.tensor(dy)).sum() for y, dy in upstreams(outputs, used)).backward()
    named = {f"output {i}": y for i, y in enumerate(outputs)}
    for name, p in (parameters | {"image": image}).items():
        if p.requires_grad:
            named[name] = torch.zeros_like(p) if p.grad is None else p.grad
    return {name: value.detach().numpy() for name, value in named.items()}


def tensors(module):
    return {
        name: torch.tensor(to_array(p), requires_grad=not p.is_stop_grad())
        for name, p in module.named_parameters()
    }


def stretched(mask, size):
    """Resample a mask to a map's size, as ones and zeros of shape (1, 1, H, W)."""
    return torch.nn.functional.adaptive_max_pool2d(
        torch.tensor(mask[None, None]).double(), tuple(size)
    )


def import_timm():
    try:
        import torchvision  # noqa: F401
    except RuntimeError:
        # Its CUDA build lacks these beside a CPU build of PyTorch. timm needs neither.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    import timm

    return timm
