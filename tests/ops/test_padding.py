"""Every form of padding means the same to every op."""

import numpy as np
import pytest

import jt_stream as js
from tests import reference
from tests.compare import assert_equal, small_integers, to_var

# A 7 x 10 map, a 4 x 3 kernel, and strides of 2 and 3.
FORMS = [
    (2, ((2, 2), (2, 2))),
    ((1, 2), ((1, 1), (2, 2))),
    ([1, 2, 3, 0], ((3, 0), (1, 2))),
    ("valid", ((0, 0), (0, 0))),
    ("same", ((1, 2), (1, 1))),
    ("SAME", ((1, 2), (1, 1))),
    ("real same", ((4, 5), (10, 10))),
]


@pytest.mark.parametrize(("padding", "sides"), FORMS)
def test_form(padding, sides, rng):
    x, weight = small_integers(rng, 2, 2, 7, 10), small_integers(rng, 2, 1, 4, 3)
    var, stride = to_var(x, "float32"), (2, 3)
    want, backward = reference.conv(x, weight, None, stride, sides, (1, 1), 2)
    assert_equal(
        js.ops.depthwise_conv2d(var, to_var(weight, "float32"), None, stride, padding), want
    )
    got = js.ops.conv_weight_grad(var, to_var(want, "float32"), (4, 3), stride, padding, groups=2)
    assert_equal(got, backward(want)[1])
    pooled = reference.max_pool(x, (4, 3), stride, sides, (1, 1))[0]
    assert_equal(js.ops.max_pool2d(var, (4, 3), stride, padding), pooled)


@pytest.mark.parametrize("stride", [1, 2, 3, 7])
@pytest.mark.parametrize("dilation", [1, 2])
def test_named_forms_give_the_sizes_they_promise(stride, dilation):
    x = to_var(np.zeros((1, 1, 9, 14)), "float32")
    same = js.ops.max_pool2d(x, (2, 3), stride, "same", dilation)
    assert tuple(same.shape)[2:] == (-(-9 // stride), -(-14 // stride))
    assert tuple(js.ops.max_pool2d(x, (2, 3), stride, "real same", dilation).shape)[2:] == (9, 14)
