"""Random networks, sizes and tiles against the whole image in float64."""

import tracemalloc
from unittest import mock

import jittor as jt
import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jittor import nn

import jt_stream as js
from jt_stream.stream.plan.memory import policy
from jt_stream.stream.storage import arenas
from tests.compare import TOLERANCE, to_var
from tests.pytorch import stretched
from tests.rig.poison import poisoned_arenas
from tests.shapes import pairs
from tests.whole import (
    Net,
    assert_same,
    assert_streams,
    numpy_layers,
    randomise,
    results,
    trainables,
)


class Builder:
    """Grows a network. Each map is (function of the list of earlier maps, channels, size)."""

    def __init__(self, draw, channels, size, masked):
        self.masked = masked
        self.draw, self.layers = draw, nn.Sequential()
        self.maps = [(None, channels, size)]

    def choose(self, *options):
        return self.draw(st.sampled_from(options))

    def apply(self, layer, channels=None, size=None):
        source = len(self.maps) - 1
        self.layers.append(layer)
        _, old_channels, old_size = self.maps[-1]
        self.maps.append((lambda v: layer(v[source]), channels or old_channels, size or old_size))

    def window(self, kernels, dilations, most_padding):
        """Draw a window that fits the last map, and return it with its output's size."""
        kernel, stride = self.draw(pairs(kernels)), self.draw(pairs([1, 1, 1, 2, 3]))
        dilation, size, padding = self.draw(pairs(dilations)), [], []
        for length, k, s, d in zip(self.maps[-1][2], kernel, stride, dilation, strict=True):
            extent = (k - 1) * d + 1
            pad = max(self.choose(*range(most_padding(k) + 1)), (extent - length + 1) // 2)
            padding.append(pad)
            size.append((length + 2 * pad - extent) // s + 1)
        return kernel, stride, tuple(padding), dilation, tuple(size)

    def conv(self):
        channels = self.maps[-1][1]
        groups = self.choose(*(g for g in range(1, channels + 1) if channels % g == 0))
        outs = groups * self.choose(1, 2, 3) if channels < 6 else groups
        *settings, size = self.window([1, 2, 3, 4, 7], [1, 1, 2, 3], lambda k: k + 1)
        self.apply(nn.Conv(channels, outs, *settings, groups, self.choose(True, False)), outs, size)

    def same_conv(self):
        channels, k, d = self.maps[-1][1], self.choose(1, 3, 5), self.choose(1, 2)
        self.apply(nn.Conv(channels, channels, k, 1, k // 2 * d, d, self.choose(1, channels)))

    def branches(self):
        """The sum of two convolutions with one window, of which either may crop or over-pad."""
        channels = self.maps[-1][1]
        *settings, size = self.window([1, 2, 3], [1, 2], lambda k: k + 1)
        a, b = (nn.Conv(channels, channels, *settings) for _ in range(2))
        self.apply(Net(lambda self, x: self.a(x) + self.b(x), a=a, b=b), size=size)

    def crop(self):
        top, left, bottom, right = (self.choose(*range(-(-n // 3))) for n in self.maps[-1][2] * 2)
        height, width = self.maps[-1][2]
        size = height - top - bottom, width - left - right
        self.apply(lambda x: x[:, :, top : top + size[0], left : left + size[1]], size=size)

    def pool(self):
        kernel, stride, padding, _, size = self.window([1, 2, 3], [1], lambda k: k // 2)
        layer = nn.Pool(kernel, stride, padding, op=self.choose("maximum", "mean"))
        if not (self.masked and kernel == self.maps[-1][2]):  # which a mask refuses
            self.apply(layer, size=size)

    def pad(self):
        height, width = self.maps[-1][2]
        mode = self.choose("constant", "reflect", "replicate")
        limits = [min(n - 1, 9) if mode == "reflect" else 9 for n in (width, width, height, height)]
        sides = tuple(self.draw(st.integers(0, limit)) for limit in limits)
        size = height + sides[2] + sides[3], width + sides[0] + sides[1]
        self.apply(lambda x: nn.pad(x, sides, mode), size=size)

    def norm(self):
        self.apply(nn.BatchNorm(self.maps[-1][1]))

    def statistic(self):
        self.apply(lambda x: x * (x.sum([2, 3], keepdims=True) / 256).tanh())

    def transposed(self):
        _, channels, size = self.maps[-1]
        kernel, stride = self.draw(pairs([1, 2, 3, 5])), self.draw(pairs([1, 2, 3]))
        grown = [(n - 1) * s + k for n, s, k in zip(size, stride, kernel, strict=True)]
        padding = tuple(self.choose(*range(min(3, (n + 1) // 2))) for n in grown)
        groups = self.choose(1, channels)
        if max(grown) < 100:
            layer = nn.ConvTranspose(channels, channels, kernel, stride, padding, groups=groups)
            self.apply(layer, size=tuple(n - 2 * p for n, p in zip(grown, padding, strict=True)))

    def resize(self):
        size = tuple(
            self.draw(st.integers(n // 9 + 1, min(3 * n + 1, max(n, 80)))) for n in self.maps[-1][2]
        )
        settings = self.choose("nearest", "bilinear", "bicubic"), self.choose(False, True)
        self.apply(lambda x: nn.resize(x, size, *settings), size=size)
        self.constant(everywhere=True)  # or rounding would decide between equal values in a pool

    def pyramid(self):
        size = self.maps[-1][2]
        pool = nn.AdaptiveAvgPool2d(tuple(self.draw(st.integers(min(n, 2), n)) for n in size))
        if pool.output_size != (1, 1):
            self.apply(lambda x: x + nn.resize(pool(x), size, "bilinear"))

    def unpooled(self):
        size, (kernel, stride, padding) = self.maps[-1][2], self.choose((2, 2, 0), (3, 2, 1))
        pool = nn.MaxPool2d(kernel, stride, padding, return_indices=True)
        if min(size) > kernel:
            self.constant(everywhere=True)
            self.apply(lambda x: nn.MaxUnpool2d(kernel, stride)(*pool(x), x.shape))

    def tokens(self):
        _, channels, size = self.maps[-1]
        there = lambda x: x.flatten(2).transpose(1, 2)  # noqa: E731
        back = lambda t: t.reshape(-1, *size, channels).permute(0, 3, 1, 2)  # noqa: E731
        self.apply(nn.Sequential(there, nn.Linear(channels, channels), back))

    def product(self):
        def attend(x):
            flat = x.flatten(2)
            return (nn.bmm(flat, flat.transpose(1, 2) / 256).tanh() @ flat).reshape(x.shape)

        self.apply(attend)

    def windows(self):
        _, channels, (height, width) = self.maps[-1]
        rows, columns = self.draw(pairs([2, 3]))
        size = height + -height % rows, width + -width % columns
        cut = -1, channels, size[0] // rows, size[1] // columns, rows, columns

        def attend(x):
            x = nn.pad(x, (0, size[1] - width, 0, size[0] - height))
            y = x.reshape(*cut[:3], rows, cut[3], columns).permute(0, 2, 4, 3, 5, 1)
            t = y.reshape(-1, rows * columns, channels)
            t = (t @ t.transpose(1, 2)).tanh() @ t
            return t.reshape(y.shape).permute(0, 5, 1, 3, 2, 4).reshape(x.shape)

        self.apply(attend, size=size)

    def assigned(self):
        def to_channel(x):
            y = x.clone()
            y[:, :1] = x[:, -1:].tanh()
            return y

        def by_mask(x):
            y = x.clone()
            y[y > 0.25] = 0
            return y

        self.apply(self.choose(to_channel, by_mask))

    def constant(self, everywhere=False):
        _, channels, size = self.maps[-1]
        shapes = (1, channels, *size), (1, 1, size[0], 1), (1, 1, 1, size[1])
        shape = shapes[0] if everywhere else self.choose(*shapes)
        self.apply(Net(lambda self, x: x + self.code, code=jt.ones(shape)))

    def permuted(self):
        """Per-pixel work in another order of the axes."""
        order = self.choose((0, 2, 3, 1), (0, 2, 3, 1), (0, 1, 3, 2), (2, 0, 3, 1))
        back, channels = np.argsort(order).tolist(), self.maps[-1][1]
        inner = self.choose(nn.Tanh(), lambda x: x * x.tanh())
        if order[-1] == 1:
            inner = self.choose(inner, nn.Linear(channels, channels))
        self.apply(nn.Sequential(lambda x: x.permute(order), inner, lambda x: x.permute(back)))

    def folded(self):
        """One filter for all planes, with the channels folded into the batch."""
        channels, size = self.maps[-1][1:]
        fold = lambda x: x.reshape(-1, 1, *size)  # noqa: E731
        unfold = lambda x: x.reshape(-1, channels, *size)  # noqa: E731
        self.apply(nn.Sequential(fold, nn.Conv(1, 3, 3, 1, 1), nn.Conv(3, 1, 1), unfold))

    def activation(self):
        self.apply(self.choose(nn.ReLU(), nn.ReLU6(), nn.Tanh(), lambda x: x.clamp(-0.5, 0.25)))

    def join(self):
        last, (_, channels, size) = len(self.maps) - 1, self.maps[-1]
        other = self.choose(*(i for i, m in enumerate(self.maps) if m[2] == size))
        a, b = self.choose((last, other), (other, last))
        if self.maps[other][1] != channels or self.choose(False, False, True):
            total = channels + self.maps[other][1]
            self.maps.append((lambda v: jt.concat([v[a], v[b]], 1), total, size))
        elif self.choose(True, True, False):
            self.maps.append((lambda v: v[a] + v[b], channels, size))
        else:
            self.maps.append((lambda v: v[a] * v[b].tanh(), channels, size))

    def network(self):
        def execute(_, x):
            values = [x]
            for function, _, _ in self.maps[1:]:
                values.append(function(values))
            return values[-1]

        return js.freeze_norm_stats(Net(execute, layers=self.layers))


KINDS = (
    *("conv", "conv", "same_conv", "same_conv", "branches", "crop", "pool", "pad", "norm"),
    *("statistic", "transposed", "resize", "resize", "pyramid", "unpooled", "tokens", "product"),
    *("windows", "assigned", "constant", "permuted", "folded", "activation", "join", "join"),
)


def random_network(draw, masked=False, sides=(1, 2, 5, 12, 23, 31, 40), kinds=KINDS):
    """Return the module, an image for it, and the size of its output."""
    shape = (
        draw(st.integers(1, 2)),
        draw(st.integers(1, 3)),
        *draw(pairs(sides)),
    )
    builder = Builder(draw, shape[1], shape[2:], masked)
    without = ("statistic", "pyramid", "product") if masked else ()
    kinds = [kind for kind in kinds if kind not in without]
    for kind in ["conv", *draw(st.lists(st.sampled_from(kinds), min_size=2, max_size=9))]:
        getattr(builder, kind)()
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    module = randomise(builder.network(), rng)
    return module, to_var(rng.normal(size=shape), "float64"), builder.maps[-1][2]


TILES = pairs([3, 5, 8, 13, 32])


def compare_whole(draw, kinds=KINDS):
    module, image, _ = random_network(draw, kinds=kinds)
    with mock.patch.object(policy, "SPARE_SHARE", draw(st.sampled_from([0, 1e-6, 0.25]))):
        assert_streams(module, image, [draw(TILES)])


def compare_masked(draw, kinds=KINDS):
    module, image, size = random_network(draw, masked=True, kinds=kinds)
    rng, step = np.random.default_rng(draw(st.integers(0, 99))), draw(st.integers(1, 6))
    chances = rng.random([-(-n // step) for n in list(image.shape)[2:]])
    mask = chances < draw(st.sampled_from([0, 0.03, 0.3]))
    mask.flat[rng.integers(mask.size)] = True
    kept = to_var(stretched(mask, size).numpy(), "float64").stop_grad()
    with numpy_layers():
        want = results(lambda x: module(x) * kept, module, image)
    got = results(js.Stream(module, draw(TILES), mask=mask), module, image)
    assert_same(got, want, TOLERANCE["float64"])


@given(st.data())
def test_random_networks_match_the_whole_image(data):
    with jt.flag_scope(no_fuse=1), poisoned_arenas():
        compare_whole(data.draw)


@given(st.data())
def test_kept_positions_are_those_of_the_whole_image(data):
    with jt.flag_scope(no_fuse=1), poisoned_arenas():
        compare_masked(data.draw)


#: What a step takes whatever the image's size: its trace, and the notes of Python and Jittor.
OVERHEAD = 100_000


def measured_peak(step):
    """Return the step's peak bytes in NumPy and Python, plus its peak in Jittor's Vars."""

    def record():
        return int(jt.get_max_memory_info().partition("[")[0])

    jt.sync_all()
    with jt.flag_scope(profile_memory_enable=1):
        # Jittor's record cannot be reset, so it is first broken with memory that nothing touches.
        earlier = record()
        ballast = jt.empty([earlier // 1024 + 4096, 1024], "uint8").sync()
        start = record()
        assert start > earlier
        tracemalloc.start()
        try:
            step()
            return tracemalloc.get_traced_memory()[1] + record() - start
        finally:
            tracemalloc.stop()
            del ballast


@settings(max_examples=20, phases=[Phase.generate])  # shrinking would take minutes
@given(st.data())
def test_the_measured_peak_is_within_the_plans(data):
    module, image, _ = random_network(data.draw, sides=(150, 200, 257))
    pixels = image.numpy()
    pooled = nn.Sequential(module, lambda x: x.sum([2, 3]))
    stream = js.Stream(pooled, data.draw(pairs([64, 100, 300])))

    def step():
        jt.sync(jt.grad(stream(pixels).sum(), list(trainables(module).values()), False))

    step()  # programs are lowered once
    arenas.release()  # so that it is counted
    planned = stream.plan(pixels.shape).peak_bytes
    assert planned / 4 < measured_peak(step) <= planned + OVERHEAD, stream.plan(pixels.shape).graph
