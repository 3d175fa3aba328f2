"""A step of our MedNeXt, streamed, against MONAI's in PyTorch on the whole volume."""

import statistics
import tempfile

import numpy as np
import report
import rivals
from processes import answer, peak_memory, start_peer
from twins import CLASSES
from volumes import LAYOUTS, by

SIZE, TRIAL, ROUNDS = (64, 64, 64), (32, 32, 32), 3
TITLES = (
    *("filters", "volume", "PyTorch's best", "MONAI, s", "GB", "ours, s", "GB"),
    *("time vs MONAI", "gradient error"),
)


def inputs(size):
    voxels = np.random.default_rng(0).standard_normal((1, 1, *size), np.float32)
    return voxels, (voxels[:, 0] > 0.5).astype(np.uint8)


def monai(pipe, side, folder, layout, compiled, size):
    import safetensors.torch
    import torch
    from torch_peer import import_timm

    import_timm()
    from monai.networks.nets.mednext import create_mednext

    torch.manual_seed(0), torch.set_flush_denormal(True)
    model = create_mednext("S", 3, 1, CLASSES, side)
    safetensors.torch.save_file(model.state_dict(), f"{folder}/model.safetensors")
    voxels, labels = map(torch.tensor, inputs(size))
    voxels = voxels.contiguous(memory_format=getattr(torch, layout))
    model.to(memory_format=getattr(torch, layout))
    optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.9)
    forward = torch.compile(model) if compiled else model

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(forward(voxels), labels.long()).backward()
        optimizer.step()

    def facts():
        gradients = {key: p.grad.numpy() for key, p in model.named_parameters()}
        return {"peak": peak_memory(), "gradients": gradients}

    answer(pipe, step, facts)


def streamed(pipe, side, folder, size):
    import jt_stream as js

    # isort: split
    import jittor as jt

    model = js.models.create(f"mednext{side}", folder, num_classes=CLASSES, in_channels=1)
    stream, optimizer = js.Stream(model), jt.optim.SGD(model.parameters(), 0, 0.9)
    voxels, labels = inputs(size)

    def step():
        optimizer.step(stream(voxels, target=labels, loss=jt.nn.cross_entropy_loss))
        jt.sync_all()

    def facts():
        gradients = {key: p.opt_grad(optimizer).numpy() for key, p in model.named_parameters()}
        return {"peak": peak_memory(), "gradients": gradients}

    answer(pipe, step, facts)


def measure(side, folder):
    layout, environment = rivals.fastest_set_up(
        lambda layout, own: start_peer(monai, side, folder, layout, False, TRIAL, environment=own),
        LAYOUTS,
    )
    best, how = rivals.eager_or_compiled(
        lambda own: start_peer(monai, side, folder, layout, own, SIZE, environment=environment)
    )
    rivals.warm(ours := start_peer(streamed, side, folder, SIZE, environment={}))
    times = np.array([[ask("step") for ask in (best, ours)] for _ in range(ROUNDS)]).T
    facts = [ask("facts") for ask in (best, ours)]
    best(None), ours(None)
    # A bias before a norm has no gradient but rounding, so all parameters count as one vector.
    names = facts[0]["gradients"]
    want, got = (np.concatenate([own["gradients"][n].ravel() for n in names]) for own in facts)
    if not (error := np.linalg.norm(got - want) / np.linalg.norm(want)) < 1e-2:
        raise SystemExit(f"our gradients and MONAI's differ by {error:.0e}")
    cells = [side, by(SIZE), rivals.described(layout, environment, how)]
    for own, fact in zip(times, facts, strict=True):
        cells += rivals.with_spread(own), f"{fact['peak'] / 1e9:.1f}"
    return [*cells, f"**{statistics.median(times[1] / times[0]):.2f}**", f"{error:.0e}"]


def main():
    options = report.parser(__doc__).parse_args()
    head, rows = report.header("torch", "monai"), []
    print(head, report.table(TITLES, []), sep="\n\n")
    for side in (3, 5):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(side, folder))
        print(report.line(rows[-1]), flush=True)
    if options.write:
        report.publish("mednext", f"{head}\n\n{report.table(TITLES, rows)}")


if __name__ == "__main__":
    main()
