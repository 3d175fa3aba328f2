"""MobileNetV3 (Howard et al., 2019) and EfficientNet-B0 (Tan and Le, 2019), named as in timm."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jittor as jt
from jittor import nn

from ..ops import activations

Activation = Callable[[jt.Var], jt.Var]


class BlockSpec(NamedTuple):
    """The sizes of one block. `squeezed` is 0 for a block without squeeze-and-excitation."""

    inner: int
    outs: int
    kernel: int = 3
    stride: int = 1
    squeezed: int = 0


def _conv(ins: int, outs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Conv:
    conv = nn.Conv(ins, outs, kernel, stride, kernel // 2, groups=groups, bias=False)
    jt.init.gauss_(conv.weight, 0, math.sqrt(2 * groups / (outs * kernel**2)))
    return conv


class SqueezeExcite(jt.Module):
    def __init__(self, channels: int, squeezed: int, inner: Activation, gate: Activation) -> None:
        self.conv_reduce = nn.Conv(channels, squeezed, 1)
        self.conv_expand = nn.Conv(squeezed, channels, 1)
        self.inner, self.gate = inner, gate

    def execute(self, x: jt.Var) -> jt.Var:
        squeezed = self.inner(self.conv_reduce(x.mean([2, 3], keepdims=True)))
        return x * self.gate(self.conv_expand(squeezed))


class Block(jt.Module):
    """An inverted residual block. If it does not widen its input, it has no first convolution."""

    def __init__(
        self, ins: int, spec: BlockSpec, act: Activation, se: Sequence[Activation]
    ) -> None:
        inner, outs, kernel, stride, squeezed = spec
        self.act, self.widens, self.skips = act, inner != ins, stride == 1 and ins == outs
        depthwise, project = _conv(inner, inner, kernel, stride, inner), _conv(inner, outs)
        if self.widens:
            self.conv_pw, self.bn1 = _conv(ins, inner), nn.BatchNorm(inner)
            self.conv_dw, self.bn2 = depthwise, nn.BatchNorm(inner)
            self.conv_pwl, self.bn3 = project, nn.BatchNorm(outs)
        else:
            self.conv_dw, self.bn1 = depthwise, nn.BatchNorm(inner)
            self.conv_pw, self.bn2 = project, nn.BatchNorm(outs)
        self.se = SqueezeExcite(inner, squeezed, *se) if squeezed else nn.Identity()

    def execute(self, x: jt.Var) -> jt.Var:
        if self.widens:
            y = self.act(self.bn2(self.conv_dw(self.act(self.bn1(self.conv_pw(x))))))
            y = self.bn3(self.conv_pwl(self.se(y)))
        else:
            y = self.bn2(self.conv_pw(self.se(self.act(self.bn1(self.conv_dw(x))))))
        return x + y if self.skips else y


def _stages(
    ins: int,
    stages: Sequence[Sequence[BlockSpec]],
    acts: Sequence[Activation],
    se: Sequence[Activation],
) -> nn.Sequential:
    blocks = nn.Sequential()
    for stage, act in zip(stages, acts, strict=True):
        widths = [ins, *(spec.outs for spec in stage)]
        layers = [Block(n, spec, act, se) for n, spec in zip(widths, stage, strict=False)]
        blocks.append(nn.Sequential(layers))
        ins = widths[-1]
    return blocks


class _Widen(jt.Module):
    def __init__(self, ins: int, outs: int) -> None:
        self.conv, self.bn1 = _conv(ins, outs), nn.BatchNorm(outs)

    def execute(self, x: jt.Var) -> jt.Var:
        return activations.hard_swish(self.bn1(self.conv(x)))


class MobileNetV3(jt.Module):
    """MobileNetV3. The first `relus` stages use ReLU, and the others hard swish."""

    def __init__(
        self,
        stages: Sequence[Sequence[BlockSpec]],
        relus: int,
        hidden: int,
        classes: int,
        channels: int,
    ) -> None:
        acts = [nn.relu] * relus + [activations.hard_swish] * (len(stages) - relus)
        last = stages[-1][-1].outs
        self.num_features = 6 * last
        self.conv_stem, self.bn1 = _conv(channels, 16, 3, 2), nn.BatchNorm(16)
        self.blocks = _stages(16, stages, acts, (nn.relu, activations.hard_sigmoid))
        self.blocks.append(nn.Sequential(_Widen(last, self.num_features)))
        self.conv_head = nn.Conv(self.num_features, hidden, 1)
        self.classifier = nn.Linear(hidden, classes)

    def forward_features(self, x: jt.Var) -> jt.Var:
        return self.blocks(activations.hard_swish(self.bn1(self.conv_stem(x))))

    def execute(self, x: jt.Var) -> jt.Var:
        pooled = self.forward_features(x).mean([2, 3], keepdims=True)
        return self.classifier(activations.hard_swish(self.conv_head(pooled)).flatten(1))


def v3_small(classes: int, channels: int) -> MobileNetV3:
    stages = [
        [BlockSpec(16, 16, 3, 2, 8)],
        [BlockSpec(72, 24, 3, 2), BlockSpec(88, 24)],
        [BlockSpec(96, 40, 5, 2, 24), *[BlockSpec(240, 40, 5, 1, 64)] * 2],
        [BlockSpec(120, 48, 5, 1, 32), BlockSpec(144, 48, 5, 1, 40)],
        [BlockSpec(288, 96, 5, 2, 72), *[BlockSpec(576, 96, 5, 1, 144)] * 2],
    ]
    return MobileNetV3(stages, 2, 1024, classes, channels)


def v3_large(classes: int, channels: int) -> MobileNetV3:
    stages = [
        [BlockSpec(16, 16)],
        [BlockSpec(64, 24, 3, 2), BlockSpec(72, 24)],
        [BlockSpec(72, 40, 5, 2, 24), *[BlockSpec(120, 40, 5, 1, 32)] * 2],
        [BlockSpec(240, 80, 3, 2), BlockSpec(200, 80), BlockSpec(184, 80), BlockSpec(184, 80)],
        [BlockSpec(480, 112, 3, 1, 120), BlockSpec(672, 112, 3, 1, 168)],
        [BlockSpec(672, 160, 5, 2, 168), *[BlockSpec(960, 160, 5, 1, 240)] * 2],
    ]
    return MobileNetV3(stages, 3, 1280, classes, channels)


class EfficientNet(jt.Module):
    #: B0's stages: blocks, channels, kernel and first stride.
    STAGES = (
        (1, 16, 3, 1),
        (2, 24, 3, 2),
        (2, 40, 5, 2),
        (3, 80, 3, 2),
        (3, 112, 5, 1),
        (4, 192, 5, 2),
        (1, 320, 3, 1),
    )
    num_features = 1280

    def __init__(self, classes: int, channels: int) -> None:
        stages: list[list[BlockSpec]] = []
        ins = 32
        for count, outs, kernel, stride in self.STAGES:
            first = BlockSpec(ins * (6 if stages else 1), outs, kernel, stride, ins // 4)
            stages.append([first, *[BlockSpec(outs * 6, outs, kernel, 1, outs // 4)] * (count - 1)])
            ins = outs
        self.conv_stem, self.bn1 = _conv(channels, 32, 3, 2), nn.BatchNorm(32)
        self.blocks = _stages(32, stages, [nn.silu] * len(stages), (nn.silu, jt.sigmoid))
        self.conv_head, self.bn2 = _conv(ins, self.num_features), nn.BatchNorm(self.num_features)
        self.classifier = nn.Linear(self.num_features, classes)

    def forward_features(self, x: jt.Var) -> jt.Var:
        x = self.blocks(nn.silu(self.bn1(self.conv_stem(x))))
        return nn.silu(self.bn2(self.conv_head(x)))

    def execute(self, x: jt.Var) -> jt.Var:
        return self.classifier(self.forward_features(x).mean([2, 3]))
