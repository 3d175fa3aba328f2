"""Resampling and augmentation: right, and the same in whatever rectangle a pixel is read."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import jt_stream as js
from jt_stream.images.augment import KINDS
from jt_stream.images.augment_values import STAINS
from jt_stream.images.readers.array import ArrayImage
from jt_stream.images.transforms import resample
from tests.image_files import whole

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 37, 50), np.uint8)


def opened(pixels=PIXELS):
    return ArrayImage(Path("a"), pixels.view)


@pytest.mark.parametrize("size", [(18, 25), (5, 31), (74, 120), (1, 1)])
def test_resampling_is_pillows(size, monkeypatch):
    monkeypatch.setattr(resample, "SOURCE_VALUES", 300)
    pixels = PIXELS[:1].astype(np.float32)
    want = PIL.Image.fromarray(pixels[0]).resize(size[::-1], PIL.Image.Resampling.BILINEAR)
    np.testing.assert_allclose(whole(resample.Resampled(opened(pixels), size))[0], want, atol=1e-3)


def test_another_scanner_comes_to_the_same_size(tmp_path):
    for name, density in (("a", (40_000, 40_000)), ("b", (20_000, 30_000))):
        pixels = np.full((density[1] // 100, density[0] // 200), 77, np.uint8)
        tifffile.imwrite(tmp_path / name, pixels, resolution=density, resolutionunit="centimeter")
        image = js.open_image(tmp_path / name, mpp=1)
        assert image.mpp == pytest.approx(1)
        np.testing.assert_array_equal(whole(image), np.full((1, 100, 50), 77))


@given(st.data(), st.integers(0, 99), st.tuples(st.integers(1, 80), st.integers(1, 80)))
def test_any_rectangle_is_part_of_the_whole(data, seed, size):
    image = js.train.augment(resample.Resampled(opened(), size), seed, KINDS)
    (top, bottom), (left, right) = (
        sorted(data.draw(st.tuples(st.integers(0, n), st.integers(0, n)))) for n in image.shape[1:]
    )
    part = image.read(top, left, bottom - top, right - left)
    np.testing.assert_array_equal(part, whole(image)[:, top:bottom, left:right])


def test_flips_and_turns_reach_just_their_symmetries():
    def seen(*kinds):
        return {whole(js.train.augment(opened(), seed, kinds)).tobytes() for seed in range(60)}

    turned = {np.rot90(PIXELS, k, (1, 2)).tobytes() for k in range(4)}
    flipped = {np.flip(PIXELS, axes).tobytes() for axes in ((), 1, 2, (1, 2))}
    assert (seen("turns"), seen("flips"), seen()) == (turned, flipped, {PIXELS.tobytes()})
    assert len(seen("flips", "turns")) == 8


def test_a_mask_follows_its_image():
    spot = np.zeros((3, 6, 9), np.uint8)
    spot[:, 1, 2] = 200
    for seed in range(12):
        image, mask = (js.train.augment(opened(spot), seed, kinds) for kinds in (KINDS, KINDS[:2]))
        assert whole(image)[0].argmax() == whole(mask)[0].argmax()


def test_stain_changes_the_amount_of_a_stain_and_leaves_glass():
    pixels = (
        np.stack([256 * np.exp(-STAINS[0]) - 1, [255] * 3], 1)[:, None].round().astype(np.uint8)
    )
    amounts = []
    for seed in range(9):
        tissue, glass = whole(js.train.augment(opened(pixels), seed, ["stain"]))[:, 0].T
        shares = -np.log((tissue + 1) / 256) / STAINS[0]
        assert np.ptp(shares) < 0.03 and (glass == 255).all()
        amounts.append(shares[0])
    assert 0.79 < min(amounts) < 0.95 and 1.05 < max(amounts) < 1.21


def test_colour_on_any_channels_and_stain_on_rgb_alone():
    bands = opened(np.full((5, 4, 4), 1000, np.uint16))
    changed = whole(js.train.augment(bands, 0, ["colour"]))
    assert changed.dtype == np.uint16 and 0 < np.abs(changed - 1000.0).max() <= 130
    with pytest.raises(ValueError, match="needs 8-bit RGB"):
        js.train.augment(bands, 0, ["stain"])
