"""Trains a 3-D U-Net on whole generated scans, to find balls and to leave rods of the same grey."""

import argparse

import numpy as np

import jt_stream as js

# isort: split
import jittor as jt
from jittor import nn


def scan(rng, size):
    """Generate voxels (1, 1, D, H, W), and labels (1, D, H, W) that are 1 inside the balls."""
    places = np.indices(size, np.float32)
    voxels, labels = rng.normal(0, 0.3, size).astype(np.float32), np.zeros(size, np.uint8)
    for number in range(8):
        offsets = places - (rng.uniform(0, 1, 3) * size).reshape(3, 1, 1, 1)
        is_ball = number % 2 == 0
        across = offsets if is_ball else np.delete(offsets, rng.integers(3), 0)
        inside = np.linalg.norm(across, axis=0) < (rng.uniform(6, 9) if is_ball else 2.5)
        voxels[inside] = rng.normal(1, 0.3, inside.sum())
        labels[inside] |= is_ball
    return voxels[None, None], labels[None]


def dice_and_cross_entropy(scores, labels):
    chances, truth = nn.softmax(scores, 1)[:, 1], (labels == 1).float32()
    dice = 2 * (chances * truth).sum() / (chances.sum() + truth.sum())
    return nn.cross_entropy_loss(scores, labels) + 1 - dice


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=3, default=(40, 48, 64), help="D H W")
    parser.add_argument("--steps", type=int, default=30)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    jt.set_global_seed(0)
    stream = js.Stream(js.models.unet3d(num_classes=2), tile=(32, 32, 64))
    optimizer = jt.optim.Adam(stream.parameters(), 2e-3)
    for step in range(1, options.steps + 1):
        voxels, labels = scan(rng, options.size)
        optimizer.step(loss := stream(voxels, target=labels, loss=dice_and_cross_entropy))
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    voxels, labels = scan(rng, options.size)
    with jt.no_grad():
        found = stream(voxels).numpy().argmax(1)
    print(f"Dice on a new scan: {2 * (found & labels).sum() / (found.sum() + labels.sum()):.2f}")


if __name__ == "__main__":
    main()
