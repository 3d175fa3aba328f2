"""From a table of scenes and labels to georeferenced maps, through the commands."""

import json

import nibabel
import numpy as np
import PIL.Image
import pytest
import rasterio
import shapely
import torch
import torch.nn.functional as F
from rasterio import Affine
from sklearn.metrics import confusion_matrix, jaccard_score

import jt_stream as js

# isort: split
import jittor as jt

from jt_stream.images.base import Choices
from jt_stream.images.opened import slices_of
from jt_stream.study.data.samples import Augmentation, Sample
from jt_stream.study.learners.label_map import LabelMap
from jt_stream.study.run.folder import Folder
from jt_stream.study.run.prepare import prepare
from jt_stream.study.tasks.segmentation import Segmentation
from tests.compare import JITTOR_CONSTANTS, TOLERANCE, assert_close
from tests.image_files import whole
from tests.scenes import GRID, UTM, land, write_scene
from tests.study.commands import OWN, rows, run, tensors
from tests.torch_unet import unet_scores
from tests.volume_files import AFFINE, write_nifti

MODEL, NAMES = f"{OWN}:pixels", ("B02", "B03", "B04", "B08")
QUICK = {"task": "segmentation", "model": MODEL, "lr": 0.05, "tile": 64}
VALID = np.ones((96, 200), bool)
VALID[:30, 150:] = False


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("scenes"), ["image,mask,split"]
    for i in range(4):
        bands, labels = land(i)
        labels[50:60] = 99
        write_scene(folder / f"{i}.tif", bands * VALID, names=NAMES, nodata=0)
        write_scene(folder / f"labels{i}.tif", labels, nodata=99)
        lines.append(f"{i},labels{i},{'test' if i == 3 else 'train'}")
    (folder / "all.csv").write_text("\n".join(lines))
    (folder / "one.csv").write_text("\n".join(lines[:2]))
    return folder


@pytest.fixture(scope="module")
def trained(scenes):
    flags = "--task", "segmentation", "--model", MODEL, "--lr", 0.05, "--epochs", 2, "--crop", 48
    assert run("train", scenes / "one.csv", "--out", scenes / "run", *flags) == 0
    return scenes / "run"


def preprocessing_of(folder):
    return json.loads((folder / "run.json").read_text())["intake"]


def normalised(preprocessing, pixels, valid):
    mean, std = (np.reshape(preprocessing[name], (-1, 1, 1)) * 65535 for name in ("mean", "std"))
    return torch.tensor((np.where(valid, pixels, mean.round()) - mean) / std)[None]


def own_scores(weights, x):
    x = F.conv2d(x, weights["backbone.0.weight"], weights["backbone.0.bias"], padding=1).relu()
    return F.conv2d(x, weights["backbone.2.weight"], weights["backbone.2.bias"])


def test_one_scene_is_split_in_space_and_learned_from_crops(trained):
    held, rest = rows(trained / "split.csv")
    edge = int(held["part"].split()[-1])
    assert (held["split"], rest["part"]) == ("validation", f"rows 0 to 96, columns {edge} to 200")
    last = rows(trained / "metrics.csv")[-1]
    assert 30 < edge < 45 and min(float(last[f"iou_{n}"]) for n in (10, 20, 30)) > 0.9
    bands = land(0)[0][:, :, edge:][:, VALID[:, edge:]]
    mean = preprocessing_of(trained)["mean"]
    np.testing.assert_allclose(np.multiply(mean, 65535), bands.mean(1), rtol=1e-6)
    metrics = js.train.evaluate(trained, split="validation", checkpoint="last", model=MODEL)
    assert metrics["slide"]["measures"]["iou"]["value"] == pytest.approx(float(last["iou"]), 1e-6)


def test_the_map_is_the_whole_images_and_lies_where_its_scene_does(scenes, trained, tmp_path):
    flags = "--model", MODEL, "--tile", 40
    assert run("predict", trained, scenes / "3.tif", "--out", tmp_path / "a.tif", *flags) == 0
    assert (
        run("predict", trained, scenes / "3.tif", "--out", tmp_path, "--probabilities", *flags) == 0
    )
    weights = tensors(trained / "best.safetensors")
    want = (
        own_scores(weights, normalised(preprocessing_of(trained), land(3)[0], VALID))[0]
        .softmax(0)
        .numpy()
    )
    for name in ("a.tif", "3_segmentation.tif"):
        with rasterio.open(tmp_path / name) as file:
            assert (file.crs, file.transform, file.nodata) == (UTM, GRID, 0)
            np.testing.assert_array_equal(file.read(1), (10 + 10 * want.argmax(0)) * VALID)
    with rasterio.open(tmp_path / "3_probabilities.tif") as file:
        assert file.descriptions == ("10", "20", "30") and np.isnan(file.read()[:, ~VALID]).all()
        assert_close(file.read()[:, VALID], want[:, VALID], TOLERANCE["float32"])
    share = float(rows(tmp_path / "predictions.csv")[0]["share_20"])
    assert share == pytest.approx((want.argmax(0) == 1)[VALID].mean())


def test_predict_never_takes_a_tables_labels_for_masks(scenes, trained, tmp_path):
    (tmp_path / "t.csv").write_text(f"image,mask\n{scenes}/3.tif,{scenes}/labels3.tif")
    assert run("predict", trained, tmp_path / "t.csv", "--model", MODEL, "--out", tmp_path) == 0
    with rasterio.open(tmp_path / "3_segmentation.tif") as file:
        np.testing.assert_array_equal(file.read(1) > 0, VALID)


def test_other_bands_are_refused_by_name_and_band_files_are_stacked(scenes, trained, tmp_path):
    predictor, bands = js.train.Predictor(trained, model=MODEL), land(3)[0] * VALID
    with pytest.raises(
        ValueError, match=r"has the bands B4, B3, B2, B8, and this run takes B2, B3"
    ):
        predictor.predict(write_scene(tmp_path / "a.tif", bands, names=("B4", "B3", "B2", "B8")))
    files = [
        write_scene(tmp_path / f"T33_{n}_10m.tif", b, nodata=0)
        for n, b in zip(NAMES, bands, strict=True)
    ]
    maps = [whole(predictor.predict(own).numbers) for own in (files, scenes / "3.tif")]
    np.testing.assert_array_equal(*maps)
    (tmp_path / "new.csv").write_text("file\n" + "|".join(own.name for own in files[::-1]))
    assert run("predict", trained, tmp_path / "new.csv", "--model", MODEL, "--out", tmp_path) == 1
    assert "has the bands B8, B4" in rows(tmp_path / "predictions.csv")[0]["error"]


def test_folds_make_an_ensemble_whose_counts_are_those_of_its_map(scenes, tmp_path):
    js.train.fit(scenes / "all.csv", tmp_path, folds=3, epochs=1, **QUICK)
    members = [tmp_path / f"fold_{k}" for k in (1, 2, 3)]
    bands, labels = land(3)
    chances = sum(
        own_scores(
            tensors(own / "best.safetensors"), normalised(preprocessing_of(own), bands, VALID)
        )[0].softmax(0)
        for own in members
    )
    counted = VALID.copy()
    counted[50:60] = False
    want = jaccard_score(
        labels[counted], 10 + 10 * chances.argmax(0).numpy()[counted], average=None
    )
    measures = js.train.evaluate(tmp_path, model=MODEL)["slide"]["measures"]
    assert [measures[f"iou_{n}"]["value"] for n in (10, 20, 30)] == pytest.approx(want, abs=2e-4)
    assert "data:image/jpeg" in (tmp_path / "evaluation/report.html").read_text()


def test_the_default_model_has_the_whole_images_loss_and_gradient(scenes, tmp_path):
    """Image and labels are turned alike. In float32, a ReLU near 0 could round either way."""
    bands, labels = land(1, (70, 90))
    valid = np.ones(labels.shape, bool)
    valid[:20, :33] = False
    write_scene(tmp_path / "a.tif", bands * valid, nodata=0)
    write_scene(tmp_path / "b.tif", labels)
    text = f"file,label,split\na.tif,b.tif,train\n{scenes}/0.tif,{scenes}/labels0.tif,val"
    (tmp_path / "t.csv").write_text(text)
    settings = {"task": "segmentation", "ignore": [30]}
    (own,) = prepare(tmp_path / "t.csv", Folder(tmp_path / "run"), False, settings).runs
    (slide,), preprocessing, turn = (
        own.items("train"),
        own.description.preprocessing,
        ((4, 0, 0), ("turns",)),
    )
    jt.set_global_seed(4, False)
    learner = own.description.task.learner(own.description.model_spec("resnet18"))
    learner.model.float64()
    learner.bind(preprocessing.mean, preprocessing.std, None, tile=64)
    sample = Sample(
        slide, own.infos[2], lambda: preprocessing.open(slide, Choices()), None, Augmentation(*turn)
    )
    loss, counts = learner.assess([sample])

    weights = {
        k: torch.tensor(v, requires_grad="running" not in k) for k, v in learner.arrays().items()
    }
    pixels, truth = (
        whole(js.train.augment(js.open_image(tmp_path / name), *turn))
        for name in ("a.tif", "b.tif")
    )
    assert pixels.shape != bands.shape
    counted = torch.tensor(pixels.any(0) & (truth[0] != 30))
    scores = unet_scores(weights, normalised(vars(preprocessing), pixels, pixels.any(0)))[0][
        :, counted
    ].T
    truth = torch.tensor(truth[0] // 10 - 1).long()[counted]
    chances, ones = scores.softmax(1), F.one_hot(truth)
    dice = (2 * (chances * ones).sum(0) + 0.1) / ((chances + ones).sum(0) + 0.1)
    (want := F.cross_entropy(scores, truth) - dice.log().mean()).backward()
    assert loss.item() == pytest.approx(want.item(), 1e-6)
    np.testing.assert_array_equal(counts, confusion_matrix(truth, scores.argmax(1)))
    names = "backbone.conv1.weight", "backbone.layer4.1.conv2.weight", "head.blocks.4.0.weight"
    for name, got in zip(names, jt.grad(loss, [learner.learned[n] for n in names]), strict=True):
        assert_close(got.numpy(), weights[name].grad.numpy(), JITTOR_CONSTANTS)


def prepared(folder, labels, name="b.png", **settings):
    np.save(folder / "a.npy", land(0)[0])
    labels.save(folder / name) if hasattr(labels, "save") else (folder / name).write_text(labels)
    (folder / "t.csv").write_text(f"file,label\na.npy,{name}")
    return prepare(folder / "t.csv", Folder(folder / "run"), False, QUICK | settings).runs[0]


def palette(numbers):
    picture = PIL.Image.fromarray(numbers)
    picture.putpalette([9, 9, 9, 200, 0, 0, 0, 0, 200])
    return picture


NUMBERS = land(0)[1] // 10 - 1
COLOURS = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 254]], np.uint8)
KINDS = {
    "0 and 255": (np.uint8(255) * (NUMBERS > 0), PIL.Image.fromarray),
    "16 bits": (NUMBERS * np.uint16(1000), PIL.Image.fromarray),
    "a palette": (NUMBERS, palette),
    "colours": (COLOURS[NUMBERS], PIL.Image.fromarray),
}


@pytest.mark.parametrize("kind", KINDS)
def test_predictions_have_the_labels_own_values(kind, tmp_path):
    values, as_picture = KINDS[kind]
    prepared(tmp_path, as_picture(values))
    count = 1 if kind == "0 and 255" else 3  # two classes may share one score
    (tmp_path / "net.py").write_text(f"{OWN.read_text()}\nnet = pixels(4, {count})")
    model = f"{tmp_path}/net.py:net"
    js.train.fit(
        tmp_path / "t.csv", tmp_path / "run", **QUICK | {"model": model, "crop": 48, "epochs": 1}
    )
    js.train.Predictor(tmp_path / "run", model=model).predict(
        tmp_path / "a.npy", out=tmp_path / "c.tif"
    )
    got = whole(js.open_image(tmp_path / "c.tif", labels=True)).transpose(1, 2, 0)
    assert got.dtype == values.dtype and (got == np.atleast_3d(values)).all(2).mean() > 0.9
    if kind == "a palette":
        assert (whole(js.open_image(tmp_path / "c.tif"))[0, got[..., 0] == 1] == 200).all()


def test_stray_greys_are_reported_before_training(tmp_path):
    mask = PIL.Image.fromarray(np.uint8(255) * (NUMBERS > 0))
    blurred = mask.resize((173, 83), PIL.Image.Resampling.BILINEAR)
    with pytest.raises(ValueError, match=r"row 2: .*b\.png has stray values .* --classes"):
        prepared(tmp_path, blurred)
    with pytest.raises(ValueError, match="stray values"):
        prepared(tmp_path, mask, "b.jpg")
    lines = PIL.Image.fromarray(np.uint8(255) * (np.indices((240, 500)).sum(0) % 37 == 0))
    with pytest.raises(ValueError, match="stray values"):
        prepared(tmp_path, lines.resize((200, 96), PIL.Image.Resampling.BILINEAR))
    assert prepared(tmp_path, blurred, classes=[0, 255]).description.task.classes == ["0", "255"]
    with pytest.raises(ValueError, match="not in proportion"):
        prepared(tmp_path, mask.crop((0, 0, 192, 96)))


def test_shapes_name_their_classes(tmp_path):
    boxes = {"Water": shapely.box(0, 0, 200, 30), "forest": shapely.box(0, 60, 200, 96)}
    features = [
        {"type": "Feature", "geometry": box.__geo_interface__, "properties": {"kind": name}}
        for name, box in boxes.items()
    ]
    for ignore, classes in (
        ((), ["background", "forest", "Water"]),
        ("Background", ["forest", "Water"]),
    ):
        settings = {"class_property": "kind", "ignore": ignore}
        own = prepared(tmp_path, json.dumps(features), "b.geojson", **settings)
        assert own.description.task.classes == classes
    features[0]["properties"]["kind"] = "Background"
    own = prepared(tmp_path, json.dumps(features), "b.geojson", **settings)
    (slide, _), stored = own.divided[0], own.description
    sample = Sample(slide, own.infos[2], lambda: stored.preprocessing.open(slide, Choices()))
    assert whole(stored.task.labels_of(sample))[0, ::40, 0].tolist() == [0, 255, 1]


def test_dice_is_the_mean_over_images_and_foreground_classes():
    """The first image's tumour is found, the second's is missed, and the third has none."""
    counts = np.array([[[9000, 0], [0, 1000]], [[9990, 0], [10, 0]], [[9999, 0], [0, 0]]], float)
    task = Segmentation.example()
    measures = task.measures(counts, counts)
    assert (measures["dice"], measures["iou"], measures["dice_1"]) == (0.5, 0.5, 0.5)
    assert measures["pooled_dice_1"] == pytest.approx(2000 / 2010)
    assert task.measures(counts[1:], counts)["dice"] == 0
    assert (task.never_found(counts[1:], counts), task.never_found(counts, counts)) == (["1"], [])


@pytest.mark.parametrize(
    ("shift", "chosen", "want"), [(0, None, 0), (1, None, None), (0, "none", None), (1, 3, 2)]
)
def test_which_class_is_the_background(shift, chosen, want, tmp_path):
    own = prepared(tmp_path, PIL.Image.fromarray(NUMBERS + shift), background=chosen)
    assert own.description.task.background == want


def test_a_class_that_covers_nearly_all_may_be_the_background(tmp_path):
    labels = PIL.Image.fromarray(np.uint8(1 + (np.indices((96, 200))[0] < 9)))
    with pytest.raises(ValueError, match="the class 1 has 91% of the pixels"):
        prepared(tmp_path, labels)


def test_labels_that_lie_elsewhere_or_are_all_nodata_but_one(scenes, tmp_path):
    (table := tmp_path / "t.csv").write_text(f"file,label\n{scenes}/0.tif,b.tif")
    write_scene(tmp_path / "b.tif", NUMBERS, GRID * Affine.translation(300, 0))
    with pytest.raises(ValueError, match=r"row 2: .*does not overlap"):
        prepare(table, Folder(tmp_path / "run"), False, QUICK)
    write_scene(tmp_path / "b.tif", NUMBERS // 2, nodata=0)
    with pytest.warns(UserWarning, match="one class beside their nodata"):
        (own,) = prepare(table, Folder(tmp_path / "run"), False, QUICK).runs
    assert own.description.task.classes == ["0", "1"]
    stored, (slide,) = own.description, own.items("validation")
    learner = stored.task.learner(stored.model_spec(f"{OWN}:two_classes"))
    learner.bind(stored.preprocessing.mean, stored.preprocessing.std, None, tile=64)
    sample = Sample(slide, own.infos[2], lambda: stored.preprocessing.open(slide, Choices()))
    assert learner.assess([sample])[1].sum(1).tolist() == np.bincount(NUMBERS[VALID] // 2).tolist()
    with pytest.raises(ValueError, match="--task segmentation"):
        js.train.read_labels(table)


def test_a_volumes_map_is_nifti_on_its_own_grid(rng, tmp_path):
    labels = np.kron(rng.integers(2, size=(2, 3, 12)), np.ones((8, 8, 8))).astype(np.uint8) * 7
    voxels = (labels * 40 + rng.normal(0, 20, labels.shape)).astype(np.float32)
    voxels[:2, :5] = np.nan
    write_nifti(tmp_path / "a.nii.gz", voxels), write_nifti(tmp_path / "b.nii.gz", labels)
    (tmp_path / "t.csv").write_text("file,label\na,b")
    settings = QUICK | {"model": (model := f"{OWN}:voxels"), "crop": 32, "epochs": 1, "tile": 32}
    js.train.fit(tmp_path / "t.csv", out := tmp_path / "run", **settings)
    assert run("predict", out, tmp_path / "a.nii.gz", "--model", model, "--probabilities") == 0
    found, chances = (
        nibabel.load(out / f"predictions/a_{n}.nii.gz") for n in ("segmentation", "probabilities")
    )
    np.testing.assert_allclose(found.affine, AFFINE, atol=1e-5)
    got = np.asarray(found.dataobj).T
    assert got.dtype == np.uint8 and (got[:2, :5] == 255).all() and (got == labels).mean() > 0.9
    np.testing.assert_array_equal(chances.get_fdata().T[1] > 0.5, got == 7)
    assert run("evaluate", out, "--model", model, "--split", "validation") == 0


def test_files_agree_on_their_colours_or_are_refused(tmp_path):
    for seed, name in enumerate("abc"):
        np.save(tmp_path / f"{name}.npy", land(seed)[0])
    (table := tmp_path / "t.csv").write_text("file,label\na.npy,a\nb.npy,b\nc.npy,c")
    for name, numbers in zip("abc", (NUMBERS, NUMBERS, 0 * NUMBERS), strict=True):
        PIL.Image.fromarray(COLOURS[numbers]).save(tmp_path / f"{name}.png")
    (own,) = prepare(table, Folder(tmp_path / "run"), False, QUICK).runs
    assert own.description.task.classes == ["#000000", "#00fffe", "#ff0000"]
    for name, order in zip("abc", ([0, 1, 2], [0, 1, 2], [0, 2, 1]), strict=True):
        palette(NUMBERS).remap_palette(order).save(tmp_path / f"{name}.png")
    with pytest.raises(ValueError, match="palettes differ"):
        prepare(table, Folder(tmp_path / "run"), False, QUICK)


def test_every_crop_has_a_labelled_pixel_and_none_of_the_held_out_strip(tmp_path):
    labels = np.full((2400, 3200), 9, np.uint8)
    labels[100::500, 50::400], labels[300::500, 150::400] = 0, 1
    np.save(tmp_path / "a.npy", labels), np.save(tmp_path / "b.npy", labels)
    (table := tmp_path / "t.csv").write_text("file,label\na,b")
    settings = QUICK | {"crop": 32, "classes": [0, 1], "fold": (3, 5)}
    (own,) = prepare(table, Folder(tmp_path / "run"), False, settings).runs
    (held,), options = own.items("held-out"), own.description.settings.task_options
    for seed, (slide,) in enumerate(own.cases("train") * 3):
        window = own.description.task.window(slide, own.infos[2], options, (seed,))
        assert (labels[slices_of(window)] < 9).any()
        assert not -32 < window[0][1] - held.window[0][1] < held.window[1][1]


def test_a_volumes_labels_come_back_from_a_coarser_grid(rng, tmp_path):
    """The labels stand in for a prediction, so that no network is compiled."""
    labels = np.kron(rng.integers(2, size=(4, 5, 24)), np.ones((4, 4, 4))).astype(np.uint8) * 7
    write_nifti(tmp_path / "a.nii", labels * np.float32(9))
    write_nifti(tmp_path / "b.nii", labels)
    (table := tmp_path / "t.csv").write_text("file,label\na,b")
    spacing = [2 * n for n in js.open_volume(tmp_path / "a.nii").spacing]
    (own,) = prepare(
        table, Folder(tmp_path / "run"), False, {"task": "segmentation", "spacing": spacing}
    ).runs
    task, slide = own.description.task, own.items("train")[0]
    sample = Sample(
        slide, own.infos[2], lambda: own.description.preprocessing.open(slide, Choices())
    )
    numbers = task.labels_of(sample).read(0, 0, 0, 8, 10, 48).astype(np.uint8)
    LabelMap(task.legend, sample, numbers + 1, None, None).write(tmp_path / "c.nii.gz")
    saved = nibabel.load(tmp_path / "c.nii.gz")
    np.testing.assert_allclose(saved.affine, AFFINE, atol=1e-5)
    np.testing.assert_array_equal(np.asarray(saved.dataobj).T, labels)
    assert own.description.settings.model == "unet3d"
