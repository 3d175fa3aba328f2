"""Training: a kit of small parts, and the way from a table of slides to predictions and heat maps.

Names load when first used, so that bad labels are reported before Jittor starts.
"""

# ruff: noqa: F401

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..images.augment import augment
    from .kit.batches import Batches
    from .kit.datasets import load_dataset
    from .kit.loop import Loop, Step, Table
    from .kit.losses import cross_entropy
    from .kit.network import Add, Concat, Flatten, Identity, Network, Scale, WeightedAdd
    from .kit.norms import BatchNorm, GhostBatchNorm, recompute_norm_stats
    from .kit.optimisers import LARS, SGD, PiecewiseLinear, parameter_groups
    from .kit.steps import Backward, Forward, Log, MovingAverage, Optimise
    from .kit.whitening import whitening_conv
    from .run.commands import evaluate, export, fit
    from .run.predictor import Predictor
    from .tasks.catalogue import read_labels

_NAMES = {
    "..images.augment": "augment",
    ".kit.batches": "Batches",
    ".kit.datasets": "load_dataset",
    ".kit.loop": "Loop Step Table",
    ".kit.losses": "cross_entropy",
    ".kit.network": "Add Concat Flatten Identity Network Scale WeightedAdd",
    ".kit.norms": "BatchNorm GhostBatchNorm recompute_norm_stats",
    ".kit.optimisers": "LARS SGD PiecewiseLinear parameter_groups",
    ".kit.steps": "Backward Forward Log MovingAverage Optimise",
    ".kit.whitening": "whitening_conv",
    ".tasks.catalogue": "read_labels",
    ".run.predictor": "Predictor",
    ".run.commands": "evaluate export fit",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
