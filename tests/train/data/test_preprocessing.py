"""How a run opens masks, and slides from other scanners."""

from pathlib import Path

import numpy as np
import pytest
import tifffile

from jt_stream.images.array import ArrayImage
from jt_stream.train.data.labels import lone_slide
from jt_stream.train.data.preprocessing import Intake
from jt_stream.train.data.survey import Masking, open_mask

INSIDE = np.arange(24).reshape(4, 6) % 5 == 0
SLIDE = ArrayImage(Path("a"), np.broadcast_to(np.uint8(0), (3, 128, 192)).view)


@pytest.mark.parametrize(
    ("pixels", "message"), [(INSIDE.T, "not in proportion"), (INSIDE & False, "zero everywhere")]
)
def test_bad_masks(pixels, message, tmp_path):
    tifffile.imwrite(tmp_path / "mask", pixels)
    with pytest.raises(ValueError, match=message):
        open_mask(tmp_path / "mask", SLIDE, Masking())


def test_a_run_at_a_level_resamples_a_slide_that_has_no_such_level(tmp_path):
    density = {"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((400, 600), np.uint8), **density)
    intake = Intake(1, "uint8", [0], [1], mpp=None, level=2, seen_mpp=2.0)
    assert intake.open(lone_slide(tmp_path / "a.tif")).shape == (1, 100, 150)
