"""An exported backbone computes in timm what it did in the run."""

import re

import numpy as np
import PIL.Image
import pytest
import torch

import jt_stream as js

# isort: split
from jittor import nn

from jt_stream.models.catalogue import CATALOGUE, backbone
from jt_stream.models.config import Config
from jt_stream.models.stages import split_after
from tests.compare import TOLERANCE, assert_close
from tests.study.commands import run, tensors

NAMED_AS_IN_TIMM = (
    "resnet50",
    "efficientnet_b0",
    "convnext_tiny",
    "convnextv2_tiny",
    "inception_next_tiny",
)


@pytest.mark.parametrize(
    ("model", "name", "freeze"),
    [
        ("resnet18", "resnet18", "layer3"),
        ("mobilenet_v2", "mobilenetv2_100", "all"),
        ("mobilenet_v3_small", "mobilenetv3_small_100", "all"),
        *((name, name, "all") for name in NAMED_AS_IN_TIMM),
    ],
)
def test_it_loads_in_timm(model, name, freeze, timm, rng, tmp_path):
    pixels = rng.integers(0, 256, (4, 64, 96, 3), np.uint8)
    for i, own in enumerate(pixels):
        PIL.Image.fromarray(own).save(tmp_path / f"{i}.png")
    (table := tmp_path / "labels.csv").write_text("file,label\n0,a\n1,b\n2,a\n3,b")
    torch.manual_seed(0)
    timm.models._hub.save_for_hf(
        timm.create_model(name), tmp_path / "start", safe_serialization=True
    )
    settings = {"model": model, "freeze": freeze, "epochs": 1, "warmup": 0, "augment": ()}
    js.train.fit(table, tmp_path / "run", weights=tmp_path / "start", head="mean", **settings)
    assert run("export", tmp_path / "run") == 0
    theirs = timm.create_model(f"local-dir:{tmp_path / 'run/export'}", pretrained=True).eval()
    mean, std = (np.array(theirs.pretrained_cfg[key]) for key in ("mean", "std"))
    want = theirs.double().forward_features(
        torch.tensor((pixels[:1] / 255 - mean) / std).permute(0, 3, 1, 2)
    )
    got = js.train.Predictor(tmp_path / "run").predict(tmp_path / "0.png").embedding
    assert_close(got, want[0].mean((1, 2)).detach().numpy(), TOLERANCE["float32"])
    before, after = (
        tensors(tmp_path / own / "model.safetensors") for own in ("start", "run/export")
    )
    moved = {key.partition(".")[0] for key in after if not after[key].equal(before[key])}
    assert moved == (set() if freeze == "all" else {"layer4"})
    js.models.create(model, tmp_path / "run/export", new_head=True)
    if model not in NAMED_AS_IN_TIMM:  # for those, loading is all that could differ
        js.train.fit(table, tmp_path / "again", weights=tmp_path / "run/export", **settings)


@pytest.mark.parametrize("name", [name for name, entry in CATALOGUE.items() if entry.repository])
def test_the_stages_make_up_the_backbone(name):
    model = backbone(name, Config(), 3)
    before, after = split_after(model, "stage2")
    chained = js.Stream(js.freeze_norm_stats(nn.Sequential(*before, *after)))
    model.execute = model.forward_features
    shape = (1, 3, *[64] * (2 + name.endswith("3d")))
    graphs = (str(own.plan(shape).graph) for own in (chained, js.Stream(model)))
    assert len({re.sub(r"[\w.]+\.[a-z_]+", "parameter", text) for text in graphs}) == 1
