"""Trains a ResNet-9 on CIFAR-10, CIFAR-100 or IDX files, after David Page's cifar10-fast."""

import argparse
import time
from functools import partial

import jt_stream as js

# isort: split
import jittor as jt
from jittor import nn

kit = js.train

#: By data set. CIFAR's is of the size that Page trains on a GPU, and has not been measured.
CIFAR = {"epochs": 12, "width": 64, "batch": 512, "lr": 0.6, "decay": 5e-4, "crop": 4, "cutout": 5}
RECIPES = {
    "idx": {
        "epochs": 4,
        "width": 16,
        "batch": 128,
        "lr": 0.25,
        "decay": 5e-4,
        "crop": 0,
        "cutout": 0,
    },
    "cifar-10": CIFAR,
    "cifar-100": CIFAR,
}
GHOST = 32


def network(first, width, classes, depthwise):
    """Define the ResNet-9. `depthwise` is the depthwise filters' side, or 0 for dense 3 x 3."""

    def block(ins, outs, pool=False):
        side, spatial = 3, None
        if depthwise:
            side, spatial = 1, nn.Conv(ins, ins, depthwise, 1, depthwise // 2, 1, ins, bias=False)
        return {
            "depthwise": spatial,
            "conv": nn.Conv(ins, outs, side, padding=side // 2, bias=False),
            "pool": nn.MaxPool2d(2, ceil_mode=True) if pool else None,
            "norm": kit.GhostBatchNorm(outs, GHOST, relu=True),
        }

    def layer(ins, outs, residual):
        more = {"a": block(outs, outs), "b": block(outs, outs), "add": (kit.Add(), ["down", "b"])}
        return {"down": block(ins, outs, pool=True)} | (more if residual else {})

    nodes = {
        "prep": {
            "whiten": first,
            "conv": nn.Conv(first.out_channels, width, 1, bias=False),
            "norm": kit.GhostBatchNorm(width, GHOST, relu=True),
        },
        "layer1": layer(width, 2 * width, residual=True),
        "layer2": layer(2 * width, 4 * width, residual=False),
        "layer3": layer(4 * width, 8 * width, residual=True),
        "pool": lambda x: x.max([2, 3], keepdims=True),
        "flatten": kit.Flatten(),
        "linear": nn.Linear(8 * width, classes, bias=False),
        "scores": kit.Scale(1 / 8),
    }
    return js.accelerate(kit.Network(nodes))


def parse_and_load():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, metavar="FOLDER", help="such as /usr/share/datasets/fashion-mnist")
    add("--download", choices=("cifar-10", "cifar-100", "fashion-mnist"), help="into that folder")
    add(
        "--depthwise",
        type=int,
        choices=(3, 5, 7),
        nargs="?",
        const=5,
        default=0,
        help="use depthwise separable convolutions of this side (5)",
    )
    add("--no-flip", action="store_true", help="for digits and letters, which have no mirror image")
    add("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    add("--seed", type=int, default=0)
    for name, value in CIFAR.items():
        add(f"--{name}", type=type(value), help=f"({RECIPES['idx'][name]}, or {value} for CIFAR)")
    options = parser.parse_args()
    try:
        data = kit.load_dataset(options.data, options.download)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    parser.set_defaults(**RECIPES[data.name])
    options = parser.parse_args()
    if min(options.epochs, options.width) < 1:
        parser.error("--epochs and --width must be at least 1")
    return options, data


def main():
    options, data = parse_and_load()
    jt.flags.use_cuda = jt.has_cuda
    jt.set_global_seed(options.seed)
    batches = partial(kit.Batches, size=options.batch, mean=data.mean, std=data.std)
    augmentation = {"crop": options.crop, "flip": not options.no_flip, "cutout": options.cutout}
    train = batches(*data.train, shuffle=True, seed=options.seed, **augmentation)
    test = batches(*data.test)
    model = network(kit.whitening_conv(train), options.width, data.classes, options.depthwise)

    steps = options.epochs * len(train)
    rate = kit.PiecewiseLinear([0, steps / 5, steps], [0, options.lr, 0])
    groups = kit.parameter_groups(model, weight_decay={"*.norm": 0})
    optimizer = kit.SGD(groups, rate, momentum=0.9, weight_decay=options.decay)
    average = kit.MovingAverage(model, decay=0.99, every=5)
    forward = partial(
        kit.Forward, model, partial(kit.cross_entropy, smoothing=0.2), dtype=options.dtype
    )
    training = kit.Loop(
        forward(), kit.Log(), kit.Backward(optimizer), kit.Optimise(optimizer), average
    )
    views = [] if options.no_flip else [lambda x: x, lambda x: x.flip(3)]
    testing = kit.Loop(forward(training=False, views=views), kit.Log())

    print(f"{data.name}: {len(data.train.images)} images of {data.classes} classes. Warming up.")
    training.warm_up(train)
    testing.warm_up(test)
    table, start = kit.Table(), time.perf_counter()
    for epoch in range(1, options.epochs + 1):
        trained = training.run(train)
        with average.applied():
            tested = testing.run(test)
        table.add(epoch=epoch, train=trained, test=tested)
    print(f"accuracy {tested['accuracy']:.4f} in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
