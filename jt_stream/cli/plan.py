"""`jt-stream plan`: shows the tiles, memory and time that an image would take."""

from __future__ import annotations

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jittor as jt
import numpy as np
import psutil
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from ..analysis.heatmap import THUMBNAIL_SIDE
from ..analysis.thumbnails import displayable
from ..analysis.volume_maps import section
from ..images import Image
from ..images.opened import Opened, cache_bytes
from ..ops.threads import inferring
from ..stream.plan.memory.units import format_bytes
from ..study.encoders.base import StepPlan
from ..study.encoders.spec import LAYOUT
from ..study.run.settings import Settings
from ..study.run.study import fastest_dtype
from ..study.tasks.catalogue import task_named


def run(image: Opened, settings: Settings, out: Path, given: Collection[str]) -> None:
    kind, size = task_named(settings.task), image.shape[1:]
    crop, layout = kind.fitted(np.array([size]), getattr(image, "spacing", None), settings, given)
    spec = settings.model_spec(image.shape[0])._replace(config={LAYOUT: layout})
    learner = kind.example().learner(spec)
    # Live norms see only crops, if there are any. The whole image is then planned without them.
    learner.set_mode(True, settings.norms == "live" and not crop, not crop)
    dtype = settings.dtype if "dtype" in given else None
    learner.bind([0], [1], None, dtype=dtype or fastest_dtype(), **settings.resources)
    sides = tuple(np.minimum(size, crop or size).tolist())
    # A whole scan is planned only as a prediction, which needs far less than a step on it would.
    trained = size if isinstance(image, Image) else sides
    process, plan = psutil.Process().memory_info().rss, learner.encoder.plan(image, trained)
    print(f"{'resolution':<17}{_resolution(image) or 'not stated'}\n{plan.summary}")
    place, total = "on the GPU", plan.peak_bytes
    if not jt.flags.use_cuda:
        place, total = "whole process", total + process + cache_bytes(image)
    print(f"{place:<17}at most {format_bytes(total)}, with an optimiser", flush=True)
    with inferring():
        _draw(image, plan if trained == size else learner.encoder.plan(image, size), out)
    times = learner.encoder.time_step(image)
    if crop:
        remark = ", which need less" if trained == size else ", as planned above"
        print(f"{'training':<17}takes crops of {' x '.join(map(str, sides))}{remark}")
        times = times[0], times[1] * math.prod(sides) / math.prod(size)
    forward, step = (tqdm.format_interval(math.ceil(seconds)) for seconds in times)
    print(f"{'time':<17}about {step} for a training step and {forward} for a prediction")
    print(f"Wrote {out}")


def _resolution(image: Opened) -> str:
    if isinstance(image, Image):
        return f"{image.mpp:.3g} micrometres per pixel" if image.mpp else ""
    return " x ".join(f"{n:.3g}" for n in image.spacing) + " mm" if image.spacing else ""


def _draw(image: Opened, plan: StepPlan, out: Path) -> None:
    """Draw the tiles over an image, or over a volume's middle slice."""
    height, width = image.shape[-2:]
    figure = Figure((8, min(max(8 * height / width, 2), 12)), layout="constrained")
    axes = figure.subplots()
    if isinstance(image, Image):
        picture = displayable(image, THUMBNAIL_SIDE)
    else:
        picture = section(image, 0, image.shape[1] // 2)
    axes.imshow(picture, "gray", extent=(0, width, height, 0))
    (*_, down, across), counts = plan.edges, [len(edges) + 1 for edges in plan.edges]
    style: dict[str, Any] = {"color": "tab:green", "linewidth": min(20 / max(counts), 1.5)}
    axes.hlines(down[down < height], 0, width, **style)
    axes.vlines(across[across < width], 0, height, **style)
    axes.set_title(f"{image.path.name}: {' x '.join(map(str, counts))} tiles", parse_math=False)
    figure.savefig(out, dpi=110)
