"""Activations in float16 and bfloat16, against float64 PyTorch."""

import jittor as jt
import numpy as np
import pytest
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from jt_stream.stream.counters import counting
from jt_stream.stream.exec import loss_scale
from tests import mixed
from tests.compare import HALF_NETWORK, TOLERANCE
from tests.pytorch import in_pytorch, tensors
from tests.whole import Net, assert_agree, in_jittor, randomise

SHAPE = (2, 3, 23, 31)


def execute(self, x):
    x = nn.silu(self.norm(self.a(x)))
    y = self.b(x.sin()) + x
    return y, y.mean([2, 3])


def reference(size):
    def run(p, x):
        x = F.conv2d(x, p["a.weight"], padding=1)
        x = F.silu(F.batch_norm(x, None, None, p["norm.weight"], p["norm.bias"], training=True))
        y = F.conv2d(x.sin(), p["b.weight"], p["b.bias"], padding=1) + x
        return y * size, y.mean([2, 3]) * size

    return run


def compare(rng, dtype, tolerance, size=1.0, used=(0, 1)):
    a, b = nn.Conv(3, 4, 3, padding=1, bias=False), nn.Conv(4, 4, 3, padding=1)
    module = randomise(Net(execute, a=a, norm=nn.BatchNorm(4), b=b), rng, "float32")
    pixels, stream = rng.normal(size=SHAPE), js.Stream(module, (9, 14), dtype=dtype)
    want = in_pytorch(reference(size), tensors(module), pixels, used)
    got = in_jittor(lambda x: [y * size for y in stream(x)], module, pixels, "float32", used)
    assert_agree(got, want, tolerance)
    return stream


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_results_are_within_the_rounding_of_the_dtype(dtype, rng):
    stream = compare(rng, dtype, HALF_NETWORK.get(dtype, TOLERANCE["float32"]))
    assert {str(y.dtype) for y in stream(np.zeros(SHAPE, np.uint8))} == {"float32"}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_resizing_unpooling_and_attention(dtype, rng):
    module, pixels = mixed.network(rng, "float32"), mixed.pixels(rng)
    want = in_pytorch(mixed.reference(), tensors(module), pixels)
    got = in_jittor(js.Stream(module, 12, dtype=dtype), module, pixels, "float32")
    assert_agree(got, want, HALF_NETWORK[dtype])


@pytest.mark.parametrize("size", [2.0**-40, 2.0**30])
@pytest.mark.parametrize("used", [(0,), (1,)])
def test_gradients_beyond_the_range_of_float16(size, used, rng):
    compare(rng, "float16", HALF_NETWORK["float16"], size, used)


def test_an_overflow_is_tried_again_with_a_smaller_loss_scale(rng, monkeypatch):
    monkeypatch.setattr(loss_scale, "ENTRY_BITS", 20)
    with counting() as done:
        compare(rng, "float16", HALF_NETWORK["float16"])
    assert done["passes repeated"] > 0


def test_half_precision_halves_what_is_kept():
    layers = nn.Sequential(nn.Conv(3, 8, 3), nn.BatchNorm(8), nn.Conv(8, 8, 3))
    full, half = (js.Stream(layers, dtype=d).plan((3, 9000, 9000)) for d in (None, jt.bfloat16))
    assert (full.seam_bytes, full.scratch_bytes) == (2 * half.seam_bytes, 2 * half.scratch_bytes)


def test_bad_dtypes():
    with pytest.raises(ValueError, match="dtype must be one of"):
        js.Stream(nn.Conv(3, 4, 3), dtype="int8")
    with pytest.raises(TypeError, match="goes with float32 parameters"):
        js.Stream(nn.Conv(3, 4, 3), dtype="float16")(jt.ones(SHAPE, "float64"))


def test_a_gradient_that_waits_in_float32_is_scaled_too(rng):
    def scaled(y):
        return (y / y.max().detach()).mean() * 2.0**-30

    module = randomise(nn.Sequential(nn.Conv(3, 4, 3), lambda x: scaled(x.sin())), rng, "float32")
    pixels = rng.normal(size=SHAPE)
    want = in_pytorch(
        lambda p, x: scaled(F.conv2d(x, p["0.weight"], p["0.bias"]).sin()), tensors(module), pixels
    )
    got = in_jittor(js.Stream(module, 16, dtype="float16"), module, pixels, "float32")
    assert_agree(got, want, HALF_NETWORK["float16"])
