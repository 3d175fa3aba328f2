import jittor as jt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import jt_stream as js
from tests import reference
from tests.compare import (
    TOLERANCE,
    assert_close,
    assert_equal,
    integers_from,
    small_integers,
    to_array,
    to_var,
)
from tests.shapes import DENSE_CHANNELS, cases


@given(cases(kernels=(1, 2, 3, 3, 5)), DENSE_CHANNELS, st.data())
def test_a_region_sums_its_own_outputs_only(case, channels, data):
    groups, ins, outs = channels
    rng = np.random.default_rng(case.seed)
    x = small_integers(rng, case.batch, groups * ins, *case.size)
    weight = np.zeros((groups * outs, ins, *case.kernel))
    y, backward = reference.conv(x, weight, None, case.stride, case.sides, case.dilation, groups)
    upstream = small_integers(rng, *y.shape)
    (top, bottom), (left, right) = (
        sorted(data.draw(st.tuples(st.integers(0, n), st.integers(0, n)))) for n in y.shape[2:]
    )
    inside = np.zeros(y.shape, bool)
    inside[:, :, top:bottom, left:right] = True
    settings = case.kernel, case.stride, case.padding, case.dilation, groups

    got = js.ops.conv_weight_grad(to_var(x, "float32"), to_var(upstream, "float32"), *settings)
    assert got.dtype == "float32"
    assert_equal(got, backward(upstream)[1])
    poisoned = to_var(np.where(inside, upstream, np.nan), "float32")
    region = top, left, bottom - top, right - left
    got = js.ops.conv_weight_grad(to_var(x, "float32"), poisoned, *settings, region=region)
    assert_equal(got, backward(upstream * inside)[1])


@pytest.mark.parametrize("groups", [1, 2])
def test_nan_outside_what_a_region_reads_stays_out(groups):
    x = np.full((1, 2, 30, 30), np.nan)
    x[:, :, 5:12, 10:15] = 1
    got = js.ops.conv_weight_grad(
        to_var(x, "float32"), jt.ones((1, 2, 28, 28)), 3, groups=groups, region=(5, 10, 5, 3)
    )
    assert_equal(got, np.full((2, 2 // groups, 3, 3), 15.0))


def test_regions_add_up_in_the_accumulator(rng):
    x, upstream = rng.normal(size=(2, 3, 20, 30)), rng.normal(size=(2, 4, 10, 15))
    _, backward = reference.conv(
        x, np.zeros((4, 3, 3, 3)), None, (2, 2), ((1, 1), (1, 1)), (1, 1), 1
    )
    total = jt.ones((4, 3, 3, 3))
    for region in [(0, 0, 4, 15), (4, 0, 6, 7), (4, 7, 6, 8)]:
        inputs = to_var(x, "float64"), to_var(upstream, "float64")
        assert js.ops.conv_weight_grad(*inputs, 3, 2, 1, region=region, into=total) is total
    assert_close(total, 1 + backward(upstream)[1], TOLERANCE["float64"])


def test_the_accumulator_keeps_its_accuracy(rng):
    tiles = 5_000
    x, upstream = (to_var(rng.uniform(1, 2, (1, 2, 4, 4)), "float32") for _ in range(2))
    once = js.ops.conv_weight_grad(x, upstream, 1, into=jt.zeros((2, 2, 1, 1)))
    total, lived = jt.zeros((2, 2, 1, 1)), jt.core.number_of_lived_vars()
    for _ in range(tiles):
        js.ops.conv_weight_grad(x, upstream, 1, into=total)
    assert_close(total, to_array(once) * tiles, TOLERANCE["float64"])
    assert jt.core.number_of_lived_vars() < lived + 10


def test_empty_batch():
    got = js.ops.conv_weight_grad(jt.zeros((0, 2, 5, 5)), jt.zeros((0, 3, 3, 3)), 3)
    assert_equal(got, np.zeros((3, 2, 3, 3)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": 3}, "groups=3 must divide"),
        ({"groups": 0}, "groups must be at least 1"),
        ({"padding": 1}, r"grad_output must have the shape .* \(1, 4, 6, 6\)"),
        ({"region": (0, 0, 5, 4)}, "region .* reaches outside the output"),
        ({"region": (0, -1, 2, 2)}, "region must be at least 0"),
        ({"region": (2, 2)}, r"region must be \(top, left, height, width\)"),
        ({"into": lambda: jt.empty((4, 2, 1, 1))}, "into must have the weight's shape"),
        (
            {"grad_output": lambda: jt.empty((1, 4, 4, 4), "float64")},
            "grad_output is float64 but x",
        ),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {
        "x": jt.empty((1, 2, 6, 6)),
        "grad_output": jt.empty((1, 4, 4, 4)),
        "kernel_size": 3,
    }
    arguments |= {name: value() if callable(value) else value for name, value in change.items()}
    with pytest.raises((ValueError, TypeError), match=message):
        js.ops.conv_weight_grad(**arguments)


@given(cases(kernels=(1, 2, 3, 5)), DENSE_CHANNELS)
def test_per_sample(case, channels):
    groups, ins, outs = channels
    draw, weight = integers_from(case), np.zeros((groups * outs, ins, *case.kernel))
    x, settings = (
        draw(case.batch, groups * ins, *case.size),
        (case.stride, case.sides, case.dilation, groups),
    )
    upstream = draw(*reference.conv(x, weight, None, *settings)[0].shape)
    want = [
        reference.conv(x[[n]], weight, None, *settings)[1](upstream[[n]])[1] for n in range(len(x))
    ]
    inputs = to_var(x, "float32"), to_var(upstream, "float32")
    got = js.ops.conv_weight_grad(
        *inputs, case.kernel, case.stride, case.padding, case.dilation, groups, per_sample=True
    )
    assert_equal(got, np.array(want).reshape(len(x), *weight.shape))


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "padding", "pads", "dilation", "groups"),
    [
        ((11,), 4, 1, "same", (1, 2), 1, 2),
        ((11,), 3, 2, (0, 3), (0, 3), 2, 4),
        ((5, 6, 7), (2, 3, 2), 1, "same", (0, 1, 1, 1, 0, 1), 1, 2),
        ((7, 4, 5), 3, (2, 1, 2), (3, 1, 0), (0, 0, 1, 1, 3, 3), (2, 1, 1), 1),
        ((2, 4, 5), (5, 1, 2), 2, (0, 1, 0, 0, 4, 0), (0, 1, 0, 0, 4, 0), 1, 4),
    ],
)
def test_lines_and_volumes_against_pytorch(
    size, kernel, stride, padding, pads, dilation, groups, rng
):
    x = torch.tensor(small_integers(rng, 3, 4, *size))
    weight = torch.zeros(
        (8, 4 // groups, *np.broadcast_to(kernel, len(size))), dtype=x.dtype, requires_grad=True
    )
    y = getattr(F, f"conv{len(size)}d")(F.pad(x, pads), weight, None, stride, 0, dilation, groups)
    upstream = small_integers(rng, *y.shape)
    want = np.array(
        [torch.autograd.grad(y[n], weight, torch.tensor(upstream[n]), True)[0] for n in range(3)]
    )
    arguments = (
        to_var(x.numpy(), "float64"),
        to_var(upstream, "float64"),
        kernel,
        stride,
        padding,
        dilation,
        groups,
    )
    assert_equal(js.ops.conv_weight_grad(*arguments, per_sample=True), want)
    assert_equal(js.ops.conv_weight_grad(*arguments), want.sum(0))
