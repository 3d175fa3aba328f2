"""The CUDA kernels against the float64 references."""

import jittor as jt
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jt_stream as js
from jt_stream.kernels.calls.operands import Window
from jt_stream.kernels.convolution import depthwise
from tests import reference
from tests.compare import (
    TOLERANCE,
    assert_close,
    assert_equal,
    integers_from,
    small_integers,
    to_var,
)
from tests.cuda.variants import AWKWARD, PATCHES, REAL_VALUED, TUNED
from tests.ops import test_convolution, test_depthwise, test_max_pool, test_volumes
from tests.shapes import DENSE_CHANNELS, SAME, Case, cases

# Around a pack, a thread's 4 or 8 results, and the tiles of 32, 64 and 128.
WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 31, 32, 33, 63, 64, 65, 129]


def assert_exact(results):
    for got, want, name in results:
        assert_equal(got, want, name)


@pytest.mark.parametrize(("kernel", "stride"), TUNED + AWKWARD, ids=str)
@settings(max_examples=8)
@given(data=st.data())
def test_depthwise_tiles(on_cuda, kernel, stride, data):
    assert depthwise.tiles_variant(Window(kernel, stride))
    case = data.draw(cases(widths=WIDTHS, window=(kernel, stride)))
    channels, multiplier = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 1, 2]))
    with on_cuda():
        assert_exact(
            test_depthwise.both(case, channels, multiplier, "float32", integers_from(case))
        )


@pytest.mark.parametrize(
    ("batch", "channels", "size"),
    [(1, 1, (150, 301)), (37, 5, (7, 7)), (2, 1, (1, 2500)), (1, 1, (1200, 1)), (2, 600, (9, 9))],
    ids=["many tiles", "many planes", "one row", "one column", "many channels"],
)
def test_depthwise_shapes_of_block(on_cuda, batch, channels, size):
    case = Case(batch, size, (3, 3), (1, 1), SAME, (1, 1), 0)
    with on_cuda():
        assert_exact(test_depthwise.both(case, channels, 1, "float32", integers_from(case)))


@settings(max_examples=25)
@given(cases(kernels=(2, 3, 5), widths=WIDTHS, dilations=(2, 3)), st.integers(1, 2))
@example(Case(2, (95, 100), (2, 2), (1, 1), SAME, (2, 1), 0), 1)  # several shares
@example(Case(1, (40, 9), (33, 1), (1, 1), SAME, (1, 1), 0), 9)
@example(Case(1, (20, 30), (3, 3), (3, 5), SAME, (1, 1), 0), 2)
def test_depthwise_general(on_cuda, case, multiplier):
    assert not depthwise.tiles_variant(Window(case.kernel, case.stride, case.dilation))
    with on_cuda():
        assert_exact(test_depthwise.both(case, 2, multiplier, "float32", integers_from(case)))


@pytest.mark.parametrize(("kernel", "stride"), PATCHES, ids=str)
@settings(max_examples=8)
@given(data=st.data())
def test_depthwise_with_the_channels_last(on_cuda, kernel, stride, data):
    """A volume of one slice is an image."""
    case = data.draw(test_volumes.cases((kernel, stride)))
    with on_cuda():
        assert_exact(test_volumes.depthwise(case, data.draw(st.sampled_from([2, 8, 9, 20]))))


@pytest.mark.parametrize(
    ("size", "channels", "stride", "multiplier"),
    [((2, 75, 90), 3, 1, 1), ((1, 3, 5), 1100, 1, 1), ((4, 9, 11), 9, 3, 1), ((4, 9, 11), 2, 1, 3)],
    ids=["several shares", "many channels", "stride 3", "multiplier"],
)
def test_depthwise_volumes_of_other_shapes(on_cuda, size, channels, stride, multiplier):
    case = test_volumes.Case(2, size, (2, 3, 3), (stride,) * 3, (1, 1, 1), (1,) * 6, 0)
    with on_cuda():
        assert_exact(test_volumes.depthwise(case, channels, multiplier))


@settings(max_examples=10)
@given(test_volumes.cases(even=True))
def test_dense_and_max_pool_on_volumes(on_cuda, case):
    with on_cuda():
        assert_exact(test_volumes.dense(case, 2, 3, 5))
        assert_exact(test_volumes.max_pool(case._replace(dilation=(1, 1, 1)), case.seed % 2 == 1))


@pytest.mark.parametrize(("dtype", "kernel", "stride", "dilation"), REAL_VALUED)
def test_depthwise_real_values(on_cuda, dtype, kernel, stride, dilation, rng):
    sides = ((kernel // 2,) * 2,) * 2
    case = Case(1, (35, 70), (kernel,) * 2, (stride,) * 2, sides, (dilation,) * 2, 0)
    with on_cuda():
        for got, want, name in test_depthwise.both(
            case, 2, 1, dtype, lambda *s: rng.normal(size=s)
        ):
            assert_close(got, want, TOLERANCE[dtype], name)


@settings(max_examples=25)
@given(cases(kernels=(1, 2, 3, 4), widths=WIDTHS[:10]), DENSE_CHANNELS.filter(lambda c: c[1] > 1))
@example(Case(2, (9, 11), (3, 3), (1, 1), SAME, (1, 1), 0), (1, 15, 70))  # several tiles of dw
@example(Case(1, (9, 11), (3, 3), (2, 2), SAME, (1, 1), 0), (2, 66, 3))
@example(Case(1, (30, 31), (1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1), 0), (1, 17, 2))
def test_dense(on_cuda, case, channels):
    with on_cuda():
        assert_exact(test_convolution.both(case, channels, "float32", integers_from(case)))


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_region_of_the_weight_gradient_in_every_dtype(on_cuda, dtype, rng):
    x, upstream = small_integers(rng, 2, 30, 21, 40), small_integers(rng, 2, 134, 11, 20)
    inside = np.zeros(upstream.shape, bool)
    inside[:, :, 2:, 1:18] = True
    _, backward = reference.conv(x, np.zeros((134, 15, 3, 3)), None, (2, 2), SAME, (1, 1), 2)
    want = backward(upstream * inside)[1]
    with on_cuda():
        inputs = to_var(x, dtype), to_var(np.where(inside, upstream, np.nan), dtype)
        total = jt.ones(want.shape)
        js.ops.conv_weight_grad(*inputs, 3, 2, 1, groups=2, region=(2, 1, 9, 17), into=total)
        assert_equal(total, want + 1)


@settings(max_examples=40)
@given(cases(kernels=(1, 2, 3, 5), widths=WIDTHS), st.sampled_from([0, 0.05, 0.7]))
def test_max_pool_with_ties_and_nan(on_cuda, case, share):
    with on_cuda():
        test_max_pool.check(case, test_max_pool.awkward_values(case, share), "float32")


def test_max_pool_in_a_half_type(on_cuda):
    case = Case(2, (30, 130), (3, 3), (2, 2), SAME, (1, 1), 0)
    with on_cuda():
        test_max_pool.check(case, test_max_pool.awkward_values(case, 0.05), "float16")
