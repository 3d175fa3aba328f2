"""Train convolutional networks on images too large for memory, tile by tile, with exact gradients.

Importing this package prepares Jittor's environment. Jittor itself starts when a name that needs it
is first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .runtime import environment as _environment

if TYPE_CHECKING:
    from . import models, nn, ops, train
    from .analysis.check import check
    from .analysis.saliency import saliency
    from .images import open_image
    from .images.regions.tissue import find_tissue
    from .images.volumes import open_volume
    from .ops.accelerate import accelerate
    from .patches.module import Patches
    from .per_sample.gradients import clipped_grads, per_sample_grads, per_sample_norms
    from .stream.errors import UnstreamableError
    from .stream.module import Stream
    from .stream.norms import freeze_norm_stats
    from .stream.streaming_cnn import StreamingCNN
    from .stream.trace.rules.custom import register_layer
    from .torch import from_torch

__version__ = "0.1.0"
__all__ = [
    "Patches",
    "Stream",
    "StreamingCNN",
    "UnstreamableError",
    "accelerate",
    "check",
    "clipped_grads",
    "find_tissue",
    "freeze_norm_stats",
    "from_torch",
    "models",
    "nn",
    "open_image",
    "open_volume",
    "ops",
    "per_sample_grads",
    "per_sample_norms",
    "register_layer",
    "saliency",
    "train",
]

_HOMES = {
    "Patches": ".patches.module",
    "Stream": ".stream.module",
    "StreamingCNN": ".stream.streaming_cnn",
    "UnstreamableError": ".stream.errors",
    "accelerate": ".ops.accelerate",
    "check": ".analysis.check",
    "freeze_norm_stats": ".stream.norms",
    "from_torch": ".torch",
    "find_tissue": ".images.regions.tissue",
    "open_image": ".images",
    "open_volume": ".images.volumes",
    **dict.fromkeys(
        ("clipped_grads", "per_sample_grads", "per_sample_norms"), ".per_sample.gradients"
    ),
    "saliency": ".analysis.saliency",
    "register_layer": ".stream.trace.rules.custom",
}

_environment.prepare()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    if name in __all__:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
