"""PyTorch modules as the commands take them: the user's own, and timm's by name."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jittor as jt
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from .guest import Guest, from_torch


@contextlib.contextmanager
def seeded(seed: int | None = None) -> Iterator[None]:
    """Inside, PyTorch draws initial weights from a seed, by default Jittor's."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(jt.get_seed() if seed is None else seed)
        yield


def as_backbone(module: torch.nn.Module) -> Guest:
    """Return `from_torch(module)`, with the module's `forward_features`, `mean` and `std`."""
    guest, stated = from_torch(module), getattr(module, "pretrained_cfg", None) or {}
    for layer in module.modules():
        if isinstance(layer, _BatchNorm):
            layer.register_forward_pre_hook(_freeze_for_one_value)
    for name in ("mean", "std"):
        values = getattr(module, name, stated.get(name))
        if isinstance(values, list | tuple):
            setattr(guest, name, values)
    if hasattr(module, "forward_features"):
        is_last = getattr(module, "output_fmt", None) == "NHWC"
        guest.forward_features = functools.partial(_features, guest, is_last)
    return guest


def _freeze_for_one_value(norm: _BatchNorm, inputs: tuple[torch.Tensor]) -> None:
    """Use running statistics after a global pool, as in DeepLab, since a call has one image."""
    if inputs[0].numel() == inputs[0].shape[1]:
        norm.training = False


def _features(guest: Guest, has_channels_last: bool, x: jt.Var) -> Any:
    y = guest.call_method("forward_features", x)
    return y.permute(0, 3, 1, 2) if has_channels_last else y


def has_timm_model(name: str) -> bool:
    import timm  # slow to import

    return bool(timm.is_model(name))


def timm_backbone(name: str, published: bool, channels: int, **settings: Any) -> tuple[Guest, Any]:
    """Build one of timm's models without a classifier. Return it with its `pretrained_cfg`."""
    import timm

    with seeded():
        try:
            module = timm.create_model(
                name, published, num_classes=0, in_chans=channels, **settings
            )
        except (OSError, RuntimeError) as error:
            if not published:
                raise
            reason = " ".join(str(error).split())
            raise OSError(
                f"cannot get timm's weights for {name}: {reason}\nPass a file of weights, or none."
            ) from error
    return as_backbone(module), module.pretrained_cfg
