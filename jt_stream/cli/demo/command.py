"""Trains the demo's network, and compares a streamed step with a whole-image one."""

from __future__ import annotations

import itertools
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import jittor as jt
import numpy as np
from jittor import nn
from numpy.typing import NDArray

from ...images.base import Image, full_scale
from ...loop.loop import Loop, Optimise
from ...recipe.steps import Backward, Forward, Log
from ...stream.module import Stream
from ...stream.plan.memory.units import format_bytes
from .network import STRIDE, WIDTHS, MaxHead, small_backbone
from .stripes import striped_image

MEAN, STD = 0.5, 0.25
HELD_OUT = 20
#: The comparison with a whole-image run is on at most this many rows and columns.
LARGEST_WHOLE = 3072


def on_generated_images(size: int, steps: int, tile: int) -> None:
    print(f"Which way do the one-pixel stripes run? Images of {size} x {size}, two per step.\n")
    jt.set_global_seed(0)
    backbone, head = small_backbone(3), MaxHead(2)
    stream = Stream(backbone, tile, mean=MEAN, std=STD)
    print(stream.plan((3, size, size)), end="\n\n")

    def pair(step: int) -> tuple[Any, jt.Var]:
        images, labels = zip(*(striped_image(size, 2 * step + i) for i in (0, 1)), strict=True)
        return images, jt.array(list(labels))

    model = nn.Sequential(_Singly(stream), head)
    _train(model, nn.cross_entropy_loss, pair, steps)
    right = 0
    with jt.no_grad():
        for seed in range(2 * steps, 2 * steps + HELD_OUT):
            image, label = striped_image(size, seed)
            right += int(head(stream(image)).numpy().argmax() == label)
    print(f"\n{'held-out accuracy':<19}{right / HELD_OUT:.0%} of {HELD_OUT} images")
    _compare(backbone, stream, image[:, :, :LARGEST_WHOLE, :LARGEST_WHOLE])


def on_file(image: Image, steps: int, tile: int) -> None:
    channels, height, width = image.shape
    print(
        f"{image.path.name} has no label, so the network learns the colour of each of its cells.\n"
    )
    jt.set_global_seed(0)
    backbone = small_backbone(channels)
    network = nn.Sequential(backbone, nn.Conv(WIDTHS[-1], channels, 1))
    stream = Stream(network, tile, mean=MEAN, std=STD)
    print(stream.plan(image.shape), end="\n\n")
    with jt.no_grad():
        cells = nn.AvgPool2d(STRIDE + 1, STRIDE, STRIDE // 2)
        colours = Stream(cells, tile, mean=MEAN, std=STD)(image)
    _train(stream, nn.mse_loss, lambda _: (image, colours), steps)
    rows, columns = min(height, LARGEST_WHOLE), min(width, LARGEST_WHOLE)
    centre = image.read((height - rows) // 2, (width - columns) // 2, rows, columns)
    print()
    _compare(network, stream, centre[None])


class _Singly(jt.Module):
    """Streams images one after another, so that memory is that of one."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def execute(self, images: Any) -> jt.Var:
        return jt.concat([self.stream(image) for image in images])


def _train(model: jt.Module, loss: Any, batch_at: Callable[[int], Any], steps: int) -> None:
    optimizer, start = jt.optim.Adam(model.parameters(), 3e-3), time.perf_counter()
    loop = Loop(Forward(model, loss), Backward(optimizer), Log(), Optimise(optimizer))
    stops = sorted({0, 1, *range(0, steps, max(1, steps // 10)), steps})
    for first, stop in itertools.pairwise(stops):
        mean = loop.run(map(batch_at, range(first, stop)))["loss"]
        print(
            f"step {stop:>4}   loss {mean:.4f}   {time.perf_counter() - start:5.0f} s", flush=True
        )


def _compare(network: jt.Module, stream: Stream, pixels: NDArray[Any]) -> None:
    """Differentiate the same loss streamed and whole, the latter on Jittor's own kernels."""

    def gradients(output: jt.Var) -> list[NDArray[Any]]:
        return list(jt.fetch_sync(jt.grad(output.sqr().mean(), network.parameters(), False)))

    streamed, streamed_peak = gradients(stream(pixels)), _peak_memory()
    normalised = (pixels.astype(np.float32) / full_scale(pixels.dtype) - MEAN) / STD
    whole = gradients(network(jt.array(normalised, "float32").stop_grad()))
    error = max(
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(streamed, whole, strict=True)
    )
    size = "{} x {}".format(*pixels.shape[2:])
    print(
        f"{'peak memory':<19}{format_bytes(streamed_peak)} streamed; "
        f"{format_bytes(_peak_memory())} with one whole-image step at {size} (measured)"
    )
    print(f"{'gradient error':<19}{error:.1e} against that step (relative L2, worst parameter)")


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
