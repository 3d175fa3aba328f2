"""Reads and applies timm's config.json: the normalisation and padding that weights expect."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import jittor as jt
from jittor import nn

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
#: The prefixes and suffixes of timm's model names that only say where the weights came from.
ORIGINS = "(tf_|tv_|ssl_|swsl_|gluon_)?{}(_ns|_ap|_miil|_miil_in21k|_v1b|(_384)?_in22(k|ft1k))?"
#: Arguments of timm's models that change no feature, or only the shapes of the weights.
IGNORED_ARGS = re.compile(
    r"num_classes|in_chans|drop_\w*rate|pretrained|bn_momentum|zero_init_last"
)


class Config(NamedTuple):
    """The settings that go with a set of weights. A `norm_eps` of None keeps the model's own."""

    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    norm_eps: float | None = None
    same_padding: bool = False


def read_config(path: Path, architecture: str | None, belongs: bool) -> Config:
    """Read a config.json. One for another model is ignored, unless it `belongs` to the weights."""
    try:
        content = json.loads(path.read_bytes())
        name = content.get("architecture") if isinstance(content, dict) else None
        known = isinstance(name, str) and re.fullmatch(ORIGINS.format(architecture), name)
        from_timm = isinstance(content, dict) and bool(content.get("pretrained_cfg"))
        if not known and not (belongs and from_timm):
            if belongs:
                raise ValueError(
                    "it is not timm's, so the mean and std of the weights are unknown. Write "
                    "timm's, or remove it if they are ImageNet's"
                )
            return Config()
        arguments = dict(content.get("model_args") or {})
        stated = content | (content.get("pretrained_cfg") or {})
        mean, std = (_numbers(stated.get(key, getattr(Config(), key))) for key in ("mean", "std"))
        eps = arguments.pop("bn_eps", None)
        if min(std) <= 0 or not (eps is None or eps > 0):
            raise ValueError("std and bn_eps must be positive")
    except (ValueError, TypeError) as error:
        if isinstance(error, json.JSONDecodeError) and not belongs:
            return Config()
        raise ValueError(f"{path} is not a model's configuration ({error}).") from error
    from_tensorflow = bool(known) and str(name).startswith("tf_")
    padding = arguments.pop("pad_type", "same" if from_tensorflow else "")
    arguments = {key: value for key, value in arguments.items() if not IGNORED_ARGS.fullmatch(key)}
    if arguments.get("global_pool", "avg") == "avg":
        arguments.pop("global_pool", None)
    if padding not in ("", "same"):
        arguments["pad_type"] = padding
    if (name and architecture and not known) or arguments:
        raise ValueError(
            f"{path} describes {name}{f' with {arguments}' if arguments else ''}, which computes "
            f"otherwise than {architecture}. Choose the model that these weights are for."
        )
    return Config(mean, std, eps or (1e-3 if from_tensorflow else None), padding == "same")


def _numbers(values: Any) -> tuple[float, ...]:
    numbers = tuple(map(float, values))
    if not (numbers and all(map(math.isfinite, numbers))):
        raise ValueError("mean and std must be lists of numbers")
    return numbers


class SameConv(nn.Conv):
    """A convolution with TensorFlow's "same" padding, which puts any odd pixel at the end."""

    def execute(self, x: jt.Var) -> jt.Var:
        pads = []
        for axis in (1, 0):
            stride, length = self.stride[axis], x.shape[axis + 2]
            total = max(self.kernel_size[axis] - (length % stride or stride), 0)
            pads += [total // 2, total - total // 2]
        return super().execute(nn.pad(x, pads))


def configure(model: jt.Module, config: Config, channels: int) -> None:
    """Apply a config's eps and padding, and give the model a `mean` and `std` per channel."""
    for layer in model.modules():
        if config.norm_eps and isinstance(layer, nn.BatchNorm):
            layer.eps = config.norm_eps
        if config.same_padding:
            _pad_as_tensorflow(layer.layers if isinstance(layer, nn.Sequential) else vars(layer))
    record_config(model, config)
    model.mean, model.std = (_per_channel(values, channels) for values in config[:2])


def record_config(model: jt.Module, config: Config) -> None:
    """Note the config that a model was built with, for `config_of`."""
    model._config = config


def config_of(model: jt.Module) -> Config:
    """Return the config that was applied to a model, or the default one for a user's model."""
    config: Config = vars(model).get("_config", Config())
    return config


def _pad_as_tensorflow(layers: Any) -> None:
    """Replace each strided convolution by a `SameConv`. At stride 1 the padding already agrees."""
    for name, conv in list(layers.items()):
        if type(conv) is nn.Conv and max(conv.stride) > 1:
            shape = conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride
            layers[name] = same = SameConv(*shape, groups=conv.groups, bias=False)
            same.weight, same.bias = conv.weight, conv.bias


def _per_channel(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    """Spread RGB statistics over `channels`, in the way that the first layer's filters are."""
    if channels == 1:
        return (sum(values) / len(values),)
    return tuple(values[i % len(values)] for i in range(channels))
