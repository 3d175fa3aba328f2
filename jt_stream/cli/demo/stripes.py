"""Generated images whose label is in detail one pixel wide."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

PATCH = 24


def striped_image(size: int, seed: int) -> tuple[NDArray[np.uint8], int]:
    """Return a (1, 3, size, size) image and its label, which alternates with the seed.

    Small striped patches cover about 4% of a blotchy, noisy ground. The stripes run across for
    label 0 and down for label 1. They are one pixel wide and average to zero, so halving the
    resolution erases the label.
    """
    rng, label = np.random.default_rng(seed), seed % 2
    blotches = rng.integers(90, 150, (3, -(-size // 64), -(-size // 64)), np.uint8)
    pixels = rng.integers(0, 32, (3, size, size), np.uint8)
    pixels += blotches.repeat(64, 1).repeat(64, 2)[:, :size, :size]
    stripes = np.tile(np.array([[40], [-40]]), (PATCH // 2, PATCH))
    slots = size // PATCH
    for slot in rng.choice(slots**2, max(1, slots**2 // 25), replace=False):
        top, left = slot // slots * PATCH, slot % slots * PATCH
        patch = pixels[:, top : top + PATCH, left : left + PATCH]
        patch[...] = patch + (stripes.T if label else stripes)
    return pixels[None], label
