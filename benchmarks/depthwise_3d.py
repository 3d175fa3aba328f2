"""Depthwise convolution of volumes: forward plus both gradients. Stock Jittor has none."""

from functools import partial

from harness import Job, check, differentiate, noise

# isort: split
import jittor as jt
import report
from clock import sample, take_turns
from torch_peer import LAYOUTS, Torch

import jt_stream as js

#: The input, the filter's side and the stride, as MedNeXt has them.
ROWS = [
    ((1, 32, 96, 96, 96), 3, 1),
    ((1, 128, 32, 33, 31), 3, 1),
    ((1, 32, 96, 96, 96), 3, 2),
    ((1, 32, 64, 64, 64), 5, 1),
    ((1, 128, 32, 33, 31), 5, 1),
]
TITLES = "filter", "stride", "input", "ours, ms", "PyTorch, ms", "vs PyTorch", "GFLOP/s"


def make_job(shape, side, stride):
    batch, channels, *size = shape
    out = batch, channels, *((n - 1) // stride + 1 for n in size)
    arrays = noise(*shape), noise(channels, 1, side, side, side), noise(*out)
    x, weight, upstream = (jt.array(a).sync() for a in arrays)
    settings = {"stride": stride, "padding": side // 2}

    def ours():
        y = js.ops.depthwise_conv3d(x, weight, **settings)
        return [y, *differentiate(y, upstream, [x, weight])]

    operations = 3 * 2 * upstream.numel() * side**3
    return Job(ours, None, ("depthwise", arrays, settings), 0, operations)


def measure(torch, shape, side, stride):
    job, name = make_job(shape, side, stride), f"{side}x{side}x{side}"
    check(name, job, torch.load(*job.torch))
    samplers = {"ours": partial(sample, lambda: jt.sync(job.ours()))}
    found = take_turns(samplers | {k: partial(torch.sample, k) for k in LAYOUTS}, rounds=3)
    (ours, spread), theirs = found["ours"], min(found[layout][0] for layout in LAYOUTS)
    times = f"{ours * 1e3:.0f} ±{spread / 2:.0%}", f"{theirs * 1e3:.0f}", f"{theirs / ours:.2f}x"
    return [name, stride, "x".join(map(str, shape)), *times, f"{job.operations / ours / 1e9:.0f}"]


def main():
    options, torch = report.parser(__doc__).parse_args(), Torch()
    rows = [measure(torch, *row) for row in ROWS]
    print(text := f"{report.header('torch')}\n\n{report.table(TITLES, rows)}")
    if options.write:
        report.publish("depthwise_3d", text)


if __name__ == "__main__":
    main()
