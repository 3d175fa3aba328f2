"""Backbones that timm builds, for the names that `js.models` lacks."""

from __future__ import annotations

from importlib.util import find_spec

import jittor as jt

from .config import Config, read_config, record_config
from .weights import CONFIG, FILE, load_weights, locate, read_weights, unwrapped


def is_in_timm(name: str) -> bool:
    if not (find_spec("torch") and find_spec("timm")):
        return False
    from ..torch.backbones import has_timm_model

    return has_timm_model(name)


def from_timm(name: str, source: str | Config, channels: int) -> jt.Module:
    """Build timm's model without its classifier. `source` is as for `catalogue.backbone`."""
    from ..torch.backbones import timm_backbone

    config, path = source if isinstance(source, Config) else None, None
    if isinstance(source, str) and source != "imagenet":
        path = locate(source, with_config=True)
        if path.with_name(CONFIG).is_file():
            config = read_config(path.with_name(CONFIG), name.partition(".")[0], path.name == FILE)
    eps, is_same = (config.norm_eps, config.same_padding) if config else (None, False)
    settings = {"bn_eps": eps, "pad_type": "same" if is_same else None}  # timm leaves out a None
    model, stated = timm_backbone(name, source == "imagenet", channels, **settings)
    if path:
        stem, heads = (_names(stated.get(key)) for key in ("first_conv", "classifier"))
        arrays = unwrapped(read_weights(path), model, str(source))
        arrays = {k: v for k, v in arrays.items() if k.rpartition(".")[0] not in heads}
        load_weights(model, arrays, str(source), stem[0], "", new_head=False)
    if config and path and config != Config():
        model.mean, model.std = config.mean, config.std
    record_config(model, config or Config())
    return model


def _names(value: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value or ("",)
