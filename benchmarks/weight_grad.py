"""The weight gradient of dense and grouped convolutions."""

from harness import Job, differentiate, noise, run

# isort: split
import jittor as jt

import jt_stream as js

#: layer, input, output channels, kernel, stride, groups
ROWS = [
    ("ResNet stem 7x7 stride 2", (1, 3, 768, 768), 64, 7, 2, 1),
    ("ResNet 3x3", (1, 64, 192, 192), 64, 3, 1, 1),
    ("ResNet 3x3", (1, 128, 97, 95), 128, 3, 1, 1),
    ("ResNet 3x3", (1, 256, 48, 48), 256, 3, 1, 1),
    ("ResNet 3x3", (1, 512, 32, 32), 512, 3, 1, 1),
    ("ResNet 3x3 stride 2", (1, 64, 192, 192), 128, 3, 2, 1),
    ("ResNet 1x1 to 64", (1, 256, 192, 192), 64, 1, 1, 1),
    ("ResNeXt 3x3, 32 groups", (1, 256, 96, 96), 256, 3, 1, 32),
    ("MobileNetV2 1x1 to 96", (1, 16, 384, 384), 96, 1, 1, 1),
    ("MobileNetV2 1x1 to 24", (1, 144, 192, 192), 24, 1, 1, 1),
    ("EfficientNet 1x1 to 672", (1, 112, 63, 65), 672, 1, 1, 1),
    ("ConvNeXt 1x1 to 384", (1, 96, 192, 192), 384, 1, 1, 1),
    ("ResNet 3x3", (16, 64, 56, 56), 64, 3, 1, 1),
    ("ResNet 3x3", (32, 256, 14, 14), 256, 3, 1, 1),
    ("ResNet 3x3", (32, 512, 7, 7), 512, 3, 1, 1),
    ("MobileNetV2 1x1 to 384", (64, 64, 14, 14), 384, 1, 1, 1),
]


def make_job(shape, outs, kernel, stride, groups):
    batch, channels, *size = shape
    padding = kernel // 2
    out = [(n - 1) // stride + 1 for n in size]
    arrays = (
        noise(*shape),
        noise(outs, channels // groups, kernel, kernel),
        noise(batch, outs, *out),
    )
    x, weight, upstream = (jt.array(a).sync() for a in arrays)
    layer = jt.nn.Conv(channels, outs, kernel, stride, padding, groups=groups, bias=False)
    layer.weight = weight
    return Job(
        lambda: [js.ops.conv_weight_grad(x, upstream, kernel, stride, padding, groups=groups)],
        lambda: differentiate(layer(x), upstream, [weight]),  # lazy: the forward pass never runs
        ("weight_grad", arrays, {"stride": stride, "padding": padding, "groups": groups}),
        bytes=x.nbytes + upstream.nbytes + weight.nbytes,
        operations=2 * upstream.numel() * weight.numel() // outs,
    )


if __name__ == "__main__":
    run("weight_grad", __doc__, ROWS, make_job)
