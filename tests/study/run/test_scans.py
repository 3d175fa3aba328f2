"""From volumes and a table to predictions and NIfTI maps, through the commands."""

import csv
import json

import nibabel
import numpy as np
import pytest

import jt_stream as js
from tests.study.commands import run
from tests.volume_files import AFFINE, whole, write_dicom, write_nifti

SIZE = 20, 40, 48
FLAGS = "--weights", "none", "--norms", "frozen", "--epochs", 1, "--batch", 2
FLAGS += "--spacing", 2.5, 1, 1, "--intensity", -1000, 400, "--head", "attention", "--tile", 64


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("scans"), np.random.default_rng(0)
    scans = rng.integers(-900, 900, (4, *SIZE)).astype(np.int16)
    for i, name in enumerate(("a.nii.gz", "b.nii", "c.nii.gz")):
        write_nifti(folder / name, scans[i])
    write_dicom(folder / "d", scans[3])
    write_nifti(folder / "lung.nii", (np.indices(SIZE)[2] < 30).astype(np.uint8))
    rows = "file,label,mask", "a.nii.gz,ill,lung.nii", "b.nii,well,", "c.nii.gz,ill,", "d,well,"
    (folder / "labels.csv").write_text("\n".join(rows))
    assert run("train", folder / "labels.csv", "--out", folder / "run", *FLAGS) == 0
    return folder


def test_a_run_on_volumes_resumes_and_predicts(study):
    assert json.loads((study / "run/run.json").read_text())["settings"]["model"] == "resnet18_3d"
    assert run("train", study / "labels.csv", "--out", study / "run", "--resume", *FLAGS) == 0
    # The same voxels, already at the run's spacing, and beyond its range where those are.
    scan = js.open_volume(study / "b.nii", (2.5, 1, 1))
    voxels = whole(scan)[0]
    write_nifti(study / "e.nii", np.where(voxels > 400, 3000, voxels), scan.affine)
    assert run("predict", study / "run", study / "b.nii", study / "e.nii", study / "d") == 0
    first, second, third = csv.DictReader((study / "run/predictions.csv").read_text().splitlines())
    assert first["p_ill"] == second["p_ill"] != third["p_ill"]


def test_maps_are_written_on_the_files_own_grid(study):
    assert run("explain", study / "run", study / "a.nii.gz", "--mask", study / "lung.nii") == 0
    for name in ("saliency", "attention"):
        written = nibabel.load(study / f"run/a_explained_{name}.nii.gz")
        np.testing.assert_allclose(written.affine, AFFINE, atol=1e-5)
        assert (
            written.shape == SIZE[::-1]
            and written.get_fdata().min() >= 0 < written.get_fdata().max()
        )
    assert (study / "run/a_explained.png").exists()


def test_a_run_on_volumes_speaks_of_scans(study, capsys):
    assert run("train", study / "labels.csv", "--out", study / "run", "--resume") == 0
    assert run("predict", study / "run", study / "d", "--out", study / "d.csv") == 0
    assert run("evaluate", study / "run", "--split", "validation") == 0
    printed = "".join(capsys.readouterr())
    for words in ("scans train", "1 of 1 scans", "On the validation scans", "by scan, of"):
        assert words in printed
    assert "slide" not in printed + (study / "run/evaluation/report.html").read_text()


def test_plan(study, capsys):
    assert run("plan", study / "d", "--out", study / "tiles.png") == 0
    assert "2 x 0.7 x 0.5 mm" in (printed := capsys.readouterr().out) and "order of axes" in printed


def test_plan_of_a_scan_that_trains_on_crops(study, capsys):
    flags = "--task", "segmentation", "--crop", "8x16x16", "--out", study / "tiles.png"
    assert run("plan", study / "d", *flags) == 0
    assert "1 x 1 x 8 x 16 x 16" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--mpp", 1), "mpp does not apply to resnet18_3d"),
        (("--model", "resnet18"), "pass --model resnet18_3d"),
        (("--intensity", 400, -1000), "a low and a higher number"),
        (("--spacing", 20), "needs 8 voxels a side"),
    ],
)
def test_refusals(study, capsys, flags, message):
    assert run("train", study / "labels.csv", "--out", study / "other", *flags) == 1
    assert message in capsys.readouterr().err
