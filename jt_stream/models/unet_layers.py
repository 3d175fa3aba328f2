"""A U-Net (Ronneberger, Fischer and Brox, 2015) with padding and BatchNorm, for any image size."""

from __future__ import annotations

import itertools

import jittor as jt
from jittor import nn

WIDTHS = (32, 64, 128, 256, 512)


def _double_conv(ins: int, outs: int) -> nn.Sequential:
    layers = nn.Sequential()
    for width in (ins, outs):
        layers.append(nn.Conv(width, outs, 3, padding=1, bias=False))
        jt.init.relu_invariant_gauss_(layers[-1].weight)
        layers.append(nn.BatchNorm(outs))
        layers.append(nn.ReLU())
    return layers


class UNet(jt.Module):
    """A 2-D U-Net that gives one score per class and pixel."""

    def __init__(self, classes: int, channels: int) -> None:
        falling = itertools.pairwise((channels, *WIDTHS))
        self.down = nn.Sequential([_double_conv(ins, outs) for ins, outs in falling])
        self.pool = nn.MaxPool2d(2)
        rising = list(itertools.pairwise(WIDTHS[::-1]))
        self.up = nn.Sequential([nn.ConvTranspose(ins, outs, 2, 2) for ins, outs in rising])
        self.join = nn.Sequential([_double_conv(2 * outs, outs) for _, outs in rising])
        self.head = nn.Conv(WIDTHS[0], classes, 1)

    def execute(self, x: jt.Var) -> jt.Var:
        skips: list[jt.Var] = []
        for level in self.down:
            skips.append(level(self.pool(skips[-1]) if skips else x))
        x = skips.pop()
        for up, join in zip(self.up, self.join, strict=True):
            x, skip = up(x), skips.pop()
            lost = 0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]  # from an odd side
            x = join(jt.concat([skip, nn.pad(x, lost) if any(lost) else x], 1))
        return self.head(x)
