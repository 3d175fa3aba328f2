"""The property tests' shapes under AddressSanitizer and UBSan, and at other vector widths."""

import jittor as jt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from jittor import models, nn

import jt_stream as js
from jt_stream.kernels.calls import launch
from jt_stream.kernels.calls.operands import View
from tests import mixed
from tests.compare import (
    HALF_NETWORK,
    JITTOR_CONSTANTS,
    TOLERANCE,
    assert_close,
    integers_from,
    to_var,
)
from tests.ops import test_convolution, test_depthwise, test_max_pool, test_volumes
from tests.ops.test_winograd import compare as winograd_against_numpy
from tests.pytorch import in_pytorch, tensors
from tests.rig.programs import Cpu
from tests.shapes import DENSE_CHANNELS, NARROW_SQUARES, SMALL_CASES, SMALL_POINTWISE, cases
from tests.whole import assert_agree, assert_same, in_jittor, randomise, results

# 64 bytes is AVX-512's layout and 16 that of SSE and NEON; the compiler emulates either.
MACHINES = [("float32", None), ("float16", 64), ("float64", 16)]


@pytest.fixture(scope="module", params=MACHINES, ids=lambda m: f"{m[0]}-{m[1] or 'native'}")
def machine(request, tmp_path_factory):
    dtype, vector_bytes = request.param
    rig = Cpu(tmp_path_factory.mktemp("rig"), vector_bytes)
    yield dtype, rig.installed
    rig.close()


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    yield (rig := Cpu(tmp_path_factory.mktemp("rig")))
    rig.close()


@settings(max_examples=60)
@given(
    st.tuples(cases(), st.just(2), st.integers(1, 2))
    | st.tuples(SMALL_CASES, st.sampled_from([8, 11, 16, 35]), st.just(1))
)
def test_depthwise_kernels(machine, layer):
    case, channels, multiplier = layer
    dtype, sanitised = machine
    with sanitised():
        for got, want, name in test_depthwise.both(
            case, channels, multiplier, dtype, integers_from(case)
        ):
            assert_close(got, want, TOLERANCE[dtype], name)


@settings(max_examples=60)
@given(cases(kernels=(1, 2, 3, 4)) | SMALL_POINTWISE, DENSE_CHANNELS)
def test_dense(machine, case, channels):
    dtype, sanitised = machine
    with sanitised():
        for got, want, name in test_convolution.both(case, channels, dtype, integers_from(case)):
            assert_close(got, want, TOLERANCE[dtype], name)


@settings(max_examples=20)
@given(test_volumes.cases(even=True), st.sampled_from([2, 9]))
def test_convolutions_of_volumes(machine, case, channels):
    dtype, sanitised = machine
    with sanitised():
        found = test_volumes.depthwise(case, channels, 1, dtype)
        for got, want, name in found + test_volumes.dense(case, 1, channels, 3, dtype):
            assert_close(got, want, TOLERANCE[dtype], name)


@settings(max_examples=60)
@given(cases(kernels=(1, 2, 3, 5)) | test_max_pool.COMMON_CASES | NARROW_SQUARES)
def test_pool(machine, case):
    dtype, sanitised = machine
    with sanitised():
        test_max_pool.check(case, integers_from(case)(case.batch, 2, *case.size), dtype)


def test_views_and_epilogues_of_a_streamed_step(machine, rng):
    dtype, sanitised = machine
    if dtype == "float16":
        pytest.skip("Stream computes in float32 or float64")
    module = nn.Sequential(
        nn.Conv(3, 6, 5, 2, 2),
        nn.ReLU(),
        nn.Pool(3, 2, 1),
        models.resnet.BasicBlock(6, 6),
        lambda x: jt.concat([x, nn.relu6(x)], 1),
        nn.Conv(12, 12, 3, 2, 1, groups=12),
        nn.Conv(12, 5, 1, 2, 2),
    )
    randomise(js.freeze_norm_stats(module), rng, dtype)
    image = to_var(rng.normal(size=(2, 3, 75, 150)), dtype)
    stream = js.Stream(module, (32, 80))
    want = results(stream, module, image)
    with sanitised():
        assert_same(results(stream, module, image), want, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("size", "padding"), [((7, 13), (1, 1)), ((4, 6), (3, 0)), ((6, 75), (0, 2))]
)
def test_winograd(machine, size, padding, rng):
    dtype, sanitised = machine
    with sanitised():  # the machine in float64 runs them in float32, at its width
        winograd_against_numpy(rng, 17, (17, 35), size, padding, dtype.replace("64", "32"))


def test_winograd_on_a_volume(machine):
    dtype, sanitised = machine
    case = test_volumes.Case(1, (9, 11, 38), (3, 3, 3), (1, 1, 1), (1, 1, 1), (1,) * 6, 0)
    with sanitised():
        for got, want, name in test_volumes.dense(
            case, 1, 17, 35, own := dtype.replace("64", "32")
        ):
            assert_close(got, want, TOLERANCE[own], name)


def test_winograd_on_flat_windows(machine, rng):
    dtype, sanitised = machine
    own, pixels = dtype.replace("64", "32"), np.zeros((2, 17, 21, 38))
    pixels[..., 6:9, 11:30], pixels[..., 14:, 33] = rng.normal(size=(17, 3, 1)), 1
    module = randomise(nn.Conv(17, 35, 3, padding=1), rng, "float32")
    with sanitised():
        got = js.Stream(module, 24, dtype=own)(pixels.astype(np.float32))
    want = F.conv2d(torch.tensor(pixels), *tensors(module).values(), padding=1)
    assert_close(got, want.detach().numpy(), TOLERANCE[own])


@settings(max_examples=40)
@given(cases(kernels=(1, 2, 3, 4)) | SMALL_POINTWISE, DENSE_CHANNELS | st.just((1, 401, 9)))
def test_dense_in_bfloat16_whose_factors_may_go_in_pairs(native, case, channels):
    with native.installed():
        found = test_convolution.both(case, channels, "bfloat16", integers_from(case))
    for got, want, name in found:
        assert_close(got, want, TOLERANCE["bfloat16"], name)


def test_the_rig_reports_a_stray_read(tmp_path):
    source = "void stray(Map x, T* out) { out[0] = x.data[x.size]; }"
    call = launch.Call(
        source, "stray", "float32", (View.of(jt.ones((1, 1, 2, 2))), launch.Written(jt.empty(1)))
    )
    rig = Cpu(tmp_path)
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        rig.execute(call)
    rig.close()


@pytest.mark.slow
def test_resizing_unpooling_and_attention(machine, rng):
    dtype, sanitised = machine
    wide = "float64" if dtype == "float64" else "float32"
    module, pixels = mixed.network(rng, wide), mixed.pixels(rng)
    with sanitised():
        got = in_jittor(js.Stream(module, (18, 24), dtype=dtype), module, pixels, wide)
    tolerance = HALF_NETWORK.get(dtype, max(TOLERANCE[dtype], JITTOR_CONSTANTS))
    assert_agree(got, in_pytorch(mixed.reference(), tensors(module), pixels), tolerance)
