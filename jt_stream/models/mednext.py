"""MedNeXt-S (Roy et al., 2023) for volumes of any size, with the parameter names of MONAI's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jittor as jt
from jittor import nn

from ..ops.layers_nd import Conv3d, ConvTranspose3d
from .volumes import cropped_like, norm_for

WIDTHS = (32, 64, 128, 256, 512)
#: The blocks in each stage, and the factor by which a block widens its map.
BLOCKS, EXPANSION = 2, 2


class _Block(jt.Module):
    """A depthwise convolution, a norm and two pointwise layers, beside a shortcut.

    It halves the size if it gives more channels than it takes, and doubles it if fewer.
    """

    def __init__(self, ins: int, outs: int, side: int, batch_norms: bool) -> None:
        self.rises = outs < ins
        kind, stride = ConvTranspose3d if self.rises else Conv3d, 1 + (ins != outs)
        self.conv1 = kind(ins, ins, side, stride, side // 2, groups=ins)
        self.norm = norm_for(ins, batch_norms)
        self.conv2, self.conv3 = Conv3d(ins, EXPANSION * ins, 1), Conv3d(EXPANSION * ins, outs, 1)
        self.res_conv = kind(ins, outs, 1, stride) if ins != outs else nn.Identity()

    def execute(self, x: jt.Var) -> jt.Var:
        y = self.conv3(nn.gelu(self.conv2(self.norm(self.conv1(x))))) + self.res_conv(x)
        return nn.pad(y, [1, 0] * 3) if self.rises else y


class _Scores(jt.Module):
    def __init__(self, classes: int) -> None:
        self.conv_out = ConvTranspose3d(WIDTHS[0], classes, 1)

    def execute(self, x: jt.Var) -> jt.Var:
        return self.conv_out(x)


class MedNeXt(jt.Module):
    """A U-Net of ConvNeXt blocks whose filters are cubes of this `side`, for scores per voxel.

    `batch_norms` take the place of its norms over each image, as in `volumes.UNet`.
    """

    def __init__(self, side: int, classes: int, channels: int, batch_norms: bool = False) -> None:
        def block(ins: int, outs: int) -> _Block:
            return _Block(ins, outs, side, batch_norms)

        def stage(width: int) -> nn.Sequential:
            return nn.Sequential([block(width, width) for _ in range(BLOCKS)])

        self.layout, upper, lower = {"batch_norms": bool(batch_norms)}, WIDTHS[:-1], WIDTHS[1:]
        self.stem = Conv3d(channels, WIDTHS[0], 1)
        self.enc_stages = nn.Sequential(list(map(stage, upper)))
        self.down_blocks = nn.Sequential(list(map(block, upper, lower)))
        self.bottleneck = stage(WIDTHS[-1])
        self.up_blocks = nn.Sequential(list(map(block, lower[::-1], upper[::-1])))
        self.dec_stages = nn.Sequential(list(map(stage, upper[::-1])))
        self.out_0 = _Scores(classes)

    @staticmethod
    def layout_of(arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments that give the network which these weights fit."""
        return {"batch_norms": "bottleneck.0.norm.running_var" in arrays}

    def execute(self, x: jt.Var) -> jt.Var:
        x, skips = self.stem(x), []
        for stage, down in zip(self.enc_stages, self.down_blocks, strict=True):
            skips.append(stage(x))
            x = down(skips[-1])
        x = self.bottleneck(x)
        for up, stage, skip in zip(self.up_blocks, self.dec_stages, skips[::-1], strict=True):
            x = stage(cropped_like(up(x), skip) + skip)
        return self.out_0(x)
