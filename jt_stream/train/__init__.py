"""From a table of slides and labels to a trained model, predictions and heat maps.

Names load when first used, so that bad labels are reported before Jittor starts.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..images.augment import augment
    from .labels import read_labels
    from .predictor import Predictor
    from .start import fit

__all__ = ["Predictor", "augment", "fit", "read_labels"]

_HOMES = {
    "Predictor": ".predictor",
    "augment": "..images.augment",
    "fit": ".start",
    "read_labels": ".labels",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
