"""Random PyTorch modules, sizes and tiles against the same module on the whole image in float64."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.rig.poison import poisoned_arenas
from tests.shapes import pairs
from tests.torch_models.compare import Net, assert_streams, noise

CHANNELS = 4


def convolution(choose):
    kernel, groups = choose(1, 2, 3, (5, 2)), choose(1, 2, CHANNELS)
    if choose(False, False, True):
        return nn.Conv2d(CHANNELS, CHANNELS, kernel, 1, "same", choose(1, 2), groups)
    padding = choose(2, 3, (2, 4))
    return nn.Conv2d(CHANNELS, CHANNELS, kernel, choose(1, 2, (1, 3)), padding, 1, groups)


def transposed(choose):
    return nn.ConvTranspose2d(CHANNELS, CHANNELS, choose(2, 3), 2, 0, choose(0, 1), choose(1, 2))


def pool(choose):
    window = {"kernel_size": choose(2, 3), "stride": choose(1, 2, 3), "padding": 1}
    window["ceil_mode"] = choose(False, True)
    return choose(
        nn.MaxPool2d(**window), nn.AvgPool2d(**window, count_include_pad=choose(False, True))
    )


def norm(choose):
    layer = choose(nn.BatchNorm2d(CHANNELS, momentum=choose(0.1, None)), nn.GroupNorm(2, CHANNELS))
    nn.init.uniform_(layer.weight, 0.5, 1.5)
    return nn.Sequential(nn.ZeroPad2d(1), layer.train(choose(False, True)))


def resize(choose):
    mode, factor = choose("nearest", "bilinear", "bicubic"), choose(0.7, 1.5, (2, 1.1))
    corners = None if mode == "nearest" else choose(False, True)

    def forward(_, x):
        y = F.interpolate(F.pad(x, (0, 1, 1, 0)), None, factor, mode, corners)
        return y + noise(*y.shape[2:])  # or rounding would decide between equal values in a pool

    return Net(forward)


def pyramid(choose):
    bins = choose(1, 2, 3, (5, 2))

    def forward(m, x):
        pooled = m.mix(F.adaptive_avg_pool2d(x, bins))
        return x * F.interpolate(pooled, x.shape[2:], mode="bilinear").tanh()

    return Net(forward, mix=nn.Conv2d(CHANNELS, CHANNELS, 1))


def residual(_):
    body = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
    return Net(lambda m, x: m.body(x).add_(x).relu_(), body=body)


def channels_last(_):
    mix = nn.Linear(CHANNELS, CHANNELS)
    return Net(lambda m, x: m.mix(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), mix=mix)


def written(choose):
    part = choose((slice(None), slice(1, 3)), (..., slice(1, None), slice(None, None, 2)))

    def forward(_, x):
        y = x.clone()
        y[part].mul_(-2)
        return y

    return Net(forward)


KINDS = convolution, transposed, pool, norm, resize, pyramid, residual, channels_last, written


@settings(max_examples=settings.default.max_examples // 3)
@given(st.data())
def test_random_modules_match_the_whole_image(data):
    def choose(*options):
        return options[data.draw(st.integers(0, len(options) - 1))]

    torch.manual_seed(0)
    kinds = data.draw(st.lists(st.sampled_from(KINDS), min_size=2, max_size=6))
    module = nn.Sequential(*(kind(choose) for kind in (convolution, *kinds)))
    image = noise(choose(1, 2), CHANNELS, *data.draw(pairs([2, 5, 12, 23, 40]))).requires_grad_()
    with poisoned_arenas():
        assert_streams(module, image, tile=data.draw(pairs([5, 8, 13, 32])))
