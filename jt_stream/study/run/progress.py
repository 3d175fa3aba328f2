"""What a run shows and writes about itself: progress, each epoch's measures, and their curves."""

from __future__ import annotations

import resource
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tqdm.auto import tqdm

from ...images.augment import AXES, variant
from ...images.opened import Extent
from ...runtime import launcher
from ...text import listed
from ..data.intensity import described
from ..data.labels import Item
from ..data.splits import HELD_OUT
from ..data.table import csv_text
from ..encoders.spec import LAYOUT, tuned_after
from .prepare import PreparedRun

#: A training step costs about this many forward passes.
STEP_COST = 4
LOSSES = "train_loss", "val_loss"
#: What takes one loss: a single item, or a patient's bag of items.
Case = Sequence[Item]


class Pace:
    """Estimates the time that work takes. Work during which a compiler ran does not count."""

    def __init__(self) -> None:
        self._seconds, self._work, self._last = 0.0, 0, self._now()

    @staticmethod
    def _now() -> tuple[float, float]:
        return time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime

    def note(self, work: int) -> None:
        """Record the work that was done since the last call."""
        (start, before), self._last = self._last, self._now()
        if self._last[1] == before:
            self._seconds += self._last[0] - start
            self._work += work

    def time_for(self, work: int) -> str:
        """Format the time that this work will take, or return "" until some has been timed."""
        if not self._work:
            return ""
        return f"{tqdm.format_interval(self._seconds * work / self._work)} left"


class Reporter:
    """Prints a run's progress, and writes split.csv, metrics.csv and curves.png."""

    def __init__(
        self, prepared: PreparedRun, epochs_done: int, done: Sequence[Case], is_over: bool
    ) -> None:
        self._prepared, settings = prepared, prepared.description.settings
        self._epochs, self._pace, self._noun = settings.epochs, Pace(), prepared.description.noun
        cases = prepared.cases("train")
        epoch = self._work(cases, True) * prepared.draws // len(cases)
        epoch += self._work(prepared.cases("validation"), False)
        self._left = max(self._epochs - epochs_done, 0) * epoch - self._work(done, True)
        layout = "{percentage:3.0f}%|{bar}| {elapsed} so far{postfix}"
        self._bar = tqdm(total=self._left, bar_format=layout, leave=False, disable=None)
        self._introduce()
        if epochs_done >= self._epochs:
            print(f"All {epochs_done} epochs are done. Pass more --epochs to go on.")
        elif (epochs_done or done) and not is_over:
            count = f"{len(done)} {self._noun}s"
            print(f"Resuming in epoch {epochs_done + 1}, after {count}", flush=True)

    def _introduce(self) -> None:
        settings, task = self._prepared.description.settings, self._prepared.description.task
        training, validation = map(self._prepared.items, ("train", "validation"))
        held = self._prepared.items(HELD_OUT)
        if window := validation[0].window:
            rest = "".join(
                f"and {_spans(item.window)}, which is held out, " for item in held if item.window
            )
            print(
                f"One {self._noun} trains, but for {_spans(window)}, which validates, {rest}"
                f"to predict {task.goal}"
            )
        else:
            print(
                f"{len(training)} {self._noun}s train and {len(validation)} validate, "
                f"to predict {task.goal}" + f". {len(held)} are held out." * bool(held)
            )
            if not training[0].patient:
                print(f"The table names no patients, so each {self._noun} counts as one")
        for subject, choice in _configuration(self._prepared):
            print(f"  {subject:<14}{choice}")
        if task.scoring:
            print(task.scoring)
        if doubt := task.doubt_about(validation):
            print(doubt)
        never_repeats = variant((0,), settings.augment, 2 + settings.on_volumes) is None
        is_frozen = not tuned_after(settings.lora, settings.freeze)
        caches = is_frozen if settings.on_patches else settings.freeze
        if caches and never_repeats and "head" in task.takes:
            print(
                "Changes of colour never repeat, so frozen features are not kept for training. "
                "Pass --augment none."
            )
        if launcher.size() > settings.batch:
            print(
                f"Only {settings.batch} of {launcher.size()} ranks train. Raise --batch to use all."
            )
        sys.stdout.flush()

    def __enter__(self) -> Reporter:
        task, rows = self._prepared.description.task, []
        for item, split in self._prepared.divided:
            row = {"file": item.name, "split": split, "patient": item.patient_as_written}
            part = {"part": _spans(item.window)} if item.window else {}
            rows.append(row | task.truth(item) | part)
        self._prepared.folder.write_text("split.csv", csv_text(rows))
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.close()

    def _work(self, cases: Sequence[Case], training: bool) -> int:
        pixels = sum(self._prepared.work(case, training) for case in cases)
        return pixels * (STEP_COST if training else 1)

    def advance(self, cases: Sequence[Case], training: bool) -> None:
        self._left = max(self._left - (work := self._work(cases, training)), 0)
        self._pace.note(work)
        self._bar.set_postfix_str(self._pace.time_for(self._left) or "compiling", refresh=False)
        self._bar.update(work)

    def say(self, text: str) -> None:
        with tqdm.external_write_mode():
            print(text, flush=True)

    def announce(self, row: Mapping[str, float], best: bool, missed: Sequence[str]) -> None:
        shown = *LOSSES, *self._prepared.description.task.shown
        measures = "  ".join(f"{name} {row[name]:.4f}" for name in shown if name in row)
        measures += f"  never found: {listed(missed, 8)}" if missed else ""
        self.say(
            f"epoch {row['epoch']}/{self._epochs}  {measures}  {'best' * best:<4}  "
            f"{self._pace.time_for(self._left)}".rstrip()
        )

    def write(self, history: Sequence[Mapping[str, float]]) -> None:
        if not history:
            return
        folder, task = self._prepared.folder, self._prepared.description.task
        folder.write_text("metrics.csv", csv_text(history))
        figure, epochs = Figure((10, 4), layout="constrained"), [row["epoch"] for row in history]
        panels = {"loss": LOSSES, f"on the validation {self._noun}s": task.headline}
        for axes, (title, curves) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            for name in curves:
                axes.plot(epochs, [row[name] for row in history], ".-", label=name)
            axes.set(title=title, xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.legend()
        with folder.replacing("curves.png") as draft:
            figure.savefig(draft, format="png")


def _configuration(prepared: PreparedRun) -> Iterator[tuple[str, str]]:
    """Yield the choices that may have followed from the data, each with its subject."""
    description = prepared.description
    settings, layout = description.settings, description.backbone.get(LAYOUT, {})
    reader = description.preprocessing.reader(settings.choices)
    if reader.spacing:
        yield "spacing", f"{_by(reader.spacing)} mm"
    for channel, scaling in enumerate((reader.scans and reader.scans.scalings) or ()):
        yield f"channel {channel}", f"normalised {described(scaling)}"
    if "crop" in description.task.takes:
        crop = settings.crop and _by(np.broadcast_to(settings.crop, 2 + settings.on_volumes))
        yield "input", f"crops of {crop}" if crop else f"whole {reader.noun}s"
    for subject in ("strides", "filters"):
        if subject in layout:
            yield subject, ", ".join(_by(own, "x") for own in layout[subject])
    if "width" in layout:
        yield "width", f"{layout['width']} channels in the first level"
    steps = prepared.steps
    yield "budget", f"{steps * settings.epochs:,} steps, in epochs of {steps:,}"
    fixed = [own for own in AXES[-2 - settings.on_volumes :] if own not in settings.flip_axes]
    kinds = [own for own in settings.augment if own != "turns" or not (fixed or reader.scans)]
    never = f"; the {' and '.join(fixed)} are never flipped" * bool(fixed and "flips" in kinds)
    yield "augmentation", f"{', '.join(kinds) or 'none'}{never}"


def _by(sides: Iterable[float], sign: str = " x ") -> str:
    return sign.join(f"{side:.4g}" for side in sides)


def _spans(window: Extent) -> str:
    axes = AXES[-len(window[0]) :]
    return ", ".join(f"{axis} {a} to {a + n}" for axis, a, n in zip(axes, *window, strict=True))
