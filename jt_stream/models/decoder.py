"""A U-Net decoder for a ResNet encoder."""

from __future__ import annotations

from collections.abc import Sequence

import jittor as jt
from jittor import nn

from ..ops.layers_nd import Upsample
from .stock import ResNet

WIDTHS = (256, 128, 64, 32, 16)


def levels_of(encoder: ResNet, x: jt.Var) -> list[jt.Var]:
    """Return the image, and the encoder's last map at each stride from 2 to 32."""
    maps = [x, x := encoder.relu(encoder.bn1(encoder.conv1(x)))]
    x = encoder.maxpool(x)
    for layer in (encoder.layer1, encoder.layer2, encoder.layer3, encoder.layer4):
        maps.append(x := layer(x))
    return maps


class CentredConv(nn.Conv):
    """A 3 x 3 convolution that subtracts each filter's mean from it.

    Its inputs follow a ReLU and are positive. Without centring or a norm, a step of Adam moves all
    of a filter's weights one way, and its output by thousands of times the learning rate.
    """

    def __init__(self, ins: int, outs: int) -> None:
        super().__init__(ins, outs, 3, padding=1)
        jt.init.relu_invariant_gauss_(self.weight)
        jt.init.zero_(self.bias)

    def execute(self, x: jt.Var) -> jt.Var:
        centred = self.weight - self.weight.mean([1, 2, 3], keepdims=True)
        return nn.conv2d(x, centred, self.bias, padding=1)


class NormedConv(nn.Conv):
    """A 3 x 3 convolution with a BatchNorm after it."""

    def __init__(self, ins: int, outs: int) -> None:
        super().__init__(ins, outs, 3, padding=1, bias=False)
        jt.init.relu_invariant_gauss_(self.weight)
        self.norm = nn.BatchNorm(outs)

    def execute(self, x: jt.Var) -> jt.Var:
        return self.norm(super().execute(x))


class Decoder(jt.Module):
    """Turns an encoder's levels into one score per class and pixel, at any image size.

    Once all norms are frozen, a step or a prediction is one sweep and stores no maps. Without
    `batch_norms` the filters are centred instead, which learns fine detail more slowly.
    """

    def __init__(self, encoder: ResNet, classes: int, batch_norms: bool = True) -> None:
        deepest = encoder.num_features
        skips = deepest // 2, deepest // 4, deepest // 8, 64, encoder.conv1.in_channels
        self.blocks = nn.Sequential()
        for ins, skip, outs in zip((deepest, *WIDTHS), skips, WIDTHS, strict=False):
            kind = NormedConv if batch_norms else CentredConv
            first, second = kind(ins + skip, outs), kind(outs, outs)
            self.blocks.append(nn.Sequential(first, nn.ReLU(), second, nn.ReLU()))
        self.up, self.scores = Upsample(scale_factor=2), nn.Conv(WIDTHS[-1], classes, 1)
        jt.init.gauss_(self.scores.weight, 0, 0.1)
        jt.init.zero_(self.scores.bias)

    def execute(self, levels: Sequence[jt.Var]) -> jt.Var:
        x, *skips = levels[::-1]
        for block, skip in zip(self.blocks, skips, strict=True):
            x, (_, _, height, width) = self.up(x), skip.shape
            if x.shape[2:] != skip.shape[2:]:  # an odd side has grown by one
                x = x[:, :, :height, :width]
            x = block(jt.concat([x, skip], 1))
        return self.scores(x)
