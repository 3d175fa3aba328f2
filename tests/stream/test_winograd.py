"""Winograd's algorithm inside a Stream: seams, epilogues, flat regions and ties."""

import jittor as jt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from tests import pytorch
from tests.compare import TOLERANCE, WINOGRAD, assert_close, gradients, to_array, to_var
from tests.rig.poison import poisoned_arenas
from tests.whole import Net, assert_agree, in_jittor, randomise

VOLUME = 2, 17, 13, 18, 31


def network(rng, head=lambda x: x):
    def execute(self, x):
        x = nn.relu(self.a(x))
        return head(self.d(nn.relu(self.c(nn.relu(self.b(x))) + x)))

    layers = {"a": (3, 24, 3, 2), "b": (24, 40, 3, 1), "c": (40, 24, 3, 1), "d": (24, 24, 3, 1)}
    module = Net(execute, **{name: nn.Conv(*shape, 1) for name, shape in layers.items()})
    return randomise(module, rng, "float32")


def in_pytorch(module, pixels, upstream):
    """Return the output, and the gradients of the image and the parameters, in float64."""
    x = torch.tensor(pixels, requires_grad=True)
    p = {k: torch.tensor(to_array(v), requires_grad=True) for k, v in module.named_parameters()}

    def conv(name, x):
        return F.conv2d(x, p[f"{name}.weight"], p[f"{name}.bias"], 1 + (name == "a"), 1)

    skip = conv("a", x).relu()
    y = conv("d", (conv("c", conv("b", skip).relu()) + skip).relu())
    grads = torch.autograd.grad(y, [x, *p.values()], torch.tensor(upstream(y.detach().numpy())))
    return [value.detach().numpy() for value in (y, *grads)]


def fast_layers(stream, shape):
    return str(stream.plan(shape).graph).count("winograd")


@pytest.mark.parametrize("tile", [32, (26, 50), (6, 200)])
def test_any_tile_matches_pytorch(tile, rng):
    module, pixels = network(rng), rng.normal(size=(2, 3, 61, 107))
    upstream, image = rng.normal(size=(2, 24, 31, 54)), to_var(pixels, "float32")
    stream = js.Stream(module, tile)
    assert fast_layers(stream, pixels.shape) == 3
    with poisoned_arenas():
        y = stream(image)
        got = y, *gradients(y, upstream, [image, *dict(module.named_parameters()).values()])
    for ours, theirs in zip(got, in_pytorch(module, pixels, lambda _: upstream), strict=True):
        assert_close(ours, theirs, TOLERANCE["float32"])


def test_the_switch_and_float64_are_direct(monkeypatch, rng):
    module = network(rng)
    assert not fast_layers(js.Stream(randomise(network(rng), rng, "float64")), (3, 99, 99))
    monkeypatch.setenv("JT_STREAM_WINOGRAD", "0")
    assert not fast_layers(js.Stream(module), (3, 99, 99))


def test_before_a_norm_of_a_faint_image_it_errs_little_more_than_direct(monkeypatch, rng):
    module = nn.Sequential(nn.Conv(16, 24, 3), nn.BatchNorm(24, affine=False))
    stream, found = js.Stream(randomise(module, rng, "float32"), 40), []
    pixels = (100 + rng.normal(size=(1, 16, 50, 70))).astype(np.float32)
    y = F.conv2d(torch.tensor(pixels).double(), torch.tensor(to_array(module[0].weight)))
    want = F.instance_norm(y).numpy()
    for switch in "10":
        monkeypatch.setenv("JT_STREAM_WINOGRAD", switch)
        assert fast_layers(stream, pixels.shape) == int(switch)
        found.append(np.linalg.norm(stream(pixels).numpy() - want) / np.linalg.norm(want))
    assert found[0] < 2 * found[1] < TOLERANCE["float32"]


@pytest.mark.parametrize(("depth", "pad", "tile"), [(3, 1, 12), (3, 2, (40, 20, 60)), (2, 0, 60)])
def test_a_volume_matches_pytorch_and_nan_keeps_to_its_windows(depth, pad, tile, rng):
    layers = (js.nn.Conv3d(*own, (depth, 3, 3), 1, (pad, 1, 1)) for own in ((17, 33), (33, 24)))
    module, voxels = randomise(nn.Sequential(*layers), rng, "float32"), rng.normal(size=VOLUME)
    stream = js.Stream(module, tile)
    assert fast_layers(stream, VOLUME) == 2

    def reference(p, x):
        for name in "01":
            x = F.conv3d(x, p[f"{name}.weight"], p[f"{name}.bias"], 1, (pad, 1, 1))
        return x

    with poisoned_arenas():
        got = in_jittor(stream, module, voxels, "float32")
    assert_agree(got, pytorch.in_pytorch(reference, pytorch.tensors(module), voxels), WINOGRAD)
    voxels[1, 3, 6, 9, 20] = np.nan
    want = reference(pytorch.tensors(module), torch.tensor(voxels)).isnan().numpy()
    np.testing.assert_array_equal(np.isnan(stream(voxels.astype(np.float32)).numpy()), want)


def test_cells_are_whole_blocks_where_that_costs_little(rng):
    def step(tile):
        return str(js.Stream(network(rng), tile).plan((3, 999, 999))).split(" pixels apart")[0][-3:]

    assert [int(step(tile)) for tile in (102, 104, 22)] == [96, 104, 22]


@pytest.mark.parametrize("tile", [48, (68, 9), (23, 64)])
def test_a_flat_image_stays_flat(tile, rng):
    module = nn.Sequential(nn.Conv(3, 32, 1), nn.Conv(32, 32, 3), nn.Conv(32, 24, 3))
    stream = js.Stream(randomise(module, rng, "float32"), tile)
    assert fast_layers(stream, (2, 3, 70, 71)) == 2
    y = stream(np.full((2, 3, 70, 71), 0.7, np.float32)).numpy()
    np.testing.assert_array_equal(y, np.broadcast_to(y[:1, :, :1, :1], y.shape))


def on_glass(rng):
    """Return a flat image with a faint speck. Many channels peak on its background."""
    pixels = np.full((1, 3, 90, 120), 2.0)
    pixels[..., 41:46, 50:57] -= rng.random((3, 5, 7))
    return pixels


def test_layers_that_feed_a_maximum_keep_its_ties(rng):
    module, pixels = network(rng, lambda y: y.max([2, 3])), on_glass(rng)

    def ties(y):
        tied = y >= y.max((2, 3), keepdims=True) - 1e-12
        assert tied.sum((2, 3)).max() > 30
        return tied.astype(float)

    parameters = list(dict(module.named_parameters()).values())
    got = jt.grad(js.Stream(module, 40)(pixels.astype(np.float32)).sum(), parameters)
    for ours, theirs in zip(got, in_pytorch(module, pixels, ties)[2:], strict=True):
        assert_close(ours, theirs, TOLERANCE["float32"])


@pytest.mark.parametrize("tile", [40, (26, 200)])
def test_a_maximum_outside_the_stream_keeps_its_ties(tile, rng):
    module, pixels = network(rng), on_glass(rng)

    def ties(y):
        return (y >= y.max((2, 3), keepdims=True) - 1e-12).astype(float)

    stream = js.Stream(module, tile)
    assert fast_layers(stream, pixels.shape) == 3
    parameters = list(dict(module.named_parameters()).values())
    got = jt.grad(stream(pixels.astype(np.float32)).max([2, 3]).sum(), parameters)
    for ours, theirs in zip(got, in_pytorch(module, pixels, ties)[2:], strict=True):
        assert_close(ours, theirs, TOLERANCE["float32"])


def test_broken_ties_of_a_repeating_pattern_are_refused(rng):
    module = network(rng)
    stream, pixels = js.Stream(module, 40), np.tile(rng.random((1, 3, 6, 6), "f"), (15, 20))
    with pytest.raises(FloatingPointError, match="maximum inside the streamed module"):
        jt.grad(stream(pixels).max([2, 3]).sum(), module.parameters())
    jt.grad(stream(pixels).mean([2, 3]).sum(), module.parameters())


def test_a_black_background_without_biases_passes_no_gradient(rng):
    module, pixels = network(rng), on_glass(rng) - 2
    for name in "abcd":
        getattr(module, name).bias.assign(jt.zeros_like(getattr(module, name).bias))
    image = to_var(pixels, "float32")
    y = js.Stream(module, 40)(image)
    got = y, *jt.grad(y.sum(), [image, *dict(module.named_parameters()).values()])
    want = in_pytorch(module, pixels, np.ones_like)
    np.testing.assert_array_equal(y.numpy() == 0, want[0] == 0)
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours, theirs, TOLERANCE["float32"])


def test_zeros_around_a_blob_in_a_volume_stay_zeros(rng):
    conv = randomise(js.nn.Conv3d(17, 24, 3, 1, 1, bias=False), rng, "float32")
    voxels = np.zeros(VOLUME)
    voxels[:, :, 5:8, 6:11, 9:14] = rng.normal(size=(2, 17, 1, 5, 1))  # flat across, in places
    want = F.conv3d(torch.tensor(voxels), torch.tensor(to_array(conv.weight)), None, 1, 1).numpy()
    got = js.Stream(conv, 20)(voxels.astype(np.float32)).numpy()
    np.testing.assert_array_equal(got == 0, want == 0)
    assert_close(got, want, TOLERANCE["float32"])


def test_a_nan_spreads_as_in_the_whole_image(rng):
    module, pixels = network(rng), rng.normal(size=(1, 3, 61, 107))
    pixels[0, 1, 30, 31] = pixels[0, 0, 60, 64] = np.nan
    want = in_pytorch(module, pixels, np.zeros_like)[0]
    got = to_array(js.Stream(module, 32)(pixels.astype(np.float32)))
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert_close(np.nan_to_num(got), np.nan_to_num(want), TOLERANCE["float32"])


def test_small_values_under_a_mask_keep_their_accuracy(rng):
    module, pixels = network(rng), rng.normal(size=(1, 3, 96, 128)) * 1e-5
    for name in "abcd":
        getattr(module, name).bias.assign(jt.zeros_like(getattr(module, name).bias))
    mask = rng.random((12, 16)) < 0.15
    got = js.Stream(module, 32, mask=mask)(pixels.astype(np.float32))
    want = in_pytorch(module, pixels, np.zeros_like)[0] * np.kron(mask, np.ones((4, 4)))
    assert_close(got, want, TOLERANCE["float32"])


def test_a_loss_may_convolve_its_target(rng):
    module, features = nn.Conv(3, 3, 1), network(rng)
    pixels, target = rng.normal(size=(2, 1, 3, 61, 70))

    def loss(y, target):
        return ((features(y) - features(target)) ** 2).mean()

    got = js.Stream(module, 32)(pixels.astype("f"), target=target.astype("f"), loss=loss)
    y = np.einsum("oc,nchw->nohw", to_array(module.weight)[..., 0, 0], pixels)
    y += to_array(module.bias)[:, None, None]
    ours, theirs = (in_pytorch(features, x, np.zeros_like)[0] for x in (y, target))
    assert got.item() == pytest.approx(((ours - theirs) ** 2).mean(), TOLERANCE["float32"])
