"""Why stream: one network, trained on megapixel canvases at full resolution and downsampled.

Each canvas has Fashion-MNIST items of one class scattered over noise. Downsampling until it is as
cheap as an ordinary image leaves each item a few pixels. Fashion-MNIST is by Zalando Research
(MIT).
"""

import argparse
import time

import fashion
import numpy as np

import jt_stream as js

# isort: split
import jittor as jt
from jittor import nn

SIDE, ITEM, ITEMS, CLASSES = 1024, 28, 16, 10


def by_class(images, labels):
    return [images[labels == label] for label in range(CLASSES)]


def canvas(items, rng, shrink):
    pixels, cells = rng.integers(0, 24, (SIDE, SIDE), np.uint8), SIDE // 64
    for cell, item in zip(
        rng.choice(cells**2, ITEMS, replace=False), rng.choice(items, ITEMS), strict=True
    ):
        top, left = np.array(divmod(cell, cells)) * 64 + rng.integers(0, 64 - ITEM, 2)
        place = pixels[top : top + ITEM, left : left + ITEM]
        np.maximum(place, item, out=place)
    if shrink > 1:
        pixels = (
            pixels.reshape(SIDE // shrink, shrink, -1, shrink).mean((1, 3)).round().astype(np.uint8)
        )
    return pixels[None, None]


def network():
    layers = nn.Sequential()
    for ins, outs, stride in ((1, 8, 2), (8, 16, 2), (16, 32, 2), (32, 64, 1)):
        layers.append(nn.Conv(ins, outs, 3, stride, 1))
        jt.init.kaiming_normal_(layers[-1].weight, nonlinearity="relu")
        layers.append(nn.ReLU())
    return nn.Sequential(layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))


def accuracy_after_training(train, test, shrink, steps, held_out):
    jt.set_global_seed(0)
    rng = np.random.default_rng(0)
    model = js.Stream(network(), tile=512, mean=0.05, std=0.3)
    optimizer = jt.optim.Adam(model.parameters(), 0)
    for step in range(steps):
        optimizer.lr = 5e-3 * (1 - step / steps)
        labels = rng.choice(CLASSES, 5, replace=False)
        images = np.concatenate([canvas(train[label], rng, shrink) for label in labels])
        optimizer.step(nn.cross_entropy_loss(model(images), jt.array(labels)))
    rng, labels = np.random.default_rng(1), np.arange(held_out) % CLASSES
    with jt.no_grad():
        return np.mean([model(canvas(test[n], rng, shrink)).numpy().argmax() == n for n in labels])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="of 5 canvases each (600)")
    parser.add_argument("--held-out", type=int, default=500, help="canvases of test items (500)")
    options, *parts = fashion.parse_and_load(parser)
    train, test = (by_class(*part) for part in parts)
    for shrink in (8, 4, 1):
        start = time.perf_counter()
        accuracy = accuracy_after_training(train, test, shrink, options.steps, options.held_out)
        side, seconds = SIDE // shrink, time.perf_counter() - start
        print(f"{side:>4} x {side:<4}  accuracy {accuracy:.1%}  in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
