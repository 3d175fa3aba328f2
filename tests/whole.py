"""Whole-image runs to compare streamed ones with."""

import contextlib
from unittest import mock

import jittor as jt
import numpy as np
from jittor import nn

import jt_stream as js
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
        return [jt.array(g, "float64") for g in self.backward(to_array(upstream))[: self.count]]


def _sides(layer):
    return tuple((pad, pad) for pad in layer.padding)


def _conv(layer, x):
    def function(x, weight, bias=None):
        return reference.conv(
            x, weight, bias, layer.stride, _sides(layer), layer.dilation, layer.groups
        )

    return InNumpy(function)(x, layer.weight, *([] if layer.bias is None else [layer.bias]))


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

    return InNumpy(function)(x)


def _pad(x, padding, mode="constant"):
    def function(x):
        sides = (0, 0), (0, 0), padding[2:], padding[:2]
        style = {"replicate": "edge"}.get(mode, mode)
        where = np.pad(reference.positions(x.shape) + 1, sides, style) - 1
        return np.pad(x, sides, style), lambda dy: [reference.scatter(x.shape, where, dy)]

    return InNumpy(function)(x)


@contextlib.contextmanager
def numpy_layers():
    """Run convolutions, pools and padding in float64 NumPy, and the rest in Jittor, unfused.

    Jittor would compile for seconds for each new window and each new chain of ops.
    """
    with (
        mock.patch.object(nn.Conv, "execute", _conv),
        mock.patch.object(nn.Pool, "execute", _pool),
        mock.patch.object(nn, "pad", _pad),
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
    """The output and every gradient under a random upstream gradient, by name."""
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


class Net(jt.Module):
    """A module from a function `execute(self, x)` and named members."""

    def __init__(self, function, **members):
        self._function = function
        vars(self).update(members)

    def execute(self, x):
        return self._function(self, x)
