"""Adapts the networks of `jittor.models` to the interface of ours."""

from __future__ import annotations

import jittor as jt
from jittor import nn
from jittor.models import mobilenet, resnet


def _with_in_channels(conv: nn.Conv, channels: int) -> nn.Conv:
    if channels == conv.in_channels:
        return conv
    settings = conv.out_channels, conv.kernel_size, conv.stride, conv.padding
    wider = nn.Conv(channels, *settings, bias=False)
    jt.init.relu_invariant_gauss_(wider.weight, mode="fan_out")
    return wider


class ResNet(resnet.ResNet):
    def __init__(self, depth: int, classes: int, channels: int) -> None:
        block = resnet.Bottleneck if depth == 50 else resnet.BasicBlock
        super().__init__(block, [2, 2, 2, 2] if depth == 18 else [3, 4, 6, 3], classes)
        self.conv1: nn.Conv = _with_in_channels(self.conv1, channels)
        self.num_features = self.fc.in_features

    def forward_features(self, x: jt.Var) -> jt.Var:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))

    def execute(self, x: jt.Var) -> jt.Var:
        return self.fc(self.forward_features(x).mean([2, 3]))


class MobileNetV2(mobilenet.MobileNetV2):
    #: timm groups the blocks into stages of these lengths.
    STAGES = (1, 2, 3, 4, 3, 3, 1)

    def __init__(self, classes: int, channels: int) -> None:
        super().__init__(classes)
        stem = self.features[0]
        stem.layers["0"] = _with_in_channels(stem[0], channels)
        self.num_features = self.last_channel

    def forward_features(self, x: jt.Var) -> jt.Var:
        return self.features(x)

    def execute(self, x: jt.Var) -> jt.Var:
        return self.classifier(self.forward_features(x).mean([2, 3]))

    @classmethod
    def timm_name(cls, name: str) -> str:
        """Translate a parameter's name in Jittor's MobileNetV2 to its name in timm's."""
        first, *path, leaf = name.split(".")
        if first == "classifier":
            return f"classifier.{leaf}"
        block, is_norm = int(path[0]), path[-1] == "1"
        if "conv" not in path:
            layers = ("conv_stem", "bn1") if block == 0 else ("conv_head", "bn2")
            return f"{layers[is_norm]}.{leaf}"
        places = [(stage, i) for stage, length in enumerate(cls.STAGES) for i in range(length)]
        convolutions = ("conv_dw", "conv_pw") if block == 1 else ("conv_pw", "conv_dw", "conv_pwl")
        step = int(path[2])
        if len(path) == 3:  # the last convolution and its norm stand side by side
            step, is_norm = len(convolutions) - 1, step == len(convolutions)
        layer = f"bn{step + 1}" if is_norm else convolutions[step]
        return "blocks.{}.{}.{}.{}".format(*places[block - 1], layer, leaf)
