"""ResNet-18 with published weights on tissue and glass of a real slide, against PyTorch."""

import jittor as jt
import numpy as np
import pytest
import safetensors.numpy
import torch
from jittor import models, nn

import jt_stream as js
from tests.compare import KINKED_FLOAT32
from tests.whole import assert_same, trainables

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def whole_in_pytorch(timm, weights, pixels):
    """Return the trunk's output, and its gradients under the names that `nn.Sequential` gives."""
    m = timm.create_model("resnet18").eval()
    m.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    layers = m.conv1, m.bn1, m.act1, m.maxpool, m.layer1, m.layer2, m.layer3, m.layer4
    trunk = torch.nn.Sequential(*layers)
    features = trunk(torch.tensor(pixels[None]))
    torch.nn.functional.cross_entropy(m.fc(features.mean([2, 3])), torch.tensor([3])).backward()
    grads = {name: p.grad.numpy() for name, p in trunk.named_parameters()}
    return {"output": features.detach().numpy(), **grads}


@pytest.mark.spare_memory
def test_published_resnet18(slide_path, published_resnet18, timm):
    m, weights = models.resnet18(), safetensors.numpy.load_file(published_resnet18)
    assert m.state_dict().keys() <= weights.keys()
    m.load_state_dict(weights)
    trunk = nn.Sequential(m.conv1, m.bn1, m.relu, m.maxpool, m.layer1, m.layer2, m.layer3, m.layer4)
    parameters = trainables(js.freeze_norm_stats(trunk))

    region = js.open_image(slide_path).read(700, 500, 1601, 1203)
    features = js.Stream(trunk, 512, mean=MEAN, std=STD)(region[None])
    loss = nn.cross_entropy_loss(m.fc(features.mean([2, 3])), jt.array([3]))
    got = jt.fetch_sync([features, *jt.grad(loss, list(parameters.values()), False)])
    jt.gc()

    pixels = region / np.float32(255)
    want = whole_in_pytorch(timm, weights, (pixels - MEAN[:, None, None]) / STD[:, None, None])
    assert_same(dict(zip(["output", *parameters], got, strict=True)), want, KINKED_FLOAT32)
