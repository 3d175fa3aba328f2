"""Small networks, as a user would keep them in a file."""

import jittor as jt
from jittor import nn


def features(channels=3):
    layers = nn.Sequential(
        *(nn.Conv(channels, 8, 3, 2, 1), nn.ReLU()),
        *(nn.Conv(8, 8, 3, 2, 1), nn.ReLU()),
        *(nn.Conv(8, 6, 3, 1, 1), nn.ReLU()),
    )
    for conv in list(layers)[::2]:
        jt.init.relu_invariant_gauss_(conv.weight)
    return layers


class Pooled(jt.Module):
    def __init__(self):
        self.body, self.drop, self.last = features(), nn.Dropout(0.2), nn.Linear(6, 2)

    def execute(self, x):
        return self.last(self.drop(self.body(x).mean([2, 3])))


def pixels(channels=4, classes=3):
    return nn.Sequential(nn.Conv(channels, 8, 3, 1, 1), nn.ReLU(), nn.Conv(8, classes, 1))


def two_classes():
    return pixels(classes=2)


def voxels():
    return nn.Sequential(nn.Conv3d(1, 4, 3, 1, 1), nn.ReLU(), nn.Conv3d(4, 2, 1))


def rolls():
    return nn.Sequential(nn.Conv(3, 4, 1), lambda x: x.roll(1, 2))


def two_modalities():
    return nn.Sequential(nn.Conv3d(2, 4, 3, 1, 1), nn.ReLU(), nn.Conv3d(4, 3, 1))


def with_norm():
    return nn.Sequential(nn.Conv3d(2, 4, 3, 1, 1), nn.BatchNorm(4), nn.ReLU(), nn.Conv3d(4, 3, 1))


def numbers():
    return pixels(classes=1)
