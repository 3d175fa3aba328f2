"""Small PyTorch networks, as a user would keep them in a file."""

import torch
from torch import nn


class Features(nn.Module):
    """It shares a layer, and has a buffer that PyTorch does not save."""

    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.once = self.again = nn.Conv2d(8, 8, 3, 2, 1)
        self.register_buffer("gain", torch.tensor(2.0), persistent=False)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return self.drop(self.again(self.once(self.stem(x)).relu())) * self.gain


class Pixels(nn.Module):
    """It gives one logit at half the size as torchvision does, and normalises a pooled vector."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 1, 1))
        self.context = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 1, 1), nn.BatchNorm2d(1))

    def forward(self, x):
        return {"out": self.layers(x) + self.context(x), "aux": x}
