"""How a run opens masks, and slides from other scanners."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile

from jt_stream.images.array import ArrayImage
from jt_stream.train.data.preprocessing import Intake, open_mask

INSIDE = np.arange(24).reshape(4, 6) % 5 == 0
SLIDE = ArrayImage(Path("a"), np.broadcast_to(np.uint8(0), (3, 128, 192)).view)


def with_palette(path):
    picture = PIL.Image.fromarray(INSIDE.astype(np.uint8))
    picture.putpalette([255, 255, 255, 0, 0, 0])
    picture.save(path, "PNG")


def with_alpha(colour, alpha):
    pixels = np.dstack(np.broadcast_arrays(colour, colour, colour, alpha)).astype(np.uint8) * 255
    return lambda path: PIL.Image.fromarray(pixels).save(path, "PNG")


WRITERS = {
    "grey": lambda path: PIL.Image.fromarray(INSIDE.astype(np.uint8)).save(path, "PNG"),
    "palette with white as 0": with_palette,
    "black on transparent": with_alpha(0, INSIDE),
    "white on opaque black": with_alpha(INSIDE, 1),
    "boolean TIFF": lambda path: tifffile.imwrite(path, INSIDE),
    "white is zero": lambda path: tifffile.imwrite(
        path, INSIDE * np.uint8(9), photometric="miniswhite"
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_mask_is_its_numbers_and_not_its_colours(name, tmp_path):
    WRITERS[name](tmp_path / "mask")
    np.testing.assert_array_equal(open_mask(tmp_path / "mask", SLIDE).read(0, 0, 4, 6)[0], INSIDE)


@pytest.mark.parametrize(
    ("pixels", "message"), [(INSIDE.T, "not in proportion"), (INSIDE & False, "zero everywhere")]
)
def test_bad_masks(pixels, message, tmp_path):
    tifffile.imwrite(tmp_path / "mask", pixels)
    with pytest.raises(ValueError, match=message):
        open_mask(tmp_path / "mask", SLIDE)


def test_a_run_at_a_level_resamples_a_slide_that_has_no_such_level(tmp_path):
    density = {"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((400, 600), np.uint8), **density)
    intake = Intake(1, "uint8", [0], [1], mpp=None, level=2, seen_mpp=2.0)
    assert intake.open(tmp_path / "a.tif").shape == (1, 100, 150)
