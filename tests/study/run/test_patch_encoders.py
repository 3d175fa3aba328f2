"""Patch encoders and stored features, from a table to predictions, maps and an export."""

import json
import runpy
import shutil

import h5py
import numpy as np
import pytest
import safetensors.torch
import shapely
import tifffile
import torch
import torch.nn.functional as F
from huggingface_hub.errors import GatedRepoError

import jt_stream as js
from jt_stream.study.run.trainer import Training
from jt_stream.torch.patches import Patches
from tests.compare import TOLERANCE, assert_close
from tests.study.commands import rows, run, tensors

SIDE, MEAN, STD = 16, (0.7, 0.6, 0.7), (0.2, 0.25, 0.15)
QUICK = {"epochs": 2, "batch": 2, "head_lr": 0.02, "mpp": 1, "tile": 5}


def pixels_of(number):
    """Tissue with glass at its left. Odd slides have a green spot from row 16 and column 48."""
    pixels = np.random.default_rng(number).normal((200, 120, 170), 8, (48, 112, 3))
    pixels[:, :24] = 250
    pixels[16:32, 48:64] += np.multiply((-150, 80, -120), number % 2)
    return pixels.clip(0, 255).astype(np.uint8)


def patches_of(number):
    x = (torch.tensor(pixels_of(number)) / 255.0 - torch.tensor(MEAN)) / torch.tensor(STD)
    return x[:, SIDE:].unfold(0, SIDE, SIDE).unfold(1, SIDE, SIDE).flatten(0, 1)


@pytest.fixture(scope="module")
def study(tmp_path_factory, timm):
    """Slides at half a micrometre, a ViT of transformers, and one of timm's like Virchow."""
    import transformers

    folder, lines = tmp_path_factory.mktemp("patches"), ["slide_id,label,patient,time,event"]
    for i in range(10):
        fine = pixels_of(i).repeat(2, 0).repeat(2, 1)
        with tifffile.TiffWriter(folder / f"s{i}.tif") as file:
            file.write(fine, subifds=1, resolution=(2e4, 2e4), resolutionunit="centimeter")
            file.write(pixels_of(i), subfiletype=1)
        lines.append(f"s{i}.tif,{'ab'[i % 2]},p{i // 4}{i % 2},{5 + i // 4 + 9 * (i % 2)},1")
    (folder / "t.csv").write_text("\n".join(lines))
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        **sizes, intermediate_size=24, image_size=SIDE, patch_size=8, hidden_dropout_prob=0.1
    )
    transformers.ViTModel(config, add_pooling_layer=False).save_pretrained(folder / "vit")
    stated = {"size": {"height": SIDE, "width": SIDE}, "image_mean": MEAN, "image_std": STD}
    (folder / "vit/preprocessor_config.json").write_text(json.dumps(stated))
    (folder / "gated").mkdir()
    safetensors.torch.save_file(gated(timm).state_dict(), folder / "gated/model.safetensors")
    stated = {"input_size": [3, SIDE, SIDE], "mean": MEAN, "std": STD, "fixed_input_size": True}
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 0, "model_args": SMALL}
    (folder / "gated/config.json").write_text(json.dumps(config | {"pretrained_cfg": stated}))
    return folder


SMALL = {"patch_size": 8, "embed_dim": 12, "depth": 2, "global_pool": "", "img_size": SIDE}


def gated(timm):
    torch.manual_seed(0)
    layers = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU, "init_values": 0.5}
    return timm.create_model("vit_tiny_patch16_224", num_classes=0, **SMALL, **layers).eval()


def fit(study, out, model="vit", **settings):
    return js.train.fit(study / "t.csv", out, model=str(study / model), **QUICK | settings)


@pytest.fixture(scope="module")
def frozen(study):
    calls, forward = [], Patches.forward
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(Patches, "forward", lambda *given: calls.append(1) or forward(*given))
        fit(study, study / "frozen", "gated", folds=2, epoch_steps=10, inner_split=False)
    assert len(calls) == 10  # once for each slide, whatever the fold and the epoch
    return study / "frozen"


def test_frozen_features_are_the_encoders_own_and_other_tools_can_read_them(frozen, study, timm):
    assert not any("backbone" in key for key in tensors(frozen / "fold_1/last.safetensors"))
    assert run("predict", frozen, study / "t.csv", "--embeddings", study / "features") == 0
    assert [row["prediction"] for row in rows(frozen / "predictions.csv")] == ["a", "b"] * 5
    with h5py.File(study / "features/s3.h5") as file, torch.no_grad():
        tokens = gated(timm)(patches_of(3))
        want = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
        assert_close(file["features"][:], want.numpy(), TOLERANCE["float32"])
        corners = [[x, y] for y in (0, 32, 64) for x in range(32, 224, 32)]
        assert file["coords"][:].tolist() == corners
        assert file["coords"].attrs["patch_size_level0"] == 32


def assert_finds_the_spot(folder, file, out):
    assert run("explain", folder, file, "--out", out / "a.png", "--geojson", "--tiff") == 0
    strongest = json.loads((out / "a.geojson").read_text())["features"][0]["geometry"]
    assert shapely.geometry.shape(strongest).contains(shapely.box(96, 32, 128, 64))
    assert shapely.geometry.shape(strongest).area <= 3 * 32**2


def test_attention_finds_the_spot(frozen, study, tmp_path):
    assert_finds_the_spot(frozen, study / "s1.tif", tmp_path)


def exported_from(folder, x, **given):
    (place,) = js.train.export(folder, checkpoint="last", **given)
    return runpy.run_path(str(place / "model.py"))["load"]()(x)[0].detach().numpy()


def test_stored_features_train_predict_explain_and_export(frozen, study, tmp_path):
    flags = "--out", tmp_path / "p.csv", "--embeddings", tmp_path / "h5"
    assert run("predict", frozen, study / "t.csv", *flags) == 0
    with h5py.File(tmp_path / "h5/s1.h5", "r+") as file:
        file["coords"].attrs.clear()  # as CLAM leaves them
        features = torch.tensor(file["features"][:])[None]
    flags = "--features", tmp_path / "h5", "--head-lr", 0.01, "--bag", "patient"
    flags += "--epochs", 2, "--epoch-steps", 25, "--batch", 2
    out = tmp_path / "run"
    assert run("train", study / "t.csv", "--out", out, *flags) == 0
    assert run("evaluate", out, "--split", "validation") == 0
    assert run("predict", out, tmp_path / "h5", "--checkpoint", "last") == 0
    found = rows(out / "predictions.csv")
    assert [row["prediction"] for row in found] == ["a", "b"] * 5
    assert exported_from(out, features)[1] == pytest.approx(float(found[1]["p_b"]), abs=1e-5)
    assert_finds_the_spot(out, tmp_path / "h5/s1.h5", tmp_path)
    with h5py.File(tmp_path / "h5/s2.h5", "w") as file:
        file["features"], file["coords"] = np.zeros((3, 7)), np.zeros((3, 2))
    with h5py.File(tmp_path / "h5/s3.h5", "w") as file:
        file["coords"] = np.zeros((3, 2))
    with pytest.raises(ValueError, match=r"row 4: .*has 7 features.*\n.*row 5: .*has coords, with"):
        js.train.fit(study / "t.csv", tmp_path / "other", features=tmp_path / "h5")


def test_fine_tuning_has_the_gradient_of_all_patches(study, timm, tmp_path):
    """One step on every training slide, whose first moment is a tenth of the gradient."""
    still = {"lr": 0, "head_lr": 0, "epochs": 1, "batch": 9, "augment": (), "head": "mean"}
    fit(study, tmp_path, "gated", freeze="block1", class_weights="none", **still)
    weights, network = tensors(tmp_path / "last.safetensors"), gated(timm).double()
    learned = {key.split(".", 1)[1] for key in weights if key.startswith("backbone")}
    assert learned == {
        n for n, _ in network.named_parameters() if n.startswith(("blocks.1", "norm"))
    }
    trained = [i for i, row in enumerate(rows(tmp_path / "split.csv")) if row["split"] == "train"]
    tokens = torch.stack([network(patches_of(i).double()) for i in trained])
    pooled = torch.cat([tokens[:, :, 0], tokens[:, :, 1:].mean(2)], 2).mean(1)
    scores = F.linear(pooled, weights["head.linear.weight"], weights["head.linear.bias"])
    F.cross_entropy(scores, torch.tensor(trained) % 2).backward()
    moment = weights["optimizer.m.backbone.blocks.1.attn.qkv.weight"].numpy()
    assert_close(10 * moment, network.blocks[1].attn.qkv.weight.grad.numpy(), TOLERANCE["float32"])


def test_lora_resumes_to_the_same_bits_and_is_exported_whole(study, tmp_path, monkeypatch):
    def interrupted(self, batch):
        record(self, batch)
        if self.progress.epoch == 1:
            raise KeyboardInterrupt

    settings = {"lora": 2, "lr": 0.02, "mask": "none", "task": "survival", "bag": "patient"}
    shutil.copytree(study / "vit", tmp_path / "vit")
    fit(study, tmp_path / "whole", **settings)
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        record = Training._record
        patches.setattr(Training, "_record", interrupted)
        fit(study, tmp_path / "parts", tmp_path / "vit", checkpoint_every=0, **settings)
    (tmp_path / "vit").rename(moved := tmp_path / "moved")
    js.train.fit(study / "t.csv", tmp_path / "parts", resume=True, model=str(moved))
    first, second = (tensors(tmp_path / own / "last.safetensors") for own in ("whole", "parts"))
    assert all(first[key].equal(second[key]) for key in first)
    adapters = {key: own for key, own in first.items() if key.startswith("backbone")}
    assert adapters and all("lora_" in key and own.any() for key, own in adapters.items())
    found = js.train.Predictor(tmp_path / "whole", "last").predict(study / "s1.tif")
    x = torch.tensor(pixels_of(1)).permute(2, 0, 1)[None]
    got = exported_from(tmp_path / "whole", x)
    assert_close(got, np.array(list(found.probabilities.values())), TOLERANCE["float32"])
    with pytest.raises(ValueError, match="other weights or settings than when the run was started"):
        js.train.Predictor(tmp_path / "whole", model=str(tmp_path / "whole/export/encoder"))


def test_a_repositorys_code_is_never_run(study, tmp_path):
    shutil.copytree(study / "vit", tmp_path / "vit")
    (tmp_path / "vit/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "vit/config.json").read_text())
    config["auto_map"] = {"AutoModel": "own.Model", "AutoConfig": "own.Config"}
    (tmp_path / "vit/config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="needs code from its repository, which is never run"):
        fit(study, tmp_path / "run", tmp_path / "vit")
    assert not (tmp_path / "ran").exists()


def test_a_gated_repository_says_how_to_log_in(study, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(PermissionError, match=r"a/b is gated.*hf auth login"):
        js.train.fit(study / "t.csv", tmp_path, model="hf-hub:a/b")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "resnet18", "lora": 4}, "lora does not apply to resnet18"),
        ({"model": "a/b", "weights": "imagenet"}, "weights must be left out"),
        ({"features": ".", "mpp": 1}, "mpp does not apply to stored features"),
    ],
)
def test_settings_that_do_not_apply_are_refused(settings, message, study, tmp_path):
    with pytest.raises(ValueError, match=message):
        js.train.fit(study / "t.csv", tmp_path, **settings)
