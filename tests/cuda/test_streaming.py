"""`Stream` and `accelerate` on their CUDA path, against whole-image runs on the CPU."""

from unittest import mock

import jittor as jt
import numpy as np
import pytest
import torch.nn.functional as F
from jittor import models, nn

import jt_stream as js
from tests import mixed
from tests.compare import JITTOR_CONSTANTS, TOLERANCE, to_var
from tests.ops.test_volumes import compare_streamed
from tests.pytorch import EPS, in_pytorch, tensors
from tests.stream.test_expressions import compare_over_channels, compare_smooth_functions
from tests.whole import Net, assert_agree, assert_same, in_jittor, numpy_layers, randomise, results


def every_kind_of_node():
    return nn.Sequential(
        nn.ReflectionPad2d(2),
        nn.Conv(3, 4, 5, 2),
        nn.ReLU(),
        nn.Pool(3, 2, 1),
        models.resnet.BasicBlock(4, 4),
        lambda x: jt.concat([x, nn.relu6(x)], 1),
        nn.ZeroPad2d((1, 0, 0, 2)),
        nn.Conv(8, 8, 3, 2, 1, groups=8),
        nn.PReLU(8),
        nn.ReplicationPad2d(1),
        nn.AvgPool2d(3, 2, ceil_mode=True),
    )


@pytest.mark.parametrize("tile", [(16, 48), 100])
def test_every_kind_of_node(on_cuda, tile, rng):
    module = randomise(js.freeze_norm_stats(every_kind_of_node()), rng)
    image = to_var(rng.normal(size=(2, 3, 45, 70)), "float64")
    with numpy_layers():
        want = results(module, module, image)
    with on_cuda(), jt.flag_scope(no_fuse=1):
        got = results(js.Stream(module, tile), module, image)
    assert_same(got, want, TOLERANCE["float64"])


def with_statistics(self, x):
    x = nn.silu(self.norm(self.conv(x)))
    x = nn.layer_norm(self.up(x).permute(0, 2, 3, 1), (4,)).permute(0, 3, 1, 2)
    x = nn.gelu(x) * x.max([2, 3], keepdims=True)
    return self.attend(x), self.drop(x).mean([2, 3]), x


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_phases_and_their_kernels(on_cuda, dtype, rng):
    """The reference is our CPU path, which rounds alike and is tested against PyTorch."""
    layers = {
        "conv": nn.Conv(3, 4, 3, bias=False),
        "norm": nn.BatchNorm(4),
        "up": nn.Upsample(2),
        "attend": js.nn.AttentionPool(4, 3),
        "drop": nn.Dropout(0.25, is_train=True),
    }
    wide = "float32" if dtype else "float64"
    if dtype:
        module = Net(lambda self, x: nn.silu(self.norm(self.conv(x))), **layers)
    else:
        module = Net(with_statistics, **layers)
    stream, pixels = (
        js.Stream(randomise(module, rng, wide), (8, 36), dtype=dtype),
        rng.normal(size=(2, 3, 13, 41)),
    )
    with mock.patch.object(jt, "random", lambda _: jt.array([0.25, 0.5])):
        want = in_jittor(stream, module, pixels, wide)
        with on_cuda():
            got = in_jittor(stream, module, pixels, wide)
    assert_agree(got, want, TOLERANCE[dtype or wide])


def test_resizing_unpooling_and_attention(on_cuda, rng):
    module, pixels = mixed.network(rng), mixed.pixels(rng)
    with on_cuda():
        got = in_jittor(js.Stream(module, (18, 24)), module, pixels)
    assert_agree(got, in_pytorch(mixed.reference(), tensors(module), pixels), JITTOR_CONSTANTS)


def test_generated_kernels(on_cuda, rng):
    with on_cuda():
        compare_smooth_functions(rng, 3)
        compare_over_channels(rng, 5)


def test_the_ops_for_volumes(on_cuda, rng):
    with on_cuda():
        compare_streamed(rng)


def small_network(rng):
    layers = nn.Conv(3, 4, 3, 2, 1), nn.Conv(4, 4, 3, 1, 1, groups=4), nn.Pool(3, 2, 1)
    return randomise(nn.Sequential(*layers), rng, "float32")


def test_uint8_is_normalised_on_the_device(on_cuda, rng):
    module, pixels = small_network(rng), rng.integers(0, 256, (1, 3, 40, 61), np.uint8)
    mean, std = np.array([0.4, 0.5, 0.6]), 0.25
    normalised = (pixels / 255 - mean[:, None, None]) / std
    with numpy_layers():
        want = results(module, module, to_var(normalised, "float64").stop_grad())
    with on_cuda():
        stream = js.Stream(module, 24, mean=mean, std=std, tf32=False)
        got, again = (results(stream, module, pixels) for _ in range(2))
    assert_same(got, want, TOLERANCE["float32"])
    np.testing.assert_equal(again, got)


def test_accelerate(on_cuda, rng):
    module = nn.Sequential(small_network(rng)[1:])
    image = to_var(rng.normal(size=(2, 4, 20, 31)), "float32")
    with numpy_layers():
        want = results(module, module, image)
    with on_cuda():
        assert_same(results(js.accelerate(module), module, image), want, TOLERANCE["float32"])


def on_summaries(self, x):
    y = self.down(self.up(self.conv(x).mean([2, 3], keepdims=True) * self.grid))
    rows = y.reshape([2, 4, -1])
    return self.linear(nn.bmm_transpose(rows, rows) @ rows[..., :4])


def test_float64_summaries_keep_away_from_jittors_libraries(on_cuda, rng):
    layers = {
        "conv": nn.Conv(3, 4, 3),
        "grid": jt.ones([2, 3]),
        "up": nn.ConvTranspose(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2, dilation=(1, 2)),
        "down": nn.Conv(6, 4, 2),
        "linear": nn.Linear(4, 3),
    }
    module = randomise(Net(on_summaries, **layers), rng)
    pixels = rng.normal(size=(2, 3, 14, 20))

    def reference(p, x):
        y = F.conv2d(x, p["conv.weight"], p["conv.bias"]).mean((2, 3), True) * p["grid"]
        y = F.conv_transpose2d(y, p["up.weight"], p["up.bias"], (2, 3), (1, 0), (1, 2), 2, (1, 2))
        rows = F.conv2d(y, p["down.weight"], p["down.bias"]).flatten(2)
        return F.linear(rows @ rows.mT @ rows[..., :4], p["linear.weight"], p["linear.bias"])

    with on_cuda():
        got = in_jittor(js.Stream(module, 16), module, pixels)
    assert_agree(got, in_pytorch(reference, tensors(module), pixels))


def test_few_large_planes_are_measured_in_ranges(on_cuda, rng):
    def measures(x):
        return x.sum([2, 3]), x.max([2, 3]), x.min([2, 3])

    pixels = rng.integers(-999, 999, (1, 2, 97, 131)).astype(float)
    with on_cuda():
        got = js.Stream(nn.Sequential(measures), 200)(to_var(pixels, "float64"))
    for ours, reduce in zip(got, (np.sum, np.max, np.min), strict=True):
        np.testing.assert_array_equal(ours.numpy(), reduce(pixels, (2, 3)))


def test_a_volume(on_cuda, rng):
    layers = {
        "conv": nn.Conv3d(2, 4, 3, (2, 1, 1), 1, bias=False),
        "norm": nn.InstanceNorm(4),
        "each": nn.Conv3d(4, 4, 3, 1, 1, groups=4),
        "up": js.nn.Upsample((5, 6, 9), mode="trilinear"),
    }

    def execute(self, x):
        y = nn.MaxPool3d(2)(self.each(nn.leaky_relu(self.norm(self.conv(x)), 0.5)))
        return self.up(y), y.max([2, 3, 4])

    def reference(p, x):
        y = F.conv3d(x, p["conv.weight"], None, (2, 1, 1), 1)
        y = F.leaky_relu(F.group_norm(y, 4, p["norm.weight"], p["norm.bias"], EPS), 0.5)
        y = F.max_pool3d(F.conv3d(y, p["each.weight"], p["each.bias"], 1, 1, 1, 4), 2)
        return F.interpolate(y, (5, 6, 9), mode="trilinear"), y.amax((2, 3, 4))

    module, voxels = randomise(Net(execute, **layers), rng), rng.normal(size=(2, 2, 11, 7, 10))
    with on_cuda():
        got = in_jittor(js.Stream(module, (8, 8, 6)), module, voxels)
    assert_agree(got, in_pytorch(reference, tensors(module), voxels))
