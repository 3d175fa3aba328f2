"""A model that was trained with jt_stream, in plain PyTorch.

`jt-stream export` copies this file beside the weights. It needs torch and safetensors, and timm or
transformers for a backbone of theirs. It needs neither jt_stream nor Jittor.
"""

from __future__ import annotations

import itertools
import json
import runpy
from collections.abc import Callable, Sequence
from functools import partial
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
    "pixel-regression": lambda scores, task: scores * task["spread"] + task["centre"],
}


def load(network: nn.Module | None = None) -> Model:
    """Return the model in this file's folder. If you trained your own, pass one as `network`."""
    folder = Path(__file__).parent
    config = json.loads((folder / "config.json").read_text("utf-8"))
    run = config["jt_stream"]
    if (network is None) == (run["model"] is None):
        raise TypeError("pass `network` if, and only if, the run trained a model of your own")
    if run["patch_size"]:
        code = runpy.run_path(str(folder / "encoder.py"))
        if network is None:
            network = code["load"](folder / "encoder", run["patch_size"])
        else:
            network.load_state_dict(load_file(folder / "encoder/model.safetensors"))
            network = code["Encoder"](network, run["patch_size"], 0, 1)
    elif run["model"] == "features":
        network = nn.Identity()
    elif network is None and config["architecture"]:
        import timm

        network = timm.create_model(f"local-dir:{folder}", pretrained=True)
    else:
        if network is None:
            sizes = config["model_args"]["in_chans"], len(run["classes"]) or 1
            network = NETWORKS[run["model"]](*sizes, **run["layout"])
        network.load_state_dict(load_file(folder / "model.safetensors"))
    return Model(network, load_file(folder / "head.safetensors"), config).eval()


class Model(nn.Module):
    """Takes a batch of images or volumes (N, C, *size), with the values that their files hold.

    A run on stored features takes (N, patches, features). It returns what `jt-stream predict`
    reports: the probability of each class, of each class at each pixel, or of surviving each
    interval; or the number of a regression, or of each pixel.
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
        if scalings := self.run["scalings"]:
            x = torch.stack([torch.stack(list(map(_scaled, scan, scalings))) for scan in x])
        shape = -1, *[1] * (x.ndim - 2)
        return (x - self.mean.reshape(shape)) / self.std.reshape(shape)

    def scores(self, x: Tensor) -> Tensor:
        """Return the logits of a normalised input."""
        if self.run["task"]["task"] in ("segmentation", "pixel-regression"):
            return self._decoded(x) if self.head else self._segmented(x)
        if self.run["patch_size"] or self.run["model"] == "features":
            return self._linear("linear", self._pooled(self._embedded(x)))
        y = getattr(self.network, "forward_features", self.network)(x)
        if y.ndim > 2:
            is_last = getattr(self.network, "output_fmt", None) == "NHWC"
            y = self._pooled(y.flatten(1, 2) if is_last else y.flatten(2).transpose(1, 2))
        return self._linear("linear", y) if "linear_weight" in self.head else y

    def forward(self, x: Tensor) -> Tensor:
        task = self.run["task"]
        return VALUES[task["task"]](self.scores(self.normalised(x)), task)

    def _embedded(self, x: Tensor) -> Tensor:
        """Return (N, patches, features). The last patches move back to end at the image's edge."""
        if not (side := self.run["patch_size"]):
            return x
        x = functional.pad(x, [n for own in x.shape[:1:-1] for n in (0, max(side - own, 0))])
        starts = ([min(at, n - side) for at in range(0, n, side)] for n in x.shape[2:])
        parts = (x[..., t : t + side, u : u + side] for t, u in itertools.product(*starts))
        return torch.stack(list(map(self.network, parts)), 1)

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
        return torch.cat([y * 0, y], 1) if y.shape[1] < len(self.run["classes"]) else y

    def _decoded(self, x: Tensor) -> Tensor:
        """Run a ResNet and the U-Net decoder."""
        resnet = self.network
        skips = [x, x := resnet.bn1(resnet.conv1(x)).relu()]
        x = resnet.maxpool(x)
        for layer in (resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4):
            skips.append(x := layer(x))
        for level, skip in enumerate(skips[-2::-1]):
            x = _cropped(functional.interpolate(x, scale_factor=2), skip.shape[2:])
            x = torch.cat([x, skip], 1)
            for name in (f"blocks_{level}_0", f"blocks_{level}_2"):
                x = self._decoder_layer(name, x).relu()
        return functional.conv2d(x, self.head["scores_weight"], self.head["scores_bias"])

    def _decoder_layer(self, name: str, x: Tensor) -> Tensor:
        """Apply a convolution and its norm. One without a norm has its filters' means taken off."""
        weight = self.head[f"{name}_weight"]
        if f"{name}_bias" in self.head:
            centred = weight - weight.mean((1, 2, 3), keepdim=True)
            return functional.conv2d(x, centred, self.head[f"{name}_bias"], padding=1)
        mean, variance = (
            self.head[f"{name}_norm_running_{own}"].detach() for own in ("mean", "var")
        )
        scale, shift = (self.head[f"{name}_norm_{own}"] for own in ("weight", "bias"))
        x = functional.conv2d(x, weight, padding=1)
        return functional.batch_norm(x, mean, variance, scale, shift)


def _scaled(channel: Tensor, scaling: Sequence[Any] | None) -> Tensor:
    """Normalise one channel of a scan by the dataset's figures, or by its own nonzero voxels."""
    if scaling:
        mean, std, low, high = scaling
        return ((channel if low is None else channel.clamp(low, high)) - mean) / std
    kept = channel[channel != 0] if channel.any() else channel
    return (channel - kept.mean()) / (kept.std(correction=0) or kept.mean().abs() or 1)


def _cropped(x: Tensor, size: Sequence[int]) -> Tensor:
    return x[(..., *map(slice, size))]


class UNet(nn.Module):
    """The 2-D U-Net, with max-pools and BatchNorm."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        widths = 32, 64, 128, 256, 512
        rising = list(itertools.pairwise(widths[::-1]))
        self.down = nn.ModuleList(map(self._block, (channels, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in rising)
        self.join = nn.ModuleList(self._block(*pair) for pair in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _block(ins: int, outs: int) -> nn.Sequential:
        layers: list[nn.Module] = []
        for width in (ins, outs):
            layers += nn.Conv2d(width, outs, 3, 1, 1, bias=False), nn.BatchNorm2d(outs), nn.ReLU()
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for level in self.down:
            skips.append(x := level(functional.max_pool2d(x, 2) if skips else x))
        for up, join, skip in zip(self.up, self.join, skips[-2::-1], strict=True):
            x = up(x)
            lost = 0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]
            x = join(torch.cat([skip, functional.pad(x, lost)], 1))
        return self.head(x)


def _norm3d(channels: int, batch_norms: bool) -> nn.Module:
    return nn.BatchNorm3d(channels) if batch_norms else nn.GroupNorm(channels, channels)


class UNet3d(nn.Module):
    """The 3-D U-Net, with the `strides` between its levels and the `filters` of each."""

    def __init__(
        self,
        channels: int,
        classes: int,
        strides: Sequence[Any] = (2,) * 4,
        filters: Sequence[Any] = ((3, 3, 3),) * 5,
        width: int = 32,
        batch_norms: bool = False,
    ) -> None:
        super().__init__()

        def block(ins: int, outs: int, side: Any, stride: Any = 1) -> nn.Sequential:
            layers: list[nn.Module] = []
            for taken, step in ((ins, stride), (outs, 1)):
                layers.append(
                    nn.Conv3d(taken, outs, side, step, [n // 2 for n in side], bias=False)
                )
                layers += _norm3d(outs, batch_norms), nn.LeakyReLU(0.01)
            return nn.Sequential(*layers)

        widths = [min(width << level, 320) for level in range(len(filters))]
        rising = list(zip(widths[1:], widths, strides, filters, strict=False))[::-1]
        self.down = nn.ModuleList(map(block, [channels, *widths], widths, filters, [1, *strides]))
        self.up = nn.ModuleList(nn.ConvTranspose3d(i, o, s, s, bias=False) for i, o, s, _ in rising)
        self.join = nn.ModuleList(block(2 * outs, outs, side) for _, outs, _, side in rising)
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := level(x) for level in self.down]
        for up, join, skip in zip(self.up, self.join, skips[-2::-1], strict=True):
            x = join(torch.cat([skip, _cropped(up(x), skip.shape[2:])], 1))
        return self.head(x)


class MedNeXtBlock(nn.Module):
    """MedNeXt's block, which halves the size if it adds channels, or doubles it if it drops."""

    def __init__(self, side: int, batch_norms: bool, ins: int, outs: int) -> None:
        super().__init__()
        self.rises = outs < ins
        kind, stride = nn.ConvTranspose3d if self.rises else nn.Conv3d, 1 + (ins != outs)
        self.conv1 = kind(ins, ins, side, stride, side // 2, groups=ins)
        self.norm = _norm3d(ins, batch_norms)
        self.conv2, self.conv3 = nn.Conv3d(ins, 2 * ins, 1), nn.Conv3d(2 * ins, outs, 1)
        self.res_conv = kind(ins, outs, 1, stride) if ins != outs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv3(functional.gelu(self.conv2(self.norm(self.conv1(x))))) + self.res_conv(x)
        return functional.pad(y, [1, 0] * 3) if self.rises else y


class MedNeXt(nn.Module):
    """MedNeXt-S for volumes of any size."""

    def __init__(self, side: int, channels: int, classes: int, batch_norms: bool) -> None:
        super().__init__()
        block, widths = partial(MedNeXtBlock, side, batch_norms), (32, 64, 128, 256, 512)

        def stage(width: int) -> nn.Sequential:
            return nn.Sequential(block(width, width), block(width, width))

        self.stem, self.bottleneck = nn.Conv3d(channels, widths[0], 1), stage(widths[-1])
        self.enc_stages = nn.ModuleList(map(stage, widths[:-1]))
        self.down_blocks = nn.ModuleList(map(block, widths, widths[1:]))
        self.up_blocks = nn.ModuleList(map(block, widths[::-1], widths[-2::-1]))
        self.dec_stages = nn.ModuleList(map(stage, widths[-2::-1]))
        self.out_0 = nn.ModuleDict({"conv_out": nn.ConvTranspose3d(widths[0], classes, 1)})

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for stage, down in zip(self.enc_stages, self.down_blocks, strict=True):
            skips.append(stage(x))
            x = down(skips[-1])
        x = self.bottleneck(x)
        for up, stage, skip in zip(self.up_blocks, self.dec_stages, skips[::-1], strict=True):
            x = stage(_cropped(up(x), skip.shape[2:]) + skip)
        return self.out_0["conv_out"](x)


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


#: The networks that timm lacks, built from their numbers of channels and outputs, and a layout.
NETWORKS: dict[str, Any] = {
    "unet": UNet,
    "unet3d": UNet3d,
    "mednext3": partial(MedNeXt, 3),
    "mednext5": partial(MedNeXt, 5),
    "resnet18_3d": resnet18_3d,
}
