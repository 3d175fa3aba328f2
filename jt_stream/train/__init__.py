"""The public names for training: the fast recipe's kit, and studies on tables of images.

Names load when first used, so that bad labels are reported before Jittor starts.
"""

# ruff: noqa: F401

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..images.augment import augment
    from ..loop.loop import Loop, Optimise, Step, Table
    from ..recipe.batches import Batches
    from ..recipe.datasets import load_dataset
    from ..recipe.losses import cross_entropy
    from ..recipe.network import Add, Concat, Flatten, Identity, Network, Scale, WeightedAdd
    from ..recipe.norms import BatchNorm, GhostBatchNorm, recompute_norm_stats
    from ..recipe.optimisers import LARS, SGD, PiecewiseLinear, parameter_groups
    from ..recipe.steps import Backward, Forward, Log, MovingAverage
    from ..recipe.whitening import whitening_conv
    from ..study.run.commands import evaluate, export, fit
    from ..study.run.predictor import Predictor
    from ..study.tasks.catalogue import read_labels

_NAMES = {
    "..images.augment": "augment",
    "..recipe.batches": "Batches",
    "..recipe.datasets": "load_dataset",
    "..loop.loop": "Loop Optimise Step Table",
    "..recipe.losses": "cross_entropy",
    "..recipe.network": "Add Concat Flatten Identity Network Scale WeightedAdd",
    "..recipe.norms": "BatchNorm GhostBatchNorm recompute_norm_stats",
    "..recipe.optimisers": "LARS SGD PiecewiseLinear parameter_groups",
    "..recipe.steps": "Backward Forward Log MovingAverage",
    "..recipe.whitening": "whitening_conv",
    "..study.tasks.catalogue": "read_labels",
    "..study.run.predictor": "Predictor",
    "..study.run.commands": "evaluate export fit",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
