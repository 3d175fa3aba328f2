"""The default network for segmentation, on ResNet-18, written out in PyTorch."""

import torch
import torch.nn.functional as F

NORM = "running_mean", "running_var", "weight", "bias"


def unet_scores(weights, image):
    """`weights` has the names of a run's checkpoint. Norms use their running statistics."""

    def normed(x, conv, norm, stride=1):
        filters = weights[f"backbone.{conv}.weight"]
        x = F.conv2d(x, filters, None, stride, filters.shape[2] // 2)
        return F.batch_norm(x, *(weights[f"backbone.{norm}.{name}"] for name in NORM))

    def conv(x, name):
        filters = weights[f"head.{name}.weight"]
        x = F.conv2d(x, filters, weights.get(f"head.{name}.bias"), padding=filters.shape[2] // 2)
        if name == "scores":
            return x
        return F.batch_norm(x, *(weights[f"head.{name}.norm.{own}"] for own in NORM))

    skips = [image, normed(image, "conv1", "bn1", 2).relu()]
    x = F.max_pool2d(skips[-1], 3, 2, 1)
    for layer in range(1, 5):
        for block in (f"layer{layer}.0", f"layer{layer}.1"):
            stride = 2 if f"backbone.{block}.downsample.0.weight" in weights else 1
            y = normed(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
            if stride > 1:
                x = normed(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = (x + normed(y, f"{block}.conv2", f"{block}.bn2")).relu()
        skips.append(x)
    for number, skip in enumerate(skips[-2::-1]):
        x = F.interpolate(x, scale_factor=2)[..., : skip.shape[2], : skip.shape[3]]
        x = conv(
            conv(torch.cat([x, skip], 1), f"blocks.{number}.0").relu(), f"blocks.{number}.2"
        ).relu()
    return conv(x, "scores")
