from unittest import mock

import jittor as jt
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jt_stream as js
from jt_stream.kernels.convolution import depthwise
from tests import reference
from tests.compare import (
    TOLERANCE,
    assert_close,
    assert_equal,
    gradients,
    integers_from,
    small_integers,
    to_array,
    to_var,
)
from tests.shapes import SMALL_CASES, Case, cases


def both(case, channels, multiplier, dtype, draw):
    """Return pairs of our result and the reference's, for the output and the three gradients."""
    outs = channels * multiplier
    shapes = (case.batch, channels, *case.size), (outs, 1, *case.kernel), (outs,)
    inputs = [to_var(draw(*shape), dtype) for shape in shapes]
    y = js.ops.depthwise_conv2d(*inputs, case.stride, case.padding, case.dilation)
    want, backward = reference.conv(
        *map(to_array, inputs), case.stride, case.sides, case.dilation, channels
    )
    upstream = to_array(to_var(draw(*want.shape), dtype))
    got = [y, *gradients(y, upstream, inputs)]
    assert all(result.dtype == dtype for result in got)
    return zip(got, [want, *backward(upstream)], ("y", "dx", "dw", "db"), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(cases(), st.integers(1, 3), st.sampled_from([1, 1, 2, 3, 9]))
def test_integers_match_exactly(dtype, case, channels, multiplier):
    for got, want, name in both(case, channels, multiplier, dtype, integers_from(case)):
        assert_equal(got, want, name)


@pytest.mark.parametrize("by_channels", [True, False])
@given(SMALL_CASES, st.sampled_from([1, 7, 8, 9, 16, 19]))
def test_both_layouts_on_small_maps(by_channels, case, channels):
    with mock.patch.object(depthwise, "by_channels", return_value=by_channels):
        for got, want, name in both(case, channels, 1, "float32", integers_from(case)):
            assert_equal(got, want, name)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    "case",
    [
        Case(2, (45, 70), (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 0),
        Case(2, (45, 71), (5, 5), (2, 2), ((2, 2), (2, 2)), (1, 1), 0),
        Case(1, (40, 50), (31, 31), (1, 1), ((15, 15), (15, 15)), (1, 1), 0),
        Case(3, (7, 5), (1, 11), (1, 3), ((0, 0), (5, 5)), (1, 1), 0),
        Case(1, (700, 1100), (3, 3), (1, 1), ((2, 2), (2, 2)), (2, 2), 0),
    ],
    ids=["3x3", "5x5s2", "31x31", "strip", "large"],
)
def test_real_values_match_in_every_dtype(case, dtype, rng):
    # Scaled so that the gradient of the large case stays in float16's range.
    for got, want, name in both(case, 3, 2, dtype, lambda *s: rng.normal(size=s) / 4):
        assert_close(got, want, TOLERANCE[dtype], name)


@pytest.mark.parametrize(("width", "stride"), [(256, 1), (261, 1), (135, 1), (523, 2)])
def test_outputs_large_enough_to_bypass_the_cache(width, stride, rng):
    case = Case(1, (2**22 // width + 1, width), (1, 2), (1, stride), ((0, 0), (1, 0)), (1, 1), 0)
    for got, want, name in both(case, 1, 1, "float32", lambda *s: small_integers(rng, *s)):
        assert_equal(got, want, name)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_accumulate_in_float32(dtype):
    # Summed in a half type, ones stop counting at 2048 (float16) or 256 (bfloat16).
    x, weight = to_var(np.ones((1, 1, 64, 64)), dtype), jt.ones((1, 1, 64, 64))
    assert to_array(js.ops.depthwise_conv2d(x, weight)).item() == 4096


def test_every_float16_survives_and_results_round_to_nearest_even():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, 1, 256, 256)
    for scale in np.float32([1, 1.5, 1.001, 1 / 3]):
        y = js.ops.depthwise_conv2d(jt.array(every), jt.array(scale.reshape(1, 1, 1, 1)))
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(y.numpy(), (np.float32(every) * scale).astype(np.float16))


@given(cases(), st.integers(1, 2))
def test_one_dimension(case, multiplier):
    rng = np.random.default_rng(case.seed)
    x = small_integers(rng, case.batch, 2, case.size[1])
    weight = small_integers(rng, 2 * multiplier, 1, case.kernel[1])
    inputs = to_var(x, "float32"), to_var(weight, "float32")
    stride, sides, dilation = case.stride[1], case.sides[1], case.dilation[1]
    y = js.ops.depthwise_conv1d(*inputs, None, stride, sides, dilation)
    want, backward = reference.conv(
        x[:, :, None], weight[:, :, None], None, (1, stride), ((0, 0), sides), (1, dilation), 2
    )
    upstream = small_integers(rng, *want.shape)
    got = y, *gradients(y, upstream[:, :, 0], inputs)
    for result, expected in zip(got, (want, *backward(upstream)[:2]), strict=True):
        assert_equal(result, expected[:, :, 0])


def test_one_function_object_serves_two_calls(rng):
    function = js.ops.DepthwiseConv(1, 1, 1)
    x, weight = small_integers(rng, 2, 3, 6, 9), small_integers(rng, 3, 1, 3, 3)
    inputs = to_var(x, "float32"), to_var(weight, "float32")
    y = function(function(*inputs), inputs[1])
    settings = None, (1, 1), ((1, 1), (1, 1)), (1, 1), 3
    middle, first = reference.conv(x, weight, *settings)
    want, second = reference.conv(middle, weight, *settings)
    upstream = small_integers(rng, *want.shape)
    d_middle, dw_second, _ = second(upstream)
    dx, dw_first, _ = first(d_middle)
    got = gradients(y, upstream, inputs)
    assert_equal(got[0], dx)
    assert_equal(got[1], dw_first + dw_second)


def test_layer_takes_a_stock_layers_checkpoint(rng):
    stock = jt.nn.Conv(4, 8, 3, stride=2, padding=1, groups=4)
    layer = js.nn.DepthwiseConv2d(4, 3, stride=2, padding=1, multiplier=2)
    layer.load_state_dict(stock.state_dict())
    x = to_var(rng.normal(size=(2, 4, 9, 12)), "float32")
    assert_close(layer(x), stock(x), TOLERANCE["float32"])
    assert "multiplier=2" in str(layer)
    with pytest.raises(ValueError, match="x has 8 channels, but this layer takes 4"):
        layer(jt.zeros((1, 8, 5, 5)))


def test_empty_batch():
    x, weight, bias = jt.zeros((0, 2, 5, 6)), jt.ones((2, 1, 3, 3)), jt.ones(2)
    y = js.ops.depthwise_conv2d(x, weight, bias)
    assert y.numpy().shape == (0, 2, 3, 4)
    dx, dw, db = jt.grad(y.sum(), [x, weight, bias])
    assert dx.numpy().shape == (0, 2, 5, 6)
    assert_equal(dw, np.zeros((2, 1, 3, 3)))
    assert_equal(db, np.zeros(2))


def test_a_second_derivative_is_an_error_not_zero():
    x, weight = jt.ones((1, 1, 4, 4)), jt.ones((1, 1, 3, 3))
    dx = jt.grad(js.ops.depthwise_conv2d(x, weight).sum(), x)
    with pytest.raises(Exception, match="first derivatives only"):
        jt.grad(dx.sqr().sum(), weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((1, 2, 5, 5))}, "x must be a jt.Var"),
        ({"x": (2, 5, 5)}, r"x must have shape \(N, C, H, W\)"),
        ({"x": (1, 2, 0, 5)}, "x has an empty axis"),
        ({"x": (1, 3, 5, 5)}, "x has 3 channels, so weight"),
        ({"x": (1, 2, 2, 5)}, "kernel_size .* larger than the padded input, 2 x 5"),
        ({"weight": (2, 2, 3, 3)}, "weight must have shape"),
        ({"bias": (3,)}, "bias must have one value per filter"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"stride": 1.5}, "stride must be an int"),
        ({"stride": 10**9}, "stride must be at most"),
        ({"dilation": 5000}, "kernel_size at this dilation covers"),
        ({"dilation": [1, 0]}, "dilation must be at least 1"),
        ({"padding": -1}, "padding must be at least 0"),
        ({"padding": [1, 2, 3]}, "padding must be an int or 2 or 4 ints"),
        ({"padding": "full"}, 'padding must be "valid"'),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"x": (1, 2, 5, 5), "weight": (2, 1, 3, 3)} | change
    with pytest.raises((ValueError, TypeError), match=message):
        js.ops.depthwise_conv2d(
            **{k: jt.empty(v) if type(v) is tuple else v for k, v in arguments.items()}
        )


@pytest.mark.parametrize(
    ("x", "weight", "message"),
    [("int32", "float32", "x must be one of"), ("float32", "float64", "weight is float64 but x")],
)
def test_bad_dtypes_are_named(x, weight, message):
    with pytest.raises(TypeError, match=message):
        js.ops.depthwise_conv2d(jt.empty((1, 2, 5, 5), x), jt.empty((2, 1, 3, 3), weight))
