"""Scores the selected items, and writes their predictions, the measures and the report."""

from __future__ import annotations

import functools
import gc
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ...images.files.atomic import write_text
from ..data.labels import Item, by_patient
from ..data.samples import Sample
from ..data.table import csv_text
from ..reports.estimates import LEVEL, RESAMPLES, Scored, arrays, by_fold, estimates
from ..reports.report import Mistake, render, summary
from .ensemble import Ensemble
from .runs import Run
from .selection import Selection

#: The version of the format of metrics.json.
VERSION = 2
FILES = ("slides.csv", "patients.csv", "metrics.json", "report.html")
MISTAKES = 8


class _Scoring:
    """Collects the outcomes of items and patients, and the worst mistakes."""

    def __init__(self, run: Run, selection: Selection) -> None:
        self.run, self.task, self.selection = run, run.task, selection
        self.items: list[Scored] = []
        #: By patient, one outcome for each fold that scored them. Only a split scene has several.
        self.pooled: dict[str | int, list[Any]] = {}
        self.listed: list[Item] = []
        #: The worst mistakes so far, with their errors. Each keeps its map's scratch file alive.
        self.worst: list[tuple[float, Scored, Item, Any]] = []

    def sample(self, item: Item) -> Sample:
        opener = functools.cache(functools.partial(self.run.open, item))
        return Sample(item, self.selection.infos[item.row], opener, item.window)

    def score(self, ensemble: Ensemble, items: Sequence[Item], fold: int | None) -> None:
        noun = self.run.description.noun
        bar = tqdm(total=len(items), unit=noun, leave=False, delay=2, disable=None)
        for group in by_patient(items):
            predictions = [self._score_item(ensemble, items[position], fold) for position in group]
            outcomes = [scored.outcome for scored in self.items[-len(group) :]]
            outcome = ensemble.patient_outcome(predictions, outcomes)
            self.pooled.setdefault(self.items[-1].patient, []).append(outcome)
            bar.update(len(group))
        bar.close()

    def _score_item(self, ensemble: Ensemble, item: Item, fold: int | None) -> Any:
        prediction = ensemble.predict(sample := self.sample(item))
        outcome = self.task.outcome(prediction, sample)
        cells = {"file": item.name, "patient": item.patient_as_written}
        if fold is not None and len(self.run.members) > 1:
            cells["fold"] = str(fold + 1)
        cells |= self.task.truth(item)
        scored = Scored(cells, outcome, item.target, item.patient or item.row, fold)
        self.items.append(scored)
        self.listed.append(item)
        if (error := self.task.error(outcome, np.array(item.target))) > 0:
            self.worst.append((error, scored, item, prediction))
            self.worst.sort(key=lambda entry: -entry[0])
            del self.worst[MISTAKES:]
        return prediction

    def patients(self) -> list[Scored]:
        groups: dict[str | int, list[Scored]] = {}
        for scored in self.items:
            groups.setdefault(scored.patient, []).append(scored)
        patients = []
        for patient, group in groups.items():
            first, outcome = group[0], self.task.pooled(np.array(self.pooled[patient]))
            cells = {"patient": first.cells["patient"] or first.cells["file"], "slides": len(group)}
            for name in [key for key in first.cells if key not in ("file", "patient")]:
                distinct = list(dict.fromkeys(scored.cells[name] for scored in group))
                cells[name] = distinct[0] if len(distinct) == 1 else " | ".join(map(str, distinct))
            target = first.target if self.task.agree({scored.target for scored in group}) else None
            patients.append(Scored(cells, outcome, target, patient, first.fold))
        return patients

    def mistakes(self) -> list[Mistake]:
        return [
            Mistake(
                {**scored.cells, **self.task.outcome_cells(scored.outcome)},
                self.task.thumbnail(prediction, self.sample(item)),
            )
            for _, scored, item, prediction in self.worst
        ]


def run_evaluation(
    run: Run, selection: Selection, out: Path, resources: Mapping[str, Any]
) -> dict[str, Any]:
    """Score a selection, write the results to `out`, and return the content of metrics.json."""
    scoring, task, noun = _Scoring(run, selection), run.task, run.description.noun
    for fold, items in selection.parts.items():
        scoring.score(Ensemble(run, resources, None if fold is None else [fold]), items, fold)
        gc.collect()  # a model and its streams refer to each other
    order = np.argsort([item.row for item in scoring.listed], kind="stable")
    scoring.items = [scoring.items[index] for index in order]
    levels = {"slide": scoring.items, "patient": scoring.patients()}
    out.mkdir(parents=True, exist_ok=True)
    for level, cases in levels.items():
        rows = [{**case.cells, **task.outcome_cells(case.outcome)} for case in cases]
        write_text(out / f"{level}s.csv", csv_text(rows))
    cautions = task.cautions(*arrays(scoring.items))
    if missed := task.never_found(*arrays(scoring.items)):
        cautions.append(f"The run never finds the class {', '.join(missed)}.")
    if mixed := sum(case.target is None for case in levels["patient"]):
        cautions.append(
            f"{mixed} patient(s) have {noun}s with different labels, and count only by {noun}."
        )
    for caution in cautions:
        warnings.warn(caution, stacklevel=2)
    levels["patient"] = [case for case in levels["patient"] if case.target is not None]
    metrics: dict[str, Any] = {
        "version": VERSION,
        "task": task.name,
        "table": selection.table.name,
        "cohort": selection.title,
        "scoring": task.note(arrays(scoring.items)[0]),
        "models": len(run.members),
        "checkpoint": run.checkpoint,
        "bootstrap": {"resamples": RESAMPLES, "level": LEVEL},
        "cautions": [*selection.cautions, *cautions],
    }
    # Patients add nothing where each has one item, or where the items are strips of one scene.
    by_item = len(levels["patient"]) == len(levels["slide"]) or bool(scoring.listed[0].window)
    shown = ["slide"] if by_item else list(levels)
    for level in shown:
        cases = levels[level]
        metrics[level] = {"count": len(cases), "measures": estimates(task, cases) if cases else {}}
        if len(selection.parts) > 1 and cases:
            metrics[level]["folds"] = by_fold(task, cases, len(selection.parts))
    metrics.setdefault("patient", metrics["slide"])
    text = json.dumps(metrics, indent=1, ensure_ascii=False, allow_nan=False)
    write_text(out / "metrics.json", text)
    shown = shown[::-1] if mixed else shown
    names = run.folder.path.resolve().name, run.description.settings.model, noun
    page = render(task, *names, metrics, shown, levels[shown[-1]], scoring.mistakes())
    write_text(out / "report.html", page)
    lines = summary(metrics, task.shown, shown, noun), metrics["scoring"]
    print(*filter(None, lines), f"Wrote {out / 'report.html'}", sep="\n")
    return metrics
