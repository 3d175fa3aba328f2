"""Max-pool: forward plus backward."""

from harness import Job, differentiate, noise, run

# isort: split
import jittor as jt

import jt_stream as js

#: layer, input, kernel, stride, padding
ROWS = [
    ("ResNet 3x3 stride 2", (1, 64, 384, 384), 3, 2, 1),
    ("ResNet 3x3 stride 2", (1, 64, 511, 513), 3, 2, 1),
    ("VGG 2x2", (1, 64, 768, 768), 2, 2, 0),
    ("VGG 2x2", (1, 256, 191, 193), 2, 2, 0),
    ("Inception 3x3 stride 1", (1, 192, 128, 128), 3, 1, 1),
    ("ResNet 3x3 stride 2", (32, 64, 112, 112), 3, 2, 1),
    ("VGG 2x2", (32, 512, 28, 28), 2, 2, 0),
    ("ResNet-9 2x2", (128, 256, 16, 16), 2, 2, 0),
]


def make_job(shape, kernel, stride, padding):
    out = [(n + 2 * padding - kernel) // stride + 1 for n in shape[2:]]
    arrays = noise(*shape), noise(*shape[:2], *out)
    x, upstream = (jt.array(a).sync() for a in arrays)
    layer = jt.nn.Pool(kernel, stride, padding, op="maximum")

    def with_gradient(y):
        return [y, *differentiate(y, upstream, [x])]

    return Job(
        lambda: with_gradient(js.ops.max_pool2d(x, kernel, stride, padding)),
        lambda: with_gradient(layer(x)),
        ("max_pool", arrays, {"kernel_size": kernel, "stride": stride, "padding": padding}),
        bytes=2 * (x.nbytes + upstream.nbytes),  # the indices are our own choice, and do not count
        operations=upstream.numel() * kernel**2,
    )


if __name__ == "__main__":
    run("max_pool", __doc__, ROWS, make_job)
