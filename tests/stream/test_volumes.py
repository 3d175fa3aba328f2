"""What a Stream does beyond layers, on volumes and signals."""

from unittest import mock

import jittor as jt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from tests import small_unet
from tests.compare import HALF_NETWORK, TOLERANCE, assert_close
from tests.pytorch import in_pytorch, tensors
from tests.rig.poison import poisoned_arenas
from tests.volume_files import AFFINE, write_nifti
from tests.whole import Net, assert_agree, in_jittor, randomise

SHAPE, TILE = small_unet.SHAPE, small_unet.TILE
POLICY = "jt_stream.stream.plan.memory.policy"


@pytest.fixture
def unet(rng):
    return small_unet.network(rng)


@pytest.mark.parametrize("where", ["memory", "disk", "short disk", "retained"])
def test_a_unet_with_dice_and_cross_entropy(unet, rng, where):
    voxels, labels = rng.normal(size=SHAPE), rng.integers(0, 2, (SHAPE[0], *SHAPE[2:]))

    def loss(scores, truth):
        chances = nn.softmax(scores, 1)[:, 1]
        dice = 2 * (chances * (truth == 1)).sum() / (chances.sum() + (truth == 1).float64().sum())
        return nn.cross_entropy_loss(scores, truth) - dice

    def reference(p, x):
        scores, truth = small_unet.reference(p, x), torch.tensor(labels)
        chances = scores.softmax(1)[:, 1]
        return (
            F.cross_entropy(scores, truth) - 2 * (chances * truth).sum() / (chances + truth).sum()
        )

    stream = js.Stream(unet, TILE, memory="20GB" if where == "retained" else None)
    with mock.patch(f"{POLICY}.KEPT_IN_MEMORY", 0 if "disk" in where else 10**8), poisoned_arenas():
        usual = stream.plan(SHAPE)
        free = usual.scratch_bytes - 1 if where == "short disk" else 10**12
        with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=free)):
            assert (stream.plan(SHAPE).scratch_bytes < usual.scratch_bytes) == (free < 10**12)
            got = in_jittor(lambda x: stream(x, target=labels, loss=loss), unet, voxels)
    assert "reload" in str(usual.graph) and bool(usual.scratch_bytes) == ("disk" in where)
    assert_agree(got, in_pytorch(reference, tensors(unet), voxels))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(rng, dtype):
    module, voxels = small_unet.network(rng, "float32", nn.SiLU), rng.normal(size=SHAPE)
    got = in_jittor(js.Stream(module, TILE, dtype=dtype), module, voxels, "float32")
    want = in_pytorch(lambda p, x: small_unet.reference(p, x, F.silu), tensors(module), voxels)
    assert_agree(got, want, HALF_NETWORK[dtype])


def without_norms(conv, up, join, x):
    """A U-Net of three levels, whose layers are called by name."""
    skips = []
    for _ in range(3):
        skips.append(x := conv("same", x, 1).tanh())
        x = conv("down", x, 2)
    for skip in reversed(skips):
        x = conv("join", join([skip, up(conv("same", x, 1).tanh())], 1), 1)
    return x


@pytest.mark.parametrize("tile", [(16, 16, 16), (8, 24, 16), (64, 64, 64)])
def test_a_unet_without_norms_predicts_with_less_room_than_its_margins_take(rng, tile):
    def ours(self, x):
        return without_norms(lambda name, v, _: getattr(self, name)(v), self.up, jt.concat, x)

    def conv(name, v, stride):
        return F.conv3d(v, p[f"{name}.weight"], p[f"{name}.bias"], stride, 1)

    def up(v):
        return F.conv_transpose3d(v, p["up.weight"], p["up.bias"], 2)

    layers = {"same": nn.Conv3d(2, 2, 3, 1, 1), "down": nn.Conv3d(2, 2, 3, 2, 1)}
    layers |= {"join": nn.Conv3d(4, 2, 3, 1, 1), "up": nn.ConvTranspose3d(2, 2, 2, 2)}
    p = tensors(module := randomise(Net(ours, **layers), rng))
    voxels, stream = rng.normal(size=(1, 2, 40, 48, 56)), js.Stream(module, tile)
    with jt.no_grad(), poisoned_arenas():
        assert stream.plan(voxels.shape).phases == 1 + (tile[0] < 64)
        got = stream(voxels).numpy()
    want = without_norms(conv, up, torch.cat, torch.tensor(voxels)).detach().numpy()
    assert_close(got, want, TOLERANCE["float64"])


@pytest.mark.parametrize("tile", [None, (96, 144, 144)])
def test_a_whole_ct_is_predicted_within_a_workstations_memory_and_disk(tile):
    unet = js.models.unet3d(num_classes=3, strides=[2, 2, 2, 2, (1, 2, 2)], batch_norms=True)
    module = nn.Sequential(js.freeze_norm_stats(unet), lambda y: y.mean())
    with jt.no_grad(), mock.patch("psutil.Process.memory_info", return_value=mock.Mock(rss=10**9)):
        plan = js.Stream(module, tile, memory="5GB").plan((1, 1, 300, 512, 512))
    assert plan.scratch_bytes < 50e9


def test_a_reloaded_map_under_a_mask(rng):
    """Each statistic is of the kept voxels, and the convolutions read beyond them."""
    voxels, mask = rng.normal(size=(1, 2, 15, 14, 22)), np.zeros((15, 14, 22), bool)
    mask[5:9, 2:6, 9:13] = mask[7, 11, 3] = True
    kept = torch.tensor(mask).double()

    def through(conv, total, x):
        y = skip = conv(x).tanh()
        for _ in range(3):
            y = y * (total(y) / 64).tanh()
        return conv(y + skip)

    def reference(p, x):
        conv = lambda v: F.conv3d(v, p["conv.weight"], p["conv.bias"], 1, 1)  # noqa: E731
        return through(conv, lambda v: (v * kept).sum((2, 3, 4), True), x) * kept

    ours = lambda self, x: through(self.conv, lambda v: v.sum([2, 3, 4], keepdims=True), x)  # noqa: E731
    module = randomise(Net(ours, conv=nn.Conv3d(2, 2, 3, 1, 1)), rng)
    stream = js.Stream(module, (4, 5, 6), mask=mask)
    assert "reload" in str(stream.plan(voxels.shape).graph)
    with poisoned_arenas():
        assert_agree(
            in_jittor(stream, module, voxels), in_pytorch(reference, tensors(module), voxels)
        )


def attended(p, x):
    flat = x.flatten(2)
    value, gate = (
        F.conv1d(flat, p[f"pool.{n}.weight"][..., 0], p[f"pool.{n}.bias"])
        for n in ("value", "gate")
    )
    scores = F.conv1d(value.tanh() * gate.sigmoid(), p["pool.score.weight"][..., 0])
    return (flat * scores.softmax(2)).sum(2)


def windows(x):
    y = x[:, :, :8, :10, :12].reshape(2, 3, 4, 2, 5, 2, 4, 3).permute(0, 2, 4, 6, 3, 5, 7, 1)
    t = y.reshape(-1, 12, 3)
    t = (t @ t.permute(0, 2, 1)).tanh() @ t
    return t.reshape(y.shape).permute(0, 7, 1, 4, 2, 5, 3, 6).reshape(2, 3, 8, 10, 12)


def channel_attention(x):
    flat = x.flatten(2)
    return ((flat @ flat.permute(0, 2, 1) / 256).tanh() @ flat).reshape(x.shape)


SPELLINGS = {
    "attention pool": (lambda self, x: self.pool(x), attended),
    "maximum": (lambda _, x: nn.AdaptiveMaxPool3d(1)(x), lambda _, x: x.amax((2, 3, 4), True)),
    "bins": (
        lambda _, x: nn.AdaptiveAvgPool3d((3, 1, 2))(x),
        lambda _, x: F.avg_pool3d(x, (3, 11, 7), (3, 11, 6)),
    ),
    "projection": (lambda _, x: x.max(2), lambda _, x: x.amax(2)),
    "profile": (lambda _, x: x.sum([3, 4]), lambda _, x: x.sum((3, 4))),
    "ceil mean": (
        lambda _, x: nn.AvgPool3d(2, ceil_mode=True)(x),
        lambda _, x: F.avg_pool3d(x, 2, ceil_mode=True),
    ),
    "ceil max": (
        lambda _, x: nn.MaxPool3d((2, 3, 2), ceil_mode=True)(nn.relu(x)),
        lambda _, x: F.max_pool3d(x.relu(), (2, 3, 2), ceil_mode=True),
    ),
    "layer norm": (
        lambda _, x: nn.layer_norm(x.permute(0, 2, 3, 4, 1), (3,), eps=0.25),
        lambda _, x: F.layer_norm(x.permute(0, 2, 3, 4, 1), (3,), eps=0.25),
    ),
    "context": (
        lambda _, x: x * js.nn.Upsample((9, 11, 13))(x.sum([2, 3, 4], keepdims=True)),
        lambda _, x: x * x.sum((2, 3, 4), True),
    ),
    "windows": (lambda _, x: windows(x), lambda _, x: windows(x)),
    "channel attention": (lambda _, x: channel_attention(x), lambda _, x: channel_attention(x)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_pools_and_attention(rng, name):
    ours, theirs = SPELLINGS[name]
    module = (
        randomise(Net(ours, pool=js.nn.AttentionPool(3, 2)), rng) if "pool" in name else Net(ours)
    )
    voxels = rng.normal(size=(2, 3, 9, 11, 13))
    with poisoned_arenas():
        got = in_jittor(js.Stream(module, (4, 5, 6)), module, voxels)
    assert_agree(got, in_pytorch(theirs, tensors(module), voxels))


def test_wide_filters_with_a_stride_along_the_depth_alone(rng):
    module = randomise(nn.Sequential(nn.Conv3d(16, 24, 3, (2, 1, 1), 1), nn.Tanh()), rng, "float32")
    voxels, stream = rng.normal(size=(2, 16, 9, 13, 21)), js.Stream(module, (4, 8, 12))
    reference = lambda p, x: F.conv3d(x, p["0.weight"], p["0.bias"], (2, 1, 1), 1).tanh()  # noqa: E731
    got = in_jittor(stream, module, voxels, "float32")
    assert_agree(got, in_pytorch(reference, tensors(module), voxels), TOLERANCE["float32"])


def test_our_layers_on_a_whole_volume(rng):
    layers = (
        js.nn.Conv3d(4, 4, (3, 1, 2), 2, 1, (2, 1, 1), 2),
        js.nn.ConvTranspose3d(4, 2, 3, 2, 1, 1, 2),
    )
    module = randomise(nn.Sequential(*layers, js.nn.Upsample((7, 9, 4), mode="trilinear")), rng)

    def reference(p, x):
        y = F.conv3d(x, p["0.weight"], p["0.bias"], 2, 1, (2, 1, 1), 2)
        y = F.conv_transpose3d(y, p["1.weight"], p["1.bias"], 2, 1, 1, 2)
        return F.interpolate(y, (7, 9, 4), mode="trilinear")

    voxels = rng.normal(size=(2, 4, 7, 6, 9))
    assert_agree(in_jittor(module, module, voxels), in_pytorch(reference, tensors(module), voxels))


def test_dropout_does_not_depend_on_the_tile_and_differs_between_slices():
    found = []
    for tile in (4, 32):
        jt.set_global_seed(1)
        layers = nn.Sequential(nn.Dropout(0.5, is_train=True), js.nn.Dropout3d(0.25))
        found.append(js.Stream(layers, tile)(np.ones((2, 16, 6, 9, 10), np.float32)).numpy() > 0)
    np.testing.assert_array_equal(*found)
    planes = found[0][found[0].any((2, 3, 4))]
    assert 12 < len(planes) < 32
    assert abs(planes.mean() - 0.5) < 0.03 > abs((planes[:, 1:] == planes[:, :-1]).mean() - 0.5)


@pytest.mark.parametrize("size", [(50,), (7, 9, 11)])
def test_out_and_saliency(rng, size):
    conv = getattr(nn, f"Conv{len(size)}d")(2, 3, 3, 1, 1)
    module, values = (
        randomise(nn.Sequential(conv), rng, "float32"),
        rng.integers(0, 256, (2, 2, *size), np.uint8),
    )
    given, (weight, bias) = (
        torch.tensor(values * 1.0, requires_grad=True),
        map(tensors(module).get, ("0.weight", "0.bias")),
    )
    want = getattr(F, f"conv{len(size)}d")((given / 255 - 0.5) / 2, weight, bias, 1, 1)
    want.square().sum().backward()
    stream = js.Stream(module, 4, mean=[0.5, 0.5], std=2)
    assert_close(stream(values, out=np.empty(want.shape, np.float32)), want.detach().numpy(), 1e-5)
    assert_close(js.saliency(stream, values, lambda y: y.sqr()), given.grad.numpy(), 1e-5)


def test_a_signal_through_layers_for_images(rng):
    """Users write what Jittor lacks in 1-D with a last axis of length 1."""

    def execute(self, x):
        y = nn.Pool((3, 1), (2, 1), (1, 0))(self.conv(x).unsqueeze(-1))
        return nn.AdaptiveAvgPool2d((4, 1))(self.up(y)).squeeze(-1)

    def reference(p, x):
        y = F.max_pool1d(F.conv1d(x, p["conv.weight"], p["conv.bias"]), 3, 2, 1)
        return F.avg_pool1d(F.conv_transpose1d(y, p["up.weight"][..., 0], p["up.bias"], 2), 24)

    layers = {"conv": nn.Conv1d(2, 3, 5), "up": nn.ConvTranspose(3, 2, (2, 1), (2, 1))}
    module, values = randomise(Net(execute, **layers), rng), rng.normal(size=(2, 2, 100))
    got = in_jittor(js.Stream(module, 16), module, values)
    assert_agree(got, in_pytorch(reference, tensors(module), values))


def test_opened_volumes_labels_and_masks_must_lie_in_one_place(tmp_path, rng):
    voxels, labels = (
        rng.normal(size=(6, 8, 9)).astype(np.float32),
        rng.integers(0, 2, (6, 8, 9), np.uint8),
    )
    scan, truth = (
        write_nifti(tmp_path / f"{i}.nii.gz", own) for i, own in enumerate((voxels, labels))
    )
    stream, loss = js.Stream(nn.Conv3d(1, 2, 1), 4), nn.cross_entropy_loss
    fine = [voxels[None, None], labels[None]]
    got = stream(
        js.open_volume(scan), target=js.open_volume(truth), loss=loss, mask=js.open_volume(truth)
    )
    assert got.item() == stream(fine[0], target=fine[1], loss=loss, mask=labels).item()
    finer, spacing = js.open_volume(scan, (1.25, 0.8, 0.6)), (1.25, 0.8, 0.6)
    got = stream(finer, target=js.open_volume(truth, spacing), loss=loss)
    assert got.item() == stream(finer, target=labels.repeat(2, 0)[None], loss=loss).item()
    mirrored = js.open_volume(write_nifti(tmp_path / "m.nii", labels, AFFINE * [-1, 1, 1, 1]))
    for given in ({"target": mirrored, "loss": loss}, {"mask": mirrored}):
        with pytest.raises(ValueError, match=r"affine of .*m.nii differs"):
            stream(js.open_volume(scan), **given)


def test_augmented_labels_stay_the_files_numbers(tmp_path, rng):
    path = write_nifti(tmp_path / "a.nii", 2 * rng.integers(0, 2, (6, 8, 9), np.uint8))
    opened = [js.train.augment(js.open_volume(path, 1, labels=own), 3) for own in (False, True)]
    stream, loss = js.Stream(nn.Conv3d(1, 3, 1)), nn.cross_entropy_loss
    assert len({stream(opened[0], target=own, loss=loss).item() for own in opened}) == 1


def test_a_larger_array_of_five_axes_beside_an_image_is_passed_whole():
    module = Net(lambda _, x, bank: x.mean() + bank.mean())
    given = np.full((1, 1, 4, 4), 255, np.uint8), np.ones((2, 2, 2, 4, 4), np.float32)
    assert js.Stream(module, mean=0.5)(*given).item() == 1.5


def test_plans_name_the_tile_and_the_order_of_axes():
    flat = js.Stream(nn.Sequential([nn.Conv3d(8, 8, (1, 3, 3), 1, (0, 1, 1)) for _ in range(3)]))
    plan = flat.plan((8, 400, 192, 192), axes=3)
    assert (plan.tile[1:], plan.seam_bytes, plan.order[0]) == ((192, 192), 0, 0)
    plan = js.Stream(nn.Conv3d(1, 8, 3), (32, 16, 64)).plan((1, 1, 64, 128, 192))
    assert (plan.tiles, plan.order) == ((2, 8, 3), (1, 2, 0)) and "h, w, d" in str(plan)
    plan = js.Stream(nn.Conv1d(4, 8, 9, 2), 2**20).plan((4, 249_000_000), axes=1)
    assert (plan.tiles, plan.stride, plan.output_shape) == ((238,), (2,), (1, 8, 124_499_996))
    assert js.Stream(nn.Conv(4, 8, 1)).plan((4, 20, 30)).output_shape == (1, 8, 20, 30)


def test_refusals():
    voxels = np.zeros((1, 1, 8, 8, 8), np.float32)
    with pytest.raises(ValueError, match="2 sides, and this input has 3"):
        js.Stream(nn.Conv3d(1, 1, 1), (4, 4))(voxels)
    with pytest.raises(ValueError, match="not in proportion"):
        js.Stream(nn.Conv3d(1, 1, 1))(voxels, mask=np.ones((2, 8, 8), bool))
    by_slices = nn.Sequential(
        lambda x: x.permute(0, 2, 1, 3, 4).reshape(-1, 1, 8, 8), nn.Conv(1, 1, 3)
    )
    with pytest.raises(js.UnstreamableError, match="3-D form"):
        js.Stream(by_slices)(voxels)


@pytest.mark.parametrize("axes", [1, 3])
def test_check_chooses_a_shape(axes):
    conv = nn.Conv1d(1, 2, 3, 2) if axes == 1 else js.nn.Conv3d(1, 2, (1, 3, 3), 2)
    assert js.check(nn.Sequential(conv, nn.ReLU()), axes=axes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unet3d", "resnet18_3d"])
def test_our_models(name):
    assert js.check(getattr(js.models, name)(num_classes=2), (2, 1, 35, 41, 38))


class Difference(jt.Module):
    def execute(self, x):
        last = x.ndim - 1
        indexes = [*(f"i{dim}" for dim in range(last)), f"i{last} - 1"]
        return x - x.reindex(x.shape, indexes, overflow_conditions=[f"i{last} == 0"])


@pytest.mark.parametrize("size", [(30,), (5, 7, 9)])
def test_a_registered_layer(rng, size):
    module, values = js.register_layer(Difference, reach=1)(), rng.normal(size=(2, 2, *size))
    want = in_pytorch(lambda _, x: x - F.pad(x, (1, -1)), {}, values)
    assert_agree(in_jittor(js.Stream(module, 4), module, values), want)
