"""How a run opens masks, and slides from other scanners."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from rasterio import Affine

from jt_stream.images.base import Choices
from jt_stream.images.readers.array import ArrayImage
from jt_stream.study.data.labels import unlisted_item
from jt_stream.study.data.preprocessing import Reader
from jt_stream.study.data.samples import Sample
from jt_stream.study.data.statistics import Masking, open_mask
from jt_stream.study.learners.label_map import LabelMap
from jt_stream.study.run.folder import Folder
from jt_stream.study.run.prepare import prepare
from tests.scenes import GRID, write_scene
from tests.volume_files import whole, write_nifti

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
    reading = Reader(None, 2, Choices(), None, seen_mpp=2.0)
    assert reading.open(unlisted_item(tmp_path / "a.tif")).shape == (1, 100, 150)


def prepared(folder, rows, **settings):
    (folder / "t.csv").write_text("\n".join(["file,label", *rows]))
    return prepare(folder / "t.csv", Folder(folder / "run"), False, settings).runs[0]


@pytest.mark.parametrize("kind", ["slides", "scenes"])
def test_mixed_resolutions_are_brought_to_their_median(kind, rng, tmp_path):
    for i, step in enumerate((1, 2, 2, 4)):
        pixels = rng.integers(0, 256, (160 // step, 240 // step), np.uint8)
        if kind == "scenes":
            write_scene(tmp_path / f"{i}.tif", pixels, GRID * Affine.scale(step))
        else:
            density = {"resolution": (1e4 / step,) * 2, "resolutionunit": "centimeter"}
            tifffile.imwrite(tmp_path / f"{i}.tif", pixels, **density)
    run = prepared(tmp_path, [f"{i},{i % 2}" for i in range(4)])
    assert {header.shape for header in run.infos.values()} == {(1, 80, 120)}


@pytest.mark.parametrize("turn", [[[1, -1], [2, 1], [0, 1]], [[0, 1], [1, -1], [2, 1]]])
def test_scans_and_labels_in_any_orientation(turn, rng, tmp_path):
    """The third scan is turned, and the first has turned labels, as dcm2niix writes."""
    labels = rng.integers(0, 2, (3, 4, 5)).repeat(4, 0).repeat(4, 1).repeat(4, 2).astype(np.uint8)
    for i in range(3):
        write_nifti(tmp_path / f"s{i}.nii", labels * np.float32(100) + i)
        write_nifti(tmp_path / f"l{i}.nii", labels)
    for name in ("l0.nii", "s2.nii"):
        nibabel.load(tmp_path / name, mmap=False).as_reoriented(np.array(turn)).to_filename(
            tmp_path / name
        )
    run = prepared(
        tmp_path, [f"s{i},l{i}" for i in range(3)], task="segmentation", intensity=(0, 128)
    )
    stored = run.description
    for i, (slide, _) in enumerate(run.divided):
        image = stored.preprocessing.open(slide, stored.settings.choices)
        sample = Sample(slide, run.infos[slide.row], lambda image=image: image)
        np.testing.assert_array_equal(whole(image)[0] * 128, labels * 100 + i)
        np.testing.assert_array_equal(whole(stored.task.labels_of(sample))[0], labels)
    LabelMap(stored.task.legend, sample, labels[None] + 1, None, None).write(tmp_path / "m.nii")
    scan, written = (nibabel.load(tmp_path / name) for name in ("s2.nii", "m.nii"))
    np.testing.assert_array_equal(written.affine, scan.affine)
    np.testing.assert_array_equal(written.get_fdata(), scan.get_fdata() > 50)


def test_mixed_spacings_are_brought_to_their_median(rng, tmp_path):
    for i, step in enumerate((1, 2, 2, 4)):
        write_nifti(
            tmp_path / f"{i}.nii", rng.random((9, 10, 48 // step)), np.diag([step, 1, 1, 1])
        )
    run = prepared(tmp_path, [f"{i},{i % 2}" for i in range(4)])
    assert {header.shape for header in run.infos.values()} == {(1, 9, 10, 24)}
