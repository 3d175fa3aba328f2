"""The depthwise network that the demo trains, made of stock Jittor layers."""

from __future__ import annotations

import itertools

import jittor as jt
from jittor import nn

WIDTHS = (16, 24, 32, 48)
STRIDE = 2 ** len(WIDTHS)


def small_backbone(channels: int) -> nn.Sequential:
    layers = [nn.Conv(channels, WIDTHS[0], 3, stride=2, padding=1), nn.ReLU()]
    for ins, outs in itertools.pairwise(WIDTHS):
        depthwise = nn.Conv(ins, ins, 3, stride=2, padding=1, groups=ins, bias=False)
        layers += [depthwise, nn.Conv(ins, outs, 1), nn.ReLU()]
    for layer in layers:
        if isinstance(layer, nn.Conv):  # with no norms, the start must keep the signal's size
            gain = "linear" if layer.groups > 1 else "relu"
            jt.init.kaiming_normal_(layer.weight, nonlinearity=gain)
    return nn.Sequential(layers)


class MaxHead(jt.Module):
    """Classifies an image by the strongest response of each feature."""

    def __init__(self, classes: int) -> None:
        self.linear = nn.Linear(WIDTHS[-1], classes)

    def execute(self, features: jt.Var) -> jt.Var:
        return self.linear(features.max([2, 3]))
