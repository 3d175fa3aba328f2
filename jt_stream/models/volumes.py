"""Networks for volumes of any size: a U-Net with nnU-Net's layers, and ResNet-18 in 3-D."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jittor as jt
from jittor import nn

from ..ops.arguments import Size, integers, sizes
from ..ops.layers_nd import Conv3d, ConvTranspose3d

#: The most channels in a level of the U-Net.
WIDEST = 320
RESNET_WIDTHS = (64, 128, 256, 512)
Sizes = Sequence[Size]


def _conv(ins: int, outs: int, kernel: Size, stride: Size = 1) -> Conv3d:
    conv = Conv3d(
        ins, outs, kernel, stride, [n // 2 for n in sizes("a filter", kernel, 3)], bias=False
    )
    jt.init.relu_invariant_gauss_(conv.weight)
    return conv


def norm_for(channels: int, batch_norms: bool) -> jt.Module:
    return nn.BatchNorm(channels) if batch_norms else nn.InstanceNorm(channels)


def cropped_like(x: jt.Var, skip: jt.Var) -> jt.Var:
    """Cut off what upsampling has added to a side that its stride does not divide."""
    _, _, depth, height, width = skip.shape
    return x if x.shape[2:] == skip.shape[2:] else x[:, :, :depth, :height, :width]


class UNet(jt.Module):
    """A 3-D U-Net with strided convolutions (Isensee et al., 2021), for scores per voxel.

    It has the `strides` between its levels, and the `filters` of each level. The first has `width`
    channels, which double at each. `batch_norms` take the place of InstanceNorm, so that it can
    learn from crops and predict whole scans.
    """

    def __init__(
        self,
        classes: int,
        channels: int,
        strides: Sizes = (2, 2, 2, 2),
        filters: Sizes | None = None,
        width: int = 32,
        batch_norms: bool = False,
    ) -> None:
        (width,) = integers("width", width, (1,), least=1)
        steps = [list(sizes("a stride", own, 3)) for own in strides]
        sides = [list(sizes("a filter", own, 3)) for own in filters or [3] * (len(steps) + 1)]
        if not steps or len(sides) != len(steps) + 1 or not all(n % 2 for s in sides for n in s):
            raise ValueError(f"pass strides, and one more odd filter, not {strides} and {filters}")
        self.layout = {"strides": steps, "filters": sides, "width": width}
        self.layout["batch_norms"] = bool(batch_norms)
        widths = [min(width << level, WIDEST) for level in range(len(sides))]

        def block(ins: int, outs: int, side: Size, stride: Size = 1) -> nn.Sequential:
            convolutions = _conv(ins, outs, side, stride), _conv(outs, outs, side)
            groups = ((c, norm_for(outs, batch_norms), nn.LeakyReLU(0.01)) for c in convolutions)
            return nn.Sequential(list(itertools.chain(*groups)))

        falling = map(block, [channels, *widths], widths, sides, [[1], *steps])
        self.down = nn.Sequential(list(falling))
        self.up, self.join = nn.Sequential(), nn.Sequential()
        for level in reversed(range(len(steps))):
            step, (outs, ins) = steps[level], widths[level : level + 2]
            self.up.append(ConvTranspose3d(ins, outs, step, step, bias=False))
            self.join.append(block(2 * outs, outs, sides[level]))
        self.head = Conv3d(widths[0], classes, 1)

    @staticmethod
    def layout_of(arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments that give the network which these weights fit."""

        def kernels(pattern: str) -> list[Any]:
            names = itertools.takewhile(arrays.__contains__, map(pattern.format, itertools.count()))
            return [arrays[name].shape[2:] for name in names]

        strides, filters = kernels("up.{}.weight")[::-1], kernels("down.{}.0.weight")
        if not (strides and filters):  # and loading says what is missing
            return {}
        layout = {"strides": strides, "filters": filters, "width": len(arrays["down.0.0.weight"])}
        return layout | {"batch_norms": "down.0.1.running_var" in arrays}

    def execute(self, x: jt.Var) -> jt.Var:
        skips = [x := level(x) for level in self.down][:-1]
        for up, join, skip in zip(self.up, self.join, skips[::-1], strict=True):
            x = join(jt.concat([skip, cropped_like(up(x), skip)], 1))
        return self.head(x)


class _Block(jt.Module):
    def __init__(self, ins: int, outs: int) -> None:
        stride = outs // ins
        self.conv1, self.bn1 = _conv(ins, outs, 3, stride), nn.BatchNorm(outs)
        self.conv2, self.bn2 = _conv(outs, outs, 3), nn.BatchNorm(outs)
        shortcut = [_conv(ins, outs, 1, stride), nn.BatchNorm(outs)] if stride > 1 else []
        self.downsample = nn.Sequential(shortcut)

    def execute(self, x: jt.Var) -> jt.Var:
        y = self.bn2(self.conv2(nn.relu(self.bn1(self.conv1(x)))))
        return nn.relu(y + self.downsample(x))


class ResNet18(jt.Module):
    """ResNet-18 with a cube for each window, and timm's name for each parameter."""

    def __init__(self, classes: int, channels: int) -> None:
        first, self.num_features = RESNET_WIDTHS[0], RESNET_WIDTHS[-1]
        self.conv1, self.bn1 = _conv(channels, first, 7, 2), nn.BatchNorm(first)
        self.maxpool = nn.MaxPool3d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Block(ins, outs), _Block(outs, outs))
            for ins, outs in itertools.pairwise((first, *RESNET_WIDTHS))
        )
        self.fc = nn.Linear(self.num_features, classes)

    def forward_features(self, x: jt.Var) -> jt.Var:
        x = self.maxpool(nn.relu(self.bn1(self.conv1(x))))
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))

    def execute(self, x: jt.Var) -> jt.Var:
        return self.fc(self.forward_features(x).mean([2, 3, 4]))
