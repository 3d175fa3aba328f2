"""Checks and times one kernel family against stock Jittor, PyTorch and the machine's limit."""

import json
import os
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

os.environ.setdefault("FIX_TORCH_ERROR", "0")  # keeps PyTorch out of this process

import jt_stream  # noqa: F401

# isort: split
import jittor as jt
import limits
import numpy as np
import report
from clock import sample, take_turns
from torch_peer import LAYOUTS, Torch

TITLES = (
    "layer",
    "input",
    "ours, ms",
    "Jittor, ms",
    "PyTorch, ms",
    "vs Jittor",
    "vs PyTorch",
    "GB/s",
    "GFLOP/s",
    "of limit",
)


class Job(NamedTuple):
    """One case to time. `ours` and `stock` return the Vars to compute. `torch` goes to the peer."""

    ours: Callable
    stock: Callable | None
    torch: tuple
    bytes: int
    operations: int
    #: On a GPU, where `stock` is a kernel of Jittor's own.
    cudnn: Callable | None = None
    #: Gives our results in the peer's layout, if `ours` does not.
    checked: Callable | None = None
    #: For their relative distance from the peer's.
    tolerance: float = 1e-4


class Row(NamedTuple):
    ours: float
    spread: float
    peers: dict
    bandwidth: float
    peak: float
    share_of_limit: float


class Seed(jt.Function):
    """A stand-in loss whose gradient is `upstream`, so that timings hold no product with it."""

    def execute(self, y, upstream):
        self.upstream = upstream
        return jt.zeros(1)

    def grad(self, _):
        return self.upstream, None


def differentiate(y, upstream, targets):
    return jt.grad(Seed.apply(y, upstream), targets, False)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check(name, job, want):
    for ours, theirs in zip((job.checked or job.ours)(), want, strict=True):
        error = np.linalg.norm(ours.numpy() - theirs) / np.linalg.norm(theirs)
        if not error < job.tolerance:
            raise SystemExit(f"{name}: our answer differs from PyTorch's by {error:.1e}")


def measure(layer, job, torch, ceilings):
    """Check and time one job, and return its row of the table."""
    check(layer, job, torch.load(*job.torch))
    runs = {"ours": lambda: jt.sync(job.ours()), "stock": lambda: jt.sync(job.stock())} | ceilings
    samplers = {name: partial(sample, run) for name, run in runs.items()}
    found = take_turns(samplers | {layout: partial(torch.sample, layout) for layout in LAYOUTS})
    times = {name: seconds for name, (seconds, _) in found.items()}
    bandwidth = limits.BYTES / min(times["loop"], times["memcpy"])
    peak = limits.OPERATIONS / times["multiply-add"]
    return Row(
        *found["ours"],
        {"Jittor": times["stock"], "PyTorch": min(times[layout] for layout in LAYOUTS)},
        bandwidth,
        peak,
        max(job.bytes / bandwidth, job.operations / peak) / times["ours"],
    )


def run(name, description, rows, make_job):
    """Run a benchmark over rows of (layer, input shape, *settings). Batch 1 is a large tile."""
    parser = report.parser(description)
    parser.add_argument("--only", default="", help="run the rows whose layer name has this in it")
    options = parser.parse_args()
    if options.write and options.only:
        parser.error("--write needs every row")
    if not jt.compile_extern.use_mkl:
        raise SystemExit("oneDNN is off, so jt.nn.Conv is no fair baseline; see `jt-stream doctor`")
    torch, ceilings = Torch(), limits.runs()
    print(report.header("torch"), report.table(TITLES, []), sep="\n\n")

    cells, results, tiles = [], [], []
    for layer, shape, *settings in rows:
        if options.only not in layer:
            continue
        job = make_job(shape, *settings)
        row = measure(layer, job, torch, ceilings)
        results.append(row)
        if shape[0] == 1:
            tiles.append(row.share_of_limit)
        cells.append(
            [
                layer,
                "x".join(map(str, shape)),
                f"{row.ours * 1e3:.2f} ±{row.spread / 2:.0%}",
                *(f"{seconds * 1e3:.1f}" for seconds in row.peers.values()),
                *(f"{seconds / row.ours:.2f}x" for seconds in row.peers.values()),
                f"{job.bytes / row.ours / 1e9:.1f}",
                f"{job.operations / row.ours / 1e9:.0f}",
                f"{row.share_of_limit:.0%}",
            ]
        )
        print(report.line(cells[-1]), flush=True)
        del job
        jt.gc()

    ratios = {peer: [row.peers[peer] / row.ours for row in results] for peer in results[0].peers}
    parts = [
        f"{report.geometric_mean(values):.2f}x {peer} (lowest row {min(values):.2f}x)"
        for peer, values in ratios.items()
    ]
    if tiles:
        parts.append(f"{report.geometric_mean(tiles):.0%} of the limit on single tiles")
    summary = (
        f"Geometric means: **{', '.join(parts)}**. Median ceilings: "
        f"{median(row.bandwidth for row in results) / 1e9:.1f} GB/s copied, "
        f"{median(row.peak for row in results) / 1e9:.0f} GFLOP/s."
    )
    print(f"\n{summary}")
    if options.write:
        rounded = [np.round(values, 2).tolist() for values in ratios.values()]
        data = f"<!-- ratios {json.dumps({name: rounded})} -->"
        sections = [report.header("torch"), report.table(TITLES, cells), summary, data]
        report.publish(name, "\n\n".join(sections))
        from chart import draw  # only here, as it needs Matplotlib

        draw()
