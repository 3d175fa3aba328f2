"""The kernels for 3 x 3 convolution of small maps. Small integers keep them exact."""

from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from jittor import nn

import jt_stream as js
from jt_stream.kernels import winograd
from tests import reference
from tests.compare import TOLERANCE, assert_close, assert_equal, gradients, small_integers, to_var
from tests.shapes import pairs


def compare(values, batch, channels, size, padding, agree):
    layer = js.accelerate(nn.Conv(*channels, 3, padding=padding))
    x, weight, bias = (
        values(batch, channels[0], *size),
        values(*layer.weight.shape),
        values(channels[1]),
    )
    layer.weight, layer.bias, image = (to_var(part, "float32") for part in (weight, bias, x))
    want, backward = reference.conv(x, weight, bias, (1, 1), [(p, p) for p in padding], (1, 1), 1)
    upstream = values(*want.shape)
    with mock.patch.object(winograd, "launch", side_effect=winograd.launch) as launch:
        y = layer(image)
        got = y, *gradients(y, upstream, [image, layer.weight, layer.bias])
    assert launch.call_count >= 3
    for ours, theirs in zip(got, (want, *backward(upstream)), strict=True):
        agree(ours, theirs)


@settings(max_examples=25)
@given(
    pairs([16, 17, 31, 48, 65]), pairs([3, 4, 7, 13, 26]), pairs([0, 1, 1, 3]), st.integers(0, 9)
)
def test_integers_match_exactly(channels, size, padding, more):
    rng, area = np.random.default_rng(more), np.prod(np.add(size, np.multiply(padding, 2)) - 2)
    batch = max(-(-1024 // area), 4) + more
    compare(
        lambda *shape: small_integers(rng, *shape), batch, channels, size, padding, assert_equal
    )


def test_real_values(rng):
    def agree(ours, theirs):
        assert_close(ours, theirs, TOLERANCE["float32"] / 100)

    compare(lambda *shape: rng.normal(size=shape), 9, (20, 33), (31, 29), (1, 1), agree)


def test_a_nan_reaches_its_own_windows_only():
    x = np.zeros((16, 16, 9, 9), np.float32)
    x[3, 5, 4, 5] = np.nan
    found = np.isnan(js.accelerate(nn.Conv(16, 16, 3, padding=1))(to_var(x, "float32")).numpy())
    assert found[3, :, 3:6, 4:7].all() and found.sum() == 16 * 9
