"""All three kernel families on a GPU, on large single tiles."""

import contextlib
import sys
import tempfile
from functools import partial
from pathlib import Path

import harness

# isort: split
import depthwise
import depthwise_channels_last
import jittor as jt
import max_pool
import report
import weight_grad
from clock import sample, take_turns
from torch_peer import LAYOUTS, Torch

PEERS = "Jittor", "cuDNN", "PyTorch"
TITLES = "layer", "input", "ours, ms", *(f"vs {peer}" for peer in PEERS), "GB/s", "of a copy"

#: Large enough that the GPU, not Python, sets the time. The settings are those of `make_job`.
FAMILIES = {
    "depthwise 3x3 to 7x7": (
        depthwise,
        [
            ("3x3", (1, 32, 2048, 2048), (3, 3), 1),
            ("3x3", (1, 144, 1023, 1025), (3, 3), 1),
            ("3x3 stride 2", (1, 96, 1536, 1536), (3, 3), 2),
            ("5x5", (1, 240, 768, 768), (5, 5), 1),
            ("7x7", (1, 96, 1024, 1024), (7, 7), 1),
        ],
    ),
    "depthwise from 13x13": (
        depthwise,
        [("13x13", (1, 1024, 256, 256), (13, 13), 1), ("31x31", (1, 128, 512, 512), (31, 31), 1)],
    ),
    "depthwise, channels last": (
        depthwise_channels_last,
        [
            ("bfloat16 3x3", (1, 32, 2048, 2048), 3, 1),
            ("bfloat16 3x3", (1, 144, 1023, 1025), 3, 1),
            ("bfloat16 3x3 stride 2", (1, 96, 1536, 1536), 3, 2),
            ("bfloat16 5x5", (1, 240, 768, 768), 5, 1),
            ("bfloat16 7x7", (1, 96, 1024, 1024), 7, 1),
        ],
    ),
    "depthwise in 3-D, channels last": (
        depthwise_channels_last,
        [
            ("bfloat16 3x3x3", (1, 32, 128, 128, 128), 3, 1),
            ("bfloat16 3x3x3 stride 2", (1, 64, 128, 128, 128), 3, 2),
            ("bfloat16 5x5x5", (1, 64, 96, 96, 96), 5, 1),
        ],
    ),
    "weight gradient": (
        weight_grad,
        [
            ("dense 3x3", (1, 64, 768, 768), 64, 3, 1, 1),
            ("dense 3x3", (1, 256, 192, 192), 256, 3, 1, 1),
            ("dense 1x1 to 384", (1, 96, 512, 512), 384, 1, 1, 1),
        ],
    ),
    "max-pool": (max_pool, [("max-pool 3x3 stride 2", (1, 64, 1536, 1536), 3, 2, 1)]),
}


def through_jittor(layer, job, want):
    harness.check(layer, job, want)
    runs = {"ours": job.ours, "Jittor": job.stock, "cuDNN": job.cudnn}
    return {
        name: partial(sample, lambda run=run: jt.sync(run(), True))
        for name, run in runs.items()
        if run
    }


def through_launcher(rig, layer, job, want):
    """Time the kernels alone, by the GPU's events, over one run of twenty launches each."""
    rig.runs, rig.repeats = rig.runs[:1], 20
    harness.check(layer, job, want)
    rig.seconds = 0.0
    job.ours()
    return {"ours": lambda: [rig.seconds]}


def main(options, folder, stack):
    if options.launcher:
        sys.path.append(str(Path(__file__).parents[1]))
        from tests.rig.programs import CudaOnGpu

        prepare = partial(through_launcher, rig := CudaOnGpu(folder))
        stack.enter_context(rig.installed())
    else:
        jt.flags.use_cuda, prepare = 1, through_jittor
    torch = Torch("cuda")
    gpu, bandwidth = torch.describe()
    head = f"{report.header('torch')} {gpu}, which copies {bandwidth / 1e9:.0f} GB/s."
    print(head, report.table(TITLES, []), sep="\n\n")

    cells, means = [], []
    for family, (module, rows) in FAMILIES.items():
        ratios = {peer: [] for peer in PEERS}
        for layer, shape, *settings in rows:
            job = module.make_job(shape, *settings)
            samplers = prepare(layer, job, torch.load(*job.torch))
            found = take_turns(samplers | {k: partial(torch.sample, k) for k in LAYOUTS}, rounds=3)
            found["PyTorch"] = min(found[layout] for layout in LAYOUTS)
            ours, spread = found["ours"]
            for peer in found.keys() & ratios.keys():
                ratios[peer].append(found[peer][0] / ours)
            cells.append(
                [
                    layer,
                    "x".join(map(str, shape)),
                    f"{ours * 1e3:.2f} ±{spread / 2:.0%}",
                    *(f"{values[-1]:.2f}x" if values else "" for values in ratios.values()),
                    f"{job.bytes / ours / 1e9:.0f}",
                    f"{job.bytes / ours / bandwidth:.0%}",
                ]
            )
            print(report.line(cells[-1]), flush=True)
            del job, samplers
            jt.gc()
        parts = (f"{report.geometric_mean(v):.2f}x {peer}" for peer, v in ratios.items() if v)
        means.append(f"- {family}: {', '.join(parts)}")
    summary = "\n".join(["Geometric means:", "", *means])
    print(f"\n{summary}")
    if options.write:
        report.publish("gpu", "\n\n".join([head, report.table(TITLES, cells), summary]))


if __name__ == "__main__":
    parser = report.parser(__doc__)
    parser.add_argument(
        "--launcher", action="store_true", help="run our kernels outside Jittor, built by nvcc"
    )
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as contexts:
        main(parser.parse_args(), Path(scratch), contexts)
