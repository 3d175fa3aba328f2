"""Per-sample gradients, against an ordinary batch gradient and PyTorch's three ways to get them."""

from functools import partial

import numpy as np
import report
from clock import sample, take_turns
from processes import start_peer

PEERS = ("Opacus", "expanded weights", "vmap")
TITLES = (
    "network",
    "batch",
    "ours, ms",
    "with a user's loss, ms",
    "batch gradient, ms",
    "accelerated, ms",
    *(f"{name}, ms" for name in PEERS),
    "time vs batch gradient",
    "vs accelerated",
    "speed vs PyTorch",
)
#: Each convolution as (channels, kernel, stride, whether it is depthwise).
NETWORKS = {
    "dense": [(32, 3, 1, False), (64, 3, 2, False), (64, 3, 1, False), (128, 3, 2, False)],
    "MobileNet-style": [
        (32, 3, 1, False),
        *(
            layer
            for ins, outs, stride in ((32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2))
            for layer in ((ins, 3, stride, True), (outs, 1, 1, False))
        ),
    ],
}


def build(nn, name):
    layers, ins = [], 3
    for outs, kernel, stride, depthwise in NETWORKS[name]:
        conv = nn.Conv2d(ins, outs, kernel, stride, kernel // 2, groups=ins if depthwise else 1)
        layers += conv, nn.GroupNorm(8, outs), nn.ReLU()
        ins = outs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(ins, 10))


def peers(pipe):
    """Serve PyTorch's methods in their own process: return a job's gradients, then time each."""
    import opacus
    import torch
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    torch.set_flush_denormal(True)  # as our kernels do
    loss, runs = torch.nn.functional.cross_entropy, {}
    while request := pipe.recv():
        if isinstance(request, str):
            pipe.send(sample(runs[request]))
            continue
        name, weights, x, y = request
        x, y, models = torch.tensor(x), torch.tensor(y), [build(torch.nn, name) for _ in PEERS]
        for model in models:
            model.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
        hooked = opacus.GradSampleModule(models[0])

        def hooks(model=hooked, x=x, y=y):
            model.zero_grad(set_to_none=True)
            loss(model(x), y).backward()

        def expanded(model=models[1], x=x, y=y):
            for p in model.parameters():
                p.grad_sample = None
            loss(call_for_per_sample_grads(model, loss_reduction="mean")(x), y).backward()

        def mapped(model=models[2], x=x, y=y):
            def one(parameters, x, y):
                return loss(torch.func.functional_call(model, parameters, x[None]), y[None])

            parameters = {key: p.detach() for key, p in model.named_parameters()}
            return torch.func.vmap(torch.func.grad(one), (None, 0, 0))(parameters, x, y)

        runs = dict(zip(PEERS, (hooks, expanded, mapped), strict=True))
        pipe.send({key: grad.numpy() for key, grad in mapped().items()})


def row(name, batch, ask):
    import jt_stream as js

    # isort: split
    import jittor as jt

    rng, loss = np.random.default_rng(0), jt.nn.cross_entropy_loss
    pixels, labels = rng.standard_normal((batch, 3, 32, 32), np.float32), rng.integers(0, 10, batch)
    model, accelerated = build(jt.nn, name), js.accelerate(build(jt.nn, name))
    x, y = jt.array(pixels).stop_grad(), jt.array(labels)
    want = ask((name, {key: p.numpy() for key, p in model.named_parameters()}, pixels, labels))
    for key, grad in js.per_sample_grads(model, loss, x, y).items():
        # The median sample, since rounding may flip a ReLU in one of them.
        errors = np.linalg.norm((grad.numpy() - want[key]).reshape(batch, -1), axis=1)
        if not np.median(errors) < 1e-4 * np.linalg.norm(want[key]) / batch**0.5:
            raise SystemExit(f"{name}: the gradients of {key} differ from PyTorch's")

    def ordinary(network):
        jt.sync(jt.grad(loss(network(x), y), network.parameters(), False))

    def each(loss_fn):
        jt.sync(list(js.per_sample_grads(model, loss_fn, x, y).values()))

    runs = {
        "ours": partial(each, loss),
        "own loss": partial(each, lambda output, labels: loss(output, labels)),
        "stock": partial(ordinary, model),
        "accelerated": partial(ordinary, accelerated),
    }
    samplers = {key: partial(sample, run) for key, run in runs.items()}
    found = take_turns(samplers | {peer: partial(ask, peer) for peer in PEERS})
    (ours, spread), times = found.pop("ours"), {key: seconds for key, (seconds, _) in found.items()}
    return (
        name,
        batch,
        f"{ours * 1e3:.1f} ±{spread / 2:.0%}",
        *(f"{seconds * 1e3:.1f}" for seconds in times.values()),
        f"**{ours / times['stock']:.2f}x**",
        f"{ours / times['accelerated']:.2f}x",
        f"**{min(times[peer] for peer in PEERS) / ours:.2f}x**",
    )


def main(write):
    ask = start_peer(peers)
    rows = [row(name, batch, ask) for name in NETWORKS for batch in (8, 128)]
    ask(None)
    print(text := f"{report.header('torch', 'opacus')}\n\n{report.table(TITLES, rows)}")
    if write:
        report.publish("per_sample", text)


if __name__ == "__main__":
    main(report.parser(__doc__).parse_args().write)
