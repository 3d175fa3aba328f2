"""A network that mixes pixels in every way but by windows alone, and the same in PyTorch."""

import jittor as jt
import numpy as np
import torch
import torch.nn.functional as F
from jittor import nn

from tests.pytorch import stretched
from tests.whole import Net, randomise

#: The ratios of these sizes are exact in float32.
SHAPE, SIZE = (2, 3, 30, 42), (24, 48)


def pixels(rng):
    """Return pixels that are exact in half precision, so that it changes no maximum or sign."""
    return rng.integers(-120, 121, SHAPE) / 64


def _attend_in_windows(y, softmax):
    b, c, h, w = y.shape
    cut = y.reshape(b, c, h // 3, 3, w // 3, 3).permute(0, 2, 4, 3, 5, 1)
    t = cut.reshape(-1, 9, c)
    t = softmax(t @ t.transpose(1, 2), -1) @ t
    return t.reshape(cut.shape).permute(0, 5, 1, 3, 2, 4).reshape(y.shape)


def network(rng, dtype="float64"):
    def execute(self, x):
        pooled, indices = nn.MaxPool2d(2, return_indices=True)(x)
        y = nn.MaxUnpool2d(2)(self.a(pooled), indices)
        y[x < 0] = 0.5
        y = _attend_in_windows(nn.interpolate(y, SIZE) + self.code, nn.softmax)
        y[:, :1] = nn.interpolate(bins := nn.AdaptiveAvgPool2d(2)(y), SIZE, mode="nearest")[:, 2:]
        tokens = self.linear(y.flatten(2).transpose(1, 2))
        objects = nn.softmax(tokens, 1).transpose(1, 2) @ tokens
        return (tokens @ objects).transpose(1, 2).reshape(y.shape), bins, y.var(dims=[2, 3])

    members = {"a": nn.Conv(3, 3, 3, 1, 1), "linear": nn.Linear(3, 3)}
    return randomise(Net(execute, **members, code=jt.ones([1, 3, 1, SIZE[1]])), rng, dtype)


def reference(mask=None):
    kept = stretched(np.ones((1, 1)) if mask is None else mask, SIZE)
    counted = kept.flatten() > 0

    def function(p, x):
        pooled, indices = F.max_pool2d(x, 2, return_indices=True)
        y = F.max_unpool2d(F.conv2d(pooled, p["a.weight"], p["a.bias"], 1, 1), indices, 2)
        y = F.interpolate(torch.where(x < 0, 0.5, y), SIZE, mode="bilinear")
        y = _attend_in_windows(y + p["code"], torch.softmax)
        bins = F.adaptive_avg_pool2d(y * kept, 2) / F.adaptive_avg_pool2d(kept, 2).clamp(1e-9)
        y = torch.cat([F.interpolate(bins, SIZE)[:, 2:], y[:, 1:]], 1)
        tokens = F.linear(y.flatten(2).transpose(1, 2), p["linear.weight"], p["linear.bias"])
        objects = tokens[:, counted].softmax(1).transpose(1, 2) @ tokens[:, counted]
        result = (tokens @ objects).transpose(1, 2).reshape(y.shape)
        return result * kept, bins, y.flatten(2)[..., counted].var(2, correction=0)

    return function
