"""A pool whose one window covers the map is a summary, so the image is still cut into tiles."""

import jittor as jt
import numpy as np
import pytest
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from tests.pytorch import in_pytorch, tensors
from tests.whole import Net, assert_agree, in_jittor, randomise

#: On a map of 20 x 27. Those of 16 leave rows and columns out.
POOLS = {
    "mean": (nn.AvgPool2d((20, 27)), lambda x: F.avg_pool2d(x, (20, 27))),
    "mean of a corner": (nn.AvgPool2d(16), lambda x: F.avg_pool2d(x, 16)),
    "function": (lambda x: nn.avg_pool2d(x, tuple(x.shape)[2:]), lambda x: x.mean((2, 3), True)),
    "sum": (nn.Pool((20, 27), op="add"), lambda x: x.sum((2, 3), True)),
    "max": (nn.MaxPool2d((20, 27)), lambda x: F.max_pool2d(x, (20, 27))),
    "min": (nn.Pool(16, op="minimum"), lambda x: -F.max_pool2d(-x, 16)),
    "our max": (js.nn.MaxPool2d((20, 27)), lambda x: F.max_pool2d(x, (20, 27))),
}


@pytest.mark.parametrize("flat", [False, True], ids=["noise", "ties"])
@pytest.mark.parametrize("name", POOLS)
def test_values_and_gradients(name, flat, rng):
    ours, theirs = POOLS[name]
    module = randomise(Net(lambda self, x: ours(self.conv(x)), conv=nn.Conv(2, 3, 1)), rng)
    pixels = rng.normal(size=(2, 2, 20, 27))
    if flat:  # the first of equal maxima lies in a later tile than others
        pixels[:] = 0
        pixels[:, :, 5:, :8], pixels[:, :, 2:, 9:] = 1, 1
    want = in_pytorch(
        lambda p, x: theirs(F.conv2d(x, p["conv.weight"], p["conv.bias"])), tensors(module), pixels
    )
    assert_agree(in_jittor(js.Stream(module, 8), module, pixels), want)


@pytest.mark.parametrize("side", [2048, 50_000])
@pytest.mark.parametrize("pool", [nn.AvgPool2d, nn.MaxPool2d])
def test_it_takes_the_memory_of_an_adaptive_pool(pool, side):
    def peak(layer):
        return (
            js.Stream(nn.Sequential(nn.Conv(3, 16, 3, 1, 1), layer), 64)
            .plan((3, side, side))
            .peak_bytes
        )

    assert peak(pool(side)) < 1.2 * peak(nn.AdaptiveAvgPool2d(1))


def test_its_result_can_still_be_written_to_an_array(rng):
    pixels = rng.normal(size=(1, 2, 12, 12))
    out = js.Stream(nn.AvgPool2d(12), 5)(pixels, out=np.empty((1, 2, 1, 1)))
    np.testing.assert_allclose(out, pixels.mean((2, 3), keepdims=True))


def test_it_can_be_fed_back(rng):
    pixels = rng.normal(size=(1, 2, 12, 12))
    with jt.no_grad():
        got = js.Stream(Net(lambda _, x: x * nn.avg_pool2d(x, 12)), 5)(pixels).numpy()
    np.testing.assert_allclose(got, pixels * pixels.mean((2, 3), keepdims=True))
