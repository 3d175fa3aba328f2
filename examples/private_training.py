"""DP-SGD on Fashion-MNIST, with the accounting left to Opacus (`pip install opacus`)."""

import argparse

import fashion
import numpy as np
from opacus.accountants import RDPAccountant
from wrong_labels import network, pixels

import jt_stream as js

# isort: split
import jittor as jt
from jittor import nn

MAX_NORM, NOISE, DELTA, EXPECTED_BATCH = 1.0, 1.0, 1e-5, 250


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=240)
    options, (images, labels), (test_images, test_labels) = fashion.parse_and_load(parser)
    model, accountant, rng = network(), RDPAccountant(), np.random.default_rng()
    optimizer = jt.optim.SGD(model.parameters(), 1 / EXPECTED_BATCH)  # the gradient is a sum
    rate = EXPECTED_BATCH / len(images)
    for _ in range(options.steps):
        batch = rng.random(len(images)) < rate  # the accountant assumes this way of sampling
        x, y = pixels(images[batch]), labels[batch].astype(np.int32)
        js.clipped_grads(model, nn.cross_entropy_loss, x, y, MAX_NORM, NOISE, optimizer=optimizer)
        optimizer.step()
        accountant.step(noise_multiplier=NOISE, sample_rate=rate)
    with jt.no_grad():
        guesses = [
            model(pixels(part)).numpy().argmax(1) for part in np.array_split(test_images, 20)
        ]
    accuracy = np.mean(np.concatenate(guesses) == test_labels)
    print(
        f"accuracy {accuracy:.1%}; Opacus gives epsilon {accountant.get_epsilon(DELTA):.2f} at "
        f"delta {DELTA}"
    )


if __name__ == "__main__":
    main()
