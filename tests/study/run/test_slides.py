"""From slides and a table to predictions and heat maps, through the commands."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import openslide
import PIL.Image
import pytest
import safetensors.numpy
import tifffile
import torch

import jt_stream as js

# isort: split
import jittor as jt

from jt_stream.study.run.folder import Folder
from jt_stream.study.run.prepare import prepare
from jt_stream.study.run.trainer import Training
from tests.compare import TOLERANCE, assert_close
from tests.study.commands import rows, run

FLAGS = ("--epochs", 3, "--batch", 2, "--mpp", 1, "--tile", 96, "--head-lr", 0.01)
FLAGS += ("--head", "max", "--augment", "flips,turns,colour,stain")
#: With these flags a run needs no download.
RANDOM_START = "--weights", "none", "--norms", "frozen"


def write_slide(path, seed, lesion, mpp=0.5):
    """Write 140 x 180 micrometres of pink tissue, with any lesion as a chequer at the top left."""
    rng = np.random.default_rng(seed)
    pixels = rng.normal((230, 180, 210), 4, (140, 180, 3))
    if lesion:
        pixels[10:60, 10:60] -= 160 * (np.indices((50, 50)) // 5).sum(0)[..., None] % 320
    pixels = pixels.clip(0, 255).astype(np.uint8).repeat(int(1 / mpp), 0).repeat(int(1 / mpp), 1)
    density = (1e4 / mpp,) * 2
    tifffile.imwrite(path, pixels, tile=(64, 64), resolution=density, resolutionunit="centimeter")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A folder with slides and their table."""
    folder = tmp_path_factory.mktemp("study")
    lines = ["Slide;Label;Patient"]
    for i in range(8):
        write_slide(folder / f"slide {i}.tif", i, i % 2)
        lines.append(f"slide {i}.tif;{'lesion' if i % 2 else 'clear'};P{i // 2}")
    (folder / "labels.csv").write_text("\r\n".join(lines))
    jt.set_global_seed(0)
    safetensors.numpy.save_file(
        js.models.mobilenet_v2().state_dict("numpy"), folder / "start.safetensors"
    )
    return folder


def training(study, out):
    """These runs need no download, have a warm-up, and write small checkpoints."""
    start = "--model", "mobilenet_v2", "--weights", study / "start.safetensors"
    flags = *FLAGS, *start, "--checkpoint-every", 0
    return "train", study / "labels.csv", "--out", out, *flags


@pytest.fixture(scope="module")
def trained(study):
    """A run from random weights, for the guards."""
    assert run(*training(study, study / "run")) == 0
    return study / "run"


@pytest.fixture(scope="module")
def learned(study, published_resnet18):
    """A run from published weights, which finds the lesions."""
    assert run("train", study / "labels.csv", "--out", study / "learned", *FLAGS) == 0
    return study / "learned"


def test_it_learns_and_records(learned):
    history = rows(learned / "metrics.csv")
    assert list(history[0]) == ["epoch", "train_loss", "val_loss", "accuracy", "auc", "kappa"]
    assert [history[-1][name] for name in ("epoch", "accuracy", "auc", "kappa")] == list("3111")
    best = min(history, key=lambda row: float(row["val_loss"]))
    assert Folder(learned).load("best.safetensors")[1]["epoch"] == int(best["epoch"])
    assert PIL.Image.open(learned / "curves.png").format == "PNG"
    sides = [row["split"] for row in rows(learned / "split.csv")]
    assert sides[::2] == sides[1::2] and sides.count("validation") == 2


def test_a_killed_run_resumes_to_the_same_bits(study, trained):
    """The run is killed in the warm-up and after it, each time while it writes a checkpoint."""
    out = Folder(study / "killed")
    arguments = *training(study, out.path), "--resume"

    def reached(epoch):
        if not out.has("last.safetensors"):
            return False
        with safetensors.safe_open(out.path / "last.safetensors", "numpy") as file:
            progress = json.loads(file.metadata()["progress"])
        return (progress["epoch"], progress["step"]) >= (epoch, 1) and any(
            out.path.glob(".partial/*")
        )

    for epoch in (0, 1):
        # Through a shell that outlives it, since Jittor ends a process whose child is killed.
        line = ["sh", "-c", '"$@" & echo $!; wait; true', "sh", sys.executable, "-m", "jt_stream"]
        with subprocess.Popen([*line, *map(str, arguments)], stdout=subprocess.PIPE) as shell:
            pid = int(shell.stdout.readline())
            while not reached(epoch):
                assert shell.poll() is None
                time.sleep(0.005)
            os.kill(pid, signal.SIGKILL)
            shell.communicate()
    assert out.load("last.safetensors")[1]["epoch"] < 3
    assert run(*arguments) == 0
    for name in ("last.safetensors", "best.safetensors"):
        np.testing.assert_equal(out.load(name), Folder(trained).load(name))
    assert sorted(os.listdir(out.path)) == sorted(os.listdir(trained))
    assert rows(out.path / "metrics.csv") == rows(trained / "metrics.csv")


def test_the_warm_up_moves_the_head_alone_and_frozen_statistics_never_move(
    study, learned, published_resnet18, tmp_path
):
    js.train.fit(study / "labels.csv", tmp_path, epochs=1, warmup=1, mpp=1, tile=96, head="max")
    files = published_resnet18, tmp_path / "last.safetensors", learned / "last.safetensors"
    published, warmed, last = map(safetensors.numpy.load_file, files)
    for name in ("conv1.weight", "layer4.1.bn2.bias", "bn1.running_mean"):
        assert np.array_equal(warmed[f"backbone.{name}"], published[name])
        assert np.array_equal(last[f"backbone.{name}"], published[name]) == ("running" in name)
    assert warmed["head.linear.bias"].any()


def test_predict_goes_on_past_an_unreadable_slide(learned, tmp_path):
    files = [tmp_path / name for name in ("coarse.tif", "bad.tif", "unknown.png", "fine.tif")]
    write_slide(files[0], 20, True, mpp=1)
    files[1].write_bytes(files[0].read_bytes()[:9000])
    PIL.Image.new("RGB", (99, 99)).save(files[2])
    write_slide(files[3], 21, False, mpp=0.25)
    outputs = "--out", tmp_path / "p.csv", "--embeddings", tmp_path / "e.npz"
    assert run("predict", learned, *files, *outputs) == 1
    got = rows(tmp_path / "p.csv")
    assert [row["prediction"] for row in got] == ["lesion", "", "", "clear"]
    assert "damaged" in got[1]["error"] and "does not say how large" in got[2]["error"]
    assert float(got[0]["p_clear"]) + float(got[0]["p_lesion"]) == pytest.approx(1)
    with np.load(tmp_path / "e.npz") as saved:
        assert saved["embeddings"].shape == (2, 512) and list(saved["files"]) == list(
            map(str, files[::3])
        )


def test_a_mask_leaves_the_lesion_out(study, learned, tmp_path):
    predictor, mask = js.train.Predictor(learned), np.ones((14, 18), np.uint8)
    PIL.Image.fromarray(mask).save(tmp_path / "all.png")
    mask[:, :15] = 0
    PIL.Image.fromarray(mask).save(tmp_path / "right.png")
    whole, same, part = (
        predictor.predict(study / "slide 1.tif", name and tmp_path / name)
        for name in (None, "all.png", "right.png")
    )
    np.testing.assert_allclose(same.embedding, whole.embedding, rtol=1e-5)
    assert (part.embedding <= whole.embedding).all()
    assert part.probabilities["lesion"] < whole.probabilities["lesion"]


def test_explain_finds_the_lesion(study, learned, tmp_path):
    assert (
        run("explain", learned, study / "slide 1.tif", "--out", tmp_path / "x.png", "--tiff") == 0
    )
    assert PIL.Image.open(tmp_path / "x.png").format == "PNG"
    for name in ("saliency", "activation"):
        with openslide.OpenSlide(tmp_path / f"x_{name}.tif") as slide:
            assert (
                slide.dimensions == (180, 140) and float(slide.properties["openslide.mpp-x"]) == 1
            )
    explanation = js.train.Predictor(learned).explain(study / "slide 1.tif", "LESION")
    assert explanation.title.startswith("lesion") and explanation.gradient.shape == (3, 140, 180)
    assert max(np.unravel_index(explanation.evidence.argmax(), (5, 6))) <= 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "is not empty. Pass --resume"),
        (("--resume", "--lr", 1), "started with lr=0.0003"),
        (("--resume", "--memory", "100MB"), r"least that would do is \d+MB"),
    ],
)
def test_a_run_is_never_overwritten(flags, message, study, trained, capsys):
    before = {path: path.stat().st_mtime_ns for path in trained.iterdir()}
    assert run("train", study / "labels.csv", "--out", trained, *flags) == 1
    assert re.search(message, capsys.readouterr().err)
    assert {path: path.stat().st_mtime_ns for path in trained.iterdir()} == before


def test_resuming_needs_the_same_table_and_a_known_format(study, trained, tmp_path, capsys):
    (study / "other.csv").write_text(
        (study / "labels.csv").read_text().replace("0.tif;clear", "0.tif;lesion")
    )
    assert run("train", study / "other.csv", "--out", trained, "--resume") == 1
    (tmp_path / "run.json").write_text('{"version": 99}')
    assert run("predict", tmp_path, study / "slide 0.tif") == 1
    assert re.search("other slides, labels or splits.*\n.*in format 99", capsys.readouterr().err)


def test_a_damaged_checkpoint_is_refused(study, trained, tmp_path, capsys):
    for name in ("run.json", "best.safetensors"):
        shutil.copy(trained / name, tmp_path)
    with (tmp_path / "best.safetensors").open("r+b") as file:
        file.seek(-4_000_000, os.SEEK_END)
        file.write(bytes(64))
    assert run("predict", tmp_path, study / "slide 0.tif") == 1
    assert "best.safetensors is damaged (its checksum" in capsys.readouterr().err
    assert not (tmp_path / "predictions.csv").exists()


def test_a_replaced_slide_is_noticed_and_a_copied_one_is_not(study, trained, tmp_path, capsys):
    for path in (*study.glob("*.tif"), study / "labels.csv"):
        shutil.copy(path, tmp_path)
    table, out = tmp_path / "labels.csv", tmp_path / "run"
    out.mkdir(), shutil.copy(trained / "run.json", out)
    (prepared,) = prepare(table, Folder(out), True, {}).runs
    os.utime(tmp_path / "slide 2.tif")
    write_slide(tmp_path / "slide 3.tif", 99, True)
    with pytest.raises(ValueError, match=r"slide 3\.tif was replaced during the run"):
        Training(prepared).run()
    assert run("train", table, "--out", out, "--resume") == 1
    assert re.search(r"were replaced since .*: slide 3\.tif\. ", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("predict", "--out", "old.csv"), "--overwrite"),
        (("predict", "--out", "p.csv", "--embeddings", "./p.csv"), "are both"),
        (("predict", "--embeddings", "run/predictions.csv"), "are both"),
        (("predict", "--embeddings", "run/best.safetensors", "--overwrite"), "is also an input"),
        (("explain", "--out", "run/curves.png", "--overwrite"), "is also an input"),
        (("explain", "--out", "x.png", "--tiff"), "x_activation.tif exists"),
    ],
)
def test_no_result_destroys_a_file(flags, message, study, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    os.symlink(trained, "run")
    for name in ("old.csv", "x_activation.tif"):
        (tmp_path / name).touch()
    assert run(flags[0], "run", study / "slide 0.tif", *flags[1:]) == 1
    assert message in capsys.readouterr().err


def test_a_run_keeps_the_configuration_of_its_weights(study, timm, tmp_path):
    name = "tf_mobilenetv3_small_100"
    theirs = timm.create_model(name).eval()
    timm.models._hub.save_for_hf(theirs, tmp_path / "weights", safe_serialization=True)
    settings = {"model": "mobilenet_v3_small", "weights": tmp_path / "weights", "mpp": 2, "lr": 0}
    js.train.fit(study / "labels.csv", tmp_path / "run", epochs=1, head="mean", **settings)
    shutil.rmtree(tmp_path / "weights")
    js.train.fit(study / "labels.csv", tmp_path / "run", epochs=1, resume=True)
    got = js.train.Predictor(tmp_path / "run").predict(study / "slide 1.tif").embedding
    pixels = js.open_image(study / "slide 1.tif", mpp=2).read(0, 0, 70, 90)
    features = theirs.forward_features(torch.tensor(pixels[None]) / 127.5 - 1)
    assert_close(got, features.mean((0, 2, 3)).detach().numpy(), TOLERANCE["float32"])


def test_a_run_that_lost_its_last_checkpoint_keeps_its_best(study, trained, tmp_path, capsys):
    for name in ("run.json", "best.safetensors"):
        (tmp_path / name).symlink_to(trained / name)
    assert run("train", study / "labels.csv", "--out", tmp_path, "--resume") == 1
    assert "cannot resume without its last.safetensors" in capsys.readouterr().err


def test_a_loss_that_is_not_finite_spoils_no_checkpoint(study, tmp_path, capsys):
    flags = "--mpp", 1, "--head", "max", "--warmup", 0, "--lr", 1e30, "--checkpoint-every", 1000
    assert run("train", study / "labels.csv", "--out", tmp_path, *flags, *RANDOM_START) == 1
    assert "is not finite" in capsys.readouterr().err
    arrays, progress = Folder(tmp_path).load("last.safetensors")
    assert progress["step"] == 0 and all(np.isfinite(array).all() for array in arrays.values())


def test_the_commands_on_the_real_slide(slide_path, tmp_path, capsys):
    """Two regions of copies of it are told apart, by attention, with masks, at 8 micrometres."""
    lines = ["file,label,mask,split"]
    for i in range(4):
        (tmp_path / f"{i}.svs").write_bytes(slide_path.read_bytes() + bytes(i))
        mask = np.zeros((30, 22), np.uint8)
        mask[:, slice(8, 14) if i % 2 else slice(17, 22)] = 255
        PIL.Image.fromarray(mask).save(tmp_path / f"{i}.png")
        lines.append(f"{i}.svs,{i % 2},{i}.png,{'val' if i > 1 else 'train'}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    out, flags = tmp_path / "run", ("--mpp", 8, "--head", "attention")
    settings = "--epochs", 2, *RANDOM_START, *flags
    assert run("train", tmp_path / "labels.csv", "--out", out, *settings) == 0
    assert run("predict", out, slide_path) == 0 and rows(out / "predictions.csv")[0]["error"] == ""
    assert run("explain", out, slide_path, "--mask", tmp_path / "1.png") == 0
    assert run("plan", slide_path, "--tile", 64, "--out", tmp_path / "tiles.png", *flags) == 0
    assert re.search(
        r"1 x 3 x 185 x 138.*about \d\d:\d\d for a training step",
        capsys.readouterr().out,
        re.DOTALL,
    )
    assert (out / "cmu_small_region_explained.png").exists() and (tmp_path / "tiles.png").exists()
