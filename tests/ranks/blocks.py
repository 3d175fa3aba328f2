"""Run by each rank: a shared image against PyTorch, and what must be refused."""

import jt_stream as js

# isort: split
import jittor as jt
import numpy as np
import pytest
from jittor import nn

from jt_stream.ops import ranks
from jt_stream.stream.counters import counting
from tests import masked, mixed, small_unet
from tests.compare import HALF_NETWORK, JITTOR_CONSTANTS
from tests.pytorch import in_pytorch, tensors
from tests.whole import assert_agree, in_jittor, randomise

rng = np.random.default_rng(0)
module, pixels = masked.network(rng), rng.normal(size=masked.SHAPE)

# Each rank asks for another tile than the rest.
for mask, tile in ((masked.blobs(), 8), (None, 12)):
    want = in_pytorch(
        masked.reference(np.ones((1, 1)) if mask is None else mask), tensors(module), pixels
    )
    stream = js.Stream(module, tile + jt.rank, mask=mask, distribute="blocks")
    with counting() as done:
        assert_agree(in_jittor(stream, module, pixels), want, JITTOR_CONSTANTS)
    plan = stream.plan(pixels.shape)
    assert 0 < done["forward tiles"] / plan.phases < 0.7 * np.prod(plan.tiles)

other, levels = mixed.network(rng), mixed.pixels(rng)
assert_agree(
    in_jittor(js.Stream(other, 9, mask=masked.blobs(), distribute="blocks"), other, levels),
    in_pytorch(mixed.reference(masked.blobs()), tensors(other), levels),
    JITTOR_CONSTANTS,
)

unet, voxels = small_unet.network(rng), rng.normal(size=small_unet.SHAPE)
assert_agree(
    in_jittor(js.Stream(unet, small_unet.TILE, distribute="blocks"), unet, voxels),
    in_pytorch(small_unet.reference, tensors(unet), voxels),
)

shared = js.Stream(module, 12, distribute="blocks")
shared(pixels, out=[out := np.full((2, 3, 16, 21), np.nan), None, None, None, None])
np.testing.assert_allclose(out, want["output 0"], 1e-6, 1e-6)

smooth = randomise(
    nn.Sequential(nn.Conv(3, 4, 3, bias=False), nn.GroupNorm(2, 4), nn.Conv(4, 2, 3)),
    rng,
    "float32",
)
half, alone = js.Stream(smooth, 16, dtype="float16", distribute="blocks"), js.Stream(smooth, 16)
assert_agree(
    *(in_jittor(s, smooth, pixels, "float32") for s in (half, alone)), HALF_NETWORK["float16"]
)

# An optimiser's lazy reductions must not cross our exchanges, whichever rank is busy or reads.
optimizer, small = jt.optim.SGD(module.parameters(), 0), js.Stream(module, 100, distribute="blocks")
for _ in range(2):
    with jt.flag_scope(no_fuse=1):
        optimizer.step(small(pixels[:, :, :4, :8])[4].sum())
        if jt.rank == 0:
            module.a.weight.numpy()
jt.sync_all()

# So small an image leaves a rank with no position of the last maps.
corner = pixels[:, :, :4, :8].copy()
want = in_pytorch(masked.reference(np.ones((1, 1))), tensors(module), corner)
assert_agree(in_jittor(small, module, corner), want, JITTOR_CONSTANTS)

# Patches: the three ranks have two batches, one and one, or in the corner one, none and none.
encoder = randomise(nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), np.random.default_rng(0))
for part in (pixels[:1, :, :8, :16], corner[:1]):
    found = js.Patches(encoder, 4, 2, distribute="patches")(part)
    inputs = np.array([part[0, :, t : t + 4, u : u + 4].ravel() for t, u in found.positions])
    scores = inputs @ encoder[1].weight.numpy().T + encoder[1].bias.numpy()
    grad = jt.grad((found.embeddings * found.embeddings).sum(), encoder[1].weight)
    np.testing.assert_allclose(grad.numpy(), 2 * scores.T @ inputs, 1e-10, 1e-12)

with pytest.raises(ValueError, match="same image"):
    shared(pixels + jt.rank)
with pytest.raises(ValueError, match="same loss"):
    jt.grad(shared(pixels)[1].sum() * (1 + jt.rank), module.a.weight)
with pytest.raises(ValueError, match="same weights"):
    randomise(module, np.random.default_rng(jt.rank))
    shared(pixels)

ranks.gather(None)
if jt.rank == 1:
    raise ZeroDivisionError("all is well, and this rank now fails")
ranks.gather(None)
