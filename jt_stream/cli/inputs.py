"""Finds the items that `predict` and `explain` are given as files, folders and tables."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ..study.data.datasets import by_case, description_in, folder_to_predict
from ..study.data.files import FileFinder, images_in, is_image_folder
from ..study.data.labels import NO_COLUMN, Item, parse_labels, unlisted_item
from ..study.data.table import Problems, is_table
from ..study.run.runs import Run, open_run
from ..study.run.settings import RESOURCES


def run_of(options: argparse.Namespace) -> Run:
    return open_run(options.folder, options.checkpoint, options.model, options.any_band_names)


def resources_of(options: argparse.Namespace) -> dict[str, object]:
    return {name: getattr(options, name) for name in RESOURCES}


def items_of(paths: Sequence[Path], run: Run, options: argparse.Namespace) -> list[Item]:
    """List the items in the order given. A missing file fails later, in its own row."""
    items, settings = list[Item](), run.description.settings
    volumes = settings.on_volumes
    tables = sum(map(is_table, paths))
    for path in paths:
        if description := description_in(path):
            path = folder_to_predict(description)
        if is_table(path):
            problems = Problems(path)
            form = run.table_format(path, vars(options) | {"split_column": NO_COLUMN})
            listed = parse_labels(path, form, run.task.label_format().unlabelled(), problems).slides
            problems.report()
            items += [_of_table(item, path) for item in listed] if tables > 1 else listed
        elif path.is_dir() and not is_image_folder(path, volumes):
            if not (found := list(images_in(path, True, volumes, settings.table_format.suffix))):
                raise FileNotFoundError(
                    f"{path} holds no file with an extension that this run reads. "
                    "Name the files themselves."
                )
            items += map(unlisted_item, found)
        elif ";" in str(path):
            items.append(unlisted_item(*FileFinder(Path()).find_all(str(path))))
        else:
            items.append(unlisted_item(path))
    return _by_case(items) if run.had_several_files else items


def _by_case(items: Sequence[Item]) -> list[Item]:
    """Join the loose files that are channels of one case. A table's rows stay as they are."""
    loose = [item.path for item in items if not (item.row or item.bands)]
    cases = {files[0]: unlisted_item(*files) for files in by_case(loose)}
    joined = (item if item.row or item.bands else cases.get(item.path) for item in items)
    return list(filter(None, joined))


def _of_table(item: Item, table: Path) -> Item:
    """Qualify an item's name and patient, so that those of several tables stay apart."""
    patient = item.patient and f"{table}: {item.patient}"
    written = patient and f"{table}: {item.patient_as_written}"
    name = ";".join(map(str, item.image_files))
    return item._replace(name=name, patient=patient, patient_as_written=written or "")


def warn_if_unmasked(run: Run, items: Sequence[Item], mask: Path | None) -> None:
    if mask and any(item.mask for item in items):
        print("jt-stream: a row that names a mask keeps its own", file=sys.stderr)
    if run.was_masked_by_files and not mask and not any(item.mask for item in items):
        whole = f"whole {run.description.noun}s"
        print(f"jt-stream: this run was trained with masks, and now takes {whole}", file=sys.stderr)


def input_files(
    given: Sequence[Path], items: Sequence[Item], masks: Sequence[Path | None], run: Run
) -> list[Path]:
    """Return all that a command reads, which no result may replace."""
    files = (file for item in items for file in item.files)
    return [*given, *files, *filter(None, masks), *run.own_files]
