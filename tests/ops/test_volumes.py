"""The ops for volumes against PyTorch, alone and in a Stream."""

from typing import NamedTuple

import jittor as jt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import jt_stream as js
from jt_stream.ops.volumes import conv3d
from tests.compare import assert_equal, gradients, small_integers, to_array, to_var
from tests.pytorch import in_pytorch, tensors
from tests.whole import Net, assert_agree, in_jittor, randomise


class Case(NamedTuple):
    batch: int
    size: tuple
    kernel: tuple
    stride: tuple
    dilation: tuple
    #: Left, right, top, bottom, front, back.
    padding: tuple
    seed: int


@st.composite
def cases(draw, flat=None, dilations=(1, 1, 2), even=False):
    """`flat` fixes the kernel and the stride along the rows and columns."""
    kernel, stride, dilation = (
        [draw(st.sampled_from(own)) for _ in range(3)] for own in ((1, 2, 3), (1, 2, 3), dilations)
    )
    if flat:
        kernel[1:], stride[1:] = flat
        dilation[1:] = (
            gap if step == 1 else 1 for gap, step in zip(dilation[1:], flat[1], strict=True)
        )
    padding = [draw(st.integers(0, k // 2 + (not even))) for k in kernel[::-1] for _ in range(2)]
    padding[1::2] = padding[::2] if even else padding[1::2]
    extra = (draw(st.sampled_from(own)) for own in ((0, 1, 4), (0, 1, 3, 8), (0, 1, 3, 4, 8, 17)))
    size = ((k - 1) * gap + 1 + n for k, gap, n in zip(kernel, dilation, extra, strict=True))
    parts = map(tuple, (size, kernel, stride, dilation, padding))
    return Case(draw(st.integers(1, 2)), *parts, draw(st.integers(0, 99)))


def both(ours, theirs, arrays, dtype, rng):
    """Return pairs of our result and PyTorch's, for the output and each gradient."""
    inputs = [to_var(own, dtype) for own in arrays]
    leaves = [torch.tensor(to_array(own), requires_grad=True) for own in inputs]
    y, want = ours(*inputs), theirs(*leaves)
    upstream = small_integers(rng, *want.shape)
    wanted = [want.detach(), *torch.autograd.grad(want, leaves, torch.tensor(upstream))]
    got = [y, *gradients(y, upstream, inputs)]
    return list(zip(got, (own.numpy() for own in wanted), ("y", "dx", "dw", "db"), strict=False))


def depthwise(case, channels, multiplier=1, dtype="float32"):
    rng, outs = np.random.default_rng(case.seed), channels * multiplier
    shapes = (case.batch, channels, *case.size), (outs, 1, *case.kernel), (outs,)
    return both(
        lambda *own: js.ops.depthwise_conv3d(*own, case.stride, case.padding, case.dilation),
        lambda x, *own: F.conv3d(
            F.pad(x, case.padding), *own, case.stride, 0, case.dilation, channels
        ),
        [small_integers(rng, *shape) for shape in shapes],
        dtype,
        rng,
    )


def dense(case, groups, ins, outs, dtype="float32"):
    """Pair a dense convolution's results with PyTorch's. The case's padding must be even."""
    rng = np.random.default_rng(case.seed)
    shapes = (case.batch, groups * ins, *case.size), (groups * outs, ins, *case.kernel)
    arrays = [small_integers(rng, *shape) for shape in (*shapes, (groups * outs,))]
    own = case.stride, case.padding[::-2], case.dilation, groups
    return both(lambda *x: conv3d(*x, *own), lambda *x: F.conv3d(*x, *own), arrays, dtype, rng)


def max_pool(case, ceil_mode):
    """Compare max-pooling on small integers, so that most windows have ties."""
    rng = np.random.default_rng(case.seed)
    own = case.kernel, case.stride, case.padding[::-2], case.dilation, ceil_mode
    x = small_integers(rng, case.batch, 3, *case.size)
    return both(
        lambda x: js.ops.max_pool3d(x, *own), lambda x: F.max_pool3d(x, *own), [x], "float32", rng
    )


@settings(max_examples=30)
@given(cases(), st.sampled_from([1, 3, 9, 17]), st.sampled_from([1, 1, 2]))
def test_depthwise(case, channels, multiplier):
    for result in depthwise(case, channels, multiplier):
        assert_equal(*result)


@settings(max_examples=40)
@given(cases(even=True), st.sampled_from([(1, 1, 9), (1, 23, 2), (2, 3, 5)]))
def test_dense(case, channels):
    for result in dense(case, *channels):
        assert_equal(*result)


@settings(max_examples=60)
@given(cases(even=True, dilations=(1,)), st.booleans())
def test_max_pool(case, ceil_mode):
    for result in max_pool(case, ceil_mode):
        assert_equal(*result)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: js.ops.depthwise_conv3d(x[0], w), r"shape \(N, C, D, H, W\)"),
        (lambda x, w: js.ops.depthwise_conv3d(x, w[:1]), "x has 2 channels"),
        (lambda x, w: js.ops.depthwise_conv3d(x, w, padding=(1, 1)), "an int or 3 or 6 ints"),
        (lambda x, w: js.ops.depthwise_conv3d(x, w, dilation=(2, 1, 1)), "input, 4 x 5 x 6"),
        (lambda x, w: js.ops.max_pool3d(x, (2, 2)), "an int or 3 ints"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(jt.empty([1, 2, 4, 5, 6]), jt.empty([2, 1, 3, 3, 3]))


def compare_streamed(rng):
    def execute(self, x):
        y = js.ops.depthwise_conv3d(x, self.w, self.b, (2, 1, 2), "same")
        return js.ops.max_pool3d(y, (2, 3, 2), (1, 2, 2), (0, 1, 1), (2, 1, 1), ceil_mode=True)

    def reference(p, x):
        y = F.conv3d(F.pad(x, (0, 1, 1, 1, 0, 1)), p["w"], p["b"], (2, 1, 2), groups=3)
        return F.max_pool3d(y, (2, 3, 2), (1, 2, 2), (0, 1, 1), (2, 1, 1), ceil_mode=True)

    module = randomise(Net(execute, w=jt.ones([3, 1, 3, 3, 3]), b=jt.ones(3)), rng)
    voxels = rng.normal(size=(2, 3, 14, 10, 18))
    got = in_jittor(js.Stream(module, (4, 6, 8)), module, voxels)
    assert_agree(got, in_pytorch(reference, tensors(module), voxels))


def test_they_stream(rng):
    compare_streamed(rng)
