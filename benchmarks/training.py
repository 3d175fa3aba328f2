"""Time per epoch of examples/fast_train.py's networks, against PyTorch and stock Jittor."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import report
from clock import sample, take_turns
from processes import start_peer

BATCH, IMAGES, STEPS, SMOOTHING = 128, 60_000, 8, 0.2
SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4, "nesterov": True}
#: Batches whose gradients are checked. Rounding flips a ReLU or a maximum in some, for us or for
#: PyTorch, which moves that batch's gradient by up to a hundredth. So the median counts.
CHECKED = 5
LAYOUTS = ("contiguous_format", "channels_last")
TITLES = "network", "ours, s", "Jittor, s", "PyTorch, s", "vs Jittor", "vs PyTorch"


def describe(network):
    """Return each node as (kind, settings, inputs), and the values of the parameters."""
    nodes = {}
    for name, node in network._nodes.items():
        layer = dict(network.named_modules()).get(name)
        kind, settings = name.rpartition(".")[2] if layer is not None else "global pool", ()
        if kind in ("whiten", "conv", "depthwise"):
            kind = "conv"
            settings = (
                layer.in_channels,
                layer.out_channels,
                layer.kernel_size,
                1,
                layer.padding,
                1,
                layer.groups,
            )
            settings += (layer.bias is not None,)
        elif kind in ("norm", "linear"):
            settings = tuple(layer.weight.shape)[::-1]
        nodes[name] = kind, settings, node.inputs
    return nodes, {name: p.numpy() for name, p in network.named_parameters()}


def rebuild(nn, maximum, nodes):
    """Rebuild the network from stock `nn` layers and plain BatchNorm: its layers and function."""
    makers = {
        "conv": nn.Conv2d,
        "norm": nn.BatchNorm2d,
        "linear": partial(nn.Linear, bias=False),
        "pool": partial(nn.MaxPool2d, 2, ceil_mode=True),
        "flatten": nn.Flatten,
    }
    functions = {"add": lambda a, b: a + b, "scores": lambda x: x / 8, "global pool": maximum}
    layers = {
        name: makers[kind](*settings)
        for name, (kind, settings, _) in nodes.items()
        if kind in makers
    }
    relu = nn.ReLU()

    def run(x):
        values = {"input": x}
        for name, (kind, _, inputs) in nodes.items():
            x = layers.get(name, functions.get(kind))(*(values[source] for source in inputs))
            values[name] = x = relu(x) if kind == "norm" else x
        return x

    named = {
        f"{name}.{key}": p for name, layer in layers.items() for key, p in layer.named_parameters()
    }
    return named, run


def pytorch(pipe):
    """Serve PyTorch: return a job's gradients on the first ghost batches, then time each layout."""
    import torch

    torch.set_flush_denormal(True)  # as our kernels do
    loss, runs = partial(torch.nn.functional.cross_entropy, label_smoothing=SMOOTHING), {}

    def steps(run, optimizer, images, labels):
        for x, y in zip(images.split(BATCH), labels.split(BATCH), strict=True):
            optimizer.zero_grad()
            loss(run(x), y).backward()
            optimizer.step()

    while request := pipe.recv():
        if isinstance(request, str):
            pipe.send(sample(runs[request]))
            continue
        nodes, weights, images, labels, ghost = request
        images, labels = torch.tensor(images), torch.tensor(labels)
        for name in LAYOUTS:
            layout = getattr(torch, name)
            named, run = rebuild(torch.nn, lambda x: x.amax((2, 3), keepdim=True), nodes)
            for key, p in named.items():
                p.data = torch.tensor(weights[key])
                p.data = p.data.contiguous(memory_format=layout) if p.ndim == 4 else p.data
                p.requires_grad = "whiten" not in key
            learned = {key: p for key, p in named.items() if p.requires_grad}
            grads = [
                torch.autograd.grad(loss(run(x), y), list(learned.values()))
                for x, y in zip(images.split(ghost)[:CHECKED], labels.split(ghost), strict=False)
            ]
            optimizer = torch.optim.SGD(learned.values(), **SGD)
            runs[name] = partial(steps, run, optimizer, images.to(memory_format=layout), labels)
        pipe.send([{k: g.numpy() for k, g in zip(learned, own, strict=True)} for own in grads])


def row(depthwise, ask):
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from fast_train import GHOST, RECIPES, jt, kit, network

    rng, loss = np.random.default_rng(0), partial(kit.cross_entropy, smoothing=SMOOTHING)
    images = rng.standard_normal((BATCH * STEPS, 1, 28, 28), np.float32)
    labels = rng.integers(0, 10, len(images))
    jt.set_global_seed(0)
    model = network(kit.whitening_conv(images), RECIPES["idx"]["width"], 10, depthwise)
    nodes, weights = describe(model)
    own, errors = dict(model.named_parameters()), []
    for number, want in enumerate(ask((nodes, weights, images, labels, GHOST))):
        x, y = (jt.array(array[number * GHOST :][:GHOST]) for array in (images, labels))
        grads = jt.fetch_sync(jt.grad(loss(model(x), y), [own[key] for key in want]))
        pairs = zip(grads, want.values(), strict=True)
        errors.append(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))
    if not np.median(errors) < 1e-2:
        raise SystemExit(f"our gradients differ from PyTorch's by {np.median(errors):.0e}")

    optimizer, batches = (
        kit.SGD(model.parameters(), **SGD),
        kit.Batches(images, labels, BATCH, shuffle=True, flip=True),
    )
    steps = kit.Forward(model, loss), kit.Log(), kit.Backward(optimizer), kit.Optimise(optimizer)
    loop = kit.Loop(*steps, kit.MovingAverage(model, every=5))
    named, run = rebuild(jt.nn, lambda x: x.max([2, 3], keepdims=True), nodes)
    for key, p in named.items():
        p.assign(jt.array(weights[key]))
        p.requires_grad = not own[key].is_stop_grad()
    stock, resident = jt.optim.SGD(list(named.values()), **SGD), list(batches)

    def stock_steps():
        for x, y in resident:
            stock.step(loss(run(x), y))
            jt.sync_all()

    samplers = {
        "ours": partial(sample, lambda: loop.run(batches)),
        "stock": partial(sample, stock_steps),
    }
    found = take_turns(samplers | {name: partial(ask, name) for name in LAYOUTS})
    ours, jittor, *layouts = (seconds * (IMAGES // BATCH) / STEPS for seconds, _ in found.values())
    return (
        f"depthwise {depthwise} x {depthwise}" if depthwise else "dense",
        f"{ours:.1f} ±{found['ours'][1] / 2:.0%}",
        *(f"{seconds:.1f}" for seconds in (jittor, min(layouts))),
        *(f"**{seconds / ours:.2f}x**" for seconds in (jittor, min(layouts))),
    )


def main(write):
    ask = start_peer(pytorch)
    rows = [row(depthwise, ask) for depthwise in (0, 5, 3)]
    ask(None)
    print(text := f"{report.header('torch')}\n\n{report.table(TITLES, rows)}")
    if write:
        report.publish("training", text)


if __name__ == "__main__":
    main(report.parser(__doc__).parse_args().write)
