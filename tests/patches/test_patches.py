"""An encoder on every patch, against all patches at once in float64 PyTorch."""

import copy
import itertools

import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import jt_stream as js
import jt_stream.torch as jst

# isort: split
import jittor as jt

from jt_stream.ops.function import from_numpy
from jt_stream.patches.grid import positions_in
from jt_stream.stream.plan.mask import Mask

SIZE, EXACT = 8, {"rtol": 1e-10, "atol": 1e-13}


@pytest.fixture
def pixels(rng):
    return rng.integers(0, 256, (1, 3, 37, 52), np.uint8)


class Transformer(nn.Module):
    """Counts the patches that it runs, and notes what its dropout lets through."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.drop = nn.Conv2d(3, 8, 4, 4), nn.Dropout(dropout)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True)
        self.unused, self.count, self.masks = nn.Linear(1, 1), 0, []
        self.double()

    def forward(self, x, masks=None):
        tokens = self.stem(x).flatten(2).transpose(1, 2)
        masks = self.drop(torch.ones_like(tokens)) if masks is None else masks
        if x.any():  # and not a trial on zeros
            self.count += len(x)
            self.masks.append(masks)
        return self.block(tokens * masks).mean(1)


def cut(pixels, positions):
    x = (torch.tensor(pixels).double() / 255 - 0.5) / 0.25
    return torch.cat([x[..., t : t + SIZE, u : u + SIZE] for t, u in positions.tolist()])


def head(embeddings):
    return (embeddings[:, :1].softmax(0) * embeddings).sum(0).square() @ torch.arange(8.0).double()


def assert_same_gradients(ours, theirs):
    for got, want in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert (got.grad is None) == (want.grad is None)
        if want.grad is not None:
            np.testing.assert_allclose(got.grad, want.grad, **EXACT)


def patches_of(encoder, **options):
    return jst.Patches(encoder, SIZE, **{"batch": 4, "mean": 0.5, "std": 0.25} | options)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_gradients_are_those_of_all_patches_at_once(dropout, pixels, tmp_path):
    PIL.Image.fromarray(pixels[0].transpose(1, 2, 0)).save(tmp_path / "a.png")
    mask, ours, theirs = np.ones((37, 52), bool), Transformer(dropout), Transformer()
    mask[:16, :24] = False
    found = patches_of(ours)(js.open_image(tmp_path / "a.png"), mask=mask)
    corners = itertools.product((0, 8, 16, 24, 29), (0, 8, 16, 24, 32, 40, 44))
    assert found.positions.tolist() == [[t, u] for t, u in corners if t > 8 or u > 16]
    want = theirs(cut(pixels, found.positions), torch.cat(ours.masks))
    np.testing.assert_allclose(found.embeddings.detach(), want.detach(), **EXACT)
    head(found.embeddings).backward(), head(want).backward()
    assert_same_gradients(ours, theirs)
    assert ours.count == 2 * 29 - 1  # the last batch, of one patch, keeps its graph
    assert ours.masks[0].equal(ours.masks[1]) == (dropout == 0)


@pytest.mark.parametrize(("dropout", "again"), [(0, 2), (0.5, 8)])
def test_patches_without_a_gradient_are_skipped(dropout, again, pixels):
    ours, theirs = Transformer(dropout), Transformer()
    found = patches_of(ours)(pixels)
    want = theirs(cut(pixels, found.positions), torch.cat(ours.masks))
    head(found.embeddings[[3, 17]]).backward(), head(want[[3, 17]]).backward()
    assert_same_gradients(ours, theirs)
    assert ours.count == 35 + again


@pytest.mark.spare_memory
def test_spare_memory_spares_the_second_run_and_changes_no_bit(pixels, monkeypatch):
    roomy, tight = Transformer(0.3), Transformer(0.3)
    for encoder in (roomy, tight):
        torch.manual_seed(1)
        loss = head(patches_of(encoder)(pixels).embeddings)
        loss.backward(retain_graph=True), loss.backward()
        monkeypatch.setattr("jt_stream.stream.plan.memory.policy.SPARE_SHARE", 0)
    assert (roomy.count, tight.count) == (2 * 35, 3 * 35 - 3)
    assert roomy.stem.weight.grad.equal(tight.stem.weight.grad)


def test_autocast_holds_in_both_passes(pixels):
    ours, theirs = Transformer().float(), Transformer().float()
    with torch.autocast("cpu", torch.bfloat16):
        found = patches_of(ours)(pixels)
        want = theirs(cut(pixels, found.positions).float())
    head(found.embeddings.double()).backward(), head(want.double()).backward()
    assert {own.dtype for own in ours.masks} == {torch.bfloat16}
    got, want = ours.stem.weight.grad, theirs.stem.weight.grad
    assert (got - want).norm() < 0.02 * want.norm()


def test_what_cannot_be_exact_is_refused(pixels):
    normed = nn.Sequential(nn.Conv2d(3, 4, SIZE), nn.BatchNorm2d(4), nn.Flatten())
    with pytest.raises(ValueError, match=r"1 is a BatchNorm .* mixes patches"):
        patches_of(normed)(pixels)
    loss = copy.deepcopy(patches_of(normed.eval()))(pixels).embeddings.sum()
    pixels[..., :9] = 0
    with pytest.raises(RuntimeError, match="other embeddings in the backward pass"):
        loss.backward()
    with pytest.raises(ValueError, match=r"gives \(4, 4, 1, 1\) for 4 patches"):
        patches_of(normed[:2])(pixels)
    with pytest.raises(MemoryError, match="Allow more memory"):
        patches_of(normed, memory="2MB")(pixels)
    with pytest.raises(TypeError, match=r"Use jt_stream\.torch\.Patches"):
        js.Patches(normed, SIZE)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_jittor_encoder(dropout, rng):
    """The embeddings show what the dropout let through. The image is lower than a patch."""
    pixels = rng.integers(0, 256, (1, 3, 6, 75), np.uint8)
    encoder = jt.nn.Sequential(
        jt.nn.Flatten(), jt.nn.Linear(3 * SIZE**2, 8), jt.nn.Dropout(dropout, is_train=True)
    ).float64()
    found = js.Patches(encoder, SIZE, 3, mean=0.5, std=0.25)(pixels)
    weight, bias = (torch.tensor(p.numpy(), requires_grad=True) for p in encoder.parameters())
    x = F.pad(cut(pixels, found.positions), (0, 0, 0, 2)).flatten(1)
    masks = torch.tensor(found.embeddings.numpy() != 0).double() / (1 - dropout)
    want, upstream = F.linear(x, weight, bias) * masks, rng.normal(size=(10, 8))
    np.testing.assert_allclose(found.embeddings.numpy(), want.detach(), **EXACT)
    assert (masks == 0).any() == bool(dropout)
    want.backward(torch.tensor(upstream))
    loss = (found.embeddings * from_numpy(upstream, "float64")).sum()
    for got, own in zip(jt.grad(loss, encoder.parameters()), (weight, bias), strict=True):
        np.testing.assert_allclose(got.numpy(), own.grad, **EXACT)
    with pytest.raises(ValueError, match="mixes patches"):
        js.Patches(jt.nn.Sequential(jt.nn.BatchNorm(3)), SIZE)(pixels)


@settings(max_examples=60)
@given(
    st.tuples(*[st.integers(1, 30)] * 2), st.integers(1, 12), st.integers(1, 3), st.integers(0, 99)
)
def test_patches_cover_what_the_mask_keeps_and_no_patch_is_idle(coarse, size, step, seed):
    mask = np.random.default_rng(seed).random(coarse) < 0.1
    fine = np.kron(mask, np.ones((step, step))) > 0
    covered = np.zeros_like(fine)
    for top, left in positions_in(fine.shape, size, Mask(mask)):
        covered[part := np.s_[top : top + size, left : left + size]] = True
        assert fine[part].any() and fine[part].shape == tuple(np.minimum(fine.shape, size))
    assert covered[fine].all()
