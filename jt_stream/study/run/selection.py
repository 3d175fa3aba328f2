"""Selects the items that an evaluation scores, and checks them before Jittor starts."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...text import listed
from ..data.fingerprints import SAMPLE_LENGTH, agree
from ..data.labels import Item, parse_labels, report_mixed_bags, table_at
from ..data.patients import loose_key, patient_in_name, patient_key
from ..data.splits import HELD_OUT
from ..data.statistics import Infos, collect_statistics, report_copies
from ..data.table import Problems
from .folder import Description
from .prepare import Study
from .runs import Run

SPLITS = ("test", "validation", "all")


class Selection(NamedTuple):
    """The items that an evaluation scores, and the models that score them."""

    table: Path
    #: What the items are, in words, such as "test scans".
    title: str
    #: By fold, the items that only this fold's model scores. None stands for the whole ensemble.
    parts: Mapping[int | None, Sequence[Item]]
    infos: Infos
    #: Warnings for a reader of the measures.
    cautions: Sequence[str] = ()


def _scored_split(description: Description) -> str:
    """Return the split by which a run is judged if there are no test items."""
    return HELD_OUT if description.settings.task_options.splitting.holds_out else "validation"


def _validation(
    table: Path, run: Description, parts: Sequence[Sequence[Item]], infos: Infos
) -> Selection:
    split = _scored_split(run)
    title = f"{split} {run.noun}s" + " of each fold" * (len(parts) > 1)
    caution = f"These {run.noun}s chose the best epoch, so the measures are optimistic."
    return Selection(table, title, dict(enumerate(parts)), infos, [caution] * (split != HELD_OUT))


def validation_of(study: Study) -> Selection:
    first = study.runs[0].description
    parts = [run.items(_scored_split(first)) for run in study.runs]
    return _validation(Path(first.table or ""), first, parts, study.runs[0].infos)


def select_items(
    run: Run, table: Path | None, split: str | None, keep_seen: bool, given: Mapping[str, Any]
) -> Selection:
    """Select a split's rows: by default the test rows, or all of an outside table without any.

    Patients that the run has seen are left out, unless the split is its validation.
    """
    if split not in (None, *SPLITS):
        raise ValueError(f"split must be one of {', '.join(SPLITS)}, not {split!r}")
    description, task, noun = run.description, run.task, run.description.noun
    if table is None and not (description.table and os.path.exists(description.table)):
        place = f"is no longer at {description.table}" if description.table else "is not recorded"
        raise FileNotFoundError(f"the table of {run.folder.path} {place}. Name it after the run.")
    path = table_at(table or Path(description.table or ""))
    problems = Problems(path)
    form = run.table_format(path, given)
    labels = parse_labels(path, form, task.label_format(task.classes), problems)
    task.check_table(labels)
    tested = [item for item in labels.slides if item.split == "test"]
    takes_all = split == "all" or (table and not tested and split is None)
    parts = [list(labels.slides) if takes_all else tested]
    if split == "validation":
        parts = [_held_out(member, labels.slides, path) for _, member in run.members]
    items = list({item.row: item for part in parts for item in part}.values())
    if not items:
        problems.report()
        raise ValueError(
            f"{path} has no test rows. Name an outside table, or pass --split validation."
        )
    if description.settings.bag == "patient":
        report_mixed_bags(items, problems)
    infos = collect_statistics(items, run.open, run.masking, task.check_labels, problems, noun)
    if split != "validation":
        report_copies([item for item in items if item.row in infos], infos, problems)
    problems.report()
    blank = [item.path.name for item in items if not infos[item.row].kept]
    if len(blank) == len(items):
        raise ValueError(f"every {noun} is all background under its mask: {listed(blank)}")
    parts = [[item for item in part if infos[item.row].kept] for part in parts]
    cautions = [f"Left out, as all background: {listed(blank)}."] * bool(blank)
    if run.was_masked_by_files and not any(item.mask for item in items):
        cautions.append(f"The run was trained with masks, and these {noun}s have none.")
    if split != "validation" and (seen := _seen_in_training(run, parts[0], infos, labels.slides)):
        names = list(dict.fromkeys(item.patient_as_written or item.path.name for item in seen))
        who = f"{len(seen)} {noun}(s) of {len(names)} patient(s) that trained or validated the run"
        if not keep_seen and len(seen) == len(parts[0]):
            raise ValueError(
                f"{path} has only {who}: {listed(names)}. Name another table, or pass --split "
                "validation. If other patients merely share their ids, pass --keep-seen."
            )
        verdict = "The measures are optimistic, as they count" if keep_seen else "Left out are"
        cautions.append(f"{verdict} {who}: {listed(names)}.")
        left_out = set() if keep_seen else {item.row for item in seen}
        parts = [[item for item in parts[0] if item.row not in left_out]]
    if not description.patients and split != "validation" and any(s.patient for s in items):
        cautions.append("The run records no patients, so only those that share a file are known.")
    for caution in cautions:
        warnings.warn(caution, stacklevel=3)
    if split == "validation":
        selection = _validation(path, description, parts, infos)
        return selection._replace(cautions=[*selection.cautions, *cautions])
    title = "test " * all(item.split == "test" for item in parts[0]) + f"{noun}s"
    return Selection(path, title, {None: parts[0]}, infos, cautions)


def _held_out(description: Description, items: Sequence[Item], table: Path) -> list[Item]:
    wanted = _scored_split(description)
    names = {name for name, _, split, _ in description.slides if split == wanted}
    if absent := names - {item.name for item in items}:
        kind = f"{wanted} {description.noun}s"
        raise ValueError(f"{table} lacks the run's {kind} {listed(sorted(absent))}")
    window: Any = tuple(map(tuple, description.windows.get(wanted, ()))) or None
    return [item._replace(window=window) for item in items if item.name in names]


def _seen_in_training(
    run: Run, items: Sequence[Item], infos: Infos, table: Sequence[Item]
) -> list[Item]:
    """Return the items whose content or patient trained or validated any model of a run."""
    stored, splits = run.description, ("train", "validation")
    records = (record for _, member in run.members for record in member.slides)
    names = {name for name, _, split, _ in records if split in splits}
    contents: dict[str, list[str]] = {}
    for name in names & stored.fingerprints.keys():
        content = stored.fingerprints[name][0]
        contents.setdefault(content[:SAMPLE_LENGTH], []).append(content)

    def is_known(item: Item) -> bool:
        """Recognise an item by its content or, if a fingerprint is missing, by its name."""
        if item.row not in infos or not contents:
            return item.name in names
        content = infos[item.row].fingerprints[0]
        return any(agree(content, other) for other in contents.get(content[:SAMPLE_LENGTH], ()))

    def keys(patient: str | None, file: str | Path) -> set[str]:
        written = filter(None, (patient, patient_in_name(Path(file))))
        return {loose_key(patient_key(name)) for name in written}

    patients = {key for name in names for key in keys((stored.patients or {}).get(name), name)}
    patients.update(key for s in table if is_known(s) for key in keys(s.patient, s.path))
    return [s for s in items if is_known(s) or keys(s.patient, s.path) & patients]
