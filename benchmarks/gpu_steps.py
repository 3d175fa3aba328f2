"""Streamed steps on a GPU: against PyTorch on the whole image, and the card's load on a slide."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import report
import tifffile
from processes import answer, start_peer
from torch_peer import LAYOUTS

NETWORKS = {"ResNet-18": "Resnet18", "ResNet-50": "Resnet50"}
BUDGET, DTYPE, ROUNDS, TILE = "8GB", "bfloat16", 5, 256
TITLES = "network", "side", "PyTorch, s", "ours, s", "tile", "time vs PyTorch", "gradient error"


def pixels_of(side):
    """Smooth with some grain, so that JPEG decodes it at about the speed of tissue."""
    rng = np.random.default_rng(0)
    coarse = rng.integers(40, 216, (1, 3, side // 8, side // 8), np.uint8)
    return coarse.repeat(8, 2).repeat(8, 3) + rng.integers(0, 24, (1, 3, side, side), np.uint8)


def streamed(pipe, network, image, device, weights):
    """The image is a side or a path. Leaves the network's weights in a file."""
    import jt_stream as js

    # isort: split
    import jittor as jt
    from jittor import models

    jt.flags.use_cuda = int(device == "cuda")
    model = js.freeze_norm_stats(getattr(models, NETWORKS[network])(num_classes=2))
    for name, parameter in model.named_parameters():  # or the signal would grow with every block
        if name.endswith(("bn2.weight", "bn3.weight")):
            parameter.assign(parameter * 0.25)
    np.savez(weights, **{name: p.numpy() for name, p in model.named_parameters()})
    stream = js.Stream(model, memory=BUDGET, mean=0.5, std=0.25, dtype=DTYPE)
    pixels = pixels_of(image) if isinstance(image, int) else js.open_image(image)
    learned = {name: p for name, p in model.named_parameters() if not p.is_stop_grad()}
    grads = []

    def step():
        grads[:] = jt.grad(stream(pixels)[:, 0].sum(), list(learned.values()), False)
        jt.sync(grads, True)

    def facts():
        arrays = dict(zip(learned, (grad.numpy() for grad in grads), strict=True))
        return stream.plan(pixels.shape).tile[0], arrays

    answer(pipe, step, facts)


def resnet(p, x):
    """Jittor's ResNets, with frozen norms."""
    from torch.nn import functional

    def layer(x, conv, norm, stride=1):
        weight = p[f"{conv}.weight"]
        x = functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        parts = (p[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(x, *parts)

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu_(), 3, 2, 1)
    for block in dict.fromkeys(".".join(name.split(".")[:2]) for name in p if "layer" in name):
        stride = 2 if block.endswith(".0") and not block.startswith("layer1") else 1
        count, y = 2 + (f"{block}.conv3.weight" in p), x
        for k in range(1, count + 1):
            y = layer(y, f"{block}.conv{k}", f"{block}.bn{k}", stride if k == count - 1 else 1)
            y = y.relu_() if k < count else y
        if f"{block}.downsample.0.weight" in p:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = y.add_(x).relu_()
    return functional.linear(x.mean((2, 3)), p["fc.weight"], p["fc.bias"])


def pytorch(pipe, side, device, weights, layout):
    """The image is on the card already, and cuDNN picks its fastest algorithms."""
    import torch

    torch.backends.cudnn.benchmark, layout = True, getattr(torch, layout)
    p = {name: torch.tensor(array, device=device) for name, array in np.load(weights).items()}
    p = {name: t.contiguous(memory_format=layout) if t.ndim == 4 else t for name, t in p.items()}
    learned = {name: t.requires_grad_() for name, t in p.items() if "running" not in name}
    image = (torch.tensor(pixels_of(side), device=device) / 255 - 0.5) / 0.25
    image, grads = image.to(getattr(torch, DTYPE), memory_format=layout), []

    def step():
        with torch.autocast(device, image.dtype):
            loss = resnet(p, image)[:, 0].sum()
        grads[:] = torch.autograd.grad(loss, list(learned.values()))
        getattr(torch, device).synchronize()

    answer(pipe, step, lambda: dict(zip(learned, (g.cpu().numpy() for g in grads), strict=True)))


def timed(ask):
    """The median step after two that compile and tune, and the peer's facts. It then ends."""
    seconds = statistics.median([ask("step") for _ in range(2 + ROUNDS)][2:])
    facts = ask("facts")
    ask(None)
    time.sleep(2)  # for its memory to leave the card
    return seconds, facts


def against_pytorch(network, options, weights):
    ours, (tile, got) = timed(start_peer(streamed, network, options.side, options.device, weights))
    peers = (start_peer(pytorch, options.side, options.device, weights, own) for own in LAYOUTS)
    theirs, want = min(map(timed, peers), key=lambda result: result[0])
    got, want = (np.concatenate([own[name].ravel() for name in want]) for own in (got, want))
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    if not error < 0.1:
        raise SystemExit(f"{network}: our gradients and PyTorch's differ by {error:.0e}")
    times = f"{theirs:.3f}", f"{ours:.3f}"
    return [network, options.side, *times, tile, f"**{ours / theirs:.2f}**", f"{error:.0e}"]


def on_a_slide(options, folder):
    path, side = folder / "slide.tif", options.slide_side
    patch = pixels_of(2 * TILE)[0].transpose(1, 2, 0)
    tiles = (patch[n % TILE :, n % 251 :][:TILE, :TILE] for n in range((side // TILE) ** 2))
    settings = {"tile": (TILE, TILE), "photometric": "rgb", "compression": "jpeg", "bigtiff": True}
    tifffile.imwrite(path, tiles, shape=(side, side, 3), dtype="uint8", **settings)
    ask = start_peer(streamed, "ResNet-18", path, options.device, folder / "weights.npz")
    ask("step")
    query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-i0"]
    with tempfile.TemporaryFile("w+") as log:
        watcher = options.device == "cuda" and subprocess.Popen([*query, "-lms", "100"], stdout=log)
        seconds = statistics.median(ask("step") for _ in range(3))
        if watcher:
            watcher.terminate()
            watcher.wait()
        log.seek(0)
        loads = list(map(float, log.read().split()))
    ask(None)
    busy = f", and nvidia-smi finds the card busy for {np.mean(loads):.0f}% of it" if loads else ""
    return f"A ResNet-18 step on a JPEG-tiled file of side {side:,} takes {seconds:.2f} s{busy}."


def main():
    parser = report.parser(__doc__)
    parser.add_argument("--side", type=int, default=8192)
    parser.add_argument("--slide-side", type=int, default=32768)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu, to try it")
    options = parser.parse_args()
    if options.write and options.device == "cpu":
        parser.error("--write needs a GPU")
    head = f"{report.header('torch').replace('float32', DTYPE)} Ours has {BUDGET} of the card."
    print(head, report.table(TITLES, []), sep="\n\n")
    with tempfile.TemporaryDirectory() as name:
        rows = []
        for network in NETWORKS:
            rows.append(against_pytorch(network, options, Path(name, "weights.npz")))
            print(report.line(rows[-1]), flush=True)
        print(f"\n{(slide := on_a_slide(options, Path(name)))}")
    if options.write:
        report.publish("gpu_steps", "\n\n".join([head, report.table(TITLES, rows), slide]))


if __name__ == "__main__":
    main()
