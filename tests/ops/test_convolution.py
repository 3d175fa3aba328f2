"""The dense and grouped kernels, which users reach through `accelerate` and `Stream`."""

import os
from unittest import mock

import pytest
from hypothesis import example, given, settings

from jt_stream.ops.arguments import geometry
from jt_stream.ops.convolution import convolve
from tests import reference
from tests.compare import (
    TOLERANCE,
    assert_close,
    assert_equal,
    gradients,
    integers_from,
    to_array,
    to_var,
)
from tests.shapes import DENSE_CHANNELS, SAME, SMALL_POINTWISE, Case, cases, pairs


def both(case, channels, dtype, draw):
    groups, ins, outs = channels
    shapes = (
        (case.batch, groups * ins, *case.size),
        (groups * outs, ins, *case.kernel),
        (groups * outs,),
    )
    inputs = [to_var(draw(*shape), dtype) for shape in shapes]
    y = convolve(
        *inputs, groups, geometry(inputs[0], case.kernel, case.stride, case.padding, case.dilation)
    )
    want, backward = reference.conv(
        *map(to_array, inputs), case.stride, case.sides, case.dilation, groups
    )
    upstream = to_array(to_var(draw(*want.shape), dtype))
    got = y, *gradients(y, upstream, inputs)
    return zip(got, [want, *backward(upstream)], ("y", "dx", "dw", "db"), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(cases(kernels=(1, 1, 2, 3, 3, 4, 7)), DENSE_CHANNELS)
# Several passes over the depth, several rectangles of the weight gradient, and shared channels.
@example(Case(2, (9, 11), (3, 3), (1, 1), SAME, (1, 1), 0), (1, 135, 101))
@example(Case(1, (9, 11), (3, 3), (2, 2), SAME, (1, 1), 0), (2, 70, 67))
@example(Case(3, (40, 37), (1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1), 0), (1, 200, 13))
@example(Case(1, (20, 20), (15, 15), (1, 2), SAME, (1, 1), 0), (1, 3, 5))
@example(Case(1, (17, 53), (1, 1), (2, 2), ((0, 0), (0, 0)), (1, 1), 0), (1, 213, 205))
def test_integers_match_exactly(dtype, case, channels):
    with mock.patch.dict(os.environ, JT_STREAM_WINOGRAD="0"):  # these are the direct kernels
        results = both(case, channels, dtype, integers_from(case))
    for got, want, name in results:
        assert_equal(got, want, name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@settings(max_examples=20)
@given(SMALL_POINTWISE, pairs([2, 9, 16, 200]))
def test_one_by_one_on_many_small_maps(dtype, case, channels):
    for got, want, name in both(case, (1, *channels), dtype, integers_from(case)):
        assert_equal(got, want, name)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_real_values_match_in_every_dtype(dtype, rng):
    case = Case(2, (45, 71), (3, 3), (2, 1), SAME, (1, 1), 0)
    for got, want, name in both(case, (2, 24, 10), dtype, lambda *s: rng.normal(size=s)):
        assert_close(got, want, TOLERANCE[dtype], name)
