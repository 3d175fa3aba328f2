"""A network with every kind of statistic, and what a mask is defined to make of it."""

import numpy as np
import torch
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from jt_stream.ops.pooling import shared_max
from tests.pytorch import EPS, stretched
from tests.whole import Net, randomise

SHAPE = 2, 3, 61, 83


def blobs():
    rows, columns = np.indices((16, 21))
    return (np.hypot(rows - 4, columns - 5) < 3.5) | (abs(rows + columns - 28) < 2)


def network(rng):
    def execute(self, x):
        y = nn.relu(self.norm(self.a(x)))
        y = self.b(y * y.mean([2, 3], keepdims=True))
        return y, y.sum([2, 3]), y.max([2, 3]), shared_max(y), self.attention(y)

    layers = {"a": nn.Conv(3, 4, 3, 2, 1), "norm": nn.BatchNorm(4), "b": nn.Conv(4, 3, 5, 2, 2)}
    return randomise(Net(execute, **layers, attention=js.nn.AttentionPool(3, 2)), rng)


def reference(mask):
    def kept(y):
        return y[:, :, stretched(mask, y.shape[2:])[0, 0] > 0]

    def function(p, x):
        def conv(name, x, *settings):
            return F.conv2d(x, p[f"{name}.weight"], p.get(f"{name}.bias"), *settings)

        y = conv("a", x, 2, 1)
        variance, mean = (
            v[..., None] for v in torch.var_mean(kept(y), (0, 2), correction=0, keepdim=True)
        )
        y = (y - mean) / (variance + EPS).sqrt() * p["norm.weight"][:, None, None]
        y = (y + p["norm.bias"][:, None, None]).relu()
        y = conv("b", y * kept(y).mean(2)[..., None, None], 2, 2)
        gated = conv("attention.value", y).tanh() * conv("attention.gate", y).sigmoid()
        attended = (kept(y) * kept(conv("attention.score", gated)).softmax(2)).sum(2)
        return y * stretched(mask, y.shape[2:]), kept(y).sum(2), *[kept(y).amax(2)] * 2, attended

    return function
