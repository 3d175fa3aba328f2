"""A 3-D U-Net with InstanceNorm whose skip is reloaded, and its twin in PyTorch."""

import jittor as jt
import torch
import torch.nn.functional as F
from jittor import nn

from tests.pytorch import EPS
from tests.whole import Net, randomise

SHAPE, TILE = (2, 1, 13, 18, 21), (6, 8, 10)


def network(rng, dtype="float64", activation=nn.ReLU):
    def block(ins, outs, stride=1):
        conv = nn.Conv3d(ins, outs, 3, stride, 1, bias=False)
        return nn.Sequential(conv, nn.InstanceNorm(outs), activation())

    def execute(self, x):
        skip = self.top(x)
        y = self.up(self.low(skip))[:, :, : x.shape[2], : x.shape[3], : x.shape[4]]
        return self.head(self.join(jt.concat([skip, y], 1)))

    layers = {
        "top": nn.Sequential(block(1, 3), block(3, 3)),
        "low": nn.Sequential(block(3, 4, 2), block(4, 4), block(4, 4)),
        "up": nn.ConvTranspose3d(4, 2, 2, 2),
        "join": block(5, 3),
        "head": nn.Conv3d(3, 2, 1),
    }
    return randomise(Net(execute, **layers), rng, dtype)


def reference(p, x, activation=F.relu):
    def block(name, x, stride=1):
        y = F.conv3d(x, p[f"{name}.0.weight"], None, stride, 1)
        return activation(
            F.instance_norm(y, None, None, p[f"{name}.1.weight"], p[f"{name}.1.bias"], eps=EPS)
        )

    skip = block("top.1", block("top.0", x))
    y = block("low.2", block("low.1", block("low.0", skip, 2)))
    y = F.conv_transpose3d(y, p["up.weight"], p["up.bias"], 2)
    y = torch.cat([skip, y[:, :, : x.shape[2], : x.shape[3], : x.shape[4]]], 1)
    return F.conv3d(block("join", y), p["head.weight"], p["head.bias"])
