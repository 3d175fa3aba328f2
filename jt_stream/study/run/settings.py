"""The settings of a run."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...images import check_choices
from ...images.augment import AXES, DEFAULT, check_axes, check_kinds, names_in
from ...images.base import Choices
from ...images.volumes import checked_spacing, is_only_a_volume
from ..data.intensity import SCHEMES
from ..data.labels import TABLE_SETTINGS, TableFormat, table_format
from ..data.preprocessing import STRIDE, Reader
from ..data.splits import Splitting
from ..data.statistics import Masking
from ..data.volumes import LEAST_SIDE, VolumeReader
from ..encoders.spec import (
    STORED,
    VOLUME_UNETS,
    ModelSpec,
    is_patch_encoder,
    is_user_model,
    model_named,
    tuned_after,
)
from ..tasks.base import TaskOptions
from ..tasks.catalogue import TASKS, task_named

HEADS = ("mean", "max", "attention")
RESOURCES = ("memory", "tile", "scratch")
#: Settings that may differ when a run is resumed.
CHANGEABLE: tuple[str, ...] = ("epochs", *RESOURCES, "checkpoint_every")
CHANGEABLE += ("patience", "cache", *TABLE_SETTINGS)
VOLUME_MODELS = ("resnet18_3d", *VOLUME_UNETS)
FOR_IMAGES = ("mpp", "level", "mask", "alpha", "channel_axis", "orient", "nodata", "stretch")
FOR_VOLUMES = ("spacing", "intensity", "normalise")


@dataclass(frozen=True)
class Settings:
    """Each setting is also a flag of `jt-stream train`, whose --help describes it."""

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
    volumes: bool = False
    nodata: float | str | None = None
    slides: str | None = None
    file_column: str | None = None
    patient_column: str | None = None
    time_column: str | None = None
    event_column: str | None = None
    mask_class: tuple[str, ...] = ()
    bag: str = "slide"
    freeze: str | None = None
    cache: str | None = None
    patience: int | None = None
    crop: int | tuple[int, ...] | None = None
    ignore: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    class_property: str | None = None
    background: str | None = None
    split_column: str | None = None
    mask_column: str | None = None
    mpp_column: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    hidden_rows: str | None = None
    split_seed: int | None = None
    inner_split: bool = True
    raw: bool = False
    stretch: bool | None = None
    guess: bool = False
    resample: bool = True
    epoch_steps: int | None = None
    live_epochs: int | None = None
    by_class: float = 1 / 3
    flip_axes: tuple[str, ...] = AXES
    normalise: tuple[str, ...] | None = None
    features: str | None = None
    patch_size: int | None = None
    lora: int | None = None

    def __post_init__(self) -> None:
        for name in ("augment", "flip_axes"):
            if (value := getattr(self, name)) is None or isinstance(value, str):
                object.__setattr__(self, name, names_in(value or "none"))
        check_kinds(self.augment)
        check_axes(self.flip_axes)
        object.__setattr__(self, "flip_axes", tuple(own for own in AXES if own in self.flip_axes))
        check_choices(self.choices)
        for name in ("weights", "scratch"):
            if isinstance(value := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(value))
        for name in ("slides", "features", "cache"):  # other commands may run from other folders
            if value := getattr(self, name):
                object.__setattr__(self, name, os.path.abspath(value))
        for name in ("mask_class", "ignore", "classes"):
            values = getattr(self, name)
            values = [values] if isinstance(values, str | int | float) else values or ()
            object.__setattr__(self, name, tuple(map(str, values)))
        for name in ("freeze", "background"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(value))
        object.__setattr__(self, "weights", self.weights or "none")
        object.__setattr__(self, "mask", None if self.mask == "none" else self.mask)
        object.__setattr__(self, "augment", tuple(sorted(self.augment)))
        object.__setattr__(self, "fold", self.fold and tuple(self.fold))
        for name, choices in (
            ("head", HEADS),
            ("bag", ("slide", "patient")),
            ("norms", (None, "frozen", "live")),
            ("mask", (None, "tissue")),
            ("class_weights", ("balanced", "none")),
            ("dtype", ("float32", "float16", "bfloat16")),
        ):
            self._require(name, getattr(self, name) in choices, " or ".join(filter(None, choices)))
        optional = {"patience": 1, "split_seed": 0, "epoch_steps": 1, "live_epochs": 0}
        optional |= {"patch_size": 1, "lora": 1}
        for name, least in ({"epochs": 1, "warmup": 0, "batch": 1, "seed": 0} | optional).items():
            value = getattr(self, name)
            if value is not None or name not in optional:
                sound = type(value) is int and least <= value < 2**31
                self._require(name, sound, f"a whole number from {least}")
        sound = isinstance(self.by_class, int | float) and 0 <= self.by_class <= 1
        self._require("by_class", sound, "a share from 0 to 1")
        for name in ("lr", "head_lr", "weight_decay", "checkpoint_every"):
            value = getattr(self, name)
            sound = isinstance(value, int | float) and 0 <= value < math.inf
            self._require(name, sound, "a number from 0")
        fold: Any = self.fold
        sound = not fold or (list(map(type, fold)) == [int, int] and 1 <= fold[0] <= fold[1] > 1)
        self._require("fold", sound, "K of N, with K from 1 to N and N at least 2")
        self._require("level", self.level is None or self.mpp is None, "left out when mpp is given")
        self._check_volume_settings()
        self._check_crop()
        self._check_encoder()
        kind = task_named(self.task)
        others = {name for other in TASKS.values() for name in other.takes} - set(kind.takes)
        for field in dataclasses.fields(self):
            if field.name in others and getattr(self, field.name) != field.default:
                kind.require(field.name)

    def _check_encoder(self) -> None:
        """Refuse the settings that do not apply to a patch encoder, to features or to neither."""
        unused, kind = ["lora", "features"], f"{self.model}, which streams whole images"
        if self.model == STORED:
            unused = [*FOR_IMAGES, "lora", "patch_size", "freeze", "norms", "augment", "slides"]
            kind = "stored features"
            self._require("features", bool(self.features), "the folder of the .h5 files")
        elif self.on_patches:
            unused, kind = ["features", "norms", "volumes"], f"the patch encoder {self.model}"
            is_known = is_user_model(self.model) or "/" in self.model
            self._require("model", is_known, "a repository, a folder or FILE.py:NAME for patches")
            self._require("freeze", not self.lora or self.freeze != "all", "a block, with lora")
            is_sound = self.dtype != "float16" or not tuned_after(self.lora, self.freeze)
            self._require("dtype", is_sound, "float32 or bfloat16, to keep each patch's gradient")
        if self.model == STORED or self.on_patches:
            task_named(self.task).require("patches")
            self._require("weights", self.weights == "none", f"left out for {kind}")
        for name in unused:
            if getattr(self, name) not in (None, False, ()):
                raise ValueError(f"{name} does not apply to {kind}")

    @property
    def on_patches(self) -> bool:
        return is_patch_encoder(self.model, self.patch_size)

    def _check_crop(self) -> None:
        crop: Any = None if self.crop == "none" else self.crop
        sides = tuple(crop) if isinstance(crop, list | tuple) else (crop,) * (2 + self.on_volumes)
        least = LEAST_SIDE if self.on_volumes else STRIDE
        sound = all(type(side) is int and least <= side < 2**31 for side in sides)
        sound = crop is None or (sound and len(sides) == 2 + self.on_volumes)
        self._require("crop", sound, f"none, or a whole number from {least} or one for each axis")
        object.__setattr__(self, "crop", sides if isinstance(crop, list) else crop)

    def _check_volume_settings(self) -> None:
        if (schemes := self.normalise) is not None:
            schemes = names_in(schemes if isinstance(schemes, str) else ",".join(schemes))
            object.__setattr__(self, "normalise", schemes)
            sound = bool(schemes) and set(schemes) <= set(SCHEMES)
            self._require("normalise", sound, f"{' or '.join(SCHEMES)}, or one for each channel")
            self._require("normalise", not self.intensity, "left out when intensity is given")
        object.__setattr__(self, "spacing", checked_spacing(self.spacing))
        if self.intensity is not None:
            object.__setattr__(self, "intensity", ends := tuple(map(float, self.intensity)))
            is_range = len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf
            self._require("intensity", is_range, "a low and a higher number")
        self._require("volumes", self.on_volumes or not self.volumes, f"left out for {self.model}")
        for name in FOR_IMAGES if self.on_volumes else FOR_VOLUMES:
            kind = "volumes" if self.on_volumes else "images. For volumes, pass --volumes"
            if getattr(self, name) is not None:
                raise ValueError(f"{name} does not apply to {self.model}, a model for {kind}.")

    @property
    def on_volumes(self) -> bool:
        return self.volumes if is_user_model(self.model) else self.model in VOLUME_MODELS

    def _require(self, name: str, sound: bool, wanted: str) -> None:
        if not sound:
            raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")

    @property
    def choices(self) -> Choices:
        layout = self.alpha, self.channel_axis, self.orient
        return Choices(*layout, self.nodata, self.raw, self.stretch, self.guess)

    @property
    def reader(self) -> Reader:
        scans = VolumeReader(self.spacing, self.intensity) if self.on_volumes else None
        features = 0 if self.model == STORED else None
        return Reader(self.mpp, self.level, self.choices, scans, self.resample, features=features)

    @property
    def resources(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RESOURCES}

    @property
    def masking(self) -> Masking:
        return Masking(self.mask, self.mask_class)

    @property
    def table_format(self) -> TableFormat:
        return table_format(dataclasses.asdict(self))

    @property
    def task_options(self) -> TaskOptions:
        labels = self.ignore, self.classes, self.class_property, self.background, self.guess
        seed = self.seed if self.split_seed is None else self.split_seed
        splitting = Splitting(self.fold, seed, self.inner_split)
        balanced, draws = self.class_weights == "balanced", (self.by_class, self.epoch_steps)
        return TaskOptions(balanced, splitting, self.crop, *labels, *draws)

    def model_spec(self, channels: int) -> ModelSpec:
        """Return the spec of the model with random weights."""
        ndim, bagged = 2 + self.on_volumes, self.bag == "patient"
        tuning = self.head, self.freeze, bagged, self.patch_size, self.lora
        return ModelSpec(self.model, None, {}, channels, ndim, *tuning)


def settings_for(given: Mapping[str, Any], first: Path | None) -> Settings:
    """Add the task's defaults. A run is on volumes if a setting or the `first` file says so."""
    given = {**given, "model": model_named(given["model"])} if given.get("model") else given
    on_volumes = bool(
        given.get("volumes")
        or any(given.get(name) is not None for name in FOR_VOLUMES)
        or (first and is_only_a_volume(first))
    )
    defaults = task_named(given.get("task")).defaults(on_volumes, given)
    if is_user_model(given.get("model", "")):
        defaults |= {"weights": "none", "volumes": on_volumes}
    return Settings(**defaults | _encoder_defaults(given) | dict(given))


def _encoder_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults for stored features, or for a patch encoder that is frozen or learns."""
    frozen = {"weights": "none", "augment": (), "head_lr": 1e-3}
    if given.get("features"):
        return frozen | {"model": STORED}
    if not is_patch_encoder(given.get("model", ""), given.get("patch_size")):
        return {}
    if not tuned_after(given.get("lora"), given.get("freeze")):
        return frozen | {"mask": "tissue"}
    epochs = given.get("epochs", Settings.epochs)
    warmup = epochs // 2 if isinstance(epochs, int) else 0
    tuning = {"augment": DEFAULT, "warmup": warmup, "lr": 1e-3 if given.get("lora") else 5e-5}
    return frozen | tuning | {"mask": "tissue"}
