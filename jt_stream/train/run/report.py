"""What a run shows and writes about itself: progress, each epoch's measures, and their curves."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tqdm.auto import tqdm

from ...runtime import launcher
from ..data.labels import Slide
from ..data.table import csv_line
from .prepare import Prepared

#: A training step costs about this many forward passes.
STEP_COST = 4


class Reporter:
    def __init__(self, prepared: Prepared, epochs_done: int, slides_done: Sequence[Slide]) -> None:
        self._prepared, settings = prepared, prepared.description.settings
        self._epochs, self._start = settings.epochs, time.monotonic()
        training, validation = prepared.slides["train"], prepared.slides["validation"]
        epoch = STEP_COST * self._pixels(training) + self._pixels(validation)
        self._left = max(self._epochs - epochs_done, 0) * epoch - STEP_COST * self._pixels(
            slides_done
        )
        self._done = 0
        layout = "{percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"
        self._bar = tqdm(
            total=self._left, bar_format=layout, smoothing=0, leave=False, disable=None
        )
        classes = ", ".join(prepared.description.objective.classes) or "a number"
        print(
            f"{len(training)} slides train and {len(validation)} validate, to predict {classes}",
            flush=True,
        )
        if not training[0].patient:
            print("The table names no patients, so each slide counts as one")
        if launcher.size() > settings.batch:
            print(
                f"Only {settings.batch} of {launcher.size()} ranks train. Raise --batch to use all."
            )
        if epochs_done >= self._epochs:
            print(f"All {epochs_done} epochs are done. Pass more --epochs to go on.")
        elif epochs_done or slides_done:
            print(
                f"Resuming in epoch {epochs_done + 1}, after {len(slides_done)} slides", flush=True
            )

    def __enter__(self) -> Reporter:
        lines = [
            ("file", "split"),
            *((name, side) for name, _, side, _ in self._prepared.description.slides),
        ]
        self._prepared.folder.write_text("split.csv", "".join(map(csv_line, lines)))
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.close()

    def _pixels(self, slides: Sequence[Slide]) -> int:
        return sum(self._prepared.headers[slide.row].work for slide in slides)

    def advance(self, slides: Sequence[Slide], training: bool) -> None:
        work = self._pixels(slides) * (STEP_COST if training else 1)
        self._done += work
        self._bar.update(work)

    def announce(self, row: Mapping[str, float], best: bool) -> None:
        left = (time.monotonic() - self._start) * (self._left - self._done) / self._done
        measures = "  ".join(
            f"{name} {value:.4f}" for name, value in row.items() if name != "epoch"
        )
        with tqdm.external_write_mode():
            print(
                f"epoch {row['epoch']}/{self._epochs}  {measures}  {'best' * best:<4}  "
                f"{tqdm.format_interval(left)} left",
                flush=True,
            )

    def write(self, history: Sequence[Mapping[str, float]]) -> None:
        if not history:
            return
        folder, names = self._prepared.folder, list(history[0])
        folder.write_text(
            "metrics.csv", "".join(map(csv_line, [names, *(row.values() for row in history)]))
        )
        figure = Figure((10, 4), layout="constrained")
        panels = {"loss": names[1:3], "on the validation slides": names[3:]}
        for axes, (title, curves) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            for name in curves:
                axes.plot(
                    [row["epoch"] for row in history],
                    [row[name] for row in history],
                    ".-",
                    label=name,
                )
            axes.set(title=title, xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.legend()
        with folder.replacing("curves.png") as draft:
            figure.savefig(draft, format="png")
