"""Finds tasks by name, stores them for run.json, and reads a table's labels for a task."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..data.labels import (
    TABLE_SETTINGS,
    Labels,
    parse_labels,
    table_at,
    table_format,
    task_implied_by,
)
from ..data.table import Problems
from .base import Task
from .classes import Classes, Multilabel, UnstatedTask
from .pixel_regression import PixelRegression
from .regression import Regression
from .segmentation import Segmentation
from .survival import Survival

TASKS: dict[str, type[Task]] = {
    kind.name: kind
    for kind in (Classes, Multilabel, Regression, Survival, Segmentation, PixelRegression)
}


def task_named(name: str | None) -> type[Task]:
    if name is not None and name not in TASKS:
        raise ValueError(f"the task must be one of {', '.join(TASKS)}, not {name!r}")
    return UnstatedTask if name is None else TASKS[name]


def stored(task: Task) -> dict[str, Any]:
    return {"task": task.name, **dataclasses.asdict(task)}


def restored(content: Mapping[str, Any]) -> Task:
    fields = dict(content)
    return TASKS[fields.pop("task")](**fields)


def read_labels(
    path: str | os.PathLike[str],
    task: str | None = None,
    label_column: str | None = None,
    **settings: Any,
) -> Labels:
    """Read a CSV, TSV or .xlsx table of files and labels, and perhaps patients, splits and masks.

    Files, or their ids, are relative to the table or lie under the folder `slides`. Without a
    `task` the labels are classes, unless they look like something else, which is an error. The
    `settings` are the flags of `jt-stream train` that describe a table. `path` may also be a
    dataset in nnU-Net's layout.
    """
    if unknown := settings.keys() - set(TABLE_SETTINGS):
        raise TypeError(f"read_labels has no setting {min(unknown)!r}")
    form = table_format(settings | {"label_column": label_column})
    problems = Problems(table := table_at(Path(path)))
    kind = task_named(task or task_implied_by(table))
    labels = parse_labels(table, form, kind.label_format(), problems)
    problems.report()
    return labels
