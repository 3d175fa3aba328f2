"""Results repeat bit for bit at any thread count, and offsets hold past 2^31 elements."""

import ctypes
import ctypes.util

import jittor as jt
import numpy as np
import pytest
from jittor import nn

import jt_stream as js
from tests.compare import to_var
from tests.whole import randomise, results


@pytest.fixture
def set_threads():
    openmp = ctypes.CDLL(ctypes.util.find_library("gomp" if jt.flags.cc_type == "g++" else "omp"))
    before = openmp.omp_get_max_threads()
    yield openmp.omp_set_num_threads
    openmp.omp_set_num_threads(before)


@pytest.mark.parametrize("scale", [1, 1e-37], ids=["ordinary", "near subnormal"])
def test_any_thread_count_gives_the_same_bits(scale, set_threads, rng):
    module = nn.Sequential(
        nn.Conv(3, 70, 3, 2, 1, bias=False),
        nn.Conv(70, 70, 5, 1, 2, groups=70, bias=False),
        nn.Pool(3, 2, 1),
        nn.Conv(70, 100, 3, 2, 1),
    )
    js.accelerate(randomise(module, rng, "float32"))
    image = to_var(rng.normal(size=(2, 3, 190, 270)) * scale, "float32")
    runs = []
    for threads in (1, 2, 5, 2):
        set_threads(threads)
        runs.append([results(run, module, image) for run in (module, js.Stream(module, 128))])
    for other in runs[1:]:
        np.testing.assert_equal(other, runs[0])


def test_any_thread_count_gives_the_same_bits_on_small_maps(set_threads, rng):
    module = nn.Sequential(nn.Conv(17, 20, 3, 1, 1), nn.Conv(20, 35, 1), nn.Pool(2))
    js.accelerate(randomise(module, rng, "float32"))
    image, runs = to_var(rng.normal(size=(37, 17, 14, 13)), "float32"), []
    for threads in (1, 2, 5):
        set_threads(threads)
        runs.append(results(module, module, image))
    np.testing.assert_equal(runs[1:], runs[:-1])


@pytest.mark.parametrize("tile", [48, (68, 9), (23, 64)])
def test_a_flat_image_stays_flat_across_tiles_of_any_size(tile, rng):
    """Kernels are chosen per tile. If they rounded differently, ties for a maximum would break."""
    depthwise = nn.Conv(16, 16, (2, 5), groups=16)
    module = nn.Sequential(nn.Conv(3, 200, 1), nn.Conv(200, 16, 1), nn.Conv(16, 16, 3), depthwise)
    stream = js.Stream(randomise(module, rng, "float32"), tile)
    y = stream(np.full((4, 3, 70, 70), 0.7, np.float32)).numpy()
    np.testing.assert_array_equal(y, np.broadcast_to(y[:1, :, :1, :1], y.shape))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 3, 27_000, 27_000), (1, 1, 46_400, 46_400)])
def test_more_than_2_to_the_31_elements(shape):
    """About 13 GB. All is zero but the last corner, which lies past the 32-bit range."""
    channels = shape[1]
    assert np.prod(shape) > 2**31
    x = jt.empty(shape, "float16")
    x.data[...] = 0
    x.data[0, -1, -2:, -2:] = [[1, 2], [4, 3]]

    def assert_corner(var, corner):
        assert var.data[0, -1, -2:, -2:].tolist() == corner
        assert np.count_nonzero(var.data.view(np.uint16)) == np.count_nonzero(corner)

    class Seed(jt.Function):
        def execute(self, y):
            self.y = y
            return jt.zeros(1)

        def grad(self, _):
            return self.y

    weight = jt.ones((channels, 1, 2, 2))
    y = js.ops.depthwise_conv2d(x, weight, stride=2)
    assert_corner(y, [[0, 0], [0, 10]])
    dx, dw = jt.grad(Seed.apply(y), [x, weight], False)
    assert dw.numpy()[-1, 0].tolist() == [[10, 20], [40, 30]]
    assert_corner(dx, [[10, 10], [10, 10]])
    del y, dx
    jt.gc()

    assert_corner(js.ops.depthwise_conv2d(x, jt.full((channels, 1, 1, 1), 2)), [[2, 4], [8, 6]])
    assert js.ops.conv_weight_grad(x, x, 1).numpy()[-1, -1].item() == 30
    jt.gc()

    y, indices = js.ops.max_pool2d(x, 2, return_indices=True)
    assert indices.data[0, -1, -1, -1] == shape[2] * shape[3] - 2
    assert_corner(jt.grad(Seed.apply(y), x, False), [[0, 0], [4, 0]])
