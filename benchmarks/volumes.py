"""A 3-D U-Net's step with Dice plus cross-entropy, against PyTorch's on the whole volume."""

import itertools
import math
import tempfile
import timeit

import numpy as np
import report
import twins
from processes import answer, peak_memory, start_peer
from twins import CLASSES

#: PyTorch takes 13 GB for the first.
SHARED, LARGE, PLANNED = (128, 192, 224), (128, 256, 512), (256, 512, 512)
TRIAL = (32, 64, 64)
LAYOUTS = "contiguous_format", "channels_last_3d"
TITLES = "volume", "run", "tile", "s", "s per million voxels", "process, GB", "scratch, GB", "note"


def inputs(size):
    """Make a volume in float16, which is enough for a scan's values, and its labels."""
    voxels = np.random.default_rng(0).standard_normal((1, 1, *size), np.float32)
    return voxels.astype(np.float16), (voxels[:, 0] > 0.5).astype(np.uint8)


def pytorch(pipe, size, folder):
    """Serve PyTorch's steps, in the layout that is faster on a corner, and save its weights."""
    import torch
    import torch.nn.functional as F

    torch.set_flush_denormal(True)  # as our kernels do
    model = twins.create("unet3d", folder)
    optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.9)

    def stepper(layout, size):
        voxels, labels = map(torch.tensor, inputs(size))
        model.to(memory_format=getattr(torch, layout))
        optimizer.state.clear()
        voxels, labels = (
            voxels.float().contiguous(memory_format=getattr(torch, layout)),
            labels.long(),
        )

        def step():
            optimizer.zero_grad()
            scores = model(voxels)
            chances, truth = scores.softmax(1)[:, 1], labels == 1
            dice = (2 * (chances * truth).sum() + 1) / (chances.sum() + truth.sum() + 1)
            (F.cross_entropy(scores, labels) + 1 - dice).backward()
            optimizer.step()

        return step

    trials = [(min(timeit.repeat(stepper(own, TRIAL), number=1, repeat=2)), own) for own in LAYOUTS]

    def facts():
        gradients = {key: p.grad.numpy() for key, p in model.named_parameters()}
        return {"peak": peak_memory(), "layout": min(trials)[1], "gradients": gradients}

    answer(pipe, stepper(min(trials)[1], size), facts)


def streamed(pipe, size, folder, memory):
    import jt_stream as js

    # isort: split
    import jittor as jt

    def loss(scores, labels):
        chances, truth = jt.nn.softmax(scores, 1)[:, 1], (labels == 1).float32()
        dice = (2 * (chances * truth).sum() + 1) / (chances.sum() + truth.sum() + 1)
        return jt.nn.cross_entropy_loss(scores, labels) + 1 - dice

    model = js.models.unet3d(folder, num_classes=CLASSES)
    stream, optimizer = js.Stream(model, memory=memory), jt.optim.SGD(model.parameters(), 0, 0.9)

    def step(size=size):
        voxels, labels = inputs(size)
        optimizer.step(stream(voxels, target=labels, loss=loss))
        jt.sync_all()

    def described(size):
        # Pooled, as the loss is: a plan of the bare network would count the map that it returns.
        pooled = js.Stream(jt.nn.Sequential(model, lambda y: y.mean()), memory=memory)
        plan = pooled.plan((1, 1, *size))
        return {"tile": plan.tile, "scratch": plan.scratch_bytes}

    def facts():
        gradients = {key: p.opt_grad(optimizer).numpy() for key, p in model.named_parameters()}
        return {"peak": peak_memory(), "gradients": gradients, **described(size)}

    step(TRIAL)  # which compiles
    answer(pipe, step, facts)


def by(size):
    return " x ".join(map(str, size))


def row(size, run, times, facts, note):
    seconds = min(times)
    scratch = f"{facts['scratch'] / 1e9:.1f}" if "scratch" in facts else ""
    figures = (
        f"{seconds:.0f}",
        f"{seconds / math.prod(size) * 1e6:.1f}",
        f"{facts['peak'] / 1e9:.2f}",
    )
    return [by(size), run, by(facts.get("tile", ())), *figures, scratch, note]


def timed(rounds, *given, environment):
    """Time one process from start to end, since PyTorch's leaves no memory for another."""
    ask = start_peer(*given, environment=environment)
    found = [ask("step") for _ in range(rounds)], ask("facts")
    ask(None)
    return found


def rows(options, folder):
    size, huge = tuple(options.size), {"THP_MEM_ALLOC_ENABLE": "1"}  # we ask for huge pages too
    their_times, theirs = timed(options.rounds, pytorch, size, folder, environment=huge)
    yield row(size, "PyTorch", their_times, theirs, theirs["layout"])
    times, ours = timed(options.rounds, streamed, size, folder, None, environment={})
    pairs = ((ours["gradients"][key], want) for key, want in theirs["gradients"].items())
    error = max(np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs)
    if not error < 2e-2:
        raise SystemExit(f"our gradients and PyTorch's differ by {error:.0e}")
    seconds = min(times)
    ratios = seconds / min(their_times), ours["peak"] / theirs["peak"]
    note = "**{:.2f}** of its time, **{:.2f}** of its memory".format(*ratios)
    yield row(size, "streamed", times, ours, f"{note}; gradient error {error:.0e}")
    if options.large:
        large = tuple(options.large)
        times, ours = timed(1, streamed, large, folder, "4GB", environment={})
        slower = times[0] / math.prod(large) / (seconds / math.prod(size))
        yield row(large, "streamed, 4GB", times, ours, f"**{slower:.2f}** of the time per voxel")


def plans():
    """Plan the step with room on the disk, and without."""
    from unittest import mock

    import jt_stream as js

    # isort: split
    from jittor import nn

    model = nn.Sequential(js.models.unet3d(num_classes=CLASSES), lambda y: y.mean())
    for dtype, free in (("float32", 10**12), ("float32", 0), ("bfloat16", 0)):
        with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=free)):
            plan = js.Stream(model, memory="4GB", dtype=dtype).plan((1, 1, *PLANNED))
        note = f"{dtype}, {'a large' if free else 'a short'} disk"
        yield [
            by(PLANNED),
            "plan, 4GB",
            by(plan.tile),
            "",
            "",
            "",
            f"{plan.scratch_bytes / 1e9:.1f}",
            note,
        ]


def main():
    parser = report.parser(__doc__)
    parser.add_argument("--size", type=int, nargs=3, default=SHARED, help="multiples of 16")
    parser.add_argument("--large", type=int, nargs="*", default=LARGE)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    head, found = report.header("torch"), []
    print(head, report.table(TITLES, []), sep="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        for own in itertools.chain(rows(options, folder), plans()):
            found.append(own)
            print(report.line(own), flush=True)
    if options.write:
        report.publish("volumes", f"{head}\n\n{report.table(TITLES, found)}")


if __name__ == "__main__":
    main()
