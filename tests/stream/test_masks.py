"""Masked positions count nowhere, and cost nothing."""

import jittor as jt
import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from jt_stream.stream.counters import counting
from jt_stream.stream.plan.shares import region_of, share_out
from tests import masked, mixed
from tests.compare import JITTOR_CONSTANTS, assert_close
from tests.pytorch import in_pytorch, stretched, tensors
from tests.whole import Net, assert_agree, in_jittor, randomise


@pytest.mark.parametrize("tile", [8, 24, 100])
def test_statistics_pooling_and_attention_see_kept_positions_alone(tile, rng):
    module, pixels = masked.network(rng), rng.normal(size=masked.SHAPE)
    want = in_pytorch(masked.reference(masked.blobs()), tensors(module), pixels)
    assert_agree(
        in_jittor(js.Stream(module, tile, mask=masked.blobs()), module, pixels),
        want,
        JITTOR_CONSTANTS,
    )


@pytest.mark.parametrize("mask", [masked.blobs(), None], ids=["blobs", "all"])
def test_bins_products_and_variances_see_kept_positions_alone(mask, rng):
    module, pixels = mixed.network(rng), mixed.pixels(rng)
    want = in_pytorch(mixed.reference(mask), tensors(module), pixels)
    assert_agree(in_jittor(js.Stream(module, 9, mask=mask), module, pixels), want, JITTOR_CONSTANTS)


def test_a_dense_loss_and_a_written_output(rng, tmp_path):
    module, pixels = randomise(nn.Conv(3, 4, 3, padding=1), rng), rng.normal(size=masked.SHAPE)
    labels, kept = rng.integers(0, 4, (2, 61, 83)), stretched(masked.blobs(), (61, 83))[0].numpy()
    PIL.Image.fromarray(masked.blobs()).save(tmp_path / "mask.png")
    stream, mask = js.Stream(module, 24), js.open_image(tmp_path / "mask.png")

    def scores(p, x):
        return F.conv2d(x, p["weight"], p["bias"], padding=1)

    ignoring = torch.tensor(np.where(kept, labels, -100))
    want = in_pytorch(lambda p, x: F.cross_entropy(scores(p, x), ignoring), tensors(module), pixels)
    got = in_jittor(
        lambda x: stream(x, target=labels, loss=nn.cross_entropy_loss, mask=mask), module, pixels
    )
    assert_agree(got, want, JITTOR_CONSTANTS)
    stream(pixels, out=(out := np.full((2, 4, 61, 83), np.nan)), mask=mask)
    assert_close(out, scores(tensors(module), torch.tensor(pixels)).detach().numpy() * kept, 1e-10)


def test_only_what_is_kept_is_read_and_computed(rng):
    module = randomise(nn.Sequential(*(nn.Conv(2, 2, 3, padding=1) for _ in range(6))), rng)
    pixels, mask = np.full((1, 2, 200, 200), np.nan), np.zeros((20, 20), bool)
    pixels[..., 54:106, 84:136], mask[6:10, 9:13] = 1, True
    with counting() as done:
        found = in_jittor(js.Stream(module, 16, mask=mask), module, pixels)
    assert done["pixels convolved"] == 2 * sum((40 + 2 * halo) ** 2 for halo in range(6))
    assert all(np.isfinite(value).all() for value in found.values())


def test_tissue(slide_path, rng):
    image = js.open_image(slide_path)
    tissue = js.find_tissue(image)
    assert tissue[90:120, 60:80].all() and not tissue[80:, :25].any() and 0.3 < tissue.mean() < 0.5
    pixels = rng.integers(235, 245, (1, 3, 256, 320), np.uint8)
    pixels[:, 1, 64:128, 96:200] = 150
    pixels[..., 10:12, 10:12] = 0  # dust
    kept = js.Stream(Net(lambda _, x: x), 128, mask="tissue")
    with jt.no_grad():
        found = kept(pixels).numpy()[0, 0] > 0
    assert found[64:128, 96:200].all() and found.sum() == found[48:144, 80:216].sum()


@pytest.mark.parametrize(
    ("mask", "shape", "message"),
    [
        ("tissue", (1, 3, 64, 64), "is all background"),
        (np.zeros((4, 4)), (1, 3, 64, 64), "is all background"),
        ("tissue", (2, 3, 64, 64), "pass them singly"),
        ("tissue", (1, 5, 64, 64), "grey or RGB"),
        ("mask.png", (1, 3, 64, 64), "js.open_image"),
        (np.ones((4, 8)), (1, 3, 64, 64), "not in proportion"),
        (np.ones((2, 4, 4)), (2, 3, 64, 64), "share it"),
        (np.full((4, 4), 0.2), (1, 3, 64, 64), "threshold"),
    ],
)
def test_refusals(mask, shape, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.Stream(nn.Conv(shape[1], 1, 1))(np.full(shape, 240, np.uint8), mask=mask)


@pytest.mark.parametrize(
    ("spread", "message"),
    [
        (lambda x: x.mean(2), "the mask may leave"),
        (lambda x: x.max(3), "the mask may leave"),
        (nn.AvgPool2d(8), "counts masked pixels"),
        (js.nn.MaxPool2d(8), "counts masked pixels"),
    ],
)
def test_what_would_count_masked_pixels_is_refused(spread, message):
    with pytest.raises(js.UnstreamableError, match=message):
        js.Stream(nn.Sequential(spread))(np.ones((1, 1, 8, 8), np.float32), mask=np.eye(2))


def test_missing_data_under_the_mask_spoils_no_gradient(rng):
    module, pixels = randomise(nn.Conv(3, 1, 1), rng), rng.normal(size=(1, 3, 16, 21))
    stream, mask = js.Stream(module, 8, mask=masked.blobs()), masked.blobs()
    got, want = (
        in_jittor(
            lambda x, target=target: stream(x, target=target, loss=nn.mse_loss), module, pixels
        )
        for target in (np.where(mask, 1.0, np.nan)[None, None], np.ones((1, 1, 16, 21)))
    )
    np.testing.assert_equal(got, want)


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 13])
def test_blocks_partition_a_map_and_balance_what_is_kept(ranks):
    size, owners = (480, 630), np.zeros((480, 630), int)
    kept = stretched(masked.blobs(), size)[0, 0].numpy()
    for block in share_out(masked.blobs(), size, ranks):
        part = tuple(slice(*span) for span in region_of(block, size))
        owners[part] += 1
        assert kept[part].sum() == pytest.approx(kept.sum() / ranks, rel=0.03)
    assert (owners == 1).all()
