"""Rotation, scaling, gamma and noise as views, which no pass may see otherwise than another."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jt_stream as js
from jt_stream.images import augment
from jt_stream.images.files.paged import as_opened
from jt_stream.images.opened import derived_labels, slices_of, windows
from jt_stream.images.transforms import rotation
from jt_stream.study.data.labels import unlisted_item
from jt_stream.study.data.samples import Augmentation, Sample

KINDS = "flips", "colour", "rotation", "scaling", "gamma", "noise"


@pytest.fixture(autouse=True)
def _always(monkeypatch):
    monkeypatch.setattr(augment, "CHANCES", dict.fromkeys(augment.CHANCES, 1))


def opened(values):
    return as_opened(Path("a"), values)


def whole(own):
    return own.read(*[0] * (len(own.shape) - 1), *own.shape[1:])


@settings(max_examples=20)
@given(st.integers(0, 999), st.sampled_from([(2, 23, 31), (2, 9, 12, 10)]), st.integers(4, 9))
def test_no_pixel_depends_on_the_part_that_is_read(seed, shape, side):
    values = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    values[:, 4, 5] = np.nan
    view = js.train.augment(opened(values), seed, KINDS)
    want = whole(view)
    for corner, size in windows(shape[1:], side):
        np.testing.assert_array_equal(
            view.read(*corner, *size), want[:, *slices_of((corner, size))]
        )
    assert 0 < np.isnan(want).mean() < 0.1


@pytest.mark.parametrize("spacing", [(1, 1), (2, 1, 1), (5, 1, 1)])
def test_pixels_move_rigidly_in_space_and_labels_follow(spacing, rng, monkeypatch):
    """An image of coordinates shows where each pixel came from."""
    monkeypatch.setattr(rotation, "PIECE", 300)
    size, ndim = (30, 34, 38)[-len(spacing) :], len(spacing)
    window, values = ((9,) * ndim, (12, 10, 14)[-ndim:]), rng.random((1, *size), np.float32)

    def moved(own):
        return whole(js.train.augment(own, 1, ["rotation"], spacing=spacing, window=window))

    places = moved(opened(np.indices(size, np.float32)))
    steps = np.array([np.diff(places, axis=1 + a).reshape(ndim, -1)[:, 0] for a in range(ndim)])
    matrix = steps * spacing / np.array(spacing)[:, None]
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(ndim), atol=1e-4)
    assert abs(matrix[-1, -2]) > 0.01 and (matrix[0, 0] == 1) == (spacing[0] == 5)
    grid = torch.tensor(np.moveaxis(places, 0, -1) / np.subtract(size, 1) * 2 - 1).flip(-1)[None]
    labels = derived_labels([opened(values)], np.asarray)
    for own, mode in ((opened(values), "bilinear"), (labels, "nearest")):
        source = torch.tensor(values[None]).double()
        want = torch.nn.functional.grid_sample(source, grid, mode, align_corners=True)
        np.testing.assert_allclose(moved(own), want[0], atol=1e-5)


def test_gamma_keeps_order_and_moments_and_noise_is_slight(rng):
    image = opened(values := rng.normal(-300, 200, (1, 20, 30, 40)).astype(np.float32))
    bent, noisy = (whole(js.train.augment(image, 3, [kind])) for kind in ("gamma", "noise"))
    assert (np.diff(bent.ravel()[values.ravel().argsort()]) > -1e-3).all()
    assert [bent.mean(), bent.std()] == pytest.approx([values.mean(), values.std()], 1e-4)
    assert np.abs(bent - values).max() > 1 and 0 < (noisy - values).std() < 20


def test_only_the_given_axes_are_flipped():
    def corners(shape, axes):
        image = opened(np.arange(np.prod(shape), dtype=np.float32).reshape(shape))
        views = (js.train.augment(image, s, ["flips", "turns"], flip_axes=axes) for s in range(30))
        return {whole(view).flat[0] for view in views}

    assert corners((1, 2, 2, 2), ["slices", "columns"]) == {0, 1, 4, 5}
    assert corners((1, 2, 2), ["rows"]) == {0, 2}


def test_a_rotated_crop_never_sees_the_strip_that_is_held_out():
    values = np.zeros((1, 60, 100), np.float32)
    values[..., :40] = 1
    item = unlisted_item(Path("a"))._replace(window=((0, 40), (60, 60)))
    for seed in range(10):
        sample = Sample(item, None, None, ((10, 40), (32, 32)), Augmentation((seed,), KINDS[2:4]))
        assert not whole(sample.transformed(opened(values))).any()
