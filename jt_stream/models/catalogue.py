"""The models by name, and where their published weights are."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jittor as jt

from ..ops.arguments import integers
from . import convnext, mednext, mobile, stock, unet_layers, volumes
from .config import Config, configure, read_config
from .timm_models import from_timm, is_in_timm
from .weights import CONFIG, FILE, Arrays, load_weights, locate, read_weights, unwrapped


class Entry(NamedTuple):
    """How to build one model, and where its published weights are."""

    #: Builds the model from the numbers of classes and of input channels.
    build: Callable[..., jt.Module]
    repository: str | None
    #: The names, in the model, of the first convolution and of the last layer.
    stem: str
    head: str
    #: Finds the further arguments of `build` from weights, for a model that takes any.
    layout_of: Callable[[Arrays], dict[str, Any]] | None = None

    @property
    def architecture(self) -> str | None:
        """The model's name in timm, if it has published weights."""
        return self.repository and self.repository.removeprefix("timm/").partition(".")[0]


def _resnet(depth: int) -> Entry:
    return Entry(partial(stock.ResNet, depth), f"timm/resnet{depth}.a1_in1k", "conv1", "fc")


def _mednext(side: int) -> Entry:
    build = partial(mednext.MedNeXt, side)
    return Entry(build, None, "stem", "out_0.conv_out", mednext.MedNeXt.layout_of)


CATALOGUE = {
    "resnet18": _resnet(18),
    "resnet34": _resnet(34),
    "resnet50": _resnet(50),
    "mobilenet_v2": Entry(
        stock.MobileNetV2, "timm/mobilenetv2_100.ra_in1k", "features.0.0", "classifier.1"
    ),
    "mobilenet_v3_small": Entry(
        mobile.v3_small, "timm/mobilenetv3_small_100.lamb_in1k", "conv_stem", "classifier"
    ),
    "mobilenet_v3_large": Entry(
        mobile.v3_large, "timm/mobilenetv3_large_100.ra_in1k", "conv_stem", "classifier"
    ),
    "efficientnet_b0": Entry(
        mobile.EfficientNet, "timm/efficientnet_b0.ra_in1k", "conv_stem", "classifier"
    ),
    "convnext_tiny": Entry(convnext.tiny, "timm/convnext_tiny.in12k_ft_in1k", "stem.0", "head.fc"),
    "convnextv2_tiny": Entry(
        partial(convnext.tiny, v2=True),
        "timm/convnextv2_tiny.fcmae_ft_in22k_in1k",
        "stem.0",
        "head.fc",
    ),
    "inception_next_tiny": Entry(
        convnext.inception, "timm/inception_next_tiny.sail_in1k", "stem.0", "head.fc2"
    ),
    "unet": Entry(unet_layers.UNet, None, "down.0.0", "head"),
    "resnet18_3d": _resnet(18)._replace(build=volumes.ResNet18),
    "unet3d": Entry(volumes.UNet, None, "down.0.0", "head", volumes.UNet.layout_of),
    "mednext3": _mednext(3),
    "mednext5": _mednext(5),
}


def _entry(name: str) -> Entry:
    if name not in CATALOGUE:
        raise ValueError(f"there is no model {name!r}. Choose from {', '.join(CATALOGUE)}.")
    return CATALOGUE[name]


def create(
    name: str,
    weights: str | os.PathLike[str] | None = None,
    *,
    num_classes: int = 1000,
    in_channels: int = 3,
    new_head: bool = False,
    **layout: Any,
) -> jt.Module:
    """Build the model of this name, in training mode.

    `weights` is None for random ones, "imagenet" for timm's, a repository on the Hugging Face Hub,
    a safetensors file, a PyTorch checkpoint, or a folder with a `model.safetensors`. Every key must
    be there and fit, with three exceptions: `new_head` leaves the last layer random, RGB filters
    are spread over any other number of `in_channels`, and 2-D filters are repeated over the depth
    of 3-D ones. A config.json beside the weights sets the padding and the norms' eps. Normalise the
    input with the model's `mean` and `std`.

    `unet3d` also takes `strides`, `filters` and `width`, and it and MedNeXt take `batch_norms`.
    Weights set these by themselves.
    """
    if layout and not _entry(name).layout_of:
        raise TypeError(f"{name} takes no {min(layout)}")
    return _build(name, weights, num_classes, in_channels, new_head, False, **layout)


def _build(
    name: str,
    weights: Any,
    num_classes: int,
    in_channels: int,
    new_head: bool,
    headless: bool,
    **layout: Any,
) -> jt.Module:
    entry = _entry(name)
    (classes,) = integers("num_classes", num_classes, (1,), least=1)
    (channels,) = integers("in_channels", in_channels, (1,), least=1)
    published = weights == "imagenet"  # the catalogue's weights all have the default Config
    if published and not (weights := entry.repository):
        raise ValueError(f"{name} has no published weights. Pass a file of your own, or none.")
    path = None if weights is None else locate(weights, with_config=not published)
    arrays, config = None if path is None else read_weights(path), Config()
    if path and not published and path.with_name(CONFIG).is_file():
        config = read_config(path.with_name(CONFIG), entry.architecture, path.name == FILE)
    model = entry.build(classes, channels, **layout)
    arrays = arrays and unwrapped(arrays, model, str(weights))
    if arrays and entry.layout_of and not layout:
        model = entry.build(classes, channels, **entry.layout_of(arrays))
    if headless:
        for layer in (dropped := _head_layers(model, entry)):
            delattr(model, layer)
        arrays = arrays and {k: v for k, v in arrays.items() if k.partition(".")[0] not in dropped}
    if arrays is not None:
        optional = _head_layers(model, entry) if new_head else []
        load_weights(model, arrays, str(weights), entry.stem, entry.head, new_head, optional)
    configure(model, config, channels)
    return model


def backbone(name: str, source: str | Config, channels: int) -> jt.Module:
    """Build a classifier without the layers that follow its `forward_features`.

    `source` names the weights to load, with their configuration, or is a `Config` for random
    weights.
    """
    if name not in (names := [key for key, entry in CATALOGUE.items() if entry.repository]):
        if name in CATALOGUE or not is_in_timm(name):
            raise ValueError(
                f"there is no backbone {name!r}. Choose from {', '.join(names)}, or with the extra "
                '"torch" from timm\'s models. A patch encoder is OWNER/NAME, or ./FOLDER.'
            )
        return from_timm(name, source, channels)
    weights = source if isinstance(source, str) else None
    model = _build(name, weights, 1, channels, new_head=True, headless=True)
    if isinstance(source, Config):
        configure(model, source, channels)
    return model


def _head_layers(model: jt.Module, entry: Entry) -> list[str]:
    """Return the names of the layers that follow the pooling."""
    return [entry.head.partition(".")[0], *["conv_head"] * isinstance(model, mobile.MobileNetV3)]


def timm_naming(name: str) -> tuple[str | None, Callable[[str], str]]:
    """Return a model's timm architecture, if any, and a function to timm's parameter names."""
    if not (entry := CATALOGUE.get(name)):  # it is timm's own, perhaps with a tag for its weights
        return name.partition(".")[0], str
    architecture = None if entry.build is volumes.ResNet18 else entry.architecture
    return architecture, getattr(entry.build, "timm_name", str)


def builder(name: str, **defaults: Any) -> Callable[..., jt.Module]:
    """Return `create` for one model, with its docstring."""
    build = partial(create, name, **defaults)
    build.__doc__ = create.__doc__
    return build
