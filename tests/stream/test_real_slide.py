"""ResNet-18 with published weights on a real slide, against stock Jittor on the whole of it."""

import huggingface_hub
import jittor as jt
import numpy as np
import safetensors.numpy
from jittor import models, nn

import jt_stream as js
from tests.compare import KINKED_FLOAT32
from tests.whole import assert_same, trainables

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def test_published_resnet18(slide_path):
    m = models.resnet18()
    weights = safetensors.numpy.load_file(
        huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    )
    assert m.state_dict().keys() <= weights.keys()
    m.load_state_dict(weights)
    trunk = nn.Sequential(m.conv1, m.bn1, m.relu, m.maxpool, m.layer1, m.layer2, m.layer3, m.layer4)
    parameters = trainables(js.freeze_norm_stats(trunk))

    def step(features):
        loss = nn.cross_entropy_loss(m.fc(features.mean([2, 3])), jt.array([3]))
        values = jt.fetch_sync([features, *jt.grad(loss, list(parameters.values()), False)])
        return dict(zip(["output", *parameters], values, strict=True))

    slide = js.open_image(slide_path)
    got = step(js.Stream(trunk, 768, mean=MEAN, std=STD)(slide))
    pixels = slide.read(0, 0, *slide.shape[1:]) / np.float32(255)
    want = step(trunk(jt.array((pixels - MEAN[:, None, None]) / STD[:, None, None]).unsqueeze(0)))
    jt.gc()
    assert_same(got, want, KINKED_FLOAT32)
