"""Trains small runs and records what they predict, for tests/release to compare with.

Run it once for each released format of the run folder, with that release first on the path:

    PYTHONPATH=RELEASE:CHECKOUT python CHECKOUT/tests/release/record.py NEW_FOLDER
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pydicom
import rasterio
import tifffile

import jt_stream as js
from tests.scenes import land, write_scene
from tests.volume_files import write_dicom, write_nifti

#: For each run: its model, its other settings, and the files that it is asked about.
RUNS = {
    "folds": ("features", {"folds": 2, "seed": 3, "head_lr": 0.1}, ["0.tif", "5.tif"]),
    "scenes": ("pixels", {"task": "segmentation", "lr": 0.03}, ["scene_0.tif"]),
    "scans": ("voxels", {"task": "segmentation", "lr": 0.03}, ["scan_0"]),
}


def write_slides(rng):
    """RGBA that tifffile marks as such. The table has patients under a heading that was unknown."""
    lines = ["file,label,participant_id"]
    for i in range(8):
        squares = rng.integers(0, 160, (8, 9, 4)) + np.array([90 * (i % 2), 0, 40, 0])
        squares[..., 3] = 255 * (squares[..., 3] > 20)
        pixels = squares.astype(np.uint8).repeat(5, 0).repeat(5, 1)
        tifffile.imwrite(f"{i}.tif", pixels, photometric="rgb")
        lines.append(f"{i}.tif,{'red' if i % 2 else 'blue'},P{i // 3}")
    Path("folds.csv").write_text("\n".join(lines))


def write_scenes():
    """Of 12 bits, with a scale and an offset."""
    for i in range(3):
        bands, labels = land(i, (36, 48))
        with rasterio.open(write_scene(f"scene_{i}.tif", bands >> 6 << 6, nbits=12), "r+") as file:
            file.scales, file.offsets = [1e-4] * 4, [-0.1] * 4
        write_scene(f"labels_{i}.tif", labels - 10)
    rows = (f"scene_{i}.tif,labels_{i}.tif" for i in range(3))
    Path("scenes.csv").write_text("\n".join(["file,label", *rows]))


def write_scans(rng):
    """In DICOM with white at the least value, and with padding."""
    for i in range(3):
        labels = rng.integers(0, 2, (4, 4, 4)).repeat(2, 0).repeat(3, 1).repeat(3, 2)
        voxels = 300 * labels - 100
        voxels[:, 0] = -1024 - np.arange(8)[:, None]
        for path in (folder := write_dicom(Path(f"scan_{i}"), voxels)).iterdir():
            own = pydicom.dcmread(path)
            own.PhotometricInterpretation = "MONOCHROME1"
            own.add_new("PixelPaddingValue", "US", 0)
            own.save_as(path)
        write_nifti(f"marks_{i}.nii.gz", labels.astype(np.uint8), js.open_volume(folder).affine)
    rows = (f"scan_{i},marks_{i}.nii.gz" for i in range(3))
    Path("scans.csv").write_text("\n".join(["file,label", *rows]))


def predictions(name):
    """From the last checkpoint of a run in the working folder."""
    model, settings, files = RUNS[name]
    predictor = js.train.Predictor(name, "last", model=f"models.py:{model}")
    if "task" not in settings:
        return [list(predictor.predict(file).probabilities.values()) for file in files]
    on_scans = name == "scans"
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "p.nii" if on_scans else "p.tif")
        predictor.predict(files[0], probabilities=True).write_probabilities(out)
        opened = (js.open_volume if on_scans else js.open_image)(out)
        chances = opened.read(*[0] * len(opened.shape[1:]), *opened.shape[1:])
    return chances[1].ravel()[::37].tolist()


def resume(name):
    """One more epoch. Returns the measures of all."""
    return js.train.fit(
        f"{name}.csv", name, resume=True, epochs=3, model=f"models.py:{RUNS[name][0]}"
    )


def anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return None if member.name.endswith((".png", ".html")) else member


def record(out):
    rng = np.random.default_rng(0)
    shutil.copy(Path(__file__).parents[1] / "study/own_models.py", "models.py")
    write_slides(rng)
    write_scenes()
    write_scans(rng)
    for name, (model, settings, _) in RUNS.items():
        js.train.fit(f"{name}.csv", name, model=f"models.py:{model}", epochs=2, **settings)
    shutil.rmtree("__pycache__", ignore_errors=True)
    with tarfile.open(out / "files.tar.xz", "w:xz") as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path, filter=anonymous)
    lines = []
    for name in RUNS:
        found = {"last": predictions(name), "history": resume(name), "resumed": predictions(name)}
        lines.append(f" {json.dumps(name)}: {json.dumps(found)}")
    (out / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    destination.mkdir()
    print(f"Recording {js.__file__}")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record(destination)
