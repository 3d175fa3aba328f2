"""A study from a workbook to its report: folds, ensembles, survival, bags and frozen stages."""

import html.parser
import json
import shutil
from unittest import mock

import numpy as np
import openpyxl
import PIL.Image
import pytest
import shapely
import tifffile
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

import jt_stream as js
from jt_stream.stream.counters import COUNTS
from jt_stream.study.run.folder import Folder
from jt_stream.study.run.prepare import prepare
from jt_stream.study.run.trainer import Training
from tests.compare import TOLERANCE, assert_close
from tests.study.commands import OWN, rows, run, tensors

MODEL = f"{OWN}:features"
QUICK = {"model": MODEL, "epochs": 2, "batch": 2, "lr": 0.003, "head_lr": 0.2, "tile": 48}
QUICK |= {"head": "mean"}
FLAGS = [word for name, value in QUICK.items() for word in (f"--{name.replace('_', '-')}", value)]
HOSTILE = "<script>$x^$</script>"
MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def pixels_of(number):
    """Each patient has two slides of unequal sizes. Those of odd patients have a dark lesion."""
    rng = np.random.default_rng(number)
    pixels = rng.normal((230, 180, 210), 6, (64 + 32 * (number % 2), 80, 3))
    pixels[4:60, 32:76] -= (140 + 2 * number) * (number // 2 % 2)
    return pixels.clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, book = tmp_path_factory.mktemp("study"), openpyxl.Workbook()
    book.active.append(["A study"])
    book.active.append(["case_id", "slide_id", "label", "split", "time", "event"])
    for i in range(16):
        (folder / f"slides/{i % 3}").mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(pixels_of(i)).save(folder / f"slides/{i % 3}/s.{i}.png")
        is_ill, patient = i // 2 % 2, i // 2
        cells = [HOSTILE if is_ill else "clear", "test" if i >= 12 else "train"]
        outcome = [20 - patient, "dead"] if is_ill else [60 + patient, patient % 4 == 0]
        book.active.append([f"P{patient}", f"s.{i}", *cells, *outcome])
    book.save(folder / "study.xlsx")
    return folder


def fit(study, out, **settings):
    return js.train.fit(study / "study.xlsx", out, slides=study / "slides", **QUICK | settings)


def slide(study, number):
    return study / f"slides/{number % 3}/s.{number}.png"


@pytest.fixture(scope="module")
def folds(study):
    table = study / "study.xlsx", "--slides", study / "slides"
    assert run("train", *table, "--out", study / "folds", "--folds", 3, *FLAGS) == 0
    return study / "folds"


@pytest.mark.parametrize(
    ("given", "starts_on_gpu", "recorded"),
    [({}, True, "bfloat16"), ({"dtype": "float32"}, True, "float32"), ({}, False, "float32")],
)
def test_only_a_new_run_with_no_dtype_takes_bfloat16(
    study, tmp_path, given, starts_on_gpu, recorded
):
    for epochs, on_gpu in ((1, starts_on_gpu), (2, not starts_on_gpu)):
        with mock.patch("jt_stream.study.run.study.has_bfloat16", return_value=on_gpu):
            fit(study, tmp_path, epochs=epochs, resume=True, **given)
        assert json.loads((tmp_path / "run.json").read_text())["settings"]["dtype"] == recorded


def test_the_folds_are_those_of_single_runs(study, folds, tmp_path):
    fit(study, tmp_path, fold=(2, 3))
    for name in ("split.csv", "metrics.csv"):
        assert rows(tmp_path / name) == rows(folds / "fold_2" / name)
    assert rows(tmp_path / "split.csv")[15] == {
        **{"file": "s.15", "split": "test", "patient": "P7", "label": HOSTILE}
    }


def test_each_slide_is_scored_by_the_fold_that_held_it_out(study, folds):
    scored = rows(folds / "cross-validation/slides.csv")
    assert [row["file"] for row in scored] == [f"s.{i}" for i in range(12)]
    for number in (0, 5, 11):
        own = folds / f"fold_{scored[number]['fold']}"
        assert rows(own / "split.csv")[number]["split"] == "held-out"
        want = js.train.Predictor(own, model=MODEL).predict(slide(study, number))
        assert float(scored[number]["p_clear"]) == pytest.approx(want.probabilities["clear"], 1e-5)
    metrics = json.loads((folds / "cross-validation/metrics.json").read_text())
    chances = np.array([float(row["p_clear"]) for row in scored]).reshape(6, 2).mean(1)
    auc, spread = (metrics["patient"][part]["auc"] for part in ("measures", "folds"))
    assert auc["value"] == pytest.approx(roc_auc_score([1, 0] * 3, chances))
    assert len(spread["values"]) == 3 and spread["mean"] == pytest.approx(np.mean(spread["values"]))


def test_folds_resume_where_they_were_stopped(study, folds, tmp_path, capsys):
    stock, saves = Folder.save, iter(range(99))

    def save(*arguments):
        if next(saves) == 7:
            raise KeyboardInterrupt
        stock(*arguments)

    with mock.patch.object(Folder, "save", save), pytest.raises(KeyboardInterrupt):
        fit(study, tmp_path, folds=3)
    assert (tmp_path / "fold_2/run.json").exists() and not (tmp_path / "fold_3").exists()
    assert run("predict", tmp_path, slide(study, 0), "--model", MODEL) == 1
    assert "Finish the folds" in capsys.readouterr().err
    assert run("train", study / "study.xlsx", "--out", tmp_path, "--resume", "--model", MODEL) == 0
    name = "cross-validation/slides.csv"
    assert rows(tmp_path / name) == rows(folds / name)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_test_split_is_scored_by_the_ensemble(study, folds, capsys):
    assert run("evaluate", folds, "--model", MODEL) == 0
    assert "Left out" not in capsys.readouterr().err
    members = [js.train.Predictor(folds / f"fold_{k}", model=MODEL) for k in (1, 2, 3)]
    want = [[m.predict(slide(study, i)).probabilities["clear"] for m in members] for i in (12, 13)]
    by_slide, by_patient = (rows(folds / f"evaluation/{n}.csv") for n in ("slides", "patients"))
    assert float(by_slide[0]["p_clear"]) == pytest.approx(np.mean(want[0]), 1e-5)
    assert float(by_patient[0]["p_clear"]) == pytest.approx(np.mean(want), 1e-5)
    page = Page(folds / "evaluation/report.html")
    assert f"recall_{HOSTILE}" in page.text and "script" not in dict(page.tags)
    assert [own["src"][:11] for tag, own in page.tags if tag == "img"][:3] == ["data:image/"] * 3
    assert (
        run("evaluate", folds, "--model", MODEL) == 1 and "--overwrite" in capsys.readouterr().err
    )


def test_an_outside_table_of_one_class_with_a_known_slide(study, folds, tmp_path, capsys):
    shutil.copy(slide(study, 2), tmp_path / "renamed.png")
    table = tmp_path / "outside.csv"
    shutil.copy(slide(study, 14), tmp_path / "new.png")
    known = f"file,label,patient\nrenamed,CLEAR,Q\n{slide(study, 12)},clear,p-00\n"
    table.write_text(known)
    assert run("evaluate", folds, table, "--model", MODEL, "--out", tmp_path / "out") == 1
    assert "has only 2 image(s) of 2 patient(s) that trained" in capsys.readouterr().err
    predicted = js.train.Predictor(folds, model=MODEL).predict(tmp_path / "new.png").label
    table.write_text(f"{known}new,{(wrong := HOSTILE if predicted == 'clear' else 'clear')},R\n")
    assert run("evaluate", folds, table, "--model", MODEL, "--out", tmp_path / "out") == 0
    assert "Left out are 2 image(s)" in capsys.readouterr().err
    assert [row["file"] for row in rows(tmp_path / "out/slides.csv")] == ["new"]
    assert str(tmp_path) not in (tmp_path / "out/metrics.json").read_text()
    kept = js.train.evaluate(folds, table, model=MODEL, out=tmp_path / "all", keep_seen=True)
    assert kept["slide"]["count"] == 3 and "optimistic" in kept["cautions"][0]
    measures = json.loads((tmp_path / "out/metrics.json").read_text())["slide"]["measures"]
    assert measures["auc"]["value"] is None and measures["accuracy"]["value"] == 0
    page = Page(tmp_path / "out/report.html")
    assert "Undefined" in page.text and f"never finds the class {wrong}" in page.text
    assert [own["alt"] for _, own in page.tags if "jpeg" in own.get("src", "")].count("new") == 1
    table.write_text("file,label\nrenamed,new\ngone,clear\n")
    assert run("evaluate", folds, table, "--model", MODEL, "--out", tmp_path / "no") == 1
    printed = capsys.readouterr().err
    assert "row 2: has the label 'new'" in printed and "row 3: there is no file" in printed


def test_a_models_file_runs_only_if_it_is_named(study, folds, tmp_path, capsys):
    shutil.copytree(folds / "fold_1", place := tmp_path / "run")
    (planted := tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (place / "run.json").write_text(
        (place / "run.json").read_text().replace(str(OWN), str(planted))
    )
    for command in (
        ("predict", place, slide(study, 0)),
        ("explain", place, slide(study, 0)),
        ("evaluate", place),
        ("train", study / "study.xlsx", "--out", place, "--resume"),
    ):
        assert run(*command) == 1 and "pass it with --model" in capsys.readouterr().err
    assert run("export", place) == 0 and "0.weight" in tensors(place / "export/model.safetensors")
    assert run("predict", place, slide(study, 0), "--model", f"{planted}:features") == 1
    assert "has changed since" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_inputs_of_one_stem_keep_their_own_results(study, folds, tmp_path):
    for name, number in (("a/x.png", 2), ("b/x.png", 0)):
        (tmp_path / "new" / name).parent.mkdir(parents=True)
        shutil.copy(slide(study, number), tmp_path / "new" / name)
    common = folds, tmp_path / "new", "--model", MODEL, "--out"
    assert run("explain", *common, tmp_path, "--geojson", "--tiff", "--class", HOSTILE) == 0
    ill, clear = (
        tifffile.imread(tmp_path / f"{n}_x_png_explained_activation_scores.tif") for n in "ab"
    )
    assert ill.shape == (16, 20) and ill.max() > clear.max()
    first = json.loads((tmp_path / "a_x_png_explained.geojson").read_text())["features"][0]
    assert first["properties"]["measurements"]["peak"] == pytest.approx(ill.max())
    peak = 4 * np.array(np.unravel_index(ill.argmax(), ill.shape))[::-1] + 2
    assert shapely.geometry.shape(first["geometry"]).contains(shapely.Point(peak))
    assert run("predict", *common, tmp_path / "p.csv") == 0 and len(rows(tmp_path / "p.csv")) == 2
    predictor = js.train.Predictor(folds, model=MODEL)
    for name in predictor.classes:
        title = predictor.explain(slide(study, 2), name).title
        assert title.startswith(name) and title.endswith(predictor.predict(slide(study, 2)).label)


def test_survival_ranks_the_ill_first(study, tmp_path):
    history = fit(study, tmp_path, task="survival", epochs=4)
    assert list(history[0])[-1] == "c_index"
    metrics = js.train.evaluate(tmp_path, model=MODEL)
    assert metrics["patient"]["measures"]["c_index"]["value"] == 1
    assert "Kaplan-Meier" in Page(tmp_path / "evaluation/report.html").text
    chances = js.train.Predictor(tmp_path, model=MODEL).predict(slide(study, 14)).probabilities
    assert list(chances) == ["17", "19", "60", "64"] and (np.diff([*chances.values()]) < 0).all()


def features_of(weights, number):
    x = torch.tensor((pixels_of(number).transpose(2, 0, 1) / 255 - MEAN) / STD)[None]
    for layer, stride in ((0, 2), (2, 2), (4, 1)):
        filters, bias = (weights[f"backbone.{layer}.{name}"] for name in ("weight", "bias"))
        x = F.conv2d(x, filters, bias, stride, 1).relu()
    return x[0]


@pytest.mark.parametrize("head", ["mean", "max", "attention"])
def test_a_bag_is_pooled_as_one_slide_would_be(head, study, tmp_path):
    """One step on every training patient, whose first moment is a tenth of the gradient."""
    settings = {
        "lr": 0,
        "head_lr": 0,
        "epochs": 1,
        "batch": 9,
        "augment": (),
        "class_weights": "none",
    }
    fit(study, tmp_path, bag="patient", head=head, **settings)
    weights = {k: v.requires_grad_() for k, v in tensors(tmp_path / "last.safetensors").items()}

    def layer(name, x):
        bias = weights.get(f"head.{name}.bias", torch.zeros(1))
        return weights[f"head.{name}.weight"].flatten(1) @ x + bias[:, None]

    def scores(patient):
        x = torch.hstack([features_of(weights, 2 * patient + i).flatten(1) for i in (0, 1)])
        if head != "attention":
            return layer("linear", getattr(x, {"max": "amax"}.get(head, head))(1, keepdim=True)).T
        gated = layer("attention.value", x).tanh() * layer("attention.gate", x).sigmoid()
        return layer("linear", x @ layer("attention.score", gated).softmax(1).T).T

    trained = [
        i for i, row in enumerate(rows(tmp_path / "split.csv")[::2]) if row["split"] == "train"
    ]
    F.cross_entropy(torch.vstack([*map(scores, trained)]), 1 - torch.tensor(trained) % 2).backward()
    for name in ("backbone.0.weight", "head.linear.weight"):
        moment = weights[f"optimizer.m.{name}"].detach().numpy()
        assert_close(10 * moment, weights[name].grad.numpy(), TOLERANCE["float32"])
    assert run("predict", tmp_path, study / "study.xlsx", "--model", MODEL) == 0
    got = float(rows(tmp_path / "predictions_by_patient.csv")[7]["p_clear"])
    assert got == pytest.approx(scores(7).softmax(1)[0, 1].item(), abs=1e-6)


@pytest.fixture(scope="module")
def outline(study):
    shape = shapely.box(24, 0, 56, 20).__geo_interface__
    (study / "outline.geojson").write_text(json.dumps(shape))
    lines = [f"{slide(study, i)},{i // 2 % 2},outline.geojson" for i in range(8)]
    (study / "masked.csv").write_text("\n".join(["file,label,mask", *lines]))
    return study / "masked.csv"


@pytest.mark.parametrize(("freeze", "head"), [("all", "mean"), ("all", "attention"), ("1", "mean")])
def test_cached_features_change_no_result(freeze, head, outline, tmp_path):
    settings = QUICK | {"freeze": freeze, "head": head, "augment": ("flips",), "epochs": 3}
    js.train.fit(outline, tmp_path / "a", **settings)
    with (
        mock.patch("shutil.disk_usage") as usage,
        pytest.warns(UserWarning, match="too little room"),
    ):
        usage.return_value.free = 0
        js.train.fit(outline, tmp_path / "b", **settings)
    assert any((tmp_path / "a/cache").iterdir()) and not any((tmp_path / "b/cache").iterdir())
    got, want = (tensors(tmp_path / name / "last.safetensors") for name in "ab")
    assert "optimizer.m.backbone.0.weight" not in got
    assert ("optimizer.m.backbone.2.weight" in got) == (freeze != "all")
    for name in (name for name in want if name.startswith("optimizer.m.")):
        assert_close(got[name].numpy(), want[name].numpy(), TOLERANCE["float32"])


def test_the_cache_is_used_only_for_what_is_the_same(study, outline, tmp_path):
    settings = QUICK | {
        "freeze": "all",
        "augment": "none",
        "cache": tmp_path / "cache",
        "epochs": 1,
    }
    names = iter("abcdefgh")

    def added(table=outline, **changes):
        before = COUNTS["forward tiles"], len(list(tmp_path.glob("cache/*")))
        js.train.fit(table, tmp_path / next(names), **settings | changes)
        count = len(list(tmp_path.glob("cache/*"))) - before[1]
        assert (COUNTS["forward tiles"] > before[0]) == (count > 0)
        return count

    assert added() == 8 and added(epochs=3, head_lr=1, split_seed=1) == 0
    assert added(seed=1) == added(dtype="bfloat16") == added(head="max") == 8  # other weights first
    text = outline.read_text().replace("outline.geojson", "", 1).replace("s.7.png", "../0/s.9.png")
    (study / "changed.csv").write_text(text)
    assert added(study / "changed.csv") == 2


def test_a_slide_that_is_replaced_leaves_nothing_in_the_cache(study, tmp_path):
    for i in range(4):
        shutil.copy(slide(study, i), tmp_path / f"{i}.png")
    (table := tmp_path / "t.csv").write_text("file,label\n0,a\n1,a\n2,b\n3,b")
    settings = QUICK | {"freeze": "all", "augment": "none"}
    (own,) = prepare(table, Folder(tmp_path / "run"), False, settings).runs
    for i in range(4):
        shutil.copy(slide(study, i + 4), tmp_path / f"{i}.png")
    with pytest.raises(ValueError, match="was replaced during the run"):
        Training(own).run()
    assert not list(tmp_path.glob("run/cache/*"))


def test_patience_stops_a_run_that_does_not_improve(study, tmp_path):
    assert len(fit(study, tmp_path, epochs=9, patience=2, lr=0, head_lr=0)) == 3
    assert len(js.train.fit(study / "study.xlsx", tmp_path, resume=True, model=MODEL)) == 3
    assert len(fit(study, tmp_path, resume=True, epochs=9, patience=3, lr=0, head_lr=0)) == 4


def test_a_model_that_pools_by_itself_is_taken_as_it_is(study, tmp_path):
    """The model's dropout acts in training alone."""
    fit(study, tmp_path, model=(model := f"{OWN}:Pooled"), head="attention")
    assert not [name for name in tensors(tmp_path / "best.safetensors") if name.startswith("head")]
    predictor = js.train.Predictor(tmp_path, model=model)
    assert len({predictor.predict(slide(study, 0)).probabilities["clear"] for _ in range(4)}) == 1
    assert run("explain", tmp_path, slide(study, 2), "--model", model, "--geojson") == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": f"{OWN}:rolls"}, "roll"),
        ({"model": f"{OWN}:Absent"}, "has no Absent"),
        ({"model": "gone.py:Net"}, "no file gone.py"),
        ({"model": f"{OWN}:Pooled", "head": "max"}, "must give a map"),
        ({"freeze": "layer9", "folds": 3}, "all, or one of 0, 1"),
        ({"folds": 3, "fold": (1, 3)}, "Pass one of them"),
        ({"folds": 7}, "7 folds need"),
        ({"crop": 64}, "crop does not apply to the task classes"),
        ({"bag": "patient", "patient_column": "split"}, "row 5: gives patient train another label"),
    ],
)
def test_refusals(settings, message, study, tmp_path):
    with pytest.raises((ValueError, OSError), match=message):
        fit(study, tmp_path / "run", **settings)
    assert not list(tmp_path.glob("run/*"))


def test_bags_are_weighed_and_not_their_slides(study, tmp_path):
    lines = [f"{slide(study, i)},{i > 3},{min(i, 4 + i % 4)}" for i in range(16)]
    (tmp_path / "t.csv").write_text("\n".join(["file,label,patient", *lines]))
    settings = QUICK | {"bag": "patient", "fold": (1, 2), "inner_split": False}
    (own,) = prepare(tmp_path / "t.csv", Folder(tmp_path / "run"), False, settings).runs
    assert own.description.task.weights == [1, 1]


def test_two_tables_keep_their_own_slides_and_patients(study, folds, tmp_path):
    for name, number in (("a", 0), ("b", 2)):
        (tmp_path / name).mkdir()
        shutil.copy(slide(study, number), tmp_path / name / "1.png")
        (tmp_path / name / "t.csv").write_text("file,patient\n1,1")
    flags = "--model", MODEL, "--out", tmp_path / "p.csv", "--embeddings", tmp_path / "e.npz"
    assert run("predict", folds, tmp_path / "a/t.csv", tmp_path / "b/t.csv", *flags) == 0
    assert len({row["p_clear"] for row in rows(tmp_path / "p_by_patient.csv")}) == 2
    assert len(set(np.load(tmp_path / "e.npz")["files"])) == 2


def test_folds_never_share_a_layer_that_is_made_on_import(study, tmp_path):
    (tmp_path / "my_layers.py").write_text(f"{OWN.read_text()}\nbody = features()")
    (tmp_path / "net.py").write_text("from my_layers import body")
    model = f"{tmp_path}/net.py:body"
    fit(study, tmp_path / "both", model=model, folds=3, epochs=1)
    fit(study, tmp_path / "second", model=model, fold=(2, 3), epochs=1)
    assert rows(tmp_path / "both/fold_2/metrics.csv") == rows(tmp_path / "second/metrics.csv")
