"""MedNeXt against MONAI's, and U-Nets whose layout comes from their weights."""

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import jt_stream as js

# isort: split
import jittor as jt

from tests.compare import JITTOR_CONSTANTS, assert_close


@pytest.mark.parametrize("side", [3, pytest.param(5, marks=pytest.mark.slow)])
def test_mednext_loads_monais_weights_and_has_its_gradients(side, timm, rng, tmp_path):
    from monai.networks.nets.mednext import create_mednext

    theirs = create_mednext("S", 3, 2, 3, side)
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "a.safetensors")
    ours = js.models.create(
        f"mednext{side}", tmp_path / "a.safetensors", num_classes=3, in_channels=2
    ).float64()
    voxels = rng.normal(size=(1, 2, 16, 16, 32))
    (want := theirs.double()(torch.tensor(voxels)).square().mean()).backward()
    got = js.Stream(jt.nn.Sequential(ours, lambda y: (y * y).mean()), tile=16)(voxels)
    assert got.item() == pytest.approx(want.item(), 1e-6)
    names = "stem.weight", "down_blocks.1.conv1.weight", "up_blocks.2.res_conv.weight"
    grads = jt.grad(got, [dict(ours.named_parameters())[name] for name in names])
    for name, grad in zip(names, grads, strict=True):
        assert_close(grad.numpy(), theirs.get_parameter(name).grad.numpy(), JITTOR_CONSTANTS)
    odd = 1, 2, 17, 30, 21
    assert js.Stream(ours).plan(odd).output_shape == (1, 3, *odd[2:])


def test_a_unets_weights_bring_their_layout(tmp_path):
    layout = {"strides": [[1, 2, 2], [2, 2, 1]], "filters": [[1, 3, 3], [3] * 3, [3] * 3]}
    model = js.models.unet3d(num_classes=2, width=8, batch_norms=True, **layout)
    arrays = {name: own.numpy() for name, own in model.named_parameters()}
    safetensors.numpy.save_file(arrays, tmp_path / "a.safetensors")
    loaded = js.models.unet3d(tmp_path / "a.safetensors", num_classes=2)
    assert loaded.layout == layout | {"width": 8, "batch_norms": True}
    np.testing.assert_array_equal(loaded.up[0].weight.numpy(), arrays["up.0.weight"])
    with pytest.raises(ValueError, match="one more odd filter"):
        js.models.unet3d(strides=[2], filters=[3, 2])
    with pytest.raises(TypeError, match="resnet18 takes no strides"):
        js.models.resnet18(strides=[2])
