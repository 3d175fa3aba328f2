"""The networks of `js.models` in PyTorch, with random weights that both sides can load."""

import os
from pathlib import Path

import safetensors.numpy
from torch_peer import import_timm

CLASSES = 2
TIMM_NAMES = {"mobilenet_v2": "mobilenetv2_100"}


def unet():
    import torch
    from torch import nn

    def twice(ins, outs):
        convolutions = (nn.Conv2d(width, outs, 3, padding=1, bias=False) for width in (ins, outs))
        layers = ((conv, nn.BatchNorm2d(outs), nn.ReLU(inplace=True)) for conv in convolutions)
        return nn.Sequential(*(layer for group in layers for layer in group))

    class UNet(nn.Module):
        def __init__(self, widths=(32, 64, 128, 256, 512)):
            super().__init__()
            rising = widths[-2::-1]
            self.down = nn.ModuleList(map(twice, (3, *widths), widths))
            self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in rising)
            self.join = nn.ModuleList(twice(2 * width, width) for width in rising)
            self.head = nn.Conv2d(widths[0], CLASSES, 1)

        def forward(self, x):
            skips = [self.down[0](x)]
            for level in self.down[1:]:
                skips.append(level(nn.functional.max_pool2d(skips[-1], 2)))
            x = skips.pop()
            for up, join in zip(self.up, self.join, strict=True):
                x = join(torch.cat([skips.pop(), up(x)], 1))
            return self.head(x)

    return UNet()


def unet3d():
    import torch
    from torch import nn

    def twice(ins, outs, stride=1):
        first, second = nn.Conv3d(ins, outs, 3, stride, 1), nn.Conv3d(outs, outs, 3, 1, 1)
        first.bias = second.bias = None
        rest = [(nn.InstanceNorm3d(outs, affine=True), nn.LeakyReLU(0.01, True)) for _ in range(2)]
        return nn.Sequential(first, *rest[0], second, *rest[1])

    class UNet(nn.Module):
        def __init__(self, widths=(32, 64, 128, 256, 320)):
            super().__init__()
            rising = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
            self.down = nn.ModuleList(map(twice, (1, *widths), widths, (1, 2, 2, 2, 2)))
            self.up = nn.ModuleList(nn.ConvTranspose3d(*own, 2, 2, bias=False) for own in rising)
            self.join = nn.ModuleList(twice(2 * outs, outs) for _, outs in rising)
            self.head = nn.Conv3d(widths[0], CLASSES, 1)

        def forward(self, x):
            skips = [x := level(x) for level in self.down][:-1]
            for up, join in zip(self.up, self.join, strict=True):
                x = join(torch.cat([skips.pop(), up(x)], 1))
            return self.head(x)

    return UNet()


def create(name, folder):
    """Build the PyTorch twin of `js.models.create(name, folder)`, with frozen BatchNorm.

    Its weights, which are the same at every call, are saved in the folder.
    """
    import torch

    torch.manual_seed(0)
    if own := {"unet": unet, "unet3d": unet3d}.get(name):
        model = own()
    else:
        model = import_timm().create_model(TIMM_NAMES.get(name, name), num_classes=CLASSES)
    for key, parameter in model.named_parameters():  # timm starts residual branches switched off
        if key.endswith("gamma") or (key.endswith("weight") and not parameter.any()):
            torch.nn.init.constant_(parameter, 0.25)
    for layer in model.modules():  # so that the signal neither dies nor explodes without norms
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.normal_(layer.weight, 0, 1.2 / layer.weight[0].numel() ** 0.5)
    arrays = {key: value.numpy() for key, value in model.state_dict().items()}
    draft = Path(folder, f"{os.getpid()}.draft")  # several peers may start at once
    safetensors.numpy.save_file(arrays, draft)
    draft.replace(Path(folder, "model.safetensors"))
    return model.eval()
