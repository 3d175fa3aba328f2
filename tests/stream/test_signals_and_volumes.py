"""Volumes and signals against whole-volume PyTorch in float64, at odd sizes and ragged tiles."""

import jittor as jt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from jittor import nn

import jt_stream as js
from tests.pytorch import EPS, in_pytorch, tensors
from tests.rig.poison import poisoned_arenas
from tests.whole import Net, assert_agree, in_jittor, randomise

LEAK = float(np.float32(0.1))


class Builder:
    """Grows a network of one or three axes in Jittor, and beside it the same in PyTorch."""

    def __init__(self, draw, shape):
        self.draw, self.spatial_ndim, self.layers = draw, len(shape) - 2, nn.Sequential()
        #: Each is a pair of functions of the earlier maps. PyTorch's takes the parameters too.
        self.steps, self.shapes = [], [tuple(shape)]

    def choose(self, *options):
        return self.draw(st.sampled_from(options))

    def each(self, *options):
        return tuple(self.choose(*options) for _ in range(self.spatial_ndim))

    def own(self, values):
        return values[0] if self.spatial_ndim == 1 else values

    def torch(self, name):
        return getattr(F, f"{name}{self.spatial_ndim}d")

    @property
    def channels(self):
        return self.shapes[-1][1]

    @property
    def size(self):
        return self.shapes[-1][2:]

    def apply(self, layer, reference=None):
        """Add a layer, unless its `reference(x, *parameters)` fails or grows too large."""
        names = [n for n in ("weight", "bias") if isinstance(getattr(layer, n, None), jt.Var)]
        reference, prefix = reference or layer, f"layers.{len(self.layers)}."
        blanks = [torch.ones(tuple(getattr(layer, name).shape)) for name in names]
        try:
            shape = tuple(reference(torch.zeros(self.shapes[-1]), *blanks).shape)
        except (RuntimeError, ValueError):
            return
        if 0 < np.prod(shape) < 200_000:
            self.layers.append(layer)
            self.shapes.append(shape)
            self.steps.append(
                (
                    lambda v: layer(v[-1]),
                    lambda v, p: reference(v[-1], *(p[prefix + name] for name in names)),
                )
            )

    def groups(self):
        return self.choose(*(g for g in range(1, self.channels + 1) if self.channels % g == 0))

    def conv(self):
        groups, kernel = self.groups(), self.each(1, 2, 3, 3, 4)
        outs = groups * self.choose(1, 2) if self.channels < 5 else groups
        rest = self.each(1, 1, 1, 2, 3), self.each(0, 1, 1, 2, 4), self.each(1, 1, 2)
        kind = nn.Conv1d if self.spatial_ndim == 1 else self.choose(nn.Conv3d, js.nn.Conv3d)
        layer = kind(self.channels, outs, self.own(kernel), *map(self.own, rest), groups)
        self.apply(layer, lambda x, w, b: self.torch("conv")(x, w, b, *rest, groups))

    def same_conv(self):
        kernel, kind = self.each(1, 3, 3, 5), getattr(nn, f"Conv{self.spatial_ndim}d")
        pad = tuple(k // 2 for k in kernel)
        layer = kind(self.channels, self.channels, self.own(kernel), 1, self.own(pad))
        self.apply(layer, lambda x, w, b: self.torch("conv")(x, w, b, 1, pad))

    def transposed(self):
        groups, stride, gap = self.groups(), self.each(1, 2, 3), self.each(1, 1, 2)
        rest = stride, self.each(0, 1), tuple(self.choose(*range(s)) for s in stride), groups
        kind = getattr(js.nn, f"ConvTranspose{self.spatial_ndim}d")
        kind = (
            self.choose(kind, nn.ConvTranspose3d) if (self.spatial_ndim, groups) == (3, 1) else kind
        )
        layer = kind(self.channels, self.channels, self.each(1, 2, 3), *rest, True, gap)
        self.apply(layer, lambda x, w, b: self.torch("conv_transpose")(x, w, b, *rest, gap))

    def pool(self):
        kernel, name = self.each(1, 2, 3), self.choose("Max", "Avg")
        rest = kernel, self.each(1, 2, 3), tuple(self.choose(0, k // 2) for k in kernel)
        kind = getattr(js.nn if self.spatial_ndim == 1 else nn, f"{name}Pool{self.spatial_ndim}d")
        function = self.torch(f"{name.lower()}_pool")
        if kernel != self.size:  # which a mask refuses
            self.apply(kind(*map(self.own, rest)), lambda x: function(x, *rest))

    def pad(self):
        sides, mode = self.each(0, 1, 3) + self.each(0, 0, 2), self.choose(*MODES)
        self.apply(lambda x: nn.pad(x, sides, mode), lambda x: F.pad(x, sides, mode))

    def crop(self):
        index = (slice(None),) * 2 + tuple(map(slice, self.each(0, 1, 2), self.each(None, -1)))
        index = index[:2] + tuple(slice(s.start, s.stop, self.choose(1, 1, 2)) for s in index[2:])
        self.apply(lambda x: x[index])

    def resize(self):
        size = tuple(self.choose(n, 2 * n, n // 2 + 1, n + 3) for n in self.size)
        mode, corners = (
            "linear" if self.spatial_ndim == 1 else "trilinear",
            self.choose(False, True),
        )
        self.apply(
            js.nn.Upsample(size, None, mode, corners),
            lambda x: F.interpolate(x, size, None, mode, corners),
        )
        self.position()  # or rounding would decide between equal values in a pool

    def doubled(self):
        factors = self.each(1, 2)
        self.apply(js.nn.Upsample(None, factors), lambda x: F.interpolate(x, None, factors))

    def position(self):
        layer = Net(lambda self, x: x + self.bias, bias=jt.ones([1, *self.shapes[-1][1:]]))
        self.apply(layer, lambda x, b: x + b)

    def norm(self):
        if np.prod(self.size) < 8:
            return
        groups, count = self.groups(), self.channels
        self.position()  # so that no plane is flat
        self.apply(
            *self.choose(
                (nn.InstanceNorm(count), lambda x, w, b: F.group_norm(x, count, w, b, EPS)),
                (nn.GroupNorm(groups, count), lambda x, w, b: F.group_norm(x, groups, w, b, EPS)),
                (
                    nn.BatchNorm(count),
                    lambda x, w, b: F.batch_norm(x, None, None, w, b, True, 0, EPS),
                ),
            )
        )

    def block(self):
        """Three phases, over which a skip is reloaded."""
        first = len(self.shapes) - 1
        for _ in range(3):
            self.same_conv(), self.norm(), self.activation()
        self.join(first)

    def activation(self):
        self.apply(
            *self.choose(
                (nn.ReLU(), F.relu),
                (nn.LeakyReLU(0.1), lambda x: F.leaky_relu(x, LEAK)),
                (lambda x: x * x.tanh(), None),
                (lambda x: x[:, [-1, 0]], None),
            )
        )

    def tokens(self):
        def through(linear):
            return lambda x, *p: (
                linear(x.flatten(2).transpose(1, 2), *p).transpose(1, 2).reshape(x.shape)
            )

        layer = nn.Linear(self.channels, self.channels)
        ours = through(lambda t, w, b: nn.linear(t, w, b))
        net = Net(
            lambda self, x: ours(x, self.weight, self.bias), weight=layer.weight, bias=layer.bias
        )
        self.apply(net, through(F.linear))

    def join(self, other=None):
        if other is None:
            other = self.choose(*(i for i, own in enumerate(self.shapes) if own[2:] == self.size))
        if self.shapes[other] == self.shapes[-1] and self.choose(True, False):
            self.steps.append((lambda v: v[-1] + v[other], lambda v, _: v[-1] + v[other]))
            self.shapes.append(self.shapes[-1])
        elif self.channels + self.shapes[other][1] < 12:
            self.steps.append(
                (
                    lambda v: jt.concat([v[other], v[-1]], 1),
                    lambda v, _: torch.cat([v[other], v[-1]], 1),
                )
            )
            self.shapes.append(
                (self.shapes[0][0], self.channels + self.shapes[other][1], *self.size)
            )

    def run(self, side, x, *parameters):
        values = [x]
        for step in self.steps:
            values.append(step[side](values, *parameters))
        return values[-1]


MODES = "constant", "reflect", "replicate"
KINDS = "conv conv same_conv transposed pool pool pad crop resize doubled activation tokens join"


def random_case(draw, ndim, kinds):
    sides = [1, 2, 5, 9, 12, 17] if ndim == 3 else [1, 7, 60, 131]
    shape = [draw(st.integers(1, 2)), draw(st.integers(1, 3))]
    shape += [draw(st.sampled_from(sides)) for _ in range(ndim - 1)] + [
        draw(st.sampled_from(sides[1:]))
    ]
    builder = Builder(draw, shape)
    for kind in [
        "same_conv",
        *draw(st.lists(st.sampled_from(kinds.split()), min_size=2, max_size=6)),
    ]:
        getattr(builder, kind)()
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    module = randomise(Net(lambda _, x: builder.run(0, x), layers=builder.layers), rng)
    return builder, module, rng.normal(size=shape), builder.each(4, 5, 8, 13, 32), rng


@pytest.mark.parametrize("ndim", [1, 3])
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_random_networks_match_pytorch(ndim, data):
    builder, module, pixels, tile, _ = random_case(data.draw, ndim, f"{KINDS} norm block")
    want = in_pytorch(lambda p, x: builder.run(1, x, p), tensors(module), pixels)
    with poisoned_arenas():
        assert_agree(in_jittor(js.Stream(module, tile), module, pixels), want)


@pytest.mark.parametrize("ndim", [1, 3])
@settings(max_examples=settings().max_examples // 6)
@given(data=st.data())
def test_kept_positions_match_pytorch(ndim, data):
    builder, module, pixels, tile, rng = random_case(data.draw, ndim, KINDS)
    mask = rng.random(pixels.shape[2:]) < builder.choose(0, 0.02, 0.3)
    mask.flat[rng.integers(mask.size)] = True
    kept = builder.torch("adaptive_max_pool")(torch.tensor(mask[None, None]).double(), builder.size)
    want = in_pytorch(lambda p, x: builder.run(1, x, p) * kept, tensors(module), pixels)
    with poisoned_arenas():
        assert_agree(in_jittor(js.Stream(module, tile, mask=mask), module, pixels), want)
