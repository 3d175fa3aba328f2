"""The rules that derive defaults from a dataset, on datasets of many kinds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jt_stream.study.tasks import configuration as rules

CUBE, FLAT = [2, 2, 2], [1, 2, 2]


@pytest.mark.parametrize(
    ("size", "spacing", "crop", "strides", "flat_levels"),
    [
        ((35, 50, 35), (1, 1, 1), None, [CUBE] * 3, 0),
        ((300, 512, 512), (1, 0.7, 0.7), (96, 144, 144), [*[CUBE] * 4, FLAT], 0),
        ((20, 320, 320), (3.6, 0.625, 0.625), None, [FLAT, FLAT, CUBE, CUBE, FLAT], 2),
        ((90, 512, 512), (5, 0.8, 0.8), (32, 256, 256), [FLAT, FLAT, CUBE, CUBE, CUBE], 2),
    ],
    ids=["hippocampus", "thin CT", "prostate", "thick CT"],
)
def test_scans_of_well_known_kinds(size, spacing, crop, strides, flat_levels):
    assert rules.crop_for(np.array([size]), spacing) == crop
    levels = rules.levels_for(crop or size, spacing)
    assert levels["strides"] == strides
    assert levels["filters"] == [[1, 3, 3]] * flat_levels + [[3] * 3] * (
        len(strides) + 1 - flat_levels
    )


def test_a_scene_is_cropped_and_a_chip_is_not():
    assert rules.crop_for(np.array([[10980, 10980]]), (1, 1)) == (256, 256)
    assert rules.crop_for(np.array([[256, 256], [300, 400]]), (1, 1)) is None


@given(
    st.lists(st.tuples(*[st.integers(8, 3000)] * 3), min_size=1, max_size=4),
    st.tuples(*[st.floats(0.01, 10)] * 3),
)
def test_any_dataset_gets_a_crop_that_fits_and_a_network(sizes, spacing):
    crop = rules.crop_for(np.array(sizes), spacing)
    assert min(crop or [8]) >= 8 and np.prod(crop or sizes[0]) <= 2 * 128**3
    levels = rules.levels_for(size := crop or sizes[0], spacing)
    assert 1 <= len(levels["strides"]) == len(levels["filters"]) - 1 <= 5
    assert (np.ceil(size / np.prod(levels["strides"], 0)) >= 4).all()


def test_few_small_cases_get_many_steps_and_a_whole_slide_does_not():
    cases = (6, (35, 50, 35)), (3700, (96, 144, 144)), (10**6, (256, 256)), (5, (50_000, 50_000))
    assert [rules.epoch_steps_for(n, 1, size) for n, size in cases] == [100, 3700, 12_500, 5]


def test_an_image_with_a_rare_class_is_drawn_more_often():
    has_class = np.ones((50, 2), bool)
    has_class[1:, 1] = False
    assert rules.repeats_for(has_class, np.ones(50)).tolist() == [5] + [1] * 49


def test_only_an_axis_that_tells_classes_apart_is_kept(rng):
    def body(kidneys, lesion):
        image = np.zeros((3, 12, 12, 12))
        for number, column in kidneys.items():
            image[number, 4:8, 4:8, column : column + 3] = 1
        image[2, *rng.integers(12, size=3)] = lesion
        return image

    assert rules.sided_axes([body({0: 1, 1: 8}, 1) for _ in range(20)]) == [2]
    assert rules.sided_axes([body({0: 1}, 0)]) == [2]  # only the left one is labelled
    assert rules.sided_axes([body({0: 1}, 0) + body({0: 8}, 1) for _ in range(20)]) == []
