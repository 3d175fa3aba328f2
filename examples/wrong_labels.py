"""Plants wrong labels in Fashion-MNIST, trains briefly, and ranks the samples by gradient norm."""

import argparse

import fashion
import numpy as np

import jt_stream as js

# isort: split
import jittor as jt
from jittor import nn

BATCH = 100


def network():
    layers = nn.Sequential()
    for ins, outs in ((1, 16), (16, 32)):
        layers.append(nn.Sequential(nn.Conv(ins, outs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)))
    return js.accelerate(nn.Sequential(layers, nn.Flatten(), nn.Linear(32 * 7 * 7, 10)))


def pixels(images):
    return jt.array(images[:, None] / np.float32(128) - 0.5).stop_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20_000, help="of the training set (20000)")
    parser.add_argument("--epochs", type=int, default=2)
    options, (images, truth), _ = fashion.parse_and_load(parser)
    count, rng = min(options.samples, len(images)), np.random.default_rng(0)
    labels, planted = truth[:count].astype(np.int32), rng.choice(count, count // 50, replace=False)
    labels[planted] = (labels[planted] + rng.integers(1, 10, len(planted))) % 10
    batches = np.array_split(np.arange(count), -(-count // BATCH))

    jt.set_global_seed(0)
    model = network()
    optimizer = jt.optim.Adam(model.parameters(), 2e-3)
    for batch in batches * options.epochs:
        optimizer.step(nn.cross_entropy_loss(model(pixels(images[batch])), jt.array(labels[batch])))

    norms = [
        js.per_sample_norms(model, nn.cross_entropy_loss, pixels(images[b]), labels[b]).numpy()
        for b in batches
    ]
    ranking = np.argsort(-np.concatenate(norms))
    print(f"{len(planted)} of {count} labels are wrong")
    for looked_at in (len(planted), 5 * len(planted)):
        print(
            f"the {looked_at} largest norms hold {np.isin(ranking[:looked_at], planted).sum()} of "
            "them"
        )


if __name__ == "__main__":
    main()
