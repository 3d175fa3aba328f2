"""Per-pixel work as generated kernels, and their derivatives, against PyTorch."""

import jittor as jt
import numpy as np
import pytest
import torch
from jittor import nn

import jt_stream as js
from jt_stream.expressions import functions
from jt_stream.expressions.derivatives import gradients
from jt_stream.expressions.tree import of_map
from jt_stream.kernels.calls.operands import Epilogue, View
from jt_stream.kernels.generated.pointwise import evaluate
from jt_stream.stream.counters import counting
from tests.compare import JITTOR_CONSTANTS, assert_equal, small_integers, to_var
from tests.pytorch import in_pytorch, tensors
from tests.whole import Net, assert_agree, in_jittor, randomise

#: Defined between 0 and 1. Jittor and PyTorch give them the same names.
SMOOTH = (
    *("exp", "log", "sqrt", "sigmoid", "tanh", "sin", "cos", "tan", "sinh", "cosh"),
    *("asin", "acos", "atan", "asinh", "atanh", "erf"),
)


def smooth_functions(library, x, weights):
    """Sum the smooth functions, each with a weight whose gradient shows its values."""
    terms = [getattr(library, name)(x) for name in SMOOTH]
    terms += library.acosh(x + 1), x ** (x + 1), 0.5 / x, library.abs(x - 0.5)
    return sum(term * weights[i] for i, term in enumerate(terms))


def over_channels(x, weight, total, peak, where):
    """Maps of one channel meet maps of many, and parameters are narrower than what they scale."""
    share = x / total(x * x + 1)
    gate = where(peak(x) > 0.5, peak(x) * weight[0], -total(x))
    return share * gate + (x > 0.25) * weight[1], gate


def compare_smooth_functions(rng, channels, dtype="float64", tolerance=JITTOR_CONSTANTS):
    weights = jt.ones([len(SMOOTH) + 4, channels, 1, 1])
    module = randomise(Net(lambda self, x: smooth_functions(jt, x, self.w), w=weights), rng, dtype)
    pixels = rng.integers(4, 60, (2, channels, 9, 21)) / 64 + 1 / 128
    with counting() as done:
        got = in_jittor(js.Stream(module, (5, 16)), module, pixels, dtype)
    want = in_pytorch(lambda p, x: smooth_functions(torch, x, p["w"]), tensors(module), pixels)
    for i, name in enumerate([*SMOOTH, "acosh", "pow", "divide", "abs"]):
        got[name], want[name] = got["w"][i], want["w"][i]
    assert_agree(got, want, tolerance)
    return done


def compare_over_channels(rng, channels):
    def execute(self, x):
        total, peak = (lambda v, own=own: own(v, 1, keepdims=True) for own in (jt.sum, jt.max))
        return over_channels(x, self.w, total, peak, jt.ternary)

    def reference(p, x):
        total, peak = (lambda v, own=own: own(v, 1, True) for own in (torch.sum, torch.amax))
        return over_channels(x, p["w"], total, peak, torch.where)

    module, pixels = (
        randomise(Net(execute, w=jt.ones(2)), rng),
        rng.normal(size=(2, channels, 7, 19)),
    )
    got = in_jittor(js.Stream(module, (4, 16)), module, pixels)
    assert_agree(got, in_pytorch(reference, tensors(module), pixels))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", JITTOR_CONSTANTS), ("float32", 1e-5)])
def test_every_smooth_function_in_one_native_call(dtype, tolerance, rng):
    done = compare_smooth_functions(rng, 3, dtype, tolerance)
    assert done["native calls"] == done["forward tiles"] + done["backward tiles"]


def test_sums_and_maxima_over_the_channels(rng):
    compare_over_channels(rng, 5)


def test_the_rule_for_ties_is_an_attribute(rng):
    a, b = (small_integers(rng, 1, 2, 3, 17) for _ in range(2))
    shares = {"first": 1, "second": 0, "share": 0.5}
    first, second, upstream = (of_map(position, 2) for position in range(3))
    trees, want = [], []
    for choose, wins in ((functions.maximum, a > b), (functions.minimum, a < b)):
        for ties, share in shares.items():
            trees += map(gradients(choose(first, second, ties), upstream).maps.get, (0, 1))
            want += (own := np.where(a == b, share, wins)) * 2, (1 - own) * 2
    maps = [View.of(to_var(own, "float64")) for own in (a, b, np.full(a.shape, 2))]
    got = [jt.empty(a.shape, "float64") for _ in trees]
    evaluate(maps, (), [(t, Epilogue(View.of(y))) for t, y in zip(trees, got, strict=True)])
    for pair in zip(got, want, strict=True):
        assert_equal(*pair)


def test_other_numbers_and_shapes_start_no_compiler(rng):
    def kernels(gain, channels, side):
        module = nn.Sequential(lambda x: (x * gain + np.float64(gain)).tanh())
        with jt.log_capture_scope(log_v=0, log_vprefix="op_compiler=1000,op.cc=100") as logs:
            got = js.Stream(module, 16)(pixels := rng.normal(size=(1, channels, side, side)))
        np.testing.assert_allclose(got.numpy(), np.tanh(pixels * gain + gain), atol=1e-6)
        return sum("Jit op key not found" in log["msg"] for log in logs)

    assert kernels(0.25, 3, 20) and not kernels(1.5, 7, 33)
