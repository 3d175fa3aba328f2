"""The commands train PyTorch's models, and export gives `predict`'s numbers in PyTorch."""

import runpy

import numpy as np
import PIL.Image
import pytest
import torch

import jt_stream as js
from jt_stream.study.tasks.catalogue import TASKS
from tests.compare import TOLERANCE, assert_close
from tests.study import torch_models
from tests.study.commands import run, tensors
from tests.volume_files import write_nifti

OWN = torch_models.__file__
QUICK = {"epochs": 1, "warmup": 0, "augment": (), "head_lr": 0.1}
LABELS = {
    "classes": ("label", ["a", "b"] * 4),
    "multilabel": ("label", ["a;b", "b", "a", "c;a"] * 2),
    "regression": ("label", range(10, 90, 10)),
    "survival": ("time,event", [f"{i + 1},{int(i != 3)}" for i in range(8)]),
    "segmentation": ("label", [f"labels{i}.png" for i in range(8)]),
    "pixel-regression": ("label", [f"labels{i}.png" for i in range(8)]),
}


@pytest.fixture
def pixels(rng, tmp_path):
    pixels = rng.integers(0, 256, (8, 50, 70, 3), np.uint8)
    for i, own in enumerate(pixels):
        PIL.Image.fromarray(own).save(tmp_path / f"{i}.png")
        PIL.Image.fromarray(np.uint8(own[..., 0] > 127)).save(tmp_path / f"labels{i}.png")
    return torch.tensor(pixels).permute(0, 3, 1, 2)


def table(folder, task, suffix=".png", labels=None, count=8):
    heading, usual = LABELS[task]
    rows = [f"{i}{suffix},{label}" for i, label in enumerate(labels or usual)][:count]
    (folder / "labels.csv").write_text("\n".join([f"file,{heading}", *rows]))
    return folder / "labels.csv"


def assert_export_predicts(folder, file, x, network=None, model=None):
    assert run("export", folder) == 0
    exported = runpy.run_path(str(folder / "export/model.py"))["load"](network)
    want = exported.double()(x)[0].detach().numpy()
    predictor = js.train.Predictor(folder, model=model)
    if want.ndim > 1:
        path = folder / ("chances.tif" if want.ndim == 3 else "chances.nii.gz")
        found = predictor.predict(file, probabilities=True)
        (found.write_probabilities if len(want) > 1 else found.write)(path)
        opened = (js.open_image if want.ndim == 3 else js.open_volume)(path)
        got = opened.read(*[0] * (want.ndim - 1), *want.shape[1:])
    else:
        prediction = predictor.predict(file)
        got = list(prediction.probabilities.values()) or [prediction.label]
    assert np.ptp(want) > 0 or want.size == 1
    assert_close(np.asarray(got, np.float32), want, TOLERANCE["float32"])


@pytest.mark.parametrize("task", [name for name in TASKS if "crop" not in TASKS[name].takes])
def test_a_module_from_a_file_trains_and_is_exported_whole(task, pixels, tmp_path):
    head = {"classes": "attention", "multilabel": "max"}.get(task, "mean")
    model, network = f"{OWN}:Features", torch_models.Features()
    js.train.fit(
        table(tmp_path, task), tmp_path / "run", model=model, task=task, head=head, **QUICK
    )
    assert_export_predicts(tmp_path / "run", tmp_path / "0.png", pixels[:1], network, model)
    assert network.stem[1].num_batches_tracked > 0  # it has loaded, strictly, what was trained


def test_it_repeats_and_resumes_to_the_same_bits(pixels, tmp_path, monkeypatch):
    from jt_stream.study.run.trainer import Training

    def interrupted(self):
        validate(self)
        raise KeyboardInterrupt

    labels, settings = table(tmp_path, "classes"), QUICK | {"model": f"{OWN}:Features", "epochs": 2}
    js.train.fit(labels, tmp_path / "whole", **settings)
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        validate = Training._validate
        patches.setattr(Training, "_validate", interrupted)
        js.train.fit(labels, tmp_path / "parts", **settings)
    js.train.fit(labels, tmp_path / "parts", resume=True, model=settings["model"])
    first, second = (tensors(tmp_path / own / "last.safetensors") for own in ("whole", "parts"))
    assert first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)
    assert (
        run(
            "explain",
            tmp_path / "parts",
            tmp_path / "0.png",
            "--model",
            settings["model"],
            "--out",
            tmp_path / "heat",
        )
        == 0
    )


@pytest.mark.parametrize(
    ("model", "task"),
    [(f"{OWN}:Pixels", "segmentation"), ("resnet18", "pixel-regression"), ("unet", "segmentation")],
    ids=["own", "decoder", "unet"],
)
def test_a_model_with_a_map_is_exported_whole(model, task, pixels, timm, tmp_path):
    settings = QUICK | {"model": model, "task": task, "weights": "none", "head_lr": 1e-3}
    js.train.fit(table(tmp_path, task, count=2), tmp_path / "run", **settings)
    network = torch_models.Pixels() if ":" in model else None
    assert_export_predicts(tmp_path / "run", tmp_path / "0.png", pixels[:1], network, model)


@pytest.mark.parametrize(
    ("model", "task", "given"),
    [
        ("resnet18_3d", "classes", {"intensity": (-200, 400)}),
        ("unet3d", "segmentation", {"normalise": "scan"}),
        pytest.param("unet3d", "segmentation", {"crop": 16}, marks=pytest.mark.slow),
        pytest.param("mednext3", "segmentation", {}, marks=pytest.mark.slow),
        pytest.param("mednext5", "segmentation", {"crop": 32}, marks=pytest.mark.slow),
    ],
)
def test_a_model_for_volumes_is_exported_whole(model, task, given, rng, tmp_path):
    voxels = rng.normal(0, 400, (4, 33, 34, 36) if task == "classes" else (2, 17, 34, 36))
    voxels = voxels.astype(np.int16)
    for i, own in enumerate(voxels):
        write_nifti(tmp_path / f"{i}.nii", own)
        write_nifti(tmp_path / f"labels{i}.nii", np.uint8(own > 0))
    names = [f"labels{i}.nii" for i in range(2)] if task == "segmentation" else None
    settings = QUICK | {"model": model, "task": task, "weights": "none", "head_lr": 1e-3}
    labels = table(tmp_path, task, ".nii", names, count=4)
    js.train.fit(labels, tmp_path / "run", **given, **settings)
    x = torch.tensor(js.open_volume(tmp_path / "0.nii").read(0, 0, 0, *voxels.shape[1:]))[None]
    assert_export_predicts(tmp_path / "run", tmp_path / "0.nii", x)


def test_one_of_timms_names_starts_from_a_lightning_checkpoint(pixels, timm, tmp_path):
    state = timm.create_model("resnet10t").state_dict()
    named = {f"model.{key}": value for key, value in state.items()} | {"loss.weight": torch.ones(2)}
    torch.save({"epoch": 3, "state_dict": named, "optimizer_states": [{}]}, tmp_path / "a.ckpt")
    settings = QUICK | {"model": "resnet10t", "weights": tmp_path / "a.ckpt", "freeze": "layer3"}
    js.train.fit(table(tmp_path, "classes", count=4), tmp_path / "run", **settings)
    assert_export_predicts(tmp_path / "run", tmp_path / "0.png", pixels[:1])
    after = tensors(tmp_path / "run/export/model.safetensors")
    assert {key.split(".")[0] for key in after if not after[key].equal(state[key].double())} == {
        "layer4"
    }


@pytest.mark.parametrize("name", ["a.pth", "a.PT", "a.bin"])
def test_a_multispectral_resnet_loads_as_torchgeo_saves_it(name, timm, tmp_path):
    state = timm.create_model("resnet18", in_chans=13, num_classes=0).bfloat16().state_dict()
    torch.save(state, tmp_path / name)
    model = js.models.resnet18(tmp_path / name, in_channels=13, num_classes=2, new_head=True)
    assert np.array_equal(model.conv1.weight.numpy(), state["conv1.weight"].float())


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_checkpoint_that_could_run_code_stays_closed(tmp_path):
    torch.save({"state_dict": {}, "extra": Payload(tmp_path / "ran")}, tmp_path / "a.ckpt")
    with pytest.raises(ValueError, match="could run code, and is never opened"):
        js.models.resnet18(tmp_path / "a.ckpt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short", b"<html>Not found</html>"])
def test_a_damaged_checkpoint_is_named(content, tmp_path):
    (tmp_path / "a.pth").write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.pth is not a whole checkpoint"):
        js.models.resnet18(tmp_path / "a.pth")


def test_a_checkpoint_with_two_models_is_ambiguous(timm, tmp_path):
    state = timm.create_model("resnet18").state_dict()
    torch.save({"student": state, "teacher": state}, tmp_path / "a.pth")
    with pytest.raises(ValueError, match=r"more than once, under student\., teacher\."):
        js.models.resnet18(tmp_path / "a.pth")
