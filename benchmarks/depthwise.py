"""Depthwise convolution: forward plus both gradients."""

from harness import Job, differentiate, noise, run

# isort: split
import jittor as jt

import jt_stream as js

#: layer, input, kernel, stride. Single tiles are the layer's input on a tile of 768 to 1024 pixels.
ROWS = [
    ("MobileNetV2 3x3", (1, 32, 512, 512), (3, 3), 1),
    ("MobileNetV2 3x3", (1, 144, 255, 257), (3, 3), 1),
    ("MobileNetV2 3x3", (1, 576, 64, 64), (3, 3), 1),
    ("MobileNetV2 3x3 stride 2", (1, 96, 512, 512), (3, 3), 2),
    ("EfficientNet 5x5", (1, 240, 128, 128), (5, 5), 1),
    ("EfficientNet 5x5 stride 2", (1, 144, 257, 255), (5, 5), 2),
    ("ConvNeXt 7x7", (1, 96, 256, 256), (7, 7), 1),
    ("ConvNeXt 7x7", (1, 384, 61, 67), (7, 7), 1),
    ("InceptionNeXt 1x11", (1, 12, 256, 256), (1, 11), 1),
    ("InceptionNeXt 11x1", (1, 12, 256, 256), (11, 1), 1),
    ("RepLKNet 13x13", (1, 1024, 32, 32), (13, 13), 1),
    ("RepLKNet 31x31", (1, 128, 192, 192), (31, 31), 1),
    ("MobileNetV2 3x3", (32, 144, 56, 56), (3, 3), 1),
    ("MobileNetV2 3x3", (64, 384, 14, 14), (3, 3), 1),
    ("MobileNetV2 3x3", (64, 960, 7, 7), (3, 3), 1),
    ("MobileNetV2 3x3 stride 2", (32, 192, 28, 28), (3, 3), 2),
    ("EfficientNet 5x5", (32, 672, 15, 15), (5, 5), 1),
    ("ConvNeXt 7x7", (32, 192, 28, 28), (7, 7), 1),
    ("InceptionNeXt 1x11", (64, 24, 28, 28), (1, 11), 1),
    ("RepLKNet 27x27", (8, 512, 14, 14), (27, 27), 1),
]


def make_job(shape, kernel, stride):
    batch, channels, *size = shape
    padding = kernel[0] // 2, kernel[1] // 2
    out = [(n - 1) // stride + 1 for n in size]
    arrays = noise(*shape), noise(channels, 1, *kernel), noise(batch, channels, *out)
    x, weight, upstream = (jt.array(a).sync() for a in arrays)
    layer = jt.nn.Conv(channels, channels, kernel, stride, padding, groups=channels, bias=False)
    layer.weight = weight

    def with_gradients(y):
        return [y, *differentiate(y, upstream, [x, weight])]

    return Job(
        lambda: with_gradients(js.ops.depthwise_conv2d(x, weight, None, stride, padding)),
        lambda: with_gradients(layer(x)),
        ("depthwise", arrays, {"stride": stride, "padding": padding}),
        bytes=3 * (x.nbytes + upstream.nbytes),
        operations=3 * 2 * upstream.numel() * kernel[0] * kernel[1],
        cudnn=lambda: with_gradients(
            jt.cudnn.ops.cudnn_conv(x, weight, stride, stride, *padding, 1, 1, channels)
        ),
    )


if __name__ == "__main__":
    run("depthwise", __doc__, ROWS, make_job)
