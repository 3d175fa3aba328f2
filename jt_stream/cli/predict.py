"""`jt-stream predict`: applies a trained run to images, and writes a table or maps."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..images.files.atomic import is_same, replacing, write_text
from ..images.writers.maps import require_writable, suffix_for
from ..study.data.files import FEATURE_SUFFIX, result_names
from ..study.data.labels import Item, by_patient
from ..study.data.table import csv_line, csv_text
from ..study.run.commands import require_results
from ..study.run.ensemble import Ensemble
from ..study.run.runs import Run
from .device import start
from .errors import describe
from .inputs import input_files, items_of, resources_of, run_of, warn_if_unmasked


def run(options: argparse.Namespace) -> int:
    trained = run_of(options)
    task, settings, noun = trained.task, trained.description.settings, trained.description.noun
    items = items_of(options.files, trained, options)
    masks = options.masks or [options.mask] * len(items)
    if len(masks) != len(items):
        raise ValueError(f"there are {len(items)} files and {len(masks)} masks. Give one for each.")
    paths = list(map(trained.result_path, items))
    names, suffix = result_names(paths), suffix_for(settings.on_volumes)
    places = task.destinations(options.folder, options.out, names, suffix, options.probabilities)
    out, has_patients = places.table, any(item.patient for item in items)
    pools = has_patients and "bag" in task.takes
    by_patients = out.with_stem(f"{out.stem}_by_patient") if pools else None
    if options.embeddings:
        task.require("embeddings")
        if any(is_same(table, options.embeddings) for table in filter(None, (out, by_patients))):
            raise ValueError(f"the table and --embeddings are both {out}. Give each its own name.")
    features = _feature_files(options.embeddings, names, settings.on_patches)
    archive = None if features else options.embeddings
    tables = filter(None, (out, by_patients, archive))
    results = *tables, *(path for maps in places.maps for path in maps)
    inputs = input_files(options.files, items, masks, trained)
    require_results(results, places.folder, options.overwrite, inputs)
    if features:
        require_results(features, features[0].parent, options.overwrite, inputs)
    warn_if_unmasked(trained, items, masks[0])
    start(options.device)
    ensemble, done = Ensemble(trained, resources_of(options)), {}
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w", encoding="utf-8", errors="backslashreplace", newline="") as table:
        table.write(csv_line(["file", *task.headings, "error"]))
        for number, item in enumerate(tqdm(items, unit=noun, leave=False, disable=None)):
            try:
                sample = trained.sample(item, masks[number])
                for path in places.maps[number]:
                    require_writable(path, sample.open())
                prediction = ensemble.predict(sample, options.probabilities)
                if features:
                    features[number].parent.mkdir(parents=True, exist_ok=True)
                    ensemble.write_features(sample, features[number])
                cells = [*task.write(prediction, places.maps[number]), ""]
                done[number] = None if places.maps[number] else prediction  # a map holds scratch
            except (OSError, ValueError, MemoryError) as error:
                tqdm.write(f"jt-stream: skipped {item.name}: {describe(error)}", sys.stderr)
                cells = [*[""] * len(task.headings), describe(error).partition("\n")[0]]
            table.write(csv_line([item.name, *cells]))
            table.flush()  # so that a run that is stopped keeps what it has
    if by_patients:
        write_text(by_patients, csv_text(_patients(trained, ensemble, items, done)))
    if archive:
        _save_embeddings(archive, [items[n].name for n in done], list(done.values()))
    place = places.folder or next(iter(places.maps[0]), out)
    print(f"Predicted {len(done)} of {len(items)} {noun}s, in {place}")
    return int(len(done) < len(items))


def _feature_files(given: Path | None, names: Sequence[str], on_patches: bool) -> list[Path]:
    """Return an .h5 file for each item, unless `--embeddings` asks for one archive or for none."""
    is_file = bool(given and FEATURE_SUFFIX.search(given.name))
    if not given or given.suffix.lower() == ".npz" or not (on_patches or is_file):
        return []
    if not on_patches:
        raise ValueError("only a patch encoder has features for each patch. Name an .npz file.")
    if is_file and len(names) > 1:
        raise ValueError(
            f"the features of {len(names)} images cannot go in {given}. Name a folder."
        )
    return [given] if is_file else [given / f"{name}.h5" for name in names]


def _patients(
    run: Run, ensemble: Ensemble, items: Sequence[Item], done: Mapping[int, Any]
) -> list[dict[str, Any]]:
    """Return a row for each patient. If any of their items failed, it has no prediction."""
    task: Any = run.task
    rows = []
    for group in by_patient(items):
        first = items[group[0]]
        row: dict[str, Any] = {"patient": first.patient_as_written or first.name}
        row["slides"] = len(group)
        if failed := [items[number].name for number in group if number not in done]:
            row |= dict.fromkeys(task.headings) | {"error": f"{', '.join(failed)} failed"}
        else:
            predictions = [done[number] for number in group]
            outcome = ensemble.patient_outcome(predictions, list(map(task.outcome, predictions)))
            row |= task.outcome_cells(outcome) | {"error": ""}
        rows.append(row)
    return rows


def _save_embeddings(path: Path, names: Sequence[str], predictions: Sequence[Any]) -> None:
    embeddings = [prediction.embedding for prediction in predictions]
    with replacing(path) as draft, draft.open("wb") as archive:
        np.savez(archive, files=np.array(names, str), embeddings=embeddings)
