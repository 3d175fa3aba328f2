"""Plain descriptions of a run's model and cache, which can be made before Jittor starts."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

#: The backbones that segment under our decoder, and the networks that bring their own.
DECODED, VOLUME_UNETS = ("resnet18", "resnet34", "resnet50"), ("unet3d", "mednext3", "mednext5")
UNETS = ("unet", *VOLUME_UNETS)
#: In the config of a segmenting network: the keyword arguments that fit it, or its decoder, to
#: the data.
LAYOUT = "layout"
#: In the config of a PyTorch backbone: the keys of the Vars that are shared, or are not saved.
STATE_KEYS = "state_keys"


class ModelSpec(NamedTuple):
    """All that is needed to build a run's model."""

    #: A name in `js.models` or timm, or a FILE.py:NAME that the user has named in this command.
    model: str
    #: Where the weights come from, or None if they are random or will come from a checkpoint.
    weights: str | None
    #: The backbone's eps and padding, if there are no weights to take them from.
    config: Mapping[str, Any]
    channels: int
    #: The number of spatial axes.
    ndim: int
    head: str = "mean"
    freeze: str | None = None
    bagged: bool = False

    @property
    def layout(self) -> Mapping[str, Any]:
        layout: Mapping[str, Any] = self.config.get(LAYOUT, {})
        return layout


class CacheSpec(NamedTuple):
    """Where the output of frozen stages is kept."""

    folder: Path
    #: All that a run does to the pixels of every item, as text for the cache's keys.
    reader: str
    writes: bool = True


def is_user_model(model: str) -> bool:
    """Return whether a model's name is a FILE.py:NAME."""
    return ":" in model
