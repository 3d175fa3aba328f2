"""DINOv2-small over every patch of an image: its gradients, its memory and its time."""

import statistics
import tempfile
import time
from itertools import compress
from pathlib import Path

import numpy as np
import report
from processes import KEEP_MEMORY, dispatch, in_a_process, peak_memory, spend_no_spare_memory
from torch_peer import import_timm

MODEL, SIDE = "facebook/dinov2-small", 224
SLIDE = Path(__file__).parents[2] / "shared/data/cmu_small_region.svs"
NORMAL = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
#: The patches of a timed step, PyTorch's batches to choose from, and the rounds.
STEP, BATCHES, ROUNDS = (8, 8), (4, 8, 16), 2
#: Memory is compared on patches of half the side, which take a quarter of the time.
COUNTS, SMALL_SIDE = ((10, 20), (40, 50)), 112


def encoder():
    import_timm()
    import transformers

    return transformers.AutoModel.from_pretrained(MODEL).train()


def tissue(rows, columns, side=SIDE):
    """Return (1, 3, H, W) with this many patches, repeated from a part of the slide."""
    import jt_stream as js

    part = js.open_image(SLIDE).read(1200, 900, 4 * SIDE, 2 * SIDE)
    return part.take(range(rows * side), 1, mode="wrap").take(
        range(columns * side), 2, mode="wrap"
    )[None]


def ready(pixels, positions):
    import torch

    mean, std = (torch.tensor(own, dtype=torch.float64)[:, None, None] for own in NORMAL.values())
    parts = [torch.tensor(pixels[0, :, t : t + SIDE, u : u + SIDE]) for t, u in positions.tolist()]
    return (torch.stack(parts).double() / 255 - mean) / std


def head(embeddings):
    return (embeddings[:, :1].softmax(0) * embeddings).sum(0).square().mean()


def gradient_error():
    import torch

    import jt_stream.torch as jst

    spend_no_spare_memory()
    model, pixels = encoder().double(), tissue(4, 2)
    found = jst.Patches(model, SIDE, 3, **NORMAL)(pixels)
    results = found.embeddings, model(ready(pixels, found.positions)).pooler_output
    grads = [
        torch.autograd.grad(head(y), model.parameters(), materialize_grads=True) for y in results
    ]

    def error(without):
        kept = [parameter is not without for parameter in model.parameters()]
        got, want = (torch.cat([g.ravel() for g in compress(own, kept)]) for own in grads)
        return float((got - want).norm() / want.norm())

    return error(None), error(model.embeddings.position_embeddings)


def peak_of_a_step(path):
    import jt_stream as js
    import jt_stream.torch as jst

    spend_no_spare_memory()
    head(jst.Patches(encoder(), SMALL_SIDE, **NORMAL)(js.open_image(path)).embeddings).backward()
    return peak_memory()


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def in_turns(count, *functions):
    """Return each function's median seconds for each of `count` patches."""
    times = [[seconds(own) for own in functions] for _ in range(ROUNDS)]
    return [statistics.median(own) / count for own in zip(*times, strict=True)]


def fastest_batch(run, x):
    trials = {n: min(seconds(run, x[:16], n) for _ in range(2)) for n in BATCHES}
    return min(trials, key=trials.get)


def steps():
    import torch

    import jt_stream.torch as jst

    def plain(x, batch):
        for part in x.split(batch):
            head(model(part).pooler_output).backward()

    spend_no_spare_memory()
    model, pixels = encoder(), tissue(*STEP)
    ours = [jst.Patches(model, SIDE, memory=own, **NORMAL) for own in (None, "14GB")]
    x = ready(pixels, torch.tensor(np.indices(STEP).reshape(2, -1).T * SIDE)).float()
    batch = fastest_batch(plain, x)
    calls = [lambda own=own: head(own(pixels).embeddings).backward() for own in ours]
    ours[0].plan(), calls[1]()  # which measure the encoder, and take their memory from the system
    return batch, in_turns(len(x), lambda: plain(x, batch), *calls)


def frozen():
    import torch

    import jt_stream as js
    import jt_stream.torch as jst

    def bare(x, batch):
        return [model(part).pooler_output for part in x.split(batch)]

    model = encoder().eval()
    patches, slide = jst.Patches(model, SIDE, **NORMAL), js.open_image(SLIDE)
    with torch.no_grad():
        positions = patches(slide, mask="tissue").positions
        x = ready(slide.read(0, 0, *slide.shape[1:])[None], positions).float()
        batch = fastest_batch(bare, x)
        ours = lambda: patches(js.open_image(SLIDE), mask="tissue")  # noqa: E731
        return len(x), in_turns(len(x), lambda: bare(x, batch), ours)


def rows():
    import tifffile

    whole, rest = in_a_process(gradient_error)
    yield "gradient error against 8 patches at once, in float64", "", f"**{whole:.0e}**"
    yield (
        "the same without the position embeddings, which it resizes in float32",
        "",
        f"**{rest:.0e}**",
    )
    peaks = []
    for counts in COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            pixels = tissue(*counts, SMALL_SIDE)[0].transpose(1, 2, 0)
            tifffile.imwrite(path := f"{folder}/a.tif", pixels, tile=(256, 256), compression="jpeg")
            peaks.append(in_a_process(peak_of_a_step, path) / 1e9)
    what = f"peak memory at 2,000 patches of {SMALL_SIDE} pixels, over that at 200"
    yield what, f"{peaks[1]:.2f} and {peaks[0]:.2f} GB", f"**{peaks[1] / peaks[0]:.2f}**"
    batch, (theirs, *ours) = in_a_process(steps, **KEEP_MEMORY)
    for how, own in zip(("recomputed", "all kept"), ours, strict=True):
        what = f"a step on {np.prod(STEP)} patches, {how}, over PyTorch's on batches of {batch}"
        yield what, f"{own:.3f} and {theirs:.3f} s a patch", f"**{own / theirs:.2f}**"
    count, (theirs, own) = in_a_process(frozen, **KEEP_MEMORY)
    what = f"frozen features of {count} patches from the slide's file, over ready tensors"
    yield what, f"{own:.3f} and {theirs:.3f} s a patch", f"**{own / theirs:.2f}**"


def main():
    options, found = report.parser(__doc__).parse_args(), []
    for row in rows():
        found.append(row)
        print(report.line(row), flush=True)
    if options.write:
        table = report.table(("measure", "figures", "result"), found)
        report.publish("patches", f"{report.header('torch', 'transformers')}\n\n{table}")


if __name__ == "__main__":
    dispatch(main, gradient_error, peak_of_a_step, steps, frozen)
