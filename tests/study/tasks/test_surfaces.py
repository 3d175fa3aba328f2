"""Hausdorff distances and surface Dice, against MONAI's."""

import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

from jt_stream.images import opened
from jt_stream.images.files.paged import as_opened
from jt_stream.study.tasks.surfaces import surface_measures
from tests.pytorch import import_timm

REGIONS = [[1], [2], [1, 2], [3], [4], [5]]


def measured(truth, found, regions, spacing, tolerance):
    maps = (as_opened(Path("a"), own[None].astype(np.uint8)) for own in (truth, found))
    return surface_measures(*maps, regions, spacing, tolerance)


@pytest.mark.parametrize(
    ("size", "spacing"), [((61, 75), (0.5, 1.25)), ((13, 30, 25), (3.0, 0.7, 1.0))]
)
def test_they_are_monais(size, spacing, rng, monkeypatch):
    """Class 3 is only in the labels, 4 only in the prediction, and 5 in neither."""
    import_timm()  # which MONAI's import needs to have come first
    from monai.metrics import compute_hausdorff_distance, compute_surface_dice

    monkeypatch.setattr(opened, "PIECE_SIDES", {2: 16, 3: 8})
    fields = ndimage.gaussian_filter(rng.normal(size=(2, *size)), (0, *[2.5] * len(size)))
    truth, found = (np.digitize(own / own.std(), (0.3, 1.2)) for own in fields.cumsum(0))
    truth[:2, :3], found[-2:, -3:] = 3, 4
    ours = measured(truth, found, REGIONS, spacing, 1.3)
    pair = [torch.tensor(np.array([[np.isin(own, r) for r in REGIONS]])) for own in (found, truth)]
    with warnings.catch_warnings(action="ignore"):
        distances = compute_hausdorff_distance(*pair, True, percentile=95, spacing=spacing)
        shares = compute_surface_dice(*pair, [1.3] * len(REGIONS), True, spacing=spacing)
    np.testing.assert_allclose(ours.T, torch.cat([distances, shares]), rtol=1e-5)
    assert (ours[:3] > 0).all() and np.isinf(ours[3:5, 0]).all()


def test_pixels_that_are_left_out_make_no_surface():
    truth, found = np.zeros((2, 20, 40))
    truth[:, 10:], found[:, 13:] = 1, 1
    truth[:3] = truth[-3:] = truth[:, 30:] = 255
    np.testing.assert_array_equal(measured(truth, found, [[1]], (1, 2), 1), [[6, 0]])


def test_memory_does_not_grow_with_the_map(monkeypatch):
    def peak(side):
        def stripes(shift):
            def read(spans):
                return np.broadcast_to((np.array(spans[1]) + shift) // 8 % 2, (1, *map(len, spans)))

            return opened.computed(Path("a"), (1, side, side), "u1", read)

        tracemalloc.start()
        found = surface_measures(stripes(0), stripes(1), [[1]], (1, 1), 1)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert found.tolist() == [[1, 1]]
        return most

    monkeypatch.setattr(opened, "PIECE_SIDES", {2: 128})
    monkeypatch.setattr("jt_stream.study.tasks.surfaces.TREES", 4)
    assert peak(896) < 1.5 * peak(384)
