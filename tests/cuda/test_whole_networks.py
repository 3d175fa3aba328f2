"""Whole networks on the CUDA path with real numbers, from its kernels on the host."""

import contextlib
import json
from unittest import mock

import jittor as jt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import jt_stream as js
from jt_stream.stream.counters import counting
from jt_stream.study.run import study
from tests.compare import TOLERANCE, to_var
from tests.pytorch import tensors
from tests.rig.gpu import late_gpu
from tests.rig.in_process import InProcess, float64_by_library
from tests.stream import test_random_graphs as random_graphs
from tests.study.commands import rows, run
from tests.whole import assert_same, numpy_layers, randomise, results, trainables

#: The layers whose maps cuDNN's frames hold, and those that stand between them.
FRAMED = "conv", "same_conv", "branches", "crop", "pool", "pad", "norm", "transposed", "join"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return InProcess(tmp_path_factory.mktemp("in_process"))


@pytest.mark.parametrize("compare", [random_graphs.compare_whole, random_graphs.compare_masked])
@settings(max_examples=15, phases=[Phase.generate])  # shrinking would take minutes
@given(data=st.data())
def test_random_networks_in_frames(host, compare, data):
    with host.installed(), float64_by_library(), jt.flag_scope(no_fuse=1):
        compare(data.draw, FRAMED)


@pytest.mark.parametrize("width", [1, 9])
def test_a_stride_along_an_axis_of_one_position(host, width, rng):
    module = randomise(jt.nn.Sequential(jt.nn.Conv(2, 1, (1, 2), (2, 1), (0, 1))), rng)
    image = to_var(rng.normal(size=(1, 2, 1, width)), "float64")
    with numpy_layers():
        want = results(module, module, image)
    with host.installed(), float64_by_library():
        got = results(js.Stream(module, 3, mask=np.ones((1, width), bool)), module, image)
    assert_same(got, want, TOLERANCE["float64"])


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    """A context with optimised kernels, and transfers that are as late as CUDA allows."""
    rig = InProcess(tmp_path_factory.mktemp("optimised"), optimised=True)

    @contextlib.contextmanager
    def installed():
        with rig.installed(), late_gpu(2**24, workspace=2**25), counting() as done:
            yield done

    return installed


def unet3d(p, x):
    def twice(x, name, stride=1):
        for conv, norm, step in ((0, 1, stride), (3, 4, 1)):
            x = F.conv3d(x, p[f"{name}.{conv}.weight"], None, step, 1)
            x = F.instance_norm(x, weight=p[f"{name}.{norm}.weight"], bias=p[f"{name}.{norm}.bias"])
            x = F.leaky_relu(x, 0.01)
        return x

    skips = [x := twice(x, f"down.{level}", 2 if level else 1) for level in range(5)][:-1]
    for level in range(4):
        x = F.conv_transpose3d(x, p[f"up.{level}.weight"], None, 2)
        x = twice(torch.cat([skips.pop(), x], 1), f"join.{level}")
    return F.conv3d(x, p["head.weight"], p["head.bias"])


@pytest.mark.slow
def test_a_unet3d_step_in_bfloat16_errs_no_more_than_autocast(gpu, rng):
    jt.set_global_seed(0)
    model, voxels = js.models.unet3d(num_classes=2), rng.normal(size=(1, 1, 32, 32, 48))
    labels, learned = (voxels[:, 0] > 0.5).astype(np.uint8), trainables(model)

    def in_pytorch(autocast):
        p = {k: v.detach().float().requires_grad_() for k, v in tensors(model).items()}
        with torch.autocast("cpu", torch.bfloat16, autocast):
            scores = unet3d(p, torch.tensor(voxels).float())
            loss = F.cross_entropy(scores, torch.tensor(labels).long())
        return torch.autograd.grad(loss, [p[name] for name in learned])

    with gpu() as done:
        stream = js.Stream(model, (32, 16, 32), dtype="bfloat16")
        loss = stream(voxels, target=labels, loss=jt.nn.cross_entropy_loss)
        grads = jt.fetch_sync(jt.grad(loss, list(learned.values()), False))
    assert done["calls of library_filter_grad"] and not done["calls of filter_grad"]
    ours, theirs, want = (
        np.concatenate([np.ravel(grad) for grad in own])
        for own in (grads, in_pytorch(True), in_pytorch(False))
    )
    errors = [np.linalg.norm(own - want) / np.linalg.norm(want) for own in (ours, theirs)]
    print("our error and autocast's:", errors)
    assert errors[0] <= 1.1 * errors[1] < 0.5


@pytest.mark.slow
@pytest.mark.usefixtures("published_resnet18")
def test_train_takes_bfloat16_and_follows_the_cpu(gpu, slide_path, tmp_path):
    """ResNet-18 with its published weights learns from parts of a real slide."""
    image, lines = js.open_image(slide_path), ["slide,label,split"]
    for number, (top, label) in enumerate([(900, "a"), (2000, "b"), (1100, "a"), (2200, "b")]):
        part = image.read(top, 1000, 96, 128).transpose(1, 2, 0)
        np.save(tmp_path / f"{number}.npy", part)
        lines.append(f"{number}.npy,{label},{'train' if number < 2 else 'validation'}")
    (table := tmp_path / "table.csv").write_text("\n".join(lines))
    flags = "--epochs", 3, "--tile", 64, "--augment", "none", "--head-lr", 0.01
    assert run("train", table, "--out", tmp_path / "cpu", *flags) == 0
    with gpu() as done, mock.patch.object(study, "has_bfloat16", lambda: True):
        assert run("train", table, "--out", tmp_path / "gpu", *flags) == 0
    assert done["calls of library_filter_grad"] and not done["calls of filter_grad"]
    assert json.loads((tmp_path / "gpu/run.json").read_text())["settings"]["dtype"] == "bfloat16"
    got, want = (
        [float(row["train_loss"]) for row in rows(tmp_path / own / "metrics.csv")]
        for own in ("gpu", "cpu")
    )
    print("losses:", got, want)
    assert got[-1] < got[0]
    np.testing.assert_allclose(got, want, atol=0.05)
