"""What the settings of a run say of its task and of its model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

#: The backbones that segment under our decoder, and the networks that bring their own.
DECODED, UNETS = ("resnet18", "resnet34", "resnet50"), ("unet", "unet3d")


class ModelSpec(NamedTuple):
    #: A name in `js.models`, or a FILE.py:NAME that the user has named in this very command.
    model: str
    #: None where they are random, or will come from a checkpoint.
    weights: str | None
    #: The backbone's eps and padding, if there are no weights to take them from.
    config: Mapping[str, Any]
    channels: int
    #: The number of spatial axes.
    ndim: int
    head: str = "mean"
    freeze: str | None = None
    bagged: bool = False


class CacheSpec(NamedTuple):
    """Where the output of frozen stages is kept."""

    folder: Path
    #: All that a run does to the pixels of every item, as text.
    reader: str
    writes: bool = True


def is_user_model(model: str) -> bool:
    """Whether it names a file of the user's."""
    return ":" in model
