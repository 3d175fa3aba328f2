"""Random layers: one mask in both passes, whatever the tiles."""

import jittor as jt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from tests.compare import to_var
from tests.pytorch import in_pytorch, tensors
from tests.whole import Net, assert_agree, in_jittor, randomise

SHAPE = (6, 4, 23, 31)
#: Each with the axes along which it makes one decision.
LAYERS = {nn.Dropout: (), nn.Dropout2d: (2, 3), nn.DropPath: (1, 2, 3)}


@pytest.mark.parametrize("layer", LAYERS)
def test_the_gradients_are_those_of_the_mask_that_was_drawn(layer, rng):
    def execute(self, x):
        dropped = self.drop(self.a(x))
        return dropped, self.b(dropped)

    def reference(p, x):
        dropped = F.conv2d(x, p["a.weight"], p["a.bias"], padding=1) * torch.tensor(kept) * 2
        return dropped, F.conv2d(dropped, p["b.weight"], p["b.bias"])

    module = Net(execute, a=nn.Conv(4, 4, 3, padding=1), drop=layer(0.5, True), b=nn.Conv(4, 2, 3))
    pixels, masks = rng.normal(size=SHAPE), []
    randomise(module, rng)
    for tile, seed in (((5, 9), 1), (64, 1), (64, 2)):
        jt.set_global_seed(seed)
        got = in_jittor(js.Stream(module, tile), module, pixels)
        masks.append(kept := got["output 0"] != 0)
        assert_agree(got, in_pytorch(reference, tensors(module), pixels))
        np.testing.assert_array_equal(kept.all(LAYERS[layer]), kept.any(LAYERS[layer]))
    np.testing.assert_array_equal(masks[0], masks[1])
    assert 0 < masks[0].mean() < 1 and (masks[1] != masks[2]).any()


def test_dropout_is_fair_and_independent():
    stream = js.Stream(nn.Dropout(0.25, is_train=True), 100)
    jt.set_global_seed(0)
    ones = to_var(np.ones((2, 4, 250, 250)), "float64")
    masks = np.stack([stream(ones).numpy() for _ in range(2)])
    assert set(np.unique(masks)) == {0, 1 / 0.75}
    centred, five_sigma = (masks - 1) * np.sqrt(3), 5 / np.sqrt(masks.size / 2)
    assert abs(centred.mean()) < five_sigma
    for axis in range(5):  # calls, samples, channels, rows and columns
        assert abs((centred * np.roll(centred, 1, axis)).mean()) < five_sigma
    assert abs((centred * centred.swapaxes(3, 4)).mean() - 1 / 250) < five_sigma


def test_dropping_everything():
    assert (
        not js.Stream(nn.Dropout(1, is_train=True), 4)(jt.ones((1, 2, 9, 9), "float64"))
        .numpy()
        .any()
    )
