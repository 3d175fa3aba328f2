"""A model that was trained with jt_stream, in plain PyTorch.

`jt-stream export` copies this file beside the weights. It needs torch and safetensors, and timm for
a backbone of timm's. It needs neither jt_stream nor Jittor.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

#: For each task, what turns the scores into predictions, given the task's fields.
VALUES: dict[str, Callable[[Tensor, dict[str, Any]], Tensor]] = {
    "classes": lambda scores, _: scores.softmax(1),
    "multilabel": lambda scores, _: scores.sigmoid(),
    "regression": lambda scores, task: scores * task["spread"] + task["centre"],
    "survival": lambda scores, _: (-scores).sigmoid().cumprod(1),
    "segmentation": lambda scores, _: scores.softmax(1),
}


def load(network: nn.Module | None = None) -> Model:
    """Return the model in this file's folder. If you trained your own, pass one as `network`."""
    folder = Path(__file__).parent
    config = json.loads((folder / "config.json").read_text("utf-8"))
    run, weights = config["jt_stream"], load_file(folder / "model.safetensors")
    if (network is None) == (run["model"] is None):
        raise TypeError("pass `network` if, and only if, the run trained a model of your own")
    if network is None and config["architecture"]:
        import timm

        network = timm.create_model(f"local-dir:{folder}", pretrained=True)
    else:
        if network is None:
            network = NETWORKS[run["model"]](config["model_args"]["in_chans"], len(run["classes"]))
        network.load_state_dict(weights)
    return Model(network, load_file(folder / "head.safetensors"), config).eval()


class Model(nn.Module):
    """Takes a batch of images or volumes (N, C, *size), with the values that their files hold.

    It returns what `jt-stream predict` reports: the probability of each class, of each class at
    each pixel, or of surviving each interval; or the number of a regression.
    """

    def __init__(self, network: nn.Module, head: dict[str, Tensor], config: dict[str, Any]) -> None:
        super().__init__()
        self.network, self.run = network, config["jt_stream"]
        self.head = nn.ParameterDict({name.replace(".", "_"): own for name, own in head.items()})
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(config["pretrained_cfg"][name]))

    def normalised(self, x: Tensor) -> Tensor:
        """Return the input as the network saw it in training."""
        is_scaled = not (x.is_floating_point() or self.run["volumes"])
        x = x.to(self.mean.dtype) / (torch.iinfo(x.dtype).max if is_scaled else 1)
        if self.run["intensity"]:
            low, high = self.run["intensity"]
            x = (x.clamp(low, high) - low) / (high - low)
        shape = -1, *[1] * (x.ndim - 2)
        return (x - self.mean.reshape(shape)) / self.std.reshape(shape)

    def scores(self, x: Tensor) -> Tensor:
        """Return the logits of a normalised input."""
        if self.run["task"]["task"] == "segmentation":
            return self._decoded(x) if self.head else self._segmented(x)
        y = getattr(self.network, "forward_features", self.network)(x)
        if y.ndim > 2:
            is_last = getattr(self.network, "output_fmt", None) == "NHWC"
            y = self._pooled(y.flatten(1, 2) if is_last else y.flatten(2).transpose(1, 2))
        return self._linear("linear", y) if "linear_weight" in self.head else y

    def forward(self, x: Tensor) -> Tensor:
        task = self.run["task"]
        return VALUES[task["task"]](self.scores(self.normalised(x)), task)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.head[f"{name}_weight"], self.head.get(f"{name}_bias")
        return functional.linear(x, weight.flatten(1), bias)

    def _pooled(self, x: Tensor) -> Tensor:
        """Pool features of shape (N, positions, C)."""
        if self.run["head"] != "attention":
            return x.amax(1) if self.run["head"] == "max" else x.mean(1)
        hidden = self._linear("attention_value", x).tanh()
        hidden = hidden * self._linear("attention_gate", x).sigmoid()
        return (self._linear("attention_score", hidden).softmax(1) * x).sum(1)

    def _segmented(self, x: Tensor) -> Tensor:
        """Run a whole network. The user's own gets sides that its strides divide."""
        if self.run["model"]:
            return self.network(x)
        size, is_volume = x.shape[2:], x.ndim == 5
        added = [-n % (16 if is_volume else 32) for n in size]
        x = functional.pad(x, [side for n in added[::-1] for side in (0, n)])
        y = self.network(x)
        y = y["out"] if isinstance(y, dict) else y[0] if isinstance(y, list | tuple) else y
        y = functional.interpolate(y, x.shape[2:], mode="trilinear" if is_volume else "bilinear")
        y = _cropped(y, size)
        return torch.cat([y * 0, y], 1) if y.shape[1] == 1 else y

    def _decoded(self, x: Tensor) -> Tensor:
        """Run a ResNet and the U-Net decoder, whose filters each have their mean taken off."""
        resnet = self.network
        skips = [x, x := resnet.bn1(resnet.conv1(x)).relu()]
        x = resnet.maxpool(x)
        for layer in (resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4):
            skips.append(x := layer(x))
        for level, skip in enumerate(skips[-2::-1]):
            x = _cropped(functional.interpolate(x, scale_factor=2), skip.shape[2:])
            x = torch.cat([x, skip], 1)
            for name in (f"blocks_{level}_0", f"blocks_{level}_2"):
                weight = self.head[f"{name}_weight"]
                centred = weight - weight.mean((1, 2, 3), keepdim=True)
                x = functional.conv2d(x, centred, self.head[f"{name}_bias"], padding=1).relu()
        return functional.conv2d(x, self.head["scores_weight"], self.head["scores_bias"])


def _cropped(x: Tensor, size: Sequence[int]) -> Tensor:
    return x[(..., *map(slice, size))]


class UNet(nn.Module):
    """The 2-D U-Net with max-pools and BatchNorm, or the 3-D one with strides and InstanceNorm."""

    def __init__(self, channels: int, classes: int, is_3d: bool = False) -> None:
        super().__init__()
        widths, self.is_3d = (32, 64, 128, 256, 320 if is_3d else 512), is_3d
        falling = enumerate(itertools.pairwise((channels, *widths)))
        rising = list(itertools.pairwise(widths[::-1]))
        up = nn.ConvTranspose3d if is_3d else nn.ConvTranspose2d
        self.down = nn.ModuleList(self._block(*pair, level > 0) for level, pair in falling)
        self.up = nn.ModuleList(up(*pair, 2, 2, bias=not is_3d) for pair in rising)
        self.join = nn.ModuleList(self._block(2 * outs, outs, False) for _, outs in rising)
        self.head = (nn.Conv3d if is_3d else nn.Conv2d)(widths[0], classes, 1)

    def _block(self, ins: int, outs: int, halves: bool) -> nn.Sequential:
        layers: list[nn.Module] = []
        for width, stride in ((ins, 1 + halves), (outs, 1)):
            if self.is_3d:
                layers.append(nn.Conv3d(width, outs, 3, stride, 1, bias=False))
                layers += nn.InstanceNorm3d(outs, affine=True), nn.LeakyReLU(0.01)
            else:
                layers.append(nn.Conv2d(width, outs, 3, 1, 1, bias=False))
                layers += nn.BatchNorm2d(outs), nn.ReLU()
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for level in self.down:
            skips.append(x := level(functional.max_pool2d(x, 2) if skips and not self.is_3d else x))
        for up, join, skip in zip(self.up, self.join, skips[-2::-1], strict=True):
            x = up(x)
            lost = [a - b for a, b in zip(skip.shape[:1:-1], x.shape[:1:-1], strict=True)]
            x = join(torch.cat([skip, functional.pad(x, [n for own in lost for n in (0, own)])], 1))
        return self.head(x)


class Block3d(nn.Module):
    """ResNet's basic block for volumes."""

    def __init__(self, ins: int, outs: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv3d(ins, outs, 3, outs // ins, 1, bias=False)
        self.conv2 = nn.Conv3d(outs, outs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm3d(outs), nn.BatchNorm3d(outs)
        shortcut = nn.Conv3d(ins, outs, 1, 2, bias=False), nn.BatchNorm3d(outs)
        self.downsample = nn.Sequential(*shortcut * (outs > ins))

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18_3d(channels: int, _: int) -> nn.Module:
    """Return ResNet-18 for volumes, up to its last map."""
    network = nn.Sequential()
    network.conv1, network.bn1 = nn.Conv3d(channels, 64, 7, 2, 3, bias=False), nn.BatchNorm3d(64)
    network.relu, network.maxpool = nn.ReLU(), nn.MaxPool3d(3, 2, 1)
    for number, (ins, outs) in enumerate(itertools.pairwise((64, 64, 128, 256, 512)), 1):
        network.add_module(f"layer{number}", nn.Sequential(Block3d(ins, outs), Block3d(outs, outs)))
    return network


#: The networks that timm lacks, each built from its numbers of channels and of classes.
NETWORKS: dict[str, Any] = {
    "unet": UNet,
    "unet3d": lambda channels, classes: UNet(channels, classes, is_3d=True),
    "resnet18_3d": resnet18_3d,
}
