"""Datasets in nnU-Net's and the Decathlon's layouts, and the defaults that follow from them."""

import json
import shutil

import nibabel
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import jt_stream as js

# isort: split
import jittor as jt

from jt_stream.images.base import Choices
from jt_stream.ops.function import from_numpy
from jt_stream.study.learners.segmenter import Objective
from jt_stream.study.run.folder import Folder
from jt_stream.study.run.prepare import prepare
from jt_stream.study.run.trainer import Training
from tests.compare import JITTOR_CONSTANTS, assert_close
from tests.study.commands import OWN, rows, run, tensors
from tests.volume_files import AFFINE, whole, write_nifti

MODEL, SIZE = f"{OWN}:two_modalities", (12, 20, 28)
CONTENT = {
    "channel_names": {"0": "CT", "1": "T2"},
    "labels": {"background": 0, "organ": [1, 2], "core": 2, "ignore": 3},
    "regions_class_order": [1, 2],
    "file_ending": ".nii.gz",
}


def case(seed):
    """A CT that shows an organ, an MRI of any gain that shows its core, and their labels."""
    rng, labels = np.random.default_rng(seed), np.zeros(SIZE, np.uint8)
    labels[2:10, 4:16, 2:12], labels[4:8, 7:13, 4:9] = 1, 2
    ct = rng.normal(np.where(labels, 100, -950), 20)
    ct[3, 5:15, 3] = -600  # gas
    mri = rng.normal(10 + 8.0 * (labels == 2)) * 10.0**seed
    labels[0] = 3
    return np.int16(ct), np.float32(mri), labels


def write_dataset(folder, content=CONTENT):
    for seed in range(5):
        *channels, labels = case(seed)
        images, drawn = (folder / f"{kind}{'Tr' if seed < 3 else 'Ts'}" for kind in KINDS)
        images.mkdir(exist_ok=True, parents=True), drawn.mkdir(exist_ok=True)
        write_nifti(drawn / f"c_{seed:04}.nii.gz", labels)
        for number, channel in enumerate(channels):
            write_nifti(images / f"c_{seed:04}_{number:04}.nii.gz", channel)
    (folder / "dataset.json").write_text(json.dumps(content))
    return folder


KINDS = "images", "labels"


def prepared(folder, **settings):
    return prepare(folder, Folder(folder / "run"), False, settings).runs[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = write_dataset(tmp_path_factory.mktemp("Dataset001"))
    flags = "--model", MODEL, "--lr", 0.05, "--epochs", 2, "--epoch-steps", 40
    assert run("train", folder, "--out", folder / "run", *flags) == 0
    return folder


def test_regions_are_learned_and_scored_on_the_test_folder(trained):
    metrics = js.train.evaluate(trained / "run", model=MODEL, tolerance=0)
    measures = metrics["slide"]["measures"]
    assert metrics["cohort"] == "test scans" and "hd95 is in mm" in metrics["scoring"]
    assert run("predict", trained / "run", trained, "--model", MODEL) == 0
    for seed, row in zip((3, 4), rows(trained / "run/evaluation/slides.csv"), strict=True):
        saved = nibabel.load(trained / f"run/predictions/c_{seed:04}_segmentation.nii.gz")
        np.testing.assert_allclose(saved.affine, AFFINE, atol=1e-5)
        found, truth = np.asarray(saved.dataobj).T[1:], case(seed)[2][1:]
        for name, values in (("organ", [1, 2]), ("core", [2])):
            a, b = np.isin(found, values), np.isin(truth, values)
            want = 2 * (a & b).sum() / (a.sum() + b.sum())
            assert float(row[f"dice_{name}"]) == pytest.approx(want) and want > 0.8
    assert all(measures[f"{kind}_core"]["interval"] for kind in ("hd95", "surface_dice"))


def test_a_case_that_skips_a_channel_is_not_predicted(trained, tmp_path):
    for old, new in (("0000", "0000"), ("0001", "0002")):
        shutil.copy(trained / f"imagesTs/c_0003_{old}.nii.gz", tmp_path / f"x_{new}.nii.gz")
    assert run("predict", trained / "run", tmp_path, "--model", MODEL, "--out", tmp_path) == 1
    assert "from _0000 on" in rows(tmp_path / "predictions.csv")[0]["error"]


def test_years_in_names_are_no_channels(trained, tmp_path):
    for year in (2020, 2021):
        scan = nibabel.Nifti1Image(np.stack(case(year % 2)[:2]).T, AFFINE)
        nibabel.save(scan, tmp_path / f"x_{year}.nii")
    assert run("predict", trained / "run", tmp_path, "--model", MODEL, "--out", tmp_path) == 0
    assert len(list(tmp_path.glob("x_202?_segmentation.nii.gz"))) == 2


def test_a_dataset_that_numbers_its_classes_otherwise_is_not_scored(trained, tmp_path):
    write_dataset(tmp_path, CONTENT | {"labels": {"background": 0, "core": 1, "rim": 2}})
    with pytest.raises(ValueError, match="has core as 1, and the run was trained with it as 2"):
        js.train.evaluate(trained / "run", tmp_path, model=MODEL, out=tmp_path / "out")


def test_defaults_follow_from_the_data(tmp_path):
    own = prepared(write_dataset(tmp_path))
    settings, item = own.description.settings, own.items("train")[0]
    assert (settings.task, settings.crop, settings.epoch_steps) == ("segmentation", None, 100)
    assert settings.flip_axes == ("slices", "rows")
    assert own.description.backbone["layout"]["filters"][0] == [1, 3, 3]
    assert prepared(tmp_path, crop=8).description.backbone["layout"]["batch_norms"]
    inside = np.concatenate([ct[(y == 1) | (y == 2)] for ct, _, y in map(case, range(3))])
    ct, mri, _ = case(item.row - 1)
    want = (ct.clip(*np.percentile(inside, (0.5, 99.5))) - inside.mean()) / inside.std()
    got = whole(own.description.preprocessing.open(item, Choices()))
    np.testing.assert_allclose(got, [want, (mri - mri.mean()) / mri.std()], atol=1e-4)


def test_a_table_joins_channels_and_hounsfield_units_are_recognised(tmp_path):
    declared = prepared(write_dataset(tmp_path)).description
    lines = [f"imagesTr/c_000{i}_0000;imagesTr/c_000{i}_0001,labelsTr/c_000{i}" for i in range(3)]
    (table := tmp_path / "t.csv").write_text("\n".join(["file,label", *lines]))
    settings = {"task": "segmentation", "ignore": 3}
    (own,) = prepare(table, Folder(tmp_path / "run"), False, settings).runs
    assert own.description.preprocessing == declared.preprocessing


def test_the_decathlon_keeps_channels_in_one_file_and_names_by_number(tmp_path):
    for kind in KINDS:
        (tmp_path / f"{kind}Tr").mkdir()
        (tmp_path / f"{kind}Tr/._b_0.nii.gz").write_text("as macOS leaves them")
    for seed in range(2):
        ct, mri, labels = case(seed)
        scan = nibabel.Nifti1Image(np.stack([ct, mri]).T, AFFINE)
        nibabel.save(scan, tmp_path / f"imagesTr/b_{seed:04}.nii.gz")
        write_nifti(tmp_path / f"labelsTr/b_{seed:04}.nii.gz", labels % 3)
    names = {"0": "background", "2": "core", "1": "rim", "7": "never"}
    content = {"modality": {"0": "FLAIR", "1": "t1gd"}, "labels": names}
    (tmp_path / "dataset.json").write_text(json.dumps(content), "utf-16")
    with pytest.warns(UserWarning, match="no training case has them: never"):
        task = prepared(tmp_path, background="RIM").description.task
    assert (task.classes, task.background, task.regions) == (["background", "rim", "core"], 1, None)


@pytest.mark.parametrize(
    ("removed", "content", "message"),
    [
        ("labelsTr/c_0001.nii.gz", {}, "case c_0001: has no file in labelsTr"),
        ("imagesTr/c_0001_0000.nii.gz", {}, "case c_0001: has 1 channel"),
        ("dataset.json", {}, "a folder without a dataset.json"),
        ("", {"labels": {"background": 0, "organ": 1}}, "the labels 2, 3, which dataset.json"),
        ("", {"labels": ["background"]}, "does not describe a dataset"),
    ],
)
def test_a_broken_dataset_is_refused_by_case(removed, content, message, tmp_path):
    write_dataset(tmp_path, CONTENT | content)
    if removed:
        (tmp_path / removed).unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        prepared(tmp_path)


def test_norms_freeze_and_a_budget_of_steps_resumes_to_the_same_bits(tmp_path, monkeypatch):
    def interrupted(self, batch):
        record(self, batch)
        states.append(tensors(self.folder.path / "last.safetensors")["backbone.1.running_mean"])
        if len(states) == 7:
            raise KeyboardInterrupt

    settings = {"model": f"{OWN}:with_norm", "epochs": 2, "epoch_steps": 5, "crop": (8, 12, 16)}
    js.train.fit(write_dataset(tmp_path), tmp_path / "whole", **settings)
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        record, states = Training._record, []
        patches.setattr(Training, "_record", interrupted)
        js.train.fit(tmp_path, tmp_path / "parts", checkpoint_every=0, **settings)
    assert not states[3].equal(states[4]) and states[4].equal(states[6])
    js.train.fit(tmp_path, tmp_path / "parts", resume=True, model=settings["model"])
    first, second = (tensors(tmp_path / own / "last.safetensors") for own in ("whole", "parts"))
    assert all(first[key].equal(second[key]) for key in first)


def test_the_loss_of_regions_keeps_a_gradient_for_a_class_that_is_all_but_lost(rng):
    scores, labels = rng.normal(size=(1, 3, 30, 40)), np.zeros((1, 1, 30, 40))
    scores[:, 2] -= 6
    labels[..., :10, :], labels[..., :3, :9], labels[..., -1, :] = 1, 2, 255
    members = np.array([[0.0, 1, 1], [0, 0, 1]])
    ours = from_numpy(scores, "float64")
    loss, _ = Objective([1, 1, 1], members)(ours, from_numpy(labels, "float64"))
    theirs, truth = torch.tensor(scores, requires_grad=True), torch.tensor(labels[:, 0]).long()
    chances, dice = theirs.softmax(1)[0] * (truth != 255), []
    for region in ([1, 2], [2]):
        p, t = chances[region].sum(0), torch.isin(truth[0], torch.tensor(region))
        dice.append((2 * (p * t).sum() + 0.1) / (p.sum() + t.sum() + 0.1))
    want = F.cross_entropy(theirs, truth, ignore_index=255) - torch.stack(dice).log().mean()
    want.backward()
    assert loss.item() == pytest.approx(want.item(), 1e-6)
    assert_close(got := jt.grad(loss, ours).numpy(), theirs.grad.numpy(), JITTOR_CONSTANTS)
    assert got[0, 2, :3, :9].sum() < -0.1
