"""Why stream: one network, trained on megapixel canvases at full resolution and downsampled.

Each canvas has Fashion-MNIST items of one class scattered over noise. Downsampling until it is as
cheap as an ordinary image leaves each item a few pixels. Fashion-MNIST is by Zalando Research
(MIT).
"""

import argparse
import gzip
import time
from pathlib import Path

import numpy as np

import jt_stream as js

# isort: split
import jittor as jt
from jittor import nn

SIDE, ITEM, ITEMS, CLASSES = 1024, 28, 16, 10


def load(folder, part):
    """The items of each class."""

    def read(name, header):
        return np.frombuffer(
            gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()),
            np.uint8,
            offset=header,
        )

    images, labels = read("images-idx3", 16).reshape(-1, ITEM, ITEM), read("labels-idx1", 8)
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
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="the folder of the four .gz files; by default that of Debian's dataset-fashion-mnist",
    )
    parser.add_argument("--steps", type=int, default=600, help="of 5 canvases each (600)")
    parser.add_argument("--held-out", type=int, default=500, help="canvases of test items (500)")
    options = parser.parse_args()
    try:
        train, test = load(options.data, "train"), load(options.data, "t10k")
    except OSError as error:
        parser.error(f"{error}. Install dataset-fashion-mnist, or pass --data.")
    for shrink in (8, 4, 1):
        start = time.perf_counter()
        accuracy = accuracy_after_training(train, test, shrink, options.steps, options.held_out)
        side, seconds = SIDE // shrink, time.perf_counter() - start
        print(f"{side:>4} x {side:<4}  accuracy {accuracy:.1%}  in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
