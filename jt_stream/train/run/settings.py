"""The settings of a run. No Jittor."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...images import check_choices
from ...images.augment import DEFAULT, check_kinds
from ...images.base import Choices
from ...images.volumes import checked_spacing, is_only_a_volume

HEADS = ("mean", "max", "attention")
#: Settings that may differ when a run is resumed.
CHANGEABLE = ("epochs", "memory", "tile", "scratch", "checkpoint_every")
VOLUME_MODEL = "resnet18_3d"
FOR_IMAGES = ("mpp", "level", "mask", "alpha", "channel_axis", "orient")
FOR_VOLUMES = ("spacing", "intensity")


@dataclass(frozen=True)
class Settings:
    """Each setting is a flag of `jt-stream train` too, and is described in docs/training.md."""

    model: str = "resnet18"
    weights: str = "imagenet"
    head: str = "mean"
    norms: str | None = None
    task: str | None = None
    label_column: str | None = None
    fold: tuple[int, int] | None = None
    mpp: float | None = None
    level: int | None = None
    mask: str | None = None
    epochs: int = 10
    warmup: int = 1
    batch: int = 4
    lr: float = 1e-4
    head_lr: float = 3e-3
    weight_decay: float = 0.01
    class_weights: str = "balanced"
    augment: tuple[str, ...] = DEFAULT
    seed: int = 0
    dtype: str = "float32"
    tile: int | None = None
    memory: str | int | None = None
    scratch: str | None = None
    checkpoint_every: float = 60.0
    alpha: bool | None = None
    channel_axis: int | None = None
    orient: bool | None = None
    spacing: tuple[float, ...] | None = None
    intensity: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        check_kinds(self.augment)
        check_choices(self.choices)
        for name in ("weights", "scratch"):
            if isinstance(value := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(value))
        object.__setattr__(self, "weights", self.weights or "none")
        object.__setattr__(self, "augment", tuple(sorted(self.augment)))
        object.__setattr__(self, "fold", self.fold and tuple(self.fold))
        for name, choices in (
            ("head", HEADS),
            ("norms", (None, "frozen", "live")),
            ("mask", (None, "tissue")),
            ("class_weights", ("balanced", "none")),
            ("dtype", ("float32", "float16", "bfloat16")),
        ):
            self._require(name, getattr(self, name) in choices, " or ".join(filter(None, choices)))
        for name, least in (("epochs", 1), ("warmup", 0), ("batch", 1), ("seed", 0)):
            value = getattr(self, name)
            self._require(
                name, type(value) is int and least <= value < 2**31, f"a whole number from {least}"
            )
        for name in ("lr", "head_lr", "weight_decay", "checkpoint_every"):
            value = getattr(self, name)
            self._require(
                name, isinstance(value, int | float) and 0 <= value < math.inf, "a number from 0"
            )
        fold: Any = self.fold
        sound = not fold or (list(map(type, fold)) == [int, int] and 1 <= fold[0] <= fold[1] > 1)
        self._require("fold", sound, "K of N, with K from 1 to N and N at least 2")
        self._require("level", self.level is None or self.mpp is None, "left out when mpp is given")
        self._check_volume_settings()

    def _check_volume_settings(self) -> None:
        object.__setattr__(self, "spacing", checked_spacing(self.spacing))
        if self.intensity is not None:
            object.__setattr__(self, "intensity", ends := tuple(map(float, self.intensity)))
            is_range = len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf
            self._require("intensity", is_range, "a low and a higher number")
        for name in FOR_IMAGES if self.on_volumes else FOR_VOLUMES:
            kind = "volumes" if self.on_volumes else f"images. For volumes, choose {VOLUME_MODEL}"
            if getattr(self, name) is not None:
                raise ValueError(f"{name} does not apply to {self.model}, a model for {kind}.")

    @property
    def on_volumes(self) -> bool:
        return self.model == VOLUME_MODEL

    def _require(self, name: str, sound: bool, wanted: str) -> None:
        if not sound:
            raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")

    @property
    def choices(self) -> Choices:
        return Choices(self.alpha, self.channel_axis, self.orient)

    @property
    def live_norms(self) -> bool:
        """Random weights have no statistics to freeze."""
        return self.norms == "live" if self.norms else self.weights == "none"


def settings_for(given: Mapping[str, Any], files: Iterable[Path]) -> Settings:
    """The model is by default one for volumes, if a setting or the first file is for those."""
    first = next(iter(files), None)
    if "model" not in given and (
        any(given.get(name) is not None for name in FOR_VOLUMES)
        or (first and is_only_a_volume(first))
    ):
        return Settings(**given, model=VOLUME_MODEL)
    return Settings(**given)
