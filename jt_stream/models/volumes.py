"""Networks for volumes of any size: a U-Net with nnU-Net's layers, and ResNet-18 in 3-D."""

from __future__ import annotations

import itertools

import jittor as jt
from jittor import nn

from ..ops.layers_nd import Conv3d, ConvTranspose3d

UNET_WIDTHS = (32, 64, 128, 256, 320)
RESNET_WIDTHS = (64, 128, 256, 512)


def _conv(ins: int, outs: int, kernel: int, stride: int = 1) -> Conv3d:
    conv = Conv3d(ins, outs, kernel, stride, kernel // 2, bias=False)
    jt.init.relu_invariant_gauss_(conv.weight)
    return conv


def _double_conv(ins: int, outs: int, stride: int = 1) -> nn.Sequential:
    convolutions = _conv(ins, outs, 3, stride), _conv(outs, outs, 3)
    groups = ((conv, nn.InstanceNorm(outs), nn.LeakyReLU(0.01)) for conv in convolutions)
    return nn.Sequential(list(itertools.chain(*groups)))


class UNet(jt.Module):
    """A 3-D U-Net with strided convolutions (Isensee et al., 2021), for scores per voxel."""

    def __init__(self, classes: int, channels: int) -> None:
        falling = [_double_conv(ins, outs, 2) for ins, outs in itertools.pairwise(UNET_WIDTHS)]
        self.down = nn.Sequential([_double_conv(channels, UNET_WIDTHS[0]), *falling])
        rising = list(itertools.pairwise(UNET_WIDTHS[::-1]))
        self.up = nn.Sequential([ConvTranspose3d(*pair, 2, 2, bias=False) for pair in rising])
        self.join = nn.Sequential([_double_conv(2 * outs, outs) for _, outs in rising])
        self.head = Conv3d(UNET_WIDTHS[0], classes, 1)

    def execute(self, x: jt.Var) -> jt.Var:
        skips = [x := level(x) for level in self.down][:-1]
        for up, join, skip in zip(self.up, self.join, skips[::-1], strict=True):
            x, (_, _, depth, height, width) = up(x), skip.shape
            if x.shape != skip.shape:  # an odd side has grown by one
                x = x[:, :, :depth, :height, :width]
            x = join(jt.concat([skip, x], 1))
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
