"""Losses against a mask that is read tile by tile, and outputs written tile by tile."""

from unittest import mock

import jittor as jt
import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from jt_stream.stream.exec.reducers.outputs import Assembled
from tests.compare import TOLERANCE, assert_close, to_var
from tests.pytorch import in_pytorch, tensors
from tests.whole import Net, assert_agree, in_jittor, randomise

SHAPE, WEIGHT = (2, 3, 23, 31), np.array([0.5, 2.0, 1.0])


@pytest.fixture
def module(rng):
    return randomise(nn.Conv(3, 3, 5, padding=2), rng)


def scores(p, x):
    return F.conv2d(x, p["weight"], p["bias"], padding=2)


def dice(output, target):
    output = output.sigmoid()
    return (output * target).sum([2, 3]) / (output.sum([2, 3]) + target.sum([2, 3]))


def labels(rng):
    return rng.choice(np.array([0, 1, 2, 255], np.uint8), (2, 23, 31))


LOSSES = {
    "cross-entropy": (
        labels,
        nn.CrossEntropyLoss(),
        lambda y, t: F.cross_entropy(y, t.long(), ignore_index=255),
    ),
    "weighted, with a class ignored": (
        lambda rng: rng.integers(0, 3, (2, 1, 23, 31)),
        lambda y, t: nn.cross_entropy_loss(y, t, to_var(WEIGHT, "float64").stop_grad(), 1),
        lambda y, t: F.cross_entropy(y, t[:, 0], torch.tensor(WEIGHT), ignore_index=1),
    ),
    "squared error": (lambda rng: rng.normal(size=SHAPE), nn.mse_loss, F.mse_loss),
    "one-hot dice": (
        lambda rng: rng.integers(0, 3, (2, 23, 31)),
        lambda y, t: dice(y, nn.one_hot(t, 3).permute(0, 3, 1, 2).float64()),
        lambda y, t: dice(y, F.one_hot(t, 3).permute(0, 3, 1, 2)),
    ),
    "dice": (lambda rng: rng.random(SHAPE), dice, dice),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_against_a_mask(name, module, rng):
    make, ours, theirs = LOSSES[name]
    pixels, mask = rng.normal(size=SHAPE), make(rng)
    want = in_pytorch(
        lambda p, x: theirs(scores(p, x), torch.tensor(mask)), tensors(module), pixels
    )
    with mock.patch.object(Assembled, "start", side_effect=AssertionError("assembled")):
        got = in_jittor(
            lambda x: js.Stream(module, (7, 12))(x, target=mask, loss=ours), module, pixels
        )
    assert_agree(got, want)


def test_a_mask_in_a_file_is_read_one_tile_at_a_time(module, rng, tmp_path):
    pixels, mask = rng.normal(size=SHAPE)[:1], labels(rng)[:1]
    PIL.Image.fromarray(mask[0]).save(tmp_path / "mask.png")
    opened = js.open_image(tmp_path / "mask.png")
    with mock.patch.object(opened, "read", wraps=opened.read) as read, jt.flag_scope(no_fuse=1):
        got = js.Stream(module, 8)(pixels, target=opened, loss=nn.cross_entropy_loss).numpy()
    want = LOSSES["cross-entropy"][2](
        scores(tensors(module), torch.tensor(pixels)), torch.tensor(mask)
    )
    assert_close(got, want.detach().numpy()[None], TOLERANCE["float64"])
    assert max(max(call.args[2:]) for call in read.call_args_list) <= 10  # a tile and a lag


def test_outputs_written_to_arrays(module, rng, tmp_path):
    def execute(self, x):
        y = self.conv(x)
        return {"last": y.permute(0, 2, 3, 1), "class": y.argmax(1)[0], "mean": y.mean()}

    pixels = rng.normal(size=SHAPE)
    want = scores(tensors(module), torch.tensor(pixels)).detach().numpy()
    out = {
        "last": np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, (2, 23, 31, 3)),
        "class": np.full((2, 23, 31), 9, np.uint8),
    }
    with jt.flag_scope(no_fuse=1):
        got = js.Stream(Net(execute, conv=module), 8)(pixels, out=out)
    assert got["last"] is out["last"]
    assert_close(np.load(tmp_path / "y.npy"), want.transpose(0, 2, 3, 1), TOLERANCE["float32"])
    np.testing.assert_array_equal(out["class"], want.argmax(1))
    assert_close(got["mean"], want.mean(keepdims=True).ravel(), TOLERANCE["float64"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"out": np.zeros((2, 3, 23, 30))}, r"output's shape, \(2, 3, 23, 31\)"),
        ({"out": np.broadcast_to(0.0, SHAPE)}, "read-only"),
        ({"out": np.zeros(SHAPE, np.uint8)}, "cannot hold a float64 map"),
        ({"out": [np.zeros(SHAPE)]}, "must mirror"),
        ({"target": np.zeros(SHAPE)}, "both target= and loss="),
        ({"target": np.zeros((23, 31)), "loss": nn.mse_loss}, r"mask\[None\]"),
        ({"target": np.zeros((2, 3, 9, 9)), "loss": nn.mse_loss}, "different sizes"),
        ({"target": np.zeros(SHAPE, int), "loss": nn.cross_entropy_loss}, "Save a mask in grey"),
    ],
)
def test_bad_arguments(arguments, message, module):
    with pytest.raises((TypeError, ValueError), match=message):
        js.Stream(module)(np.zeros(SHAPE), **arguments)


def test_writing_over_the_image_is_refused(module):
    with pytest.raises(ValueError, match="shares memory"):
        js.Stream(module)(pixels := np.zeros(SHAPE), out=pixels)
