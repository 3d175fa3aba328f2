"""Convolutions through cuDNN, or on the host through the rig's imitation of it."""

import warnings
from unittest import mock

import jittor as jt
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jittor import models, nn

import jt_stream as js
from jt_stream.analysis import gpu_check as gpu_check
from jt_stream.cli.gpu import print_table
from jt_stream.kernels.convolution import cudnn, cudnn_trials
from jt_stream.kernels.cuda import libraries as calls_of_cudnn
from jt_stream.kernels.cuda.common import COMMON
from jt_stream.ops.pooling import shared_max
from jt_stream.stream.counters import counting
from tests.compare import HALF_NETWORK, TOLERANCE, assert_close, integers_from, to_var
from tests.cuda.test_kernels import assert_exact
from tests.ops import test_convolution, test_volumes
from tests.rig.programs import CudaOnGpu
from tests.shapes import SAME, Case, cases
from tests.whole import Net, assert_same, numpy_layers, randomise, results

NONE = ((0, 0), (0, 0))


@pytest.fixture
def with_libraries(rig, on_cuda):
    if isinstance(rig, CudaOnGpu):
        pytest.skip("the launcher links no library")
    with mock.patch.object(cudnn_trials, "is_loaded", lambda: True), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Our kernels are used instead")
        yield on_cuda


CHANNELS = st.sampled_from([(1, 3, 8), (1, 17, 5), (1, 8, 33), (2, 4, 8), (4, 2, 6)])


@settings(max_examples=40)
@given(cases(kernels=(1, 1, 2, 3, 4), widths=[1, 2, 5, 16, 33]), CHANNELS)
@example(Case(1, (17, 20), (5, 2), (3, 2), SAME, (2, 1), 0), (1, 9, 10))
def test_integers_match_exactly(with_libraries, case, channels):
    with with_libraries():
        assert_exact(test_convolution.both(case, channels, "float32", integers_from(case)))


@settings(max_examples=10)
@given(test_volumes.cases(even=True), CHANNELS)
def test_volumes_match_exactly(with_libraries, case, channels):
    with with_libraries():
        assert_exact(test_volumes.dense(case, *channels))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("case", "channels"),
    [
        (Case(2, (43, 50), (3, 3), (2, 1), SAME, (1, 1), 0), (1, 3, 20)),
        (Case(1, (9, 11), (3, 3), (1, 1), SAME, (1, 1), 0), (4, 4, 6)),
        (Case(2, (31, 40), (1, 1), (1, 2), NONE, (1, 1), 0), (1, 27, 17)),
    ],
    ids=["dense", "grouped", "1 x 1"],
)
def test_half_types(with_libraries, dtype, case, channels, rng):
    """A result is rounded before its bias is added, and again after."""
    with with_libraries():
        found = test_convolution.both(case, channels, dtype, lambda *s: rng.normal(size=s))
    for got, want, name in found:
        assert_close(got, want, 2 * TOLERANCE[dtype], name)


def network(rng):
    down = nn.Sequential(nn.Conv(6, 8, 1, 2, bias=False), nn.BatchNorm(8))
    layers = nn.Conv(3, 6, 5, 2, 2), nn.ReLU(), models.resnet.BasicBlock(6, 8, 2, down)
    module = nn.Sequential(*layers, nn.ConvTranspose(8, 3, 3, 2))
    return randomise(js.freeze_norm_stats(module), rng, "float32")


def errors(on_cuda, module, rng, **settings):
    image = to_var(rng.normal(size=(2, 3, 37, 50)), "float32")
    with numpy_layers():
        want = results(module, module, image)
    with on_cuda(), counting() as done:
        got = results(js.Stream(module, (16, 32), **settings), module, image)
    norm = np.linalg.norm
    return [norm(got[name] - want[name]) / norm(want[name]) for name in want], done


def test_a_stream_in_true_float32(with_libraries, rng):
    found, done = errors(with_libraries, network(rng), rng, tf32=False)
    assert np.max(found) < 1e-5
    assert done["calls of library_convolve"] and not done["calls of convolve"]


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [({}, 0, HALF_NETWORK["float16"]), ({"dtype": "bfloat16"}, 1e-4, 2**-4)],
    ids=["tf32 by default", "bfloat16"],
)
def test_a_stream_on_tensor_cores(with_libraries, rig, settings, least, most, rng):
    module = nn.Sequential(nn.Conv(3, 9, 3, 2), nn.Conv(9, 5, 1), nn.Conv(5, 4, 3))
    found, done = errors(with_libraries, randomise(module, rng, "float32"), rng, **settings)
    assert done["calls of library_filter_grad"] and not done["calls of filter_grad"]
    assert (1e-5 if rig else least) < np.max(found) < most  # a GPU may pass TF32 over


def test_per_sample_gradients_and_accelerate_without_tf32_are_in_true_float32(with_libraries, rng):
    module = randomise(nn.Sequential(nn.Conv(3, 8, 3), nn.Conv(8, 4, 1)), rng, "float32")
    image = to_var(rng.normal(size=(1, 3, 20, 31)), "float32")
    with numpy_layers():
        want = results(module, module, image)
        summed = jt.grad(module(image).sum(), module[0].weight).numpy()
    spy = mock.patch.object(cudnn, "convolve", wraps=cudnn.convolve)
    with with_libraries(), spy as calls:
        grads = js.per_sample_grads(module, lambda y, _: y.sum(), image, jt.zeros(1))
        assert_close(grads["0.weight"][0], summed, 1e-5)
        assert calls.call_count
        calls.reset_mock()
        assert_same(results(js.accelerate(module, tf32=False), module, image), want, 1e-5)
        assert calls.call_count


@pytest.mark.parametrize(
    ("head", "by_library"), [(lambda y: y.max([2, 3]), False), (shared_max, True)]
)
def test_ties_that_each_take_the_whole_gradient_stay_on_our_kernels(
    with_libraries, head, by_library
):
    module = Net(lambda self, x: head(self.conv(x)), conv=nn.Conv(3, 4, 3))
    with with_libraries():
        assert ("tf32" in str(js.Stream(module).plan((3, 40, 40)).graph)) == by_library


@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        ("if (!graph.is_accepted()) return;", "return;", r"failed \(it has no plan"),
        ("ALPHA), CUDNN_TYPE_FLOAT, 1.f)", "ALPHA), CUDNN_TYPE_FLOAT, 1.001f)", "differs"),
        (
            "#include <mma.h>",
            "#include <mma.h>\n#define CUDNN_MAJOR 8",
            r"failed \(cuDNN 8.1 lacks",
        ),
    ],
    ids=["no plan", "a wrong number", "too old"],
)
def test_a_faulty_library_is_passed_over_with_a_warning(with_libraries, rig, old, new, report, rng):
    if not rig:
        pytest.skip("faults are planted in the rig")
    assert (calls_of_cudnn.CONVOLVE + COMMON).count(old) == 1
    call = rig._call

    def as_jittor_would(*arguments):
        try:
            call(*arguments)
        except AssertionError as error:
            raise RuntimeError(error) from None

    def planted(text):
        return text.replace(old, new) if "cudnn.h" in text else text

    cudnn_trials.is_sound.cache_clear()
    with (
        mock.patch.multiple(rig, edit=planted, _call=as_jittor_would),
        pytest.warns(UserWarning, match=f"dense convolution in float32 through cuDNN {report}"),
    ):
        module = randomise(nn.Sequential(nn.Conv(3, 4, 3)), rng, "float32")
        found, done = errors(with_libraries, module, rng, tf32=False)
    cudnn_trials.is_sound.cache_clear()
    assert np.max(found) < 1e-5 and not done["calls of library_convolve"]


def test_nan_in_an_image_passes_a_relu(with_libraries, rng):
    module = randomise(nn.Sequential(nn.Conv(3, 8, 3), nn.ReLU()), rng, "float32")
    pixels, want = (
        rng.normal(size=(1, 3, 20, 30)).astype(np.float32),
        np.zeros((1, 8, 18, 28), bool),
    )
    pixels[0, 1, 9, 17], want[..., 7:10, 15:18] = np.nan, True
    with with_libraries(), jt.no_grad():
        np.testing.assert_array_equal(np.isnan(js.Stream(module, 16)(pixels).numpy()), want)


def test_the_switch_chooses_our_kernels(with_libraries, monkeypatch, rng):
    monkeypatch.setenv("JT_STREAM_CUDNN", "0")
    with with_libraries():
        assert "library" not in str(js.Stream(network(rng), tf32=False).plan((3, 40, 40)).graph)


def test_the_doctors_table(with_libraries, capsys):
    status = print_table(gpu_check.check_gpu(with_libraries, (9, 4)))
    table = capsys.readouterr().out
    assert status == 0, table
    assert table.count("| ok") == sum(len(dtypes) for _, dtypes, _ in gpu_check.JOBS.values())
    assert all(word in table for word in ("cuDNN  ", "ours", "Stream"))


def test_the_doctor_tells_of_wrong_numbers_and_of_failures(capsys):
    def faulty(dtype, _):
        if dtype == "float16":
            raise RuntimeError("no such kernel")
        return lambda: [jt.array([1.0 if dtype == "float64" else 1.01])], "ours"

    with mock.patch.object(gpu_check, "JOBS", {"a": (faulty, ("float32", "float16"), True)}):
        assert print_table(gpu_check.check_gpu(jt.enable_grad)) == 1
    table = capsys.readouterr().out
    assert "1.0e-02" in table and "DIFFERS" in table and "a in float16: no such kernel" in table
