"""`jt-stream plan`."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Any

import jittor as jt
import psutil
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from ..analysis.heatmap import THUMBNAIL_SIDE, displayable
from ..images import Image
from ..images.opened import cache_bytes
from ..models.config import Config
from ..ops.function import trainable
from ..stream.module import Stream, engine_of, keep_tile
from ..stream.plan.memory.units import format_bytes
from ..stream.plan.schedule import Schedule
from ..train.run.settings import Settings
from ..train.tasks.classifier import Classifier

#: A step is timed on about this many pixels from the middle of the image.
TRIAL_SIDE = 1024


def run(image: Image, settings: Settings, out: Path) -> None:
    model = Classifier(settings.model, Config(), image.shape[0], settings.head, 2)
    model.set_live_norms(settings.norms == "live")
    jt.sync(model.parameters())
    resources = {name: getattr(settings, name) for name in ("memory", "tile", "scratch", "dtype")}
    stream, process = Stream(model, **resources), psutil.Process().memory_info().rss
    plan = engine_of(stream).schedule((1, *image.shape), cache=cache_bytes(image))
    resolution = f"{image.mpp:.3g} micrometres per pixel" if image.mpp else "not stated"
    print(f"{'resolution':<17}{resolution}\n{plan}")
    place, total = "on the card", engine_of(stream).step_bytes(plan)
    if not jt.flags.use_cuda:
        place, total = "whole process", total + process + cache_bytes(image)
    print(f"{place:<17}at most {format_bytes(total)}, with an optimiser", flush=True)
    _draw(image, plan, out)
    forward, step = (tqdm.format_interval(math.ceil(s)) for s in _estimate(image, stream, plan))
    print(f"{'time':<17}about {step} for a training step and {forward} for a prediction")
    print(f"Wrote {out}")


def _estimate(image: Image, stream: Stream, plan: Schedule) -> tuple[float, float]:
    """Seconds for the forward pass and for both, in proportion to a trial on this machine."""
    _, height, width = image.shape
    times = []
    keep_tile(stream, plan)
    learned = list(filter(trainable, stream.parameters()))
    for side in (128, TRIAL_SIDE):  # the first only compiles
        rows, columns = min(height, side), min(width, side)
        start = time.perf_counter()
        pixels = image.read((height - rows) // 2, (width - columns) // 2, rows, columns)
        scores = stream(pixels[None])["scores"].sync()
        times.append(time.perf_counter() - start)
        jt.sync(jt.grad(scores.sum(), learned, False))
        times.append(time.perf_counter() - start)
    share = rows * columns / (height * width)
    return times[-2] / share, times[-1] / share


def _draw(image: Image, plan: Schedule, out: Path) -> None:
    _, height, width = image.shape
    figure = Figure((8, min(max(8 * height / width, 2), 12)), layout="constrained")
    axes = figure.subplots()
    axes.imshow(displayable(image, THUMBNAIL_SIDE), extent=(0, width, height, 0))
    down, across = (axis.cells[0, :-1, 1] for axis in plan.grid.axes)
    style: dict[str, Any] = {
        "color": "tab:green",
        "linewidth": min(20 / max(plan.grid.counts), 1.5),
    }
    axes.hlines(down[down < height], 0, width, **style)
    axes.vlines(across[across < width], 0, height, **style)
    axes.set_title("{}: {} x {} tiles".format(image.path.name, *plan.grid.counts), parse_math=False)
    figure.savefig(out, dpi=110)
