"""Norms, the smoothed loss and whitening, against PyTorch and NumPy."""

from unittest import mock

import jittor as jt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from jt_stream.recipe import norms
from tests.compare import JITTOR_CONSTANTS, TOLERANCE, assert_close, assert_equal, gradients, to_var
from tests.pytorch import EPS, in_pytorch, tensors
from tests.whole import assert_agree, in_jittor, randomise

kit = js.train


@pytest.mark.parametrize("by_jittor", [False, True], ids=["kernel", "as on a GPU"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("ghost", "size", "relu"), [(2, (5, 7), True), (3, (1, 1), False), (8, (33, 40), True)]
)
def test_ghost_batch_norm(ghost, size, relu, training, by_jittor, rng):
    layer = randomise(kit.GhostBatchNorm(3, ghost, momentum=0.25, relu=relu), rng)
    layer.is_train, pixels, p = training, rng.normal(0.5, 2, (6, 3, *size)), tensors(layer)

    def reference(p, x):
        running = (None, None) if training else (p["running_mean"], p["running_var"])
        parts = [
            F.batch_norm(part, *running, p["weight"], p["bias"], training, eps=EPS)
            for part in x.split(ghost)
        ]
        return torch.cat(parts).relu() if relu else torch.cat(parts)

    with mock.patch.object(norms, "on_gpu", return_value=by_jittor):
        got = in_jittor(layer, layer, pixels)
    tolerance = JITTOR_CONSTANTS if by_jittor else TOLERANCE["float64"]
    assert_agree(got, in_pytorch(reference, p, pixels), tolerance)
    parts = pixels.reshape(-1, min(ghost, 6), 3, np.prod(size))
    for name, seen in (("running_mean", parts.mean((1, 3))), ("running_var", parts.var((1, 3)))):
        old = p[name].numpy()
        assert_close(getattr(layer, name), old + (seen.mean(0) - old) * training / 4, tolerance)


def test_a_small_spread_around_a_large_mean(rng):
    x = rng.normal(1000, 0.1, (4, 2, 30, 30)).astype(np.float32)
    want = F.batch_norm(torch.tensor(x).double(), None, None, training=True, eps=EPS)
    assert_close(kit.BatchNorm(2)(jt.array(x)), want.numpy(), 1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_running_statistics_keep_a_bad_value_to_itself(value):
    layer, pixels = kit.BatchNorm(2, eps=3), np.zeros((4, 2, 3, 3), np.float32)
    layer.is_train, pixels[1, 1, 1, 1] = False, value
    x = jt.array(pixels)
    assert_equal(gradients(layer(x), np.ones(x.shape), [x])[0], np.full(pixels.shape, 0.5))


def test_frozen_parts_keep_their_values():
    layer = kit.BatchNorm(2, scale=0.5, shift=-1, freeze_scale=True)
    layer.eval(), layer.train()
    assert layer.weight.is_stop_grad() and not layer.bias.is_stop_grad()
    assert_equal(layer.weight, np.full(2, 0.5)), assert_equal(layer.bias, np.full(2, -1))


def test_shapes_that_do_not_fit():
    with pytest.raises(ValueError, match="6 does not divide into ghost batches of 4"):
        kit.GhostBatchNorm(2, 4)(jt.empty((6, 2, 3, 3)))
    with pytest.raises(ValueError, match=r"takes \(N, 2"):
        kit.BatchNorm(2)(jt.empty((6, 3, 3, 3)))
    with pytest.raises(js.UnstreamableError, match="ghost_size=1"):
        js.Stream(kit.GhostBatchNorm(2, 1))(np.zeros((2, 2, 9, 9), np.float32))


def test_recomputed_statistics(rng):
    model = nn.Sequential(nn.Dropout(0.5, is_train=True), randomise(kit.BatchNorm(3), rng))
    parts = [rng.normal(n, 2, (n, 3, 4, 5)) for n in (4, 4, 2)]
    kit.recompute_norm_stats(model, [(to_var(x, "float64"), None) for x in parts])
    for name, measure in (("running_mean", np.mean), ("running_var", np.var)):
        want = np.average([measure(x, (0, 2, 3)) for x in parts], 0, (4, 4, 2))
        assert_close(getattr(model[1], name), want, TOLERANCE["float64"])
    assert model[0].is_train and model[1].momentum == 0.1 and not model[1].weight.is_stop_grad()


def test_label_smoothing(rng):
    scores, labels = rng.normal(0, 30, (5, 4)), np.array([0, 3, 1, 1, 2])
    want = in_pytorch(
        lambda _, x: F.cross_entropy(x, torch.tensor(labels), label_smoothing=0.25), {}, scores
    )
    got = in_jittor(lambda x: kit.cross_entropy(x, jt.array(labels), 0.25), nn.Identity(), scores)
    assert_agree(got, want, JITTOR_CONSTANTS)


def test_whitened_patches_are_uncorrelated(rng):
    images = rng.normal(1, 1, (50, 2, 9, 11)).cumsum(3)
    layer = kit.whitening_conv(images, 3, eps=0.5)
    weight, bias = (torch.tensor(p.numpy()).double() for p in (layer.weight, layer.bias))
    out = F.conv2d(torch.tensor(images), weight, bias).transpose(0, 1).flatten(1)
    patches = F.unfold(torch.tensor(images), 3).transpose(0, 1).flatten(1)
    values = torch.linalg.eigvalsh(patches.cov(correction=0)).flip(0)
    assert_close(out.cov(correction=0).numpy(), np.diag(values / (values + 0.5)), 1e-5)
    assert out.mean(1).abs().max() < 1e-5
    assert all(p.is_stop_grad() for p in layer.parameters()) and layer.padding == (1, 1)
