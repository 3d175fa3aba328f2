"""The gradient by the image, and its pyramid of heat maps."""

from pathlib import Path

import numpy as np
import openslide
import pytest
import torch
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from jt_stream.analysis.heatmap import Explanation, ScratchImages
from jt_stream.images.readers.array import ArrayImage
from tests.compare import TOLERANCE, assert_close
from tests.pytorch import EPS, tensors
from tests.whole import Net, randomise


def test_any_channels_across_phases_into_a_memory_map(rng, tmp_path):
    def execute(self, x):
        return (self.norm(self.conv(x)) * x).mean([2, 3])

    module = randomise(Net(execute, conv=nn.Conv(5, 5, 3, padding=1), norm=nn.BatchNorm(5)), rng)
    pixels, p = rng.integers(0, 2**16, (1, 5, 23, 31), np.uint16), tensors(module)
    raw = torch.tensor(pixels.astype(float), requires_grad=True)
    x = (raw / 65535 - 0.5) / 0.25
    y = F.conv2d(x, p["conv.weight"], p["conv.bias"], padding=1)
    (F.batch_norm(y, None, None, p["norm.weight"], p["norm.bias"], True, eps=EPS) * x).mean(
        (2, 3)
    ).max().backward()
    np.save(tmp_path / "image.npy", pixels)
    out = np.lib.format.open_memmap(tmp_path / "s.npy", "w+", np.float64, pixels.shape)
    out[...] = 1
    stream = js.Stream(module, 8, mean=0.5, std=0.25)
    assert js.saliency(stream, js.open_image(tmp_path / "image.npy"), out=out) is out
    assert_close(np.load(tmp_path / "s.npy"), raw.grad.numpy(), TOLERANCE["float64"])
    assert_close(module.norm.running_mean, p["norm.running_mean"].numpy(), 0)
    assert not module.conv.weight.is_stop_grad()
    with pytest.raises(ValueError, match="of the image's shape"):
        js.saliency(stream, pixels, out=out[0])


def test_the_pyramid_opens_in_openslide_with_the_heat_in_its_place(tmp_path):
    image = ArrayImage(Path("a"), np.zeros((2, 700, 1100), np.uint8).view)
    files = ScratchImages(image, tmp_path)
    files.gradient[:, 1, 400:600, 800:1000] = -3
    explanation = Explanation("", image, files, np.zeros((1, 7, 11), np.float32), attends=True)
    with openslide.OpenSlide(explanation.write_tiffs(tmp_path / "x")[0]) as slide:
        assert slide.level_dimensions == ((1100, 700), (550, 350), (275, 175), (138, 88))
        for level in range(4):
            hot, cold = (
                slide.read_region(at, level, (1, 1)).getpixel((0, 0))
                for at in ((900, 500), (500, 500))
            )
            assert min(hot[:2]) > 240 and max(cold[:3]) < 15
