"""Each supported kind of layer, and the stock networks, against the whole image."""

import jittor as jt
import numpy as np
import pytest
from jittor import concat, models, nn
from jittor.nn import conv2d

import jt_stream as js
from tests.compare import TOLERANCE, to_var
from tests.whole import Net, assert_same, assert_streams, numpy_layers, randomise, results

C = 4


def conv(kernel=3, **settings):
    return nn.Conv(C, C, kernel, padding=kernel // 2, **settings)


def between_convolutions(middle, channels=C):
    return nn.Sequential(conv(), middle, nn.Conv(channels, 3, 3, stride=2, padding=1))


def convnext_block(self, x):
    y = self.norm(self.depthwise(x).permute(0, 2, 3, 1))
    y = self.gamma * self.shrink(nn.gelu(self.grow(y)))
    return x + y.permute(0, 3, 1, 2)


def channels_first_norm(self, x):
    centred = x - x.mean(1, keepdims=True)
    y = centred / (centred.sqr().mean(1, keepdims=True) + 1e-6).sqrt()
    return self.scale[:, None, None] * y + self.shift.reshape(1, -1, 1, 1)


def shuffle(_, x):
    n, c, h, w = x.size()
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, -1, h, w)


def in_place(self, x):
    y = self.conv(x)
    alias = y
    y += x
    y *= 0.5
    return alias


def gated(_, x):
    a, b = x.chunk(2, dim=1)
    first, rest = jt.split(x, [1, 3], 1)
    return concat([a * b.sigmoid(), rest[:, 1:] - first], dim=1)


def standardised(self, x):
    return conv2d(x, self.weight - self.weight.mean([1, 2, 3], keepdims=True), None, 1, 1)


def vector():
    return jt.ones(C)


LAYERS = {
    "relu": nn.ReLU,
    "relu6": lambda: nn.Sequential(lambda x: x * 8.0, nn.ReLU6()),
    "leaky relu": lambda: nn.LeakyReLU(0.2),
    "prelu": lambda: nn.PReLU(C),
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "softplus": nn.Softplus,
    "mish": lambda: nn.mish,
    "hardtanh": lambda: nn.hardtanh,
    "hard swish": lambda: lambda x: x * nn.relu6(x + 3) / 6,
    "primitive held by name": lambda: Net(lambda self, x: self.act(x), act=jt.tanh),
    "channel softmax": lambda: nn.Softmax(1),
    "idle dropout": lambda: nn.Dropout(0.5, is_train=False),
    "norm without scale": lambda: nn.BatchNorm(C, affine=False),
    "convnext block": lambda: Net(
        convnext_block,
        depthwise=conv(7, groups=C),
        norm=nn.LayerNorm(C),
        grow=nn.Linear(C, 8),
        shrink=nn.Linear(8, C),
        gamma=vector(),
    ),
    "channels-first norm": lambda: Net(channels_first_norm, scale=vector(), shift=vector()),
    "learned scalar": lambda: Net(lambda self, x: self.gain * x + x.abs(), gain=jt.ones(1)),
    "shuffle": lambda: Net(shuffle),
    "split and gate": lambda: Net(gated),
    "in place": lambda: Net(in_place, conv=conv()),
    "used twice": lambda: Net(lambda self, x: self.conv(nn.relu(self.conv(x))), conv=conv()),
    "derived weight": lambda: Net(standardised, weight=jt.ones((C, C, 3, 3))),
    "crop and subsample": lambda: lambda x: x[:, :, 2:-3, 1::2],
    "zero pad": lambda: nn.ZeroPad2d((1, 2, 0, 3)),
    "constant pad": lambda: nn.ConstantPad2d((2, 0, 1, 1), -2),
    "reflection pad": lambda: nn.ReflectionPad2d(3),
    "replication pad": lambda: nn.ReplicationPad2d(2),
    "ceil max pool": lambda: nn.MaxPool2d(3, 2, ceil_mode=True),
    "ceil mean pool": lambda: nn.AvgPool2d(3, 2, ceil_mode=True),
    "ceil mean pool, padding counted": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    "min pool": lambda: nn.Pool(2, op="minimum"),
    "detached branch": lambda: lambda x: x * x.detach() + (x * 2.0).stop_grad(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, rng):
    module = randomise(js.freeze_norm_stats(between_convolutions(LAYERS[name]())), rng)
    with jt.flag_scope(no_fuse=1):  # fewer kernels to compile; the tests below run fused
        assert_streams(module, to_var(rng.normal(size=(2, C, 22, 27)), "float64"), [(5, 9), 64])


def test_our_own_layers(rng):
    def network(depthwise, pool):
        return randomise(
            between_convolutions(nn.Sequential(depthwise, pool), 8), np.random.default_rng(1)
        )

    ours = network(
        js.nn.DepthwiseConv2d(C, 5, padding="same", multiplier=2), js.nn.MaxPool2d(3, 2, 1)
    )
    stock = network(nn.Conv(C, 8, 5, padding=2, groups=C), nn.MaxPool2d(3, 2, 1))
    image = to_var(rng.normal(size=(2, C, 22, 27)), "float64")
    with numpy_layers():
        want = results(stock, stock, image)
    assert_same(results(js.Stream(ours, 8), ours, image), want, TOLERANCE["float64"])
    js.accelerate(stock)
    assert_same(results(js.Stream(stock, 8), stock, image), want, TOLERANCE["float64"])


@pytest.mark.parametrize("ending", [lambda x: x.permute(0, 2, 3, 1), lambda x: x.sum(1)])
def test_outputs_that_are_not_nchw(ending, rng):
    module = randomise(nn.Sequential(conv(), ending), rng)
    assert_streams(module, to_var(rng.normal(size=(2, C, 12, 17)), "float64"), [5])


def test_a_smooth_network_matches_stock_jittor_throughout(rng):
    module = nn.Sequential(
        nn.Conv(3, C, (4, 3), stride=2, padding=(1, 2), dilation=(1, 2)),
        nn.BatchNorm(C),
        nn.GELU(),
        conv(groups=C),
        nn.AvgPool2d(3, 2, 1),
    )
    js.freeze_norm_stats(module)
    pixels, want = rng.normal(size=(2, 3, 61, 83)), None
    for dtype in ("float64", "float32"):
        randomise(module, np.random.default_rng(1), dtype)
        image = to_var(pixels, dtype)
        want = want or results(module, module, image)
        for tile in (16, (40, 24)):
            assert_same(results(js.Stream(module, tile), module, image), want, TOLERANCE[dtype])


def trunk(model, *names):
    return nn.Sequential(*(getattr(model, name) for name in names))


RESNET = "conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4"
#: ResNeXt, VGG and DenseNet have fewer blocks than usual, since NumPy references are slow.
NETWORKS = {
    "resnet": lambda: trunk(models.resnet18(), *RESNET),
    "resnext": lambda: trunk(
        models.ResNet(models.resnet.Bottleneck, [1] * 4, groups=4, width_per_group=4), *RESNET[:6]
    ),
    "vgg": lambda: models.vgg.make_layers([8, "M", 16, "M", 32, 32, "M"], batch_norm=True),
    "mobilenet": lambda: models.mobilenet_v2().features,
    "mnasnet": lambda: models.mnasnet0_5().layers,
    "shufflenet": lambda: trunk(
        models.shufflenet_v2_x0_5(), "conv1", "maxpool", "stage2", "stage3", "stage4", "conv5"
    ),
    "densenet": lambda: models.densenet.DenseNet(8, (2, 3, 2), 16).features,
    "squeezenet": lambda: models.squeezenet1_1().features,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_stock_network(name, rng):
    module = randomise(js.freeze_norm_stats(NETWORKS[name]()), rng)
    assert_streams(module, to_var(rng.normal(size=(1, 3, 69, 101)), "float64"), [64])


@pytest.mark.parametrize(
    "execute",
    [
        lambda self, x: (self.down(x) + self.other(x))[:, :, :12, :12],
        lambda self, x: self.down(x) + self.same(self.other(x)),
        lambda self, x: x[:, :, 1:-1, 1:-1] + self.valid(x),
        lambda self, x: self.wide(x) + self.wide(x * x),
    ],
    ids=["strided", "shortcut first", "cropped", "over-padded"],
)
def test_sums_after_windows_that_move_the_pixels(execute, rng):
    layers = {
        "down": nn.Conv(2, 2, 3, 2, 1),
        "other": nn.Conv(2, 2, 1, 2),
        "same": nn.Conv(2, 2, 3, 1, 1),
        "valid": nn.Conv(2, 2, 3),
        "wide": nn.Conv(2, 2, 1, 1, 1),
    }
    module = randomise(Net(execute, **layers), rng)
    assert_streams(module, to_var(rng.normal(size=(1, 2, 64, 50)), "float64"), [8, 99])
