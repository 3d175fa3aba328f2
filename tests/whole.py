"""Whole-image runs to compare streamed ones with."""

import contextlib
from unittest import mock

import jittor as jt
import numpy as np
from jittor import nn

import jt_stream as js
from jt_stream.intercept.nests import leaves
from tests import reference
from tests.compare import TOLERANCE, assert_close, gradients, to_array, to_var


class InNumpy(jt.Function):
    """`function(*arrays)` gives a result and a function from its gradient to theirs."""

    def __init__(self, function):
        self.function = function

    def execute(self, *inputs):
        self.count = len(inputs)
        y, self.backward = self.function(*map(to_array, inputs))
        return jt.array(y, "float64")

    def grad(self, upstream):
        # Held, or Jittor loses a part of them that `concat` has split off, at the next sync.
        grads = self.backward(to_array(upstream))[: self.count]
        self.grads = [jt.array(grad, "float64") for grad in grads]
        return self.grads


def _sides(layer):
    return tuple((pad, pad) for pad in layer.padding)


def _conv(layer, x):
    def function(x, weight, bias=None):
        return reference.conv(
            x, weight, bias, layer.stride, _sides(layer), layer.dilation, layer.groups
        )

    return InNumpy(function)(x, layer.weight, *([] if layer.bias is None else [layer.bias]))


def _transposed(layer, x):
    """Compute a transposed convolution as the input gradient of the one that it reverses."""
    settings = layer.stride, _sides(layer), layer.dilation, layer.groups

    def function(x, weight, bias):
        axes = zip(x.shape[2:], layer.stride, layer.kernel_size, layer.padding, strict=True)
        blank = np.zeros((len(x), len(bias), *((n - 1) * s + k - 2 * p for n, s, k, p in axes)))

        def backward(dy):
            dx, back = reference.conv(dy, weight, None, *settings)
            return dx, back(x)[1], dy.sum((0, 2, 3))

        return reference.conv(blank, weight, None, *settings)[1](x)[0] + bias[
            :, None, None
        ], backward

    return InNumpy(function)(x, layer.weight, layer.bias)


def _pool(layer, x, stock=nn.Pool.execute):
    if layer.ceil_mode or layer.op not in ("maximum", "mean"):
        return stock(layer, x)

    def function(x):
        settings = layer.stride, _sides(layer), (1, 1)
        if layer.op == "maximum":
            y, _, backward = reference.max_pool(x, layer.kernel_size, *settings)
            return y, lambda dy: [backward(dy)]
        weight, share = np.ones((x.shape[1], 1, *layer.kernel_size)), 1 / np.prod(layer.kernel_size)
        total, backward = reference.conv(x, weight, None, *settings, x.shape[1])
        # Jittor's gradient of a mean has a float32 factor in every dtype.
        return total * share, lambda dy: backward(dy * np.float32(share))

    if layer.return_indices:
        settings = layer.kernel_size, layer.stride, _sides(layer), (1, 1)
        return InNumpy(function)(x), reference.max_pool(to_array(x), *settings)[1]
    return InNumpy(function)(x)


def _pad(x, padding, mode="constant"):
    def function(x):
        sides = (0, 0), (0, 0), padding[2:], padding[:2]
        style = {"replicate": "edge"}.get(mode, mode)
        where = np.pad(reference.positions(x.shape) + 1, sides, style) - 1
        return np.pad(x, sides, style), lambda dy: [reference.scatter(x.shape, where, dy)]

    return InNumpy(function)(x)


def resize_matrix(old, new, mode, align_corners=False):
    """Return the matrix that resizes one axis. As in Jittor, coordinates are float32 numbers."""
    single = np.float32
    ratio = float(single((old - 1) / max(new - 1, 1) if align_corners else old / new))
    matrix = np.zeros((new, old + 1))  # the last column is beyond the map
    for i in range(new):
        if align_corners or mode == "nearest":
            at = i * ratio
        elif mode == "bicubic":
            at = (i + 0.5) * ratio - 0.5
        else:
            at = min(max(i * ratio + float(single(old / new / 2 - 0.5)), 0), old - (new > old))
        left = int(np.floor(single(at)))
        if mode == "nearest":
            matrix[i, left] = 1
        elif mode == "bilinear":
            matrix[i, left : left + 2] = single(1) - single(single(at) - left), single(at) - left
        for tap in range(left - 1, left + 3) if mode == "bicubic" else ():
            t = abs(tap - at)
            weight = 1.25 * t**3 - 2.25 * t**2 + 1 if t <= 1 else -0.75 * (t - 1) * (t - 2) ** 2
            matrix[i, min(max(tap, 0), old - 1)] += weight
    return matrix[:, :old]


def _by_matrices(x, down, across):
    return InNumpy(lambda x: (down @ x @ across.T, lambda dy: [down.T @ dy @ across]))(x)


def _resize(x, size, *settings):
    sides = zip(list(x.shape)[2:], size, strict=True)
    return _by_matrices(x, *(resize_matrix(old, new, *settings) for old, new in sides))


def _adaptive_mean(layer, x, stock=nn.AdaptiveAvgPool2d.execute):
    if not isinstance(layer.output_size, tuple):
        return stock(layer, x)

    def matrix(old, new):
        places = np.arange(old) - np.arange(new)[:, None] * (old // new)
        inside = (places >= 0) & (places < old - (new - 1) * (old // new))
        return inside / inside.sum(1, keepdims=True)

    return _by_matrices(x, *map(matrix, list(x.shape)[2:], layer.output_size))


def _unpool(_, x, indices, size):
    """Scatter `x` to its indices in a map of the given size."""
    planes = np.arange(x.shape[0] * x.shape[1]).reshape(*list(x.shape)[:2], 1, 1)
    where = indices + planes * size[2] * size[3]
    return InNumpy(
        lambda x: (reference.scatter(tuple(size), where, x), lambda dy: [dy.ravel()[where]])
    )(x)


@contextlib.contextmanager
def numpy_layers():
    """Run windows, padding and resizing in float64 NumPy, and the rest in Jittor, unfused.

    Jittor would compile for seconds for each new window and each new chain of ops.
    """
    with (
        mock.patch.object(nn.Conv, "execute", _conv),
        mock.patch.object(nn.ConvTranspose, "execute", _transposed),
        mock.patch.object(nn.Pool, "execute", _pool),
        mock.patch.object(nn.AdaptiveAvgPool2d, "execute", _adaptive_mean),
        mock.patch.object(nn.MaxUnpool2d, "execute", _unpool),
        mock.patch.object(nn, "pad", _pad),
        mock.patch.object(nn, "resize", _resize),
        jt.flag_scope(no_fuse=1),
    ):
        yield


def randomise(module, rng, dtype="float64"):
    """Give every parameter a value that hides no fault: no zero shift, no unit scale."""
    for name, p in module.named_parameters():
        values = rng.normal(size=tuple(p.shape))
        if p.ndim == 1 and name.endswith(("running_var", "weight")):
            values = rng.uniform(0.6, 1.4, values.shape)
        else:
            values *= 0.3 if p.ndim == 1 else 1.2 / np.sqrt(values[0].size)
        p.assign(to_var(values, dtype))
    return module


def trainables(module):
    return {name: p for name, p in module.named_parameters() if not p.is_stop_grad()}


def results(run, module, image, seed=0):
    """Return the output and every gradient under a random upstream gradient, by name."""
    targets = trainables(module)
    if isinstance(image, jt.Var) and not image.is_stop_grad():
        targets["image"] = image
    output = run(image)
    upstream = np.random.default_rng(seed).normal(size=tuple(output.shape))
    values = [output, *gradients(output, upstream, targets.values())]
    jt.sync(values)
    return dict(zip(["output", *targets], map(to_array, values), strict=True))


def assert_same(got, want, tolerance):
    assert got.keys() == want.keys()
    for name in want:
        assert_close(got[name], want[name], tolerance, name)


def assert_streams(module, image, tiles, whole=numpy_layers):
    with whole():
        want = results(module, module, image)
    for tile in tiles:
        got = results(js.Stream(module, tile), module, image)
        assert_same(got, want, TOLERANCE[str(image.dtype)])


def upstreams(outputs, used):
    rng = np.random.default_rng(0)
    # Values of float32, to which Jittor narrows the gradient of a single number.
    draws = [rng.normal(size=tuple(y.shape)).astype(np.float32).astype(float) for y in outputs]
    return [pair for i, pair in enumerate(zip(outputs, draws, strict=True)) if i in used]


def in_jittor(run, module, pixels, dtype="float64", used=range(9)):
    image = to_var(pixels, dtype)
    targets = trainables(module) | {"image": image}
    with jt.flag_scope(no_fuse=1):  # so that all tests share Jittor's few kernels
        outputs = leaves(run(image))
        loss = sum((y * to_var(dy, dtype)).reshape(-1).sum() for y, dy in upstreams(outputs, used))
        grads = jt.grad(loss, list(targets.values()))
        jt.sync(outputs + grads)
    named = {f"output {i}": y for i, y in enumerate(outputs)} | dict(
        zip(targets, grads, strict=True)
    )
    return {name: to_array(value) for name, value in named.items()}


def assert_agree(got, want, tolerance=TOLERANCE["float64"]):
    """A gradient that is zero in theory, as of a bias before a norm, must be mere rounding."""
    assert got.keys() == want.keys()
    largest = max(np.linalg.norm(want[name]) for name in want if not name.startswith("output"))
    for name in want:
        if np.linalg.norm(want[name]) < 1e-13 * largest:
            assert np.linalg.norm(got[name]) <= tolerance * largest, name
        else:
            assert_close(got[name], want[name], tolerance, name)


class Net(jt.Module):
    """A module from a function `execute(self, x)` and named members."""

    def __init__(self, function, **members):
        self._function = function
        vars(self).update(members)

    def execute(self, *args, **kwargs):
        return self._function(self, *args, **kwargs)
