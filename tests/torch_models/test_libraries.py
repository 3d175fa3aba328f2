"""The models and losses of timm, segmentation_models_pytorch, MONAI and torchvision stream."""

import collections
import copy
import functools
import importlib

import pytest
import torch
from torch import nn

import jt_stream as js
import jt_stream.torch as jst
from tests.torch_models.compare import assert_same, assert_streams, noise, step

pytestmark = pytest.mark.usefixtures("timm")  # which lets torchvision be imported
IMAGE, WIDER, VOLUME = (2, 3, 64, 96), (2, 3, 128, 160), (2, 1, 32, 32, 48)


def of(package, function, *arguments, **settings):
    return lambda: getattr(importlib.import_module(package), function)(*arguments, **settings)


monai = functools.partial(of, "monai.networks.nets")
TIMM = (
    *("resnet18", "resnet50d", "seresnext26d_32x4d", "convnext_atto", "convnextv2_atto"),
    *("efficientnet_b0", "tf_efficientnet_b0", "mobilenetv2_050", "mobilenetv3_small_050"),
    *("mobilenetv4_conv_small", "regnety_002", "densenet121"),
    *("resnetv2_50x1_bit", "ghostnet_050", "inception_next_atto", "resnest14d", "ecaresnet26t"),
    *("hrnet_w18_small", "focalnet_tiny_srf", "poolformer_s12", "edgenext_xx_small"),
    *("efficientvit_b0", "gcresnext26ts", "mambaout_femto"),
)
SMP = "Unet", "UnetPlusPlus", "FPN", "PSPNet", "DeepLabV3Plus", "Linknet", "PAN", "UPerNet"
TORCHVISION = "fcn_resnet50", "deeplabv3_mobilenet_v3_large", "lraspp_mobilenet_v3_large"
MODELS = {
    **{name: (of("timm", "create_model", name, num_classes=3), IMAGE) for name in TIMM},
    **{
        f"smp {name}": (
            of("segmentation_models_pytorch", name, "resnet18", encoder_weights=None),
            WIDER,
        )
        for name in SMP
    },
    **{
        name: (
            of("torchvision.models.segmentation", name, weights_backbone=None, num_classes=3),
            IMAGE,
        )
        for name in TORCHVISION
    },
    "UNet": (monai("UNet", 3, 1, 3, (4, 8, 8), (2, 2), num_res_units=2), VOLUME),
    "DynUNet": (
        monai("DynUNet", 3, 1, 3, [3] * 3, [1, 2, 2], [2, 2], [4, 8, 8], deep_supervision=True),
        VOLUME,
    ),
    "SegResNet": (monai("SegResNet", 3, 8, 1, 3), VOLUME),
    "AttentionUnet": (monai("AttentionUnet", 3, 1, 3, (4, 8, 8), (2, 2)), VOLUME),
    "MedNeXt": (
        monai(
            "MedNeXt", 3, 4, 1, 3, 2, 2, 2, 3, blocks_down=[1], blocks_up=[1], global_resp_norm=True
        ),
        VOLUME,
    ),
    "VNet": (monai("VNet", 3, 1, 2), (2, 1, 32, 32, 32)),
}
#: One of each library is compared in every run. All are traced and planned in every run.
QUICK = "convnextv2_atto", "smp PSPNet", "DynUNet"


def build(name):
    """Return the model in float64, with no dead branch and no dropout that differs by its draw."""
    torch.manual_seed(0)
    module = MODELS[name][0]().double()
    for layer in module.modules():
        if type(layer) is nn.Dropout:
            layer.p = 0.0
    for parameter in module.parameters():
        if parameter.ndim < 2 or not parameter.any():
            parameter.data += 0.3 * torch.rand_like(parameter)
    return module


@pytest.mark.parametrize("name", MODELS)
def test_it_is_planned_in_many_tiles(name):
    with torch.random.fork_rng():
        module, (batch, channels, *size) = MODELS[name][0](), MODELS[name][1]
    plan = jst.Stream(module, size[0]).plan((batch, channels, *(4 * n for n in size)))
    assert min(plan.tiles) >= 4


@pytest.mark.parametrize("live", [False, True], ids=["frozen", "live"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in MODELS]
)
def test_it_matches_the_whole_image(name, live):
    shape = MODELS[name][1]
    # Dozens of norms over few pixels in a row enlarge each other's rounding. EfficientViT attends
    # in float32 whatever its dtype, which rounds the reference.
    tolerance = 1e-4 if name == "efficientvit_b0" else 1e-8
    assert_streams(build(name).train(live), noise(*shape), tile=shape[2] // 2, tolerance=tolerance)


@pytest.mark.parametrize("live", [False, True], ids=["frozen", "live"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("resnet18", "resnet18"), ("mobilenet_v2", "mobilenetv2_100"), ("convnext_tiny",) * 2],
)
def test_its_graph_fuses_as_that_of_our_twin_does(ours, theirs, live, timm):
    def maps(plan):
        nodes = (node for node in plan.graph.nodes if node.spec.is_map)
        return collections.Counter((type(node.op), node.spec.shape) for node in nodes)

    twin, shape = js.models.create(ours), (1, 3, 512, 512)
    want = js.Stream(twin if live else js.freeze_norm_stats(twin), 256).plan(shape)
    got = jst.Stream(timm.create_model(theirs).train(live), 256).plan(shape)
    assert maps(got) == maps(want) and got.phases == want.phases


def test_their_losses():
    import monai.losses
    import segmentation_models_pytorch as smp

    def losses(output, target):
        both = monai.losses.DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)
        return {
            "MONAI": both(output, target[:, None]),
            "smp": smp.losses.DiceLoss("multiclass", ignore_index=2)(output, target),
        }

    module, x = nn.Conv2d(3, 3, 3, padding=1).double(), noise(*IMAGE)
    target, whole = (noise(2, *IMAGE[2:]).abs() * 9).long() % 3, copy.deepcopy(module)
    got = step(lambda x: jst.Stream(module, 32)(x, target=target, loss=losses), module, x)
    # Both libraries round parts of their losses to float32.
    assert_same(got, step(lambda x: losses(whole(x), target), whole, x), 1e-6)
