"""Each operation has PyTorch's meaning, in values and gradients, also at kinks and ties."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jt_stream.torch as jst
from tests.torch_models.compare import Cases, assert_streams, noise

IMAGE, VOLUME, SIGNAL = (2, 4, 37, 45), (2, 3, 11, 18, 21), (2, 3, 401)


def halves(shape):
    """Multiples of a half, from -4 to 4: every kink is met, and every window has ties."""
    return (noise(*shape) * 4).round().clamp(-8, 8) / 2


def other(x):
    return x.roll(1, 1)


ACTIVATIONS = {
    "relu": F.relu,
    "relu6": lambda x: F.relu6(x * 2),
    "hardtanh": F.hardtanh,
    "leaky": lambda x: F.leaky_relu(x, 0.2),
    "prelu": nn.PReLU(4, 0.3),
    "elu": lambda x: F.elu(x, 0.7) + F.selu(x) + F.celu(x, 2),
    "gelu": lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") * 2,
    "smooth": lambda x: F.silu(x) + F.mish(x * 9) + x.sigmoid() + x.tanh() + F.softsign(x),
    "softplus": lambda x: F.softplus(x * 9, 0.5, 10).log() + F.logsigmoid(x * 9),
    "hard": lambda x: F.hardswish(x) + F.hardsigmoid(x) + F.threshold(x, 1.0, 0.1),
    "shrink": lambda x: F.hardshrink(x) + F.softshrink(x, 1) + F.tanhshrink(x),
    "glu": lambda x: F.glu(x, 1),
}
ARITHMETIC = {
    "sums": lambda x: torch.add(0.1 - x, other(x), alpha=0.3).sub(x / 0.7, alpha=2) * 0.1,
    "clamp": lambda x: x.clamp(-1, 2) + x.clamp_min(0) * 2 + x.clamp_max(other(x)) * 3 + x.abs(),
    "ties": lambda x: torch.maximum(x, other(x)) + 3 * torch.min(x, other(x)),
    "powers": lambda x: x**2 + x**3 + x.abs() ** 1.5 + 2**x + x**0 + (x.abs() + 1) ** -0.5,
    "exponent": lambda x: x.abs() ** (other(x).abs() + 1),
    "logs": lambda x: (x.abs() * 1e-12).log1p() * 1e12 + (x * 1e-12).expm1() * 1e12 + x.erf(),
    "rounding": lambda x: (
        x.round() + x.floor() + x.sign() + x % 1.5 + x.fmod(1.5) + x.detach() // 1.5
    ),
    "choice": lambda x: torch.where((x > 0) & ~(other(x) >= 1), x, 0.1).masked_fill(x == 2, 0.3),
    "remainders": lambda x: (x * 0.6) % 0.1 + torch.div(x * 0.6, -0.1, rounding_mode="floor"),
    "bounds": lambda x: x.clamp(other(x), other(other(x))),
    "lerp": lambda x: x.lerp(other(x), 0.3).addcmul(x, x, value=0.1),
    "not_finite": lambda x: (x.detach() / other(x).detach()).nan_to_num(1, 2, 3) + x,
    "integers": lambda x: ((x * 1.3).long() * 3 - 1).remainder(4) + (x > 0).int(),
    "truth": lambda x: (x > 1).any(1) ^ (x > -3).all(1),
}
REDUCTIONS = {
    "sums": lambda x: (x.sum(1), x.mean((2, 3)), x.sum(), x.mean(2), (x > 0).sum((0, 2, 3))),
    "amax": lambda x: (x.amax(1), x.amin((2, 3)), x.max(), x.amax(3)),
    "first": lambda x: (*x.max(1), x.flatten(2).min(2)[0], x.flatten(1).max(1).values),
    "in_turn": lambda x: x.max(3)[0].max(2)[0],
    "argmin": lambda x: x.argmin(1),
    "variance": lambda x: (x.var((2, 3)), *torch.std_mean(x, (0, 2, 3), correction=0), x.std(1)),
    "norms": lambda x: (x.norm(dim=(2, 3)), F.normalize(x.relu(), dim=1), x.norm(1, 1)),
    "softmax": lambda x: (x.softmax(1), x.flatten(2).log_softmax(2), x.logsumexp((2, 3))),
    "empty_rows": lambda x: (
        x.detach().masked_fill(x < 1, -torch.inf).logsumexp(1).exp(),
        F.scaled_dot_product_attention(
            *[x.movedim(1, 3)[..., None]] * 3, torch.ones(4, 4).tril(-1) > 0
        ),
    ),
    "products": lambda x: (
        x.flatten(2) @ x.flatten(2).transpose(1, 2),
        torch.einsum("nchw,nc->nhw", x, x.mean((2, 3))),
        x.cumsum(1),
    ),
}
POOLS = {
    "max_ceil": nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "max_overhang": nn.MaxPool2d((2, 3), (3, 2), 1, (1, 2), ceil_mode=True),
    "mean": nn.AvgPool2d(3, 2, 1),
    "mean_ceil": nn.AvgPool2d((4, 2), (3, 2), (2, 0), ceil_mode=True),
    "mean_inside": nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "mean_divisor": nn.AvgPool2d(2, ceil_mode=True, divisor_override=3),
    "mean_whole": lambda x: F.avg_pool2d(x, x.shape[2:]),
    "uneven_bins": nn.AdaptiveAvgPool2d((3, 6)),
    "even_bins": nn.AdaptiveAvgPool2d((2, 5)),
    "many_bins": nn.AdaptiveAvgPool2d((33, 50)),
    "strip": nn.AdaptiveAvgPool2d((None, 1)),
    "max_bins": lambda x: (F.adaptive_max_pool2d(x, 1), F.adaptive_max_pool2d(x, (2, 5))),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, 2, 0, x.shape),
    "power": nn.LPPool2d(2, 3),
}
RESIZES = {
    f"{mode}_{i}": lambda x, own={"mode": mode, **own}: F.interpolate(x, **own)
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
    for i, own in enumerate([{"size": (50, 31)}, {"scale_factor": (1.7, 0.9)}, {"scale_factor": 3}])
} | {
    "corners": lambda x: F.interpolate(x, (73, 20), mode="bicubic", align_corners=True),
    "antialias": lambda x: F.interpolate(x, (9, 50), mode="bilinear", antialias=True),
    "of_a_summary": lambda x: (
        x + F.interpolate(F.adaptive_avg_pool2d(x, 2), (37, 45), mode="bilinear")
    ),
}
LAYERS = {
    "same_even": nn.Conv2d(4, 3, (2, 4), padding="same", dilation=(3, 1)),
    "reflect": nn.Conv2d(4, 4, 3, 2, 2, groups=2, padding_mode="reflect"),
    "transposed": nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
    "pads": lambda x: F.pad(F.pad(x, (1, -2, 0, 3, 1, 0), value=0.1), (2, 1, 0, 1), "replicate"),
    "shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2)[..., :72, :], 3),
    "channels": lambda x: (
        x[:, [3, 0, 0]],
        x.flip(1),
        x.repeat(1, 2, 1, 1),
        F.channel_shuffle(x, 2),
    ),
    "joined": lambda x: torch.stack([x[:, 1], *x.unbind(1)[2:]], -1)[:, -20:, ::2],
    "linear": nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 1)),
    "batch": nn.BatchNorm2d(4, eps=0.1, momentum=None),
    "bare": nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    "frozen": nn.BatchNorm2d(4, affine=False).eval(),
    "instance": nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "group": nn.GroupNorm(2, 4),
    "layer": lambda x: (F.layer_norm(x.permute(0, 2, 3, 1), [4]), F.layer_norm(x, x.shape[1:])),
    "rms": lambda x: F.rms_norm(x.permute(0, 2, 3, 1), [4], eps=0.1),
    "of_summaries": nn.Sequential(
        nn.AdaptiveAvgPool2d(2),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.InstanceNorm2d(4, track_running_stats=True),
        nn.Dropout(0.3),
    ),
    "planes_dropped": nn.Dropout2d(0.4),
}
VOLUMES = {
    "convolution": nn.Sequential(nn.Conv3d(3, 2, 3, (1, 2, 2), 1), nn.ConvTranspose3d(2, 2, 2, 2)),
    "max": lambda x: (F.max_pool3d(x, 3, 2, 1, ceil_mode=True), F.adaptive_max_pool3d(x, 1)),
    "mean": lambda x: (F.avg_pool3d(x, 2, ceil_mode=True), F.adaptive_avg_pool3d(x, (2, 4, 1))),
    "resize": lambda x: F.interpolate(x, scale_factor=1.5, mode="trilinear"),
    "norm": nn.BatchNorm3d(3),
}
SIGNALS = {
    "convolution": nn.Sequential(
        nn.Conv1d(3, 2, 4, padding="same"), nn.ConvTranspose1d(2, 2, 3, 2)
    ),
    "pools": lambda x: (
        F.max_pool1d(x, 3, 2),
        F.avg_pool1d(x, 4, 3, 2),
        F.adaptive_avg_pool1d(x, 3),
    ),
    "resize": lambda x: F.interpolate(x, 333, mode="linear"),
    "norm": nn.BatchNorm1d(3),
}
GROUPS = {
    "activations": (ACTIVATIONS, IMAGE),
    "arithmetic": (ARITHMETIC, IMAGE),
    "reductions": (REDUCTIONS, IMAGE),
    "pools": (POOLS, IMAGE),
    "resizes": (RESIZES, IMAGE),
    "layers": (LAYERS, IMAGE),
    "volumes": (VOLUMES, VOLUME),
    "signals": (SIGNALS, SIGNAL),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("group", GROUPS)
def test_operations_agree_with_the_whole_image(group):
    cases, shape = GROUPS[group]
    assert_streams(Cases(cases, shape), halves(shape), tile=16 if shape is IMAGE else 8)


def test_nearest_resizing_rounds_its_coordinates_as_float32_does():
    """At these sizes, exact arithmetic would pick other pixels."""
    x, resize = torch.arange(2.0 * 14).reshape(1, 1, 2, 14), nn.Upsample((2, 46))
    assert not torch.equal(resize(x), x[..., torch.arange(46) * 14 // 46])
    assert torch.equal(jst.Stream(resize, 8)(x), resize(x))
