import jittor as jt
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jt_stream as js
from tests import reference
from tests.compare import TOLERANCE, assert_equal, gradients, small_integers, to_var
from tests.shapes import NARROW_SQUARES, Case, cases


def check(case, x, dtype):
    var = to_var(x, dtype)
    settings = case.kernel, case.stride, case.padding, case.dilation
    y, indices = js.ops.max_pool2d(var, *settings, return_indices=True)
    want, winners, backward = reference.max_pool(
        x, case.kernel, case.stride, case.sides, case.dilation
    )
    assert_equal(y, want, "y")
    np.testing.assert_array_equal(indices.numpy(), winners)
    upstream = small_integers(np.random.default_rng(1), *want.shape)
    assert_equal(gradients(y, upstream, [var])[0], backward(upstream), "dx")
    with jt.no_grad():
        assert_equal(js.ops.max_pool2d(var, *settings), want, "y without indices")


def awkward_values(case, share):
    """Return negative values that often tie, of which a given share is not finite."""
    rng = np.random.default_rng(case.seed)
    x = small_integers(rng, case.batch, 2, *case.size) - 4
    odd = rng.random(x.shape) < share
    x[odd] = rng.choice([np.nan, np.inf, -np.inf], odd.sum(), p=[0.1, 0.05, 0.85])
    return x


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(cases(kernels=(1, 2, 2, 3, 3, 5)), st.sampled_from([0, 0, 0.05, 0.7]))
def test_ties_negative_borders_nan_and_infinity(dtype, case, share):
    check(case, awkward_values(case, share), dtype)


#: The windows that have code of their own, as (kernel, stride).
COMMON = st.sampled_from([((2, 2), (2, 2)), ((3, 3), (2, 2)), ((3, 3), (1, 1)), ((4, 3), (3, 2))])
COMMON_CASES = COMMON.flatmap(lambda window: cases(window=window))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(COMMON_CASES, st.sampled_from([0, 0, 0, 0.01]))
def test_common_windows(dtype, case, share):
    check(case, awkward_values(case._replace(batch=3), share), dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(NARROW_SQUARES, st.sampled_from([0, 0.05, 0.7]))
def test_squares_on_narrow_maps(dtype, case, share):
    check(case, awkward_values(case, share), dtype)


@pytest.mark.parametrize("kernel", [(16, 16), (17, 16)])
def test_either_side_of_the_most_taps_that_a_byte_can_name(kernel):
    case = Case(1, (40, 41), kernel, (2, 3), ((1, 0), (0, 1)), (1, 1), 0)
    check(case, np.arange(40 * 41, dtype=float).reshape(1, 1, 40, 41), "float32")


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_map_of_many_blocks_in_every_dtype(dtype, rng):
    case = Case(2, (150, 1300), (3, 3), (2, 2), ((1, 1), (1, 1)), (1, 1), 0)
    check(case, rng.integers(-100, 100, (2, 2, *case.size)).astype(float), dtype)


def test_a_map_as_small_as_the_kernel():
    x = jt.array(np.float32([[[[1, 5], [5, 2]]]]))
    y = js.nn.MaxPool2d(2)(x)
    assert y.item() == 5
    assert_equal(jt.grad(y.sum(), x), np.array([[[[0, 1], [0, 0]]]]))


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "padding", "want"),
    [
        (6, 3, 2, 0, [2, 4, 5]),
        (7, 3, 2, 0, [2, 4, 6]),
        (5, 2, 2, 1, [0, 2, 4]),  # a fourth window would start in the padding
        (2, 3, 2, 0, [1]),
    ],
)
def test_ceil_mode_keeps_windows_that_start_inside(size, kernel, stride, padding, want):
    x = jt.array(np.arange(size, dtype=np.float32).reshape(1, 1, 1, size))
    y = js.ops.max_pool2d(x, (1, kernel), (1, stride), (0, padding), ceil_mode=True)
    assert y.numpy().ravel().tolist() == want


def test_empty_batch():
    x = jt.zeros((0, 2, 6, 6))
    y = js.ops.max_pool2d(x, 2)
    assert y.numpy().shape == (0, 2, 3, 3)
    assert jt.grad(y.sum(), x).numpy().shape == (0, 2, 6, 6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [((0,), "kernel_size must be"), ((2, 0), "stride must be"), ((7,), "larger than the padded")],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        js.ops.max_pool2d(jt.empty((1, 1, 6, 6)), *settings)
