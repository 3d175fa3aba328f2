"""Networks that stream from end to end, and load timm's weights.

Each function takes `(weights=None, *, num_classes, in_channels=3, new_head=False)`; see `create`.
The models for volumes have one input channel by default.
A classifier also has `forward_features(x)`, which gives a map of `num_features` channels.
Every model has the `mean` and `std` that its weights expect.
"""

from .catalogue import builder as _builder
from .catalogue import create

convnext_tiny = _builder("convnext_tiny")
convnextv2_tiny = _builder("convnextv2_tiny")
efficientnet_b0 = _builder("efficientnet_b0")
inception_next_tiny = _builder("inception_next_tiny")
mednext3 = _builder("mednext3", in_channels=1)
mednext5 = _builder("mednext5", in_channels=1)
mobilenet_v2 = _builder("mobilenet_v2")
mobilenet_v3_large = _builder("mobilenet_v3_large")
mobilenet_v3_small = _builder("mobilenet_v3_small")
resnet18 = _builder("resnet18")
resnet18_3d = _builder("resnet18_3d", in_channels=1)
resnet34 = _builder("resnet34")
resnet50 = _builder("resnet50")
unet = _builder("unet")
unet3d = _builder("unet3d", in_channels=1)

__all__ = [
    "convnext_tiny",
    "convnextv2_tiny",
    "create",
    "efficientnet_b0",
    "inception_next_tiny",
    "mednext3",
    "mednext5",
    "mobilenet_v2",
    "mobilenet_v3_large",
    "mobilenet_v3_small",
    "resnet18",
    "resnet18_3d",
    "resnet34",
    "resnet50",
    "unet",
    "unet3d",
]
