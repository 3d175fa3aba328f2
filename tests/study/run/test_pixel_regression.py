"""From scenes and rasters of heights to float maps and errors, through the commands."""

import numpy as np
import pytest
import rasterio
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

import jt_stream as js
from jt_stream.study.run.folder import Folder
from jt_stream.study.run.prepare import prepare
from tests.scenes import GRID, UTM, land, write_scene
from tests.study.commands import OWN, rows, run

MODEL = f"{OWN}:numbers"


def heights(seed):
    values = land(seed)[1] * np.float32(1.5) + 1000
    values[40:60], values[:5] = -9999, np.nan
    return values


def study(folder, write):
    lines = ["file,label,split"]
    for seed, split in enumerate(("train", "train", "validation", "test")):
        bands = land(seed)[0]
        bands[:, 70:, :30] = 0
        write_scene(folder / f"{seed}.tif", bands, nodata=0)
        write(folder / f"h{seed}.tif", heights(seed))
        lines.append(f"{seed},h{seed},{split}")
    (folder / "t.csv").write_text("\n".join(lines))
    return folder / "t.csv"


def test_heights_are_learned_mapped_and_scored_without_their_nodata(tmp_path):
    table, out = study(tmp_path, lambda *a: write_scene(*a, nodata=-9999)), tmp_path / "run"
    flags = "--task", "pixel-regression", "--lr", 0.05, "--epochs", 2, "--crop", 48
    assert run("train", table, "--out", out, "--model", MODEL, *flags) == 0
    assert run("predict", out, tmp_path / "3.tif", "--model", MODEL) == 0
    with rasterio.open(out / "predictions/3_values.tif") as file:
        assert (file.crs, file.transform, file.dtypes) == (UTM, GRID, ("float32",))
        found = file.read(1).astype(float)
    assert np.isnan(found[70:, :30]).all() and np.isnan(found).sum() == 26 * 30
    mean = float(rows(out / "predictions/predictions.csv")[0]["mean"])
    assert mean == pytest.approx(np.nanmean(found))
    pair = [own[np.isfinite(found) & (heights(3) > 0)] for own in (heights(3), found)]
    want = [f(*pair) for f in (mean_absolute_error, root_mean_squared_error, r2_score)]
    measures = js.train.evaluate(out, model=MODEL)["slide"]["measures"]
    assert [measures[name]["value"] for name in ("mae", "rmse", "r2")] == pytest.approx(want)
    assert want[2] > 0.8
    checked = js.train.evaluate(
        out, model=MODEL, split="validation", checkpoint="last", out=tmp_path
    )
    tracked = float(rows(out / "metrics.csv")[-1]["mae"])
    assert checked["slide"]["measures"]["mae"]["value"] == pytest.approx(tracked, 1e-4)


def test_a_scale_applies_and_an_unstated_nodata_is_refused(tmp_path):
    def write(path, values):
        write_scene(path, np.int16(np.where(values > 0, values * 10, -32768)))
        with rasterio.open(path, "r+") as file:
            file.scales = [0.1]

    table, settings = study(tmp_path, write), {"task": "pixel-regression"}
    with pytest.raises(ValueError, match=r"row 2: .*usually means nodata.*--ignore=-3276.8"):
        prepare(table, Folder(tmp_path / "run"), False, settings)
    (own,) = prepare(table, Folder(tmp_path / "run"), False, settings | {"ignore": -3276.8}).runs
    values = np.array([heights(0), heights(1)])
    assert own.description.task.centre == pytest.approx(values[values > 0].mean(), 1e-4)
