"""Plain descriptions of a run's model and cache, which can be made before Jittor starts."""

from __future__ import annotations

import os
import re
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
#: The name of the model in a run on stored features, which has no backbone.
STORED = "features"
#: In the config of a patch encoder: its commit on the Hub, or else a hash of its weights.
REVISION = "revision"


class ModelSpec(NamedTuple):
    """All that is needed to build a run's model."""

    #: A name in `js.models` or timm, or a FILE.py:NAME that the user has named in this command.
    model: str
    #: Where the weights come from, or None if they are random or will come from a checkpoint.
    weights: str | None
    #: The backbone's eps and padding, if there are no weights to take them from.
    config: Mapping[str, Any]
    #: The channels of an image, or the number of stored features.
    channels: int
    #: The number of spatial axes.
    ndim: int
    head: str = "mean"
    freeze: str | None = None
    bagged: bool = False
    #: The side of the patches, if the user has given one, and the rank of any adapters.
    patch_size: int | None = None
    lora: int | None = None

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


def is_patch_encoder(model: str, patch_size: int | None) -> bool:
    """Return whether a model sees patches: a repository, a folder, or one that is given a size."""
    return bool(patch_size) or ("/" in model and not is_user_model(model))


def model_named(given: Any) -> str:
    """Return a model's name as a run stores it: a folder by its full path, and no "hf-hub:"."""
    name = re.sub(r"^(hf[-_]hub|local-dir):", "", os.fspath(given))
    has_config = "/" in name and os.path.isfile(os.path.join(name, "config.json"))
    is_folder = has_config or name.startswith((".", "/")) or not isinstance(given, str)
    return os.path.abspath(name) if is_folder and not is_user_model(name) else name


def tuned_after(lora: int | None, freeze: str | None) -> str | None:
    """Return the block after which a patch encoder learns, or None if it is frozen."""
    return (freeze or "stem") if (lora or freeze) and freeze != "all" else None
