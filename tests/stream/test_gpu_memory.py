"""What stays on a GPU and what is transferred, with real numbers, on the rig's imitation."""

import contextlib
from unittest import mock

import jittor as jt
import numpy as np
import pytest
import tifffile
from jittor import models, nn

import jt_stream as js
from jt_stream.kernels.calls.operands import Buffer
from jt_stream.kernels.device import cuda_runtime, memory
from jt_stream.stream.counters import counting
from jt_stream.stream.exec import pixels as reading
from jt_stream.stream.module import engine_of
from jt_stream.stream.plan.memory import gpu as policy
from jt_stream.stream.storage import source
from tests import masked, small_unet
from tests.compare import JITTOR_CONSTANTS, TOLERANCE
from tests.pytorch import in_pytorch, tensors
from tests.rig.gpu import LateGpu, late_gpu
from tests.whole import assert_agree, assert_same, in_jittor, numpy_layers, randomise, results

#: The bytes that may wait on the GPU, and on the host.
PLACES = {
    "gpu": (10**9, 10**9),
    "gpu and host": (260_000, 10**9),
    "host": (0, 10**9),
    "disk": (0, 0),
}


@contextlib.contextmanager
def waiting_on(place):
    room, host = PLACES[place]
    with (
        late_gpu() as runtime,
        mock.patch.object(policy.GpuBudget, "spend", lambda _, own, *__: own.keeping_on_gpu(room)),
        mock.patch("jt_stream.stream.compiler.free_bytes", return_value=host),
    ):
        yield runtime


def compare(rng, mask=None):
    module, pixels = masked.network(rng), rng.normal(size=masked.SHAPE)
    got = in_jittor(js.Stream(module, (20, 28), mask=mask), module, pixels)
    reference = masked.reference(np.ones((16, 21), bool) if mask is None else mask)
    assert_agree(got, in_pytorch(reference, tensors(module), pixels), JITTOR_CONSTANTS)


@pytest.mark.parametrize("mask", [None, masked.blobs()], ids=["whole", "masked"])
@pytest.mark.parametrize("place", PLACES)
def test_every_reducer_wherever_seams_and_maps_wait(place, mask, rng):
    with waiting_on(place), counting() as done:
        compare(rng, mask)
    assert bool(done["bytes on disk"]) == (place == "disk")


def round_trips(rng):
    """Arrays from a few bytes to several rings go up, and come down again in their order."""
    sent = [rng.integers(0, 255, int(2 ** rng.uniform(0, 16)), np.uint8) for _ in range(60)]
    arena, received = memory.GpuArena(2**16), []
    for number, values in enumerate(sent):
        buffer = Buffer(None, 0, values.shape, "uint8")
        if number % 2:  # a pinned array takes another way up
            values, given = memory.to_upload(values.shape, "uint8"), values
            values[:] = given
        memory.Spot(arena, buffer).fill(values)
        arena.read(buffer, received.append)
    arena.finish()
    np.testing.assert_equal(received, sent)


def test_transfers_arrive_whole_and_in_order(rng):
    with late_gpu():
        round_trips(rng)


@pytest.mark.parametrize(
    ("call", "dropped"),
    [("wait", lambda _: True), ("hold", lambda stream: stream == 0), ("hold", bool)],
    ids=["the host's", "the kernels'", "a download's"],
)
def test_a_dropped_wait_is_caught(call, dropped, rng):
    kept = getattr(LateGpu, call)

    def faulty(self, first, *rest):
        if not dropped(first):
            kept(self, first, *rest)

    caught = pytest.raises(AssertionError, match="not equal")
    with late_gpu(), mock.patch.object(LateGpu, call, faulty), caught:
        round_trips(rng)


def test_a_call_works_after_one_that_was_interrupted(rng):
    count, read = iter(range(99)), source.Source._read

    def interrupted(*arguments):
        if next(count) == 7:
            raise KeyboardInterrupt
        return read(*arguments)

    with waiting_on("disk"):
        with (
            mock.patch.object(source.Source, "_read", interrupted),
            pytest.raises(KeyboardInterrupt),
        ):
            compare(rng)
        compare(rng)


def small_network(rng):
    layers = nn.Conv(3, 4, 3, 2, 1), nn.Conv(4, 4, 5, 1, 2)
    return randomise(nn.Sequential(*layers), rng, "float32")


def test_calls_that_await_their_backward_pass_share_the_room(rng):
    module = small_network(rng)
    module.append(lambda x: x.mean([2, 3]))
    pixels = rng.integers(0, 256, (1, 3, 400, 600), np.uint8)
    with late_gpu():
        engine = engine_of(js.Stream(module, 64))
        budget = engine.compiler.step_bytes(
            engine.schedule(pixels.shape).keeping_on_gpu(0).retaining(0)
        )
        seams = js.Stream(module, 64).plan(pixels.shape).seam_bytes
    with late_gpu() as runtime:
        stream, downloads, outputs = js.Stream(module, 64, memory=budget + 6.5 * seams), [], []
        for _ in range(4):
            outputs.append(stream(pixels))
            downloads.append(runtime.moved.pop(cuda_runtime.DOWN, 0))
        grads = [jt.grad(y.sum(), module[0].weight).numpy() for y in outputs]
        del outputs
        runtime.moved.clear()
        stream(pixels)
        assert downloads[0] == downloads[1] == runtime.moved[cuda_runtime.DOWN] == 0
        assert downloads[3] >= seams
    np.testing.assert_array_equal(grads[0], grads[3])


def test_the_tile_follows_from_the_free_memory():
    module, found = js.freeze_norm_stats(models.Resnet50()), {}
    for free in (2, 8, 80):
        with late_gpu(free=free * 10**9):
            found[free] = plan = js.Stream(module, dtype="bfloat16").plan((3, 8192, 8192))
            assert plan.peak_bytes < free * 10**9
            assert ("retained maps" in str(plan)) >= (free == 80)
    assert found[2].tile < found[8].tile < found[80].tile == (4096, 4096)
    with late_gpu(free=80 * 10**9):
        limited = js.Stream(module, dtype="bfloat16", memory="8GB").plan((3, 8192, 8192))
        assert limited.peak_bytes < 8e9 and "kept on the GPU" in str(limited)
        with pytest.raises(MemoryError, match=r"least that would do is \d+MB of the GPU"):
            js.Stream(module, memory="300MB").plan((3, 8192, 8192))
    with late_gpu(free=10**9), pytest.raises(MemoryError, match=r"free memory has 1\.0 GB"):
        js.Stream(module, 8192)(np.broadcast_to(np.uint8(0), (1, 3, 8192, 8192)))


def test_threads_read_and_augment_a_file_as_one_does(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "PART_SIDE", 16)
    monkeypatch.setattr(reading, "reading_threads", lambda: 5)
    pixels = rng.integers(0, 256, (150, 170, 3), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(32, 32), compression="zlib")
    image, module = js.train.augment(js.open_image(tmp_path / "a.tif"), 3), small_network(rng)
    with numpy_layers():
        whole = jt.array(image.read(0, 0, *image.shape[1:])[None] / np.float32(255)).stop_grad()
        want = results(module, module, whole)
    assert_same(results(js.Stream(module, 90), module, image), want, TOLERANCE["float32"])


@pytest.mark.parametrize("place", PLACES)
def test_a_volumes_skips_stay_on_the_gpu_while_there_is_room(rng, place):
    module, voxels = small_unet.network(rng), rng.normal(size=small_unet.SHAPE)
    with waiting_on(place) as runtime:
        got = in_jittor(js.Stream(module, small_unet.TILE), module, voxels)
    assert bool(runtime.moved[cuda_runtime.DOWN]) == (place != "gpu")
    assert_agree(got, in_pytorch(small_unet.reference, tensors(module), voxels))
