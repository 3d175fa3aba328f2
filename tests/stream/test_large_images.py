"""Tiles with no gradient are skipped, and seams neither stay in memory nor outgrow the disk."""

import struct
import tracemalloc
from unittest import mock

import jittor as jt
import numpy as np
import pytest
import tifffile
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from jt_stream.ops import pooling
from jt_stream.stream.counters import counting
from jt_stream.stream.plan.memory import policy
from tests import masked
from tests.compare import to_var
from tests.pytorch import in_pytorch, tensors
from tests.whole import Net, assert_agree, in_jittor, randomise


@pytest.mark.parametrize(
    ("inside", "outside", "reference"),
    [
        (lambda y: y.max([2, 3]), lambda y: y, lambda y: y.amax((2, 3))),
        (lambda y: pooling.shared_max(y), lambda y: y, lambda y: y.amax((2, 3))),
        (lambda y: y, lambda y: y[:, :, 47:50, 15:17], lambda y: y[:, :, 47:50, 15:17]),
    ],
    ids=["max", "shared max", "a slice of the output"],
)
def test_tiles_with_no_gradient_are_skipped(inside, outside, reference, rng):
    layers = {"a": nn.Conv(2, 3, 5), "b": nn.Conv(3, 3, 5)}
    module = randomise(Net(lambda self, x: inside(nn.relu(self.b(self.a(x)))), **layers), rng)
    module.b.bias.assign(to_var(np.array([0, 0, -99.0]), "float64"))  # ties everywhere, all shut
    pixels = rng.normal(size=(1, 2, 160, 160))

    def whole(p, x):
        x = F.conv2d(F.conv2d(x, p["a.weight"], p["a.bias"]), p["b.weight"], p["b.bias"])
        return reference(x.relu())

    with counting() as done:
        got = in_jittor(lambda x: outside(js.Stream(module, 16)(x)), module, pixels)
    assert_agree(got, in_pytorch(whole, tensors(module), pixels))
    assert 1 <= done["backward tiles"] <= 8  # of 100


@pytest.mark.parametrize("mask", [None, masked.blobs()], ids=["whole", "masked"])
def test_blocks_give_the_same_bits_on_a_disk_too_small_for_all_seams(mask, rng, monkeypatch):
    module, pixels = masked.network(rng), rng.normal(size=masked.SHAPE)
    stream = js.Stream(module, 4, mask=mask)
    with counting() as once:
        want = in_jittor(stream, module, pixels)
    monkeypatch.setattr(policy, "KEPT_IN_MEMORY", 0)
    needed = stream.plan(pixels.shape).scratch_bytes
    fitted = policy.fitted
    monkeypatch.setattr(policy, "fitted", lambda *given: fitted(*given[:4], share=1))
    monkeypatch.setattr("shutil.disk_usage", lambda _: mock.Mock(free=needed - 1))
    with counting() as done:
        np.testing.assert_equal(in_jittor(stream, module, pixels), want)
    assert done["forward tiles"] > 1.5 * once["forward tiles"]


def test_no_row_of_seams_stays_in_memory(monkeypatch):
    monkeypatch.setattr(policy, "KEPT_IN_MEMORY", 0)
    layers = nn.Conv(1, 64, 1), nn.Conv(64, 1, (33, 1)), nn.AdaptiveAvgPool2d(1)
    stream, peaks = js.Stream(nn.Sequential(*layers), 64), []
    for width in (256, 256, 4096):
        image = np.zeros((1, 1, 128, width), np.uint8)
        tracemalloc.start()
        jt.sync(jt.grad(stream(image).sum(), stream.parameters(), False))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < stream.plan(image.shape).seam_bytes / 20


def test_a_header_that_claims_too_much(tmp_path):
    tifffile.imwrite(path := tmp_path / "huge.tif", np.zeros((64, 64), np.uint8), tile=(16, 16))
    with tifffile.TiffFile(path) as file:
        places = [file.pages[0].tags[name].valueoffset for name in ("ImageWidth", "ImageLength")]
    content = bytearray(path.read_bytes())
    for place in places:
        struct.pack_into("<I", content, place, 2**21)
    path.write_bytes(content)
    with pytest.raises(ValueError, match="1,099,511,627,776 in all"):
        js.open_image(path)
