"""3 x 3 convolution by Winograd's algorithm, on whole maps."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jittor import nn

import jt_stream as js
from jt_stream.kernels.convolution import winograd
from tests import reference
from tests.compare import (
    TOLERANCE,
    WINOGRAD,
    assert_close,
    assert_equal,
    gradients,
    small_integers,
    to_array,
    to_var,
)
from tests.shapes import pairs


def both(values, batch, channels, size, padding, dtype):
    """Pair the output and three gradients with NumPy's, and count Winograd's calls."""
    layer = js.accelerate(nn.Conv(*channels, 3, padding=padding))
    x, weight, bias = (
        values(batch, channels[0], *size),
        values(*layer.weight.shape),
        values(channels[1]),
    )
    layer.weight, layer.bias, image = (to_var(part, dtype) for part in (weight, bias, x))
    want, backward = reference.conv(x, weight, bias, (1, 1), [(p, p) for p in padding], (1, 1), 1)
    upstream = values(*want.shape)
    with mock.patch.object(winograd, "launch", side_effect=winograd.launch) as launch:
        y = layer(image)
        got = y, *gradients(y, upstream, [image, layer.weight, layer.bias])
    return zip(got, (want, *backward(upstream)), strict=True), launch.call_count


def compare(rng, batch, channels, size, padding, dtype="float32"):
    """Small integers give whole numbers, so a single wrong term shows after rounding."""
    results, launches = both(
        lambda *shape: small_integers(rng, *shape), batch, channels, size, padding, dtype
    )
    assert launches
    for ours, theirs in results:
        assert_close(ours, theirs, WINOGRAD if dtype == "float32" else TOLERANCE[dtype])
        assert_equal(np.rint(to_array(ours)), theirs.astype(dtype))


@settings(max_examples=25)
@given(
    st.tuples(st.sampled_from([16, 17, 31, 48, 65]), st.sampled_from([24, 33, 64])),
    st.booleans(),
    pairs([4, 7, 8, 13, 26, 33]),
    pairs([0, 1, 1, 3]),
    st.integers(0, 9),
)
def test_awkward_sizes(channels, narrows, size, padding, more):
    sides = np.add(size, np.multiply(padding, 2)) - 2
    blocks = np.prod(-(-sides // 4))
    assume(np.prod(sides) >= 8 * blocks)
    batch = int(-(-16 // blocks)) + more
    compare(np.random.default_rng(more), batch, channels[:: -1 if narrows else 1], size, padding)


@pytest.mark.parametrize(
    ("channels", "size"), [((150, 136), (15, 19)), ((130, 270), (37, 40)), ((16, 24), (5, 900))]
)
def test_many_channels_and_long_rows(channels, size, rng):
    compare(rng, 1, channels, size, (1, 1))


def test_real_values(rng):
    results, launches = both(
        lambda *shape: rng.normal(size=shape), 9, (20, 33), (31, 29), (1, 1), "float32"
    )
    assert launches
    for ours, theirs in results:
        assert_close(ours, theirs, WINOGRAD)


@pytest.mark.parametrize(("dtype", "switch"), [("float32", "0"), ("float64", "1")])
def test_the_switch_and_float64_are_direct_and_exact(dtype, switch, monkeypatch, rng):
    monkeypatch.setenv("JT_STREAM_WINOGRAD", switch)
    results, _ = both(
        lambda *shape: small_integers(rng, *shape), 2, (32, 32), (20, 21), (1, 1), dtype
    )
    for ours, theirs in results:
        assert_equal(ours, theirs)


def test_a_switch_that_is_neither_is_refused(monkeypatch):
    monkeypatch.setenv("JT_STREAM_WINOGRAD", "off")
    with pytest.raises(ValueError, match="JT_STREAM_WINOGRAD must be 0"):
        js.accelerate(nn.Conv(32, 32, 3))(to_var(np.zeros((1, 32, 20, 20)), "float32"))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_reaches_its_own_windows_only(bad, rng):
    layer, x = js.accelerate(nn.Conv(20, 24, 3, padding=1)), rng.normal(size=(3, 20, 19, 41))
    spoiled = rng.random(x.shape) < 5e-4
    spoiled[0, 19, 0, 0] = spoiled[2, 0, -1, -1] = True
    padded = np.pad(spoiled.any(1, keepdims=True), [(0, 0), (0, 0), (1, 1), (1, 1)])
    seen = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3)).any((4, 5))
    weight, bias = to_array(layer.weight), to_array(layer.bias)
    want, _ = reference.conv(x, weight, bias, (1, 1), [(1, 1)] * 2, (1, 1), 1)
    got = to_array(layer(to_var(np.where(spoiled, bad, x), "float32")))
    np.testing.assert_array_equal(np.isnan(got), np.broadcast_to(seen, got.shape))
    assert_close(np.where(seen, 0, got), np.where(seen, 0, want), WINOGRAD)
