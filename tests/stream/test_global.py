"""Statistics of the whole image, pooled heads, resampling and several outputs, against PyTorch."""

import collections

import jittor as jt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from jt_stream.ops.activations import hard_swish
from jt_stream.ops.pooling import shared_max
from tests.compare import JITTOR_CONSTANTS, TOLERANCE, assert_close, to_array, to_var
from tests.pytorch import EPS, in_pytorch, tensors
from tests.whole import Net, assert_agree, in_jittor, randomise, resize_matrix

C, SHAPE, TILES = 4, (2, 4, 23, 31), [(5, 9), 64]
SPACE = [2, 3]


def conv(outs=C, kernel=3, stride=1):
    return nn.Conv(C, outs, kernel, stride, kernel // 2)


def convolved(p, name, x, stride=1):
    weight = p[f"{name}.weight"]
    return F.conv2d(x, weight, p.get(f"{name}.bias"), stride, weight.shape[2] // 2)


def affine(p, name="m"):
    return p[f"{name}.weight"], p[f"{name}.bias"]


def batch_norm(p, x, name="m"):
    return F.batch_norm(x, None, None, *affine(p, name), training=True, eps=EPS)


def both(function):
    """Make a case from code that reads the same in Jittor and PyTorch."""
    return lambda: function, lambda p, x: function(x)


def excite(self, x):
    n, c, *_ = x.shape
    gate = self.up(nn.relu(self.down(self.pool(x).view(n, c)))).sigmoid()
    return x * gate.view(n, c, 1, 1).expand_as(x)


def excited(p, x):
    hidden = F.linear(x.mean(SPACE), *affine(p, "m.down")).relu()
    return x * F.linear(hidden, *affine(p, "m.up")).sigmoid()[:, :, None, None]


def response_norm(x, weight, bias):
    x = x.permute(0, 2, 3, 1)
    sizes = (x * x).sum([1, 2], keepdims=True).sqrt()
    return (x + bias + weight * (x * (sizes / (sizes.mean(3, keepdims=True) + 0.5)))).permute(
        0, 3, 1, 2
    )


def transposed(*args, **settings):
    def reference(p, x):
        names = "stride", "padding", "output_padding"
        return F.conv_transpose2d(
            x, *affine(p), **dict(zip(names, args[1:], strict=False)), **settings
        )

    return lambda: nn.ConvTranspose(C, C, *args, **settings), reference


def upsampling(factors, mode):
    def ours(x):
        return nn.interpolate(x, (x.shape[2] * factors[0], x.shape[3] * factors[1]), mode=mode)

    def theirs(_, x):
        sides = zip(x.shape[2:], factors, strict=True)
        down, across = (torch.tensor(resize_matrix(n, n * k, mode)) for n, k in sides)
        exact = F.interpolate(x, scale_factor=factors, mode=mode)
        torch.testing.assert_close(down @ x @ across.T, exact, atol=1e-4, rtol=0)
        return down @ x @ across.T

    return lambda: ours, theirs


def image_pooling(x):
    return x + nn.interpolate(x.mean(SPACE, keepdims=True), x.shape[2:])


def union(x):
    total = x.clone().stop_grad().mean()
    total += x.mean()
    return x * total


def idle_dropout(x):
    y = nn.Dropout()(x)
    y += x
    return x * y


MIDDLES = {
    "batch norm": (lambda: nn.BatchNorm(C), batch_norm),
    "group norm": (lambda: nn.GroupNorm(2, C), lambda p, x: F.group_norm(x, 2, *affine(p), EPS)),
    "instance norm": (lambda: nn.InstanceNorm(C), lambda p, x: F.group_norm(x, C, *affine(p), EPS)),
    "plain instance norm": (lambda: nn.instance_norm, lambda p, x: F.instance_norm(x, eps=EPS)),
    "squeeze-and-excitation": (
        lambda: Net(excite, pool=nn.AdaptiveAvgPool2d(1), down=nn.Linear(C, 3), up=nn.Linear(3, C)),
        excited,
    ),
    "response norm": (
        lambda: Net(
            lambda s, x: response_norm(x, s.weight, s.bias), weight=jt.ones(C), bias=jt.ones(C)
        ),
        lambda p, x: response_norm(x, *affine(p)),
    ),
    "mean": both(lambda x: x - x.mean()),
    "sum over samples": both(lambda x: x * x.sum([0, 2, 3], keepdims=True)),
    "flattened mean": both(lambda x: x + x.flatten(2).mean(-1)[:, :, None, None]),
    "maximum": (
        lambda: lambda x: x * x.max(SPACE, keepdims=True),
        lambda p, x: x * x.amax(SPACE, keepdim=True),
    ),
    "minimum": both(lambda x: x - x.min()),
    "spatial softmax": (
        lambda: lambda x: nn.softmax(x, (2, 3)),
        lambda p, x: x.flatten(2).softmax(2).view_as(x),
    ),
    "image pooling": (lambda: image_pooling, lambda p, x: x + x.mean(SPACE, keepdim=True)),
    "stopped statistic": both(lambda x: x * x.mean(SPACE, keepdims=True).detach()),
    "repeated statistic": both(
        lambda x: x + x.mean(SPACE, keepdims=True).repeat(1, 1, *x.shape[2:])
    ),
    "sum of a stopped map, added to": (lambda: union, lambda p, x: x * (x.detach() + x).mean()),
    "idle dropout, added to": (lambda: idle_dropout, lambda p, x: x * (x + x)),
    "where": (lambda: lambda x: jt.where(x > 1, x, -x), lambda p, x: torch.where(x > 1, x, -x)),
    "count past int32": both(lambda x: x * (x.sum() / 2**33) * 2**30),
    "hard swish": (lambda: lambda x: hard_swish(x * 4), lambda p, x: F.hardswish(x * 4)),
    "nearest": upsampling((2, 3), "nearest"),
    "bilinear": upsampling((2, 2), "bilinear"),
    "bilinear by 3 and 4": upsampling((3, 4), "bilinear"),
    "upsample layer": (lambda: nn.Upsample(2), lambda p, x: F.interpolate(x, scale_factor=2)),
    "transposed": transposed(2, 2),
    "overlapping transposed": transposed((3, 4), 2, 1, (1, 0)),
    "transposed with gaps": transposed(2, 3, 0, 2, groups=2),
    "dilated depthwise transposed": transposed(3, 2, 3, groups=C, dilation=2),
    "pixel shuffle": (
        lambda: nn.Sequential(conv(4 * C, 1), nn.PixelShuffle(2)),
        lambda p, x: F.pixel_shuffle(convolved(p, "m.0", x), 2),
    ),
}


def assert_streams(module, reference, rng, tolerance=TOLERANCE["float64"], **settings):
    pixels = rng.normal(size=SHAPE)
    want = in_pytorch(reference, tensors(randomise(module, rng)), pixels, **settings)
    for tile in TILES:
        assert_agree(
            in_jittor(js.Stream(module, tile), module, pixels, **settings), want, tolerance
        )


@pytest.mark.parametrize("name", MIDDLES)
def test_between_convolutions(name, rng):
    make, middle = MIDDLES[name]
    module = Net(lambda s, x: s.b(nn.relu(s.m(s.a(x)))), a=conv(), m=make(), b=conv(3, 3, 2))
    assert_streams(
        module, lambda p, x: convolved(p, "b", middle(p, convolved(p, "a", x)).relu(), 2), rng
    )


def attention(p, x):
    gated = convolved(p, "m.value", x).tanh() * convolved(p, "m.gate", x).sigmoid()
    return (x.flatten(2) * convolved(p, "m.score", gated).flatten(2).softmax(2)).sum(2)


HEADS = {
    "mean": (lambda: nn.AdaptiveAvgPool2d(1), lambda p, x: x.mean(SPACE)),
    "max": (lambda: nn.AdaptiveMaxPool2d(1), lambda p, x: x.amax(SPACE)),
    "attention": (lambda: js.nn.AttentionPool(C, 5), attention),
}


@pytest.mark.parametrize("name", HEADS)
def test_pooled_head(name, rng):
    make, pool = HEADS[name]
    module = Net(lambda s, x: s.fc(s.m(s.a(x)).flatten(1)), a=conv(), m=make(), fc=nn.Linear(C, 3))
    assert_streams(
        module, lambda p, x: F.linear(pool(p, convolved(p, "a", x)), *affine(p, "fc")), rng
    )
    assert js.Stream(module).plan((3, C, 50_000, 50_000)).output_bytes == 0


def test_attention_to_scores_that_would_overflow(rng):
    module, pixels = (
        randomise(Net(lambda s, x: s.m(x), m=js.nn.AttentionPool(C, 5)), rng),
        rng.normal(size=SHAPE),
    )
    module.m.score.weight.assign(module.m.score.weight * 4096)
    want = attention(tensors(module), torch.tensor(pixels)).detach().numpy()
    assert_close(js.Stream(module, 6)(to_var(pixels, "float64")), want, TOLERANCE["float64"])


def test_every_tie_gets_the_gradient_of_a_maximum_as_in_jittor():
    image = to_var(np.arange(2 * 9 * 11).reshape(1, 2, 9, 11) % 3, "float64")
    grad = jt.grad(js.Stream(Net(lambda _, x: x.max(SPACE)), 4)(image).sum(), image)
    np.testing.assert_array_equal(grad.numpy(), image.numpy() == 2)


def residual(self, x):
    x = nn.relu(self.n1(self.a(x)))
    y = self.n2(self.c(nn.relu(self.n2(self.b(x)))))
    return nn.relu(y + x), x


def residual_reference(p, x):
    x = batch_norm(p, convolved(p, "a", x), "n1").relu()
    y = batch_norm(p, convolved(p, "c", batch_norm(p, convolved(p, "b", x), "n2").relu()), "n2")
    return (y + x).relu(), x


def residual_network():
    return Net(residual, a=conv(), b=conv(), c=conv(), n1=nn.BatchNorm(C), n2=nn.BatchNorm(C))


@pytest.mark.parametrize("used", [(0, 1), (0,), (1,)])
def test_skips_across_phases(used, rng):
    assert_streams(residual_network(), residual_reference, rng, used=used)


def test_a_partial_gradient_leaves_nothing_for_the_next(rng):
    module, pixels = randomise(residual_network(), rng), rng.normal(size=SHAPE)
    last, first = js.Stream(module, 9)(to_var(pixels, "float64"))
    want = jt.grad(first.sum(), module.a.weight).numpy()
    jt.grad(last.sum(), module.c.weight).sync()
    np.testing.assert_array_equal(jt.grad(first.sum(), module.a.weight).numpy(), want)


Levels = collections.namedtuple("Levels", "fine coarse")


def pyramid(down, up):
    def run(p, x):
        fine = down(p, "a", x, 2)
        coarse = down(p, "c", down(p, "b", fine, 2), 2)
        top = up(coarse)[:, :, : fine.shape[2], : fine.shape[3]]
        return {"levels": Levels(down(p, "d", fine + top, 1), coarse), "pooled": [fine.mean(SPACE)]}

    return run


@pytest.mark.parametrize("used", [(0, 1, 2), (1,), (2,)])
def test_outputs_at_several_strides(used, rng):
    ours = pyramid(lambda self, name, x, _: getattr(self, name)(x), nn.Upsample(4, "bilinear"))
    module = Net(ours, a=conv(C, 3, 2), b=conv(C, 3, 2), c=conv(C, 5, 2), d=conv())
    reference = pyramid(convolved, lambda x: F.interpolate(x, scale_factor=4, mode="bilinear"))
    assert_streams(module, reference, rng, used=used)
    result = js.Stream(module, 8)(rng.normal(size=SHAPE))
    assert list(result) == ["levels", "pooled"] and type(result["levels"]) is Levels


def test_running_statistics_move_once_per_step(rng):
    module = randomise(Net(lambda s, x: s.m(s.a(x)), a=conv(), m=nn.BatchNorm(C)), rng)
    pixels, p, stream = rng.normal(size=SHAPE), tensors(module), js.Stream(module, 9)
    stream.plan(SHAPE)
    in_jittor(stream, module, pixels)
    seen = convolved(p, "a", torch.tensor(pixels)).detach().numpy()
    for name, now in (("mean", seen.mean((0, 2, 3))), ("var", seen.var((0, 2, 3)))):
        running = getattr(module.m, f"running_{name}")
        assert_close(
            running, 0.9 * p[f"m.running_{name}"].numpy() + 0.1 * now, TOLERANCE["float64"]
        )
        assert running.is_stop_grad()


def test_a_norm_in_the_head_moves_once_too(rng):
    module = Net(lambda s, x: s.m(s.a(x).mean(SPACE)), a=conv(), m=nn.BatchNorm(C))
    pixels = rng.normal(size=(3, *SHAPE[1:])) + rng.normal(size=(3, C, 1, 1))
    p, stream = tensors(randomise(module, rng)), js.Stream(module, 9)
    stream.plan(pixels.shape)
    want = in_pytorch(lambda p, x: batch_norm(p, convolved(p, "a", x).mean(SPACE)), p, pixels)
    got = in_jittor(stream, module, pixels)
    assert_close(got["output 0"], want["output 0"], JITTOR_CONSTANTS)
    assert_close(got["a.weight"], want["a.weight"], 10 * JITTOR_CONSTANTS)  # its terms cancel
    now = convolved(p, "a", torch.tensor(pixels)).mean((0, 2, 3))
    assert_close(
        module.m.running_mean,
        (0.9 * p["m.running_mean"] + 0.1 * now).detach().numpy(),
        JITTOR_CONSTANTS,
    )


def test_a_small_spread_around_a_large_mean_in_float32(rng):
    module = randomise(Net(lambda s, x: s.m(x), m=nn.BatchNorm(C)), rng, "float32")
    pixels = to_array((3000 + rng.normal(size=SHAPE) / 10).astype(np.float32))
    want = in_pytorch(batch_norm, tensors(module), pixels)
    assert_agree(
        in_jittor(js.Stream(module, 9), module, pixels, "float32"), want, TOLERANCE["float32"]
    )


def test_ties_can_share_the_gradient_of_a_maximum():
    image = to_var(np.arange(2 * 9 * 11).reshape(1, 2, 9, 11) // 5 % 23, "float64")
    ties = image.numpy() == image.numpy().max((2, 3), keepdims=True)
    grad = jt.grad(js.Stream(Net(lambda _, x: shared_max(x)), 4)(image).sum(), image)
    assert_close(grad, ties / ties.sum((2, 3), keepdims=True), TOLERANCE["float64"])


def test_a_count_over_a_large_image_is_not_int32():
    seen = []
    js.Stream(Net(lambda _, x: seen.append(count := (x > 1).sum()) or count)).plan(
        (1, 50_000, 50_000)
    )
    assert seen[0].dtype == "int64"


def test_a_map_kept_on_a_layer_is_dropped_with_a_warning():
    module = Net(lambda self, x: setattr(self, "kept", x) or x)
    with pytest.warns(UserWarning, match="Net.kept is set to None"):
        js.Stream(module).plan(SHAPE)
    assert module.parameters() == []
