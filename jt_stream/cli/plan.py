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

from ..analysis.heatmap import THUMBNAIL_SIDE
from ..analysis.thumbnails import displayable
from ..analysis.volume_maps import section
from ..images import Image
from ..images.opened import Opened, cache_bytes, read_middle
from ..ops.function import trainable
from ..stream.module import Stream, engine_of, keep_tile
from ..stream.plan.memory.units import format_bytes
from ..stream.plan.schedule import Schedule
from ..study.run.settings import RESOURCES, Settings
from ..study.run.study import fastest_dtype
from ..study.tasks.catalogue import task_named

#: A step is timed on the middle of an image or a volume, at the second side. The first compiles.
TRIAL_SIDES = {2: (128, 1024), 3: (32, 96)}


def run(image: Opened, settings: Settings, out: Path, dtype: str | None) -> None:
    learner = task_named(settings.task).example().learner(settings.model_spec(image.shape[0]))
    learner.set_mode(True, settings.norms == "live")
    resources = {name: getattr(settings, name) for name in RESOURCES}
    learner.bind([0], [1], None, dtype=dtype or fastest_dtype(), **resources)
    stream, process = learner.stream, psutil.Process().memory_info().rss
    plan = engine_of(stream).schedule((1, *image.shape), cache=cache_bytes(image))
    print(f"{'resolution':<17}{_resolution(image) or 'not stated'}\n{plan}")
    place, total = "on the GPU", engine_of(stream).compiler.step_bytes(plan)
    if not jt.flags.use_cuda:
        place, total = "whole process", total + process + cache_bytes(image)
    print(f"{place:<17}at most {format_bytes(total)}, with an optimiser", flush=True)
    _draw(image, plan, out)
    forward, step = (tqdm.format_interval(math.ceil(s)) for s in _estimate(image, stream, plan))
    print(f"{'time':<17}about {step} for a training step and {forward} for a prediction")
    print(f"Wrote {out}")


def _resolution(image: Opened) -> str:
    if isinstance(image, Image):
        return f"{image.mpp:.3g} micrometres per pixel" if image.mpp else ""
    return " x ".join(f"{n:.3g}" for n in image.spacing) + " mm" if image.spacing else ""


def _estimate(image: Opened, stream: Stream, plan: Schedule) -> tuple[float, float]:
    """Seconds for the forward pass and for both, in proportion to a trial on this machine."""
    times = []
    keep_tile(stream, plan)
    learned = list(filter(trainable, stream.parameters()))
    for side in TRIAL_SIDES[len(image.shape) - 1]:
        start = time.perf_counter()
        pixels = read_middle(image, side)
        result = stream(pixels[None])
        result = (result["embedding"] if isinstance(result, dict) else result).sync()
        times.append(time.perf_counter() - start)
        jt.sync(jt.grad(result.sum(), learned, False))
        times.append(time.perf_counter() - start)
    share = pixels.size / math.prod(image.shape)
    return times[-2] / share, times[-1] / share


def _draw(image: Opened, plan: Schedule, out: Path) -> None:
    """Of a volume, the middle slice."""
    height, width = image.shape[-2:]
    figure = Figure((8, min(max(8 * height / width, 2), 12)), layout="constrained")
    axes = figure.subplots()
    if isinstance(image, Image):
        picture = displayable(image, THUMBNAIL_SIDE)
    else:
        picture = section(image, 0, image.shape[1] // 2)
    axes.imshow(picture, "gray", extent=(0, width, height, 0))
    down, across = (axis.cells[0, :-1, 1] for axis in plan.grid.axes[-2:])
    style: dict[str, Any] = {
        "color": "tab:green",
        "linewidth": min(20 / max(plan.grid.counts), 1.5),
    }
    axes.hlines(down[down < height], 0, width, **style)
    axes.vlines(across[across < width], 0, height, **style)
    axes.set_title(
        f"{image.path.name}: {' x '.join(map(str, plan.grid.counts))} tiles", parse_math=False
    )
    figure.savefig(out, dpi=110)
