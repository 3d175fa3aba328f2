"""Splits a backbone into named stages, so that the first ones can be frozen."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jittor as jt
from jittor import nn

from ..ops import activations
from . import convnext, mobile, stock, volumes

Layers = Sequence[Callable[[jt.Var], jt.Var]]


def _chain(model: Any) -> list[list[Any]] | None:
    """Return the layers of the stem and of each stage, as timm counts them, or None if unknown."""
    if isinstance(model, stock.ResNet | volumes.ResNet18):
        stem = [model.conv1, model.bn1, nn.relu, model.maxpool]
        return [stem, [model.layer1], [model.layer2], [model.layer3], [model.layer4]]
    if isinstance(model, convnext.Network):
        return [[model.stem], *([stage] for stage in model.stages)]
    if isinstance(model, stock.MobileNetV2):
        blocks = iter(model.features)
        *stages, last = (list(itertools.islice(blocks, n)) for n in (1, *model.STAGES))
        return [*stages, [*last, *blocks]]
    if isinstance(model, mobile.MobileNetV3):
        stem = [model.conv_stem, model.bn1, activations.hard_swish]
        return [stem, *([stage] for stage in model.blocks)]
    if isinstance(model, mobile.EfficientNet):
        *stages, last = ([stage] for stage in model.blocks)
        stem = [model.conv_stem, model.bn1, nn.silu]
        return [stem, *stages, [*last, model.conv_head, model.bn2, nn.silu]]
    return None


def split_after(model: jt.Module, stage: str) -> tuple[Layers, Layers | None]:
    """Return the layers up to the end of a stage, and the layers after it.

    The stages of the user's own model are its attributes. Unless it is a plain Sequential, they
    may be used in any order, and the second part is None.
    """
    if is_chain := bool(chain := _chain(model) or []):
        names = ["stem", *(f"stage{number}" for number in range(1, len(chain)))]
        stage = re.sub(r"^(layer)?(\d+)$", r"stage\2", stage.lower())
    else:
        is_chain = type(model) is nn.Sequential
        parts = model.layers if isinstance(model, nn.Sequential) else vars(model)
        parts = {name: own for name, own in parts.items() if is_chain or isinstance(own, jt.Module)}
        names, chain = list(map(str, parts)), [[layer] for layer in parts.values()]
    if stage not in names:
        raise ValueError(f"freeze must be all, or one of {', '.join(names)}, not {stage!r}")
    end = names.index(stage) + 1
    before, after = (list(itertools.chain(*part)) for part in (chain[:end], chain[end:]))
    return before, after if is_chain else None
