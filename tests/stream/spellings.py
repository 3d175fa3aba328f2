"""Ways in which people write what streams. Each is a function of a module `m` and an image `x`.

`m.conv` has made 4 channels of x, whose sides are 12 or more and divisible by 6.
"""

import functools

import jittor as jt
import numpy as np
from jittor import exp, nn

from tests.whole import Net, randomise


def helper(x):
    return exp(x)


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def pixels(t, like):
    return t.reshape(t.shape[0], like.shape[2], like.shape[3], -1).permute(0, 3, 1, 2)


def resizing(change, mode, *flags):
    return lambda m, x: m.mix(nn.resize(x, change(*list(x.shape)[2:]), mode, *flags))


def pyramid(m, x):
    pooled = (m.point(nn.AdaptiveAvgPool2d(n)(x)) for n in (1, 2, 3, 6))
    parts = [nn.interpolate(p, x.shape[2:], mode="bilinear", align_corners=True) for p in pooled]
    return m.mix(jt.concat([x, *parts], 1)[:, ::5])


def object_context(m, x):
    b, c, h, w = x.shape
    regions = nn.softmax(m.point(x)[:, :3].reshape(b, 3, -1), 2)
    objects = nn.bmm(regions, x.reshape(b, c, -1).permute(0, 2, 1))
    similar = nn.softmax(jt.matmul(tokens(x), objects.transpose(1, 2)), -1)
    return m.mix(nn.bmm(similar, objects).permute(0, 2, 1).reshape(b, c, h, w))


def external_attention(m, x):
    a = nn.softmax(m.line(x.flatten(2)), -1)
    return m.mix(m.line(a / (1e-9 + a.sum(1, keepdims=True))).view(x.shape))


def global_context(m, x):
    b, c, h, w = x.shape
    weights = nn.softmax(m.point(x)[:, :1].view(b, 1, h * w), 2).unsqueeze(-1)
    return x + jt.matmul(x.view(b, c, h * w).unsqueeze(1), weights).view(b, c, 1, 1)


def channel_attention(m, x):
    flat = x.flatten(2)
    energy = nn.bmm(flat, flat.transpose(1, 2)) / 64
    energy = energy.max(-1, keepdims=True).expand_as(energy) - energy
    return m.mix(nn.bmm(nn.softmax(energy, -1), flat).view(x.shape))


def reduced_attention(m, x):
    b, c = list(x.shape)[:2]
    q = m.linear(tokens(x)).reshape(b, -1, 2, c // 2).permute(0, 2, 1, 3)
    k = tokens(nn.AdaptiveAvgPool2d(3)(x)).reshape(b, -1, 2, c // 2).permute(0, 2, 1, 3)
    y = nn.softmax(q @ k.transpose(-2, -1), -1) @ k
    return m.mix(pixels(y.transpose(1, 2).reshape(b, -1, c), x))


def window_attention(m, x, side=3):
    b, c, h, w = x.shape
    t = tokens(x)
    y = m.norm(t).view(b, h // side, side, w // side, side, c).permute(0, 1, 3, 2, 4, 5)
    y = y.reshape(-1, side * side, c)
    count, n, _ = y.shape
    q, k, v = m.qkv(y).reshape(count, n, 3, 2, c // 2).permute(2, 0, 3, 1, 4)
    places = np.arange(n)[:, None] - np.arange(n) + n - 1
    bias = m.table[jt.array(places.ravel())].view(n, n, -1).permute(2, 0, 1)
    a = nn.softmax((q * 0.5) @ k.transpose(-2, -1) + bias.unsqueeze(0), -1)
    y = m.linear((a @ v).transpose(1, 2).reshape(count, n, c))
    y = y.view(b, h // side, w // side, side, side, -1).permute(0, 1, 3, 2, 4, 5)
    return m.mix(pixels(t + y.reshape(b, h * w, c), x))


def padded_windows(m, x):
    y = nn.pad(x.permute(0, 2, 3, 1), (0, 0, 0, -x.shape[3] % 5, 0, -x.shape[2] % 5))
    b, h, w, c = y.shape
    y = y.view(b, h // 5, 5, w // 5, 5, c).permute(0, 1, 3, 2, 4, 5).reshape(-1, 25, c)
    y = y - y.mean(1, keepdims=True)
    y = y.view(b, h // 5, w // 5, 5, 5, c).permute(0, 1, 3, 2, 4, 5).reshape(b, h, w, c)
    return y[:, : x.shape[2], : x.shape[3], :]


def unpooling(kernel, stride, padding, crop=0):
    def execute(m, x):
        x = x[:, :, crop:, crop:]
        y, indices = nn.MaxPool2d(kernel, stride, padding, return_indices=True)(x)
        return m.mix(nn.MaxUnpool2d(kernel, stride)(m.mix(y), indices, x.shape))

    return execute


def hand_written_norm(m, x):
    mean = x.mean([0, 2, 3])
    variance = (x - mean.broadcast(x.shape, [0, 2, 3])).sqr().mean([0, 2, 3])
    m.running_mean.update(m.running_mean + (mean - m.running_mean) * 0.25)
    m.running_var = (0.75 * m.running_var + 0.25 * variance).stop_grad()
    return (x - mean.view(1, -1, 1, 1)) / (variance + 1).sqrt().view(1, -1, 1, 1)


def closing_over(cat, exp):
    return lambda m, x, pad=nn.pad, more=(jt.sin,): pad(cat([x, exp(more[0](x))], 1), (1, 2, 0, 1))


def assigning(index, value):
    def execute(m, x):
        y = x.clone()
        y[index(y) if callable(index) else index] = value(m, x) if callable(value) else value
        return m.mix(y)

    return execute


def scaling_by_mask(m, x):
    y = x * 1
    y[y < 0] *= 0.25
    y[x > 1] = x[x > 1].log()
    return y, x[x > 0].mean()


def filling(make):
    def execute(m, x):
        out = make(x)
        for channel in range(3):
            out[:, channel + 1] = x[:, channel] * (channel + 1)
        out[0, 1] = x[1][3]
        return m.mix(out)

    return execute


def framing(m, x):
    b, c, h, w = x.shape
    out = jt.zeros([b, c, 2 * h + 1, w + 3], x.dtype)
    out[:, :, 1::2, 1:-2] = x
    return m.mix(out)


def accumulating(m, x):
    total, alias = (jt.zeros(x.shape, x.dtype),) * 2
    total += x
    total += m.mix(x)
    return alias * 2


def coordinates(m, x):
    b, _, h, w = x.shape
    rows, columns = jt.meshgrid(jt.arange(h) / 16, jt.arange(w) / 16)
    grid = jt.stack([rows, columns]).unsqueeze(0).repeat(b, 1, 1, 1)
    return m.mix(jt.concat([x[:, :2], grid.cast(x.dtype)], 1))


def repeated_ranges(m, x):
    b, _, h, w = x.shape
    rows = jt.arange(h).repeat(1, w, 1).transpose(1, 2).float() / 16 - 1
    return x * rows.repeat(b, 1, 1, 1) + jt.index(x.shape, 3) / 32


def position_embedding(m, x):
    code = nn.interpolate(m.code, size=x.shape[2:], align_corners=True)
    return m.mix(pixels(tokens(x) + tokens(code), x))


def hand_written_convolution(m, x):
    n, c, h, w = x.shape
    shape = [n, 4, c, h // 2, w - 2, 3, 3]
    windows = x.reindex(shape, ["i0", "i2", "i3 * 2 + i5 - 1", "i4 + i6"])
    return (windows * m.mix.weight.broadcast(shape, [0, 3, 4])).sum([2, 5, 6])


def coordinate_attention(m, x):
    h = x.shape[2]
    down, across = x.mean(3, keepdims=True), nn.AdaptiveAvgPool2d((1, None))(x)
    both = m.point(jt.concat([down, across.permute(0, 1, 3, 2)], 2))
    return x * both[:, :, :h].sigmoid() * both[:, :, h:].permute(0, 1, 3, 2).sigmoid()


def shuffled(m, x):
    b, c, h, w = x.shape
    y = x.view(b, 2, c // 2, h, w).transpose(1, 2).reshape(b, c, h, w)
    y = y.view(b, c, h // 2, 2, w // 2, 2).permute(0, 3, 5, 1, 2, 4).reshape(b, -1, h // 2, w // 2)
    return m.mix(y.view(b, c, 2, 2, h // 2, w // 2).permute(0, 1, 4, 2, 5, 3).reshape(x.shape))


def shifted_by_rolls(m, x):
    parts = nn.pad(x, (2, 2, 2, 2)).chunk(4, 1)
    rolled = [part.roll(step, 2 + step % 2) for step, part in enumerate(parts, -2)]
    return m.mix(jt.concat(rolled, 1)[:, :, 2:-2, 2:-2])


class RoughResize(jt.Function):
    def execute(self, x, size):
        self.size = x.shape[2:]
        return nn.resize(x, size, "bilinear", True)

    def grad(self, upstream):
        return nn.resize(upstream, self.size, "bilinear", True)


def rough_gradients(m, x):
    small = nn.max_pool2d(x, 3), nn.AdaptiveAvgPool2d(2)(x), x
    return sum(RoughResize.apply(m.point(y), x.shape[2:]) for y in small)


def unpooling_twice(m, x):
    pool, unpool = nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2)
    y, first = pool(x[:, :, 3:])
    return unpool(m.mix(unpool(*pool(y))), first)


def selecting(m, x):
    inside, last = x > 0, x.permute(0, 2, 3, 1).clone()
    scaled = m.table[0, :1] * (1 - x.sigmoid()[inside]).log()
    error = nn.mse_loss(x[inside].clamp(0, 1), m.mix(x)[inside])
    rows = last[x[:, 0] > 0].mean()
    last[x[:, 1] > 0] = 0.5
    x[:, 2, x[0, 0] > x.mean()] = 1.5
    return scaled.sum() + error + rows + x[x > 100].mean() + x[x < 1].max(), last, x


def by_class(m, x):
    labels = x.argmax(1, keepdims=True)[0]
    ones = jt.zeros_like(x).scatter_(1, labels, jt.ones(1, "float64"))
    return m.mix(x).gather(1, labels) * ones + m.linear.weight[labels[:, 0]].permute(0, 3, 1, 2)


def small_maps(m, x):
    keys = tokens(nn.avg_pool2d(x, 3))
    bins = [nn.max_pool2d(x, 3, 2).flatten(1), nn.max_pool2d(x, 2).flatten(1)]
    return tokens(x) @ keys.transpose(1, 2), jt.concat(bins, 1)


def convolved_windows(m, x):
    b, c, h, w = x.shape
    y = x.view(b, c, h // 3, 3, w // 3, 3).permute(0, 2, 4, 1, 3, 5).reshape(-1, c, 3, 3)
    y = nn.conv2d(m.mix(y), m.mix.weight[:, :2], None, 1, 1, groups=2)
    return y.view(b, h // 3, w // 3, c, 3, 3).permute(0, 3, 1, 4, 2, 5).reshape(x.shape)


def summed_into(m, x):
    b, _, h, w = x.shape
    return x.reindex_reduce("add", [b, 2, h // 2, w + 1], ["i0", "i1 / 2", "i2 / 2", "i3 + 2"])


def weighted(m, x):
    weights = np.random.default_rng(0).random(list(x.shape)[2:])
    return (x * jt.array(weights, x.dtype)).sum([2, 3])


RESIZES = {
    f"{name}, {mode}{', aligned' * aligned}": resizing(change, mode, aligned)
    for name, change in {
        "up": lambda h, w: (2 * h + 1, 3 * w),
        "down": lambda h, w: (h // 2, 2 * w // 3 - 1),
    }.items()
    for mode in ("nearest", "bilinear", "bicubic")
    for aligned in (False, True)
}
RESIZES |= {
    "area": resizing(lambda h, w: (h // 2, w // 3 + 12), "area"),
    "tf_mode": resizing(lambda h, w: (h + 5, w - 5), "bilinear", False, True),
    "factor 1.5": lambda m, x: nn.interpolate(x, scale_factor=1.5),
}
SPELLINGS = RESIZES | {
    "adaptive mean": lambda m, x: nn.AdaptiveAvgPool2d(7)(x).flatten(1),
    "adaptive max": lambda m, x: nn.AdaptiveMaxPool2d((5, 2))(nn.relu(x)),
    "pyramid": pyramid,
    "expanded mean": lambda m, x: m.mix(x.mean([2, 3], keepdims=True).expand_as(x)),
    "repeated mean": lambda m, x: m.mix(x.mean([2, 3], True).repeat(1, 1, *list(x.shape)[2:])),
    "tokens": lambda m, x: m.mix(pixels(m.linear(nn.gelu(m.norm(tokens(x)))), x)),
    "tokens returned": lambda m, x: m.linear(tokens(x)).permute(1, 0, 2),
    "rows of pixels": lambda m, x: m.linear(x.permute(0, 2, 3, 1).reshape(-1, 4)).mean(0),
    "norm of tokens": lambda m, x: m.batch_norm(x.flatten(2)),
    "object context": object_context,
    "external attention": external_attention,
    "global context": global_context,
    "channel attention": channel_attention,
    "reduced attention": reduced_attention,
    "einsum": lambda m, x: jt.linalg.einsum("bchw,bdhw->bcd", x, m.point(x)),
    "product by hand": lambda m, x: (x.unsqueeze(1) * m.point(x).unsqueeze(2)).sum([3, 4]),
    "filters from the image": lambda m, x: nn.conv2d(x, nn.AdaptiveAvgPool2d(3)(x)),
    "window attention": window_attention,
    "padded windows": padded_windows,
    "unpooling": unpooling(2, 2, 0),
    "unpooling, odd": unpooling(2, 2, 0, crop=1),
    "unpooling, overlapping": unpooling(3, 2, 1),
    "unpooling, shrinking": unpooling_twice,
    "shifted by rolls": shifted_by_rolls,
    "resized in a Function": rough_gradients,
    "selections": selecting,
    "by class": by_class,
    "small maps": small_maps,
    "expanded factors": lambda m, x: (
        x[:, :1].expand_as(x).sqr().sum(1, True) + (jt.ones_like(x) * x[:, 1:2]).sum(1, True)
    ).sum(1),
    "listed channels": lambda m, x: (
        x[:, (2, 1, 0)] + x.view(2, 2, 2, *list(x.shape)[2:])[[1], :, [0]][:, :1]
    ),
    "convolved windows": convolved_windows,
    "transposed": lambda m, x: nn.conv2d(
        x.transpose(2, 3), m.mix.weight[..., 1:], None, (1, 2), (0, 1)
    ),
    "fold": lambda m, x: nn.fold(nn.unfold(x, 3, 1, 1, 2).tanh(), list(x.shape)[2:], 3, 1, 1, 2),
    "summed into": summed_into,
    "hand-written norm": hand_written_norm,
    "variance": lambda m, x: x / (x.var(dims=[2, 3], keepdims=True) + 1) + x.std(),
    "aliases": closing_over(jt.concat, jt.exp),
    "partial": lambda m, x: m.acts["soft"](m.acts["smooth"](x)),
    "by mask": assigning(lambda y: y > 0, 0),
    "by a constant mask": assigning(
        lambda y: np.s_[:, :, jt.array(np.eye(*list(y.shape)[2:]) > 0)], 2.0
    ),
    "scaling by mask": scaling_by_mask,
    "to channels": assigning(np.s_[:, :2], lambda m, x: m.mix(x)[:, 2:]),
    "to listed channels": assigning(np.s_[:, [3, 0]], 0.5),
    "to a border": assigning(np.s_[..., :2, :], 0),
    "to a region": assigning(np.s_[:, 1:, 2:-2, ::2], lambda m, x: x[:, :3, 4:, 1::2]),
    "into zeros": filling(lambda x: jt.zeros(x.shape, x.dtype)),
    "into zeros_like": filling(jt.zeros_like),
    "into a frame": framing,
    "accumulating": accumulating,
    "coordinates": coordinates,
    "repeated ranges": repeated_ranges,
    "position embedding": position_embedding,
    "weight map": weighted,
    "hand-written convolution": hand_written_convolution,
    "unfold": lambda m, x: nn.unfold(x, 3, padding=1, stride=2).max(1),
    "repeat_interleave": lambda m, x: m.mix(x.repeat_interleave(2, 2).repeat_interleave(3, 3)),
    "shift": lambda m, x: x.reindex(x.shape, ["i0", "3 - i1", "i2 + 2", "i3 < 1 ? 0 : i3 - 1"]),
    "padded channels": lambda m, x: nn.pad(x, (1, 0, 0, 2, 1, 1), value=2).roll(2, 1),
    "padded by concat": lambda m, x: m.mix(jt.concat([x[:, :, :1], x, x[:, :, -1:] * 2], 2)),
    "coordinate attention": coordinate_attention,
    "softmax of each row": lambda m, x: nn.softmax(x, 3),
    "shuffled": shuffled,
    "stacked": lambda m, x: jt.stack([x, m.mix(x)], 2).max(2) + jt.concat([x, x])[1:3],
    "one pixel": lambda m, x: x * x[:, :, 5, 7][..., None, None],
    "detached view": lambda m, x: x * pixels(tokens(x).detach(), x),
}


def network(name, rng, dtype="float64"):
    module = Net(
        # The sum keeps the gradient of the bias from being mere rounding.
        lambda m, x: (SPELLINGS[name](m, y := m.conv(x)), y.sum([2, 3])),
        conv=nn.Conv(3, 4, 3, 1, 1),
        mix=nn.Conv(4, 4, 3, 1, 1),
        point=nn.Conv(4, 4, 1),
        line=nn.Conv1d(4, 4, 1),
        linear=nn.Linear(4, 4),
        qkv=nn.Linear(4, 12),
        norm=nn.LayerNorm(4),
        batch_norm=nn.BatchNorm(4),
        table=jt.ones([17, 2]),
        code=jt.ones([1, 4, 3, 5]),
        running_mean=jt.zeros(4).stop_grad(),
        running_var=jt.ones(4).stop_grad(),
        acts={"smooth": jt.tanh, "soft": functools.partial(jt.maximum, -0.5)},
    )
    return randomise(module, rng, dtype)
