"""Training steps of well-known networks at full size, counted on the dry GPU."""

import collections
import time
from typing import Any, NamedTuple

import jittor as jt
import numpy as np

import jt_stream as js
from jt_stream.stream.counters import counting
from tests.rig.dry_gpu import dry_gpu

#: The sides of each network's input, and the GPU memory that it gets.
JOBS = {
    "resnet18": ((8192, 8192), "8GB"),
    "resnet50": ((6144, 6144), "8GB"),
    "mobilenet_v2": ((6144, 6144), "8GB"),
    "mobilenet_v3_large": ((6144, 6144), "8GB"),
    "convnext_tiny": ((4096, 4096), "8GB"),
    "convnextv2_tiny": ((4096, 4096), "40GB"),
    "unet": ((4096, 4096), "8GB"),
    "unet3d": ((128, 256, 256), "24GB"),
}


class Step(NamedTuple):
    #: The engine's counts, with the host's "seconds".
    forward: collections.Counter
    backward: collections.Counter
    pixels: np.ndarray
    plan: Any
    gpu: Any


def step_of(name, repeats=1):
    """Run steps in bfloat16 and count the last, with BatchNorm's statistics frozen."""
    (size, memory), model = JOBS[name], getattr(js.models, name)(num_classes=2)
    pixels = np.zeros((1, 3 if len(size) == 2 else 1, *size), np.uint8)
    pixels[..., 0] = 1  # for the target's second class
    dense = {"target": pixels[:, 0], "loss": jt.nn.cross_entropy_loss} if "unet" in name else {}
    learned = [p for p in js.freeze_norm_stats(model).parameters() if not p.is_stop_grad()]
    with dry_gpu() as gpu:
        stream = js.Stream(model, memory=memory, dtype="bfloat16")
        for _ in range(repeats):
            gpu.moved.clear()
            with counting() as forward:
                forward["seconds"] -= time.perf_counter()
                loss = stream(pixels, **dense).sum().sync()
                forward["seconds"] += time.perf_counter()
            with counting() as backward:
                backward["seconds"] -= time.perf_counter()
                grads = jt.grad(loss, learned, False)
                backward["seconds"] += time.perf_counter()
            del grads  # which only Jittor's own ops would finish
        return Step(forward, backward, pixels, stream.plan(pixels.shape), gpu)
