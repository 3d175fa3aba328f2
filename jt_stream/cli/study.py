"""`jt-stream train`, `evaluate` and `export`."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterable
from typing import Any

from ..study.data.labels import TABLE_SETTINGS
from ..study.run.commands import ready_to_evaluate, ready_to_export, ready_to_fit
from ..study.run.settings import RESOURCES, Settings
from .device import import_jittor, start


def _given(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def given_settings(options: argparse.Namespace) -> dict[str, Any]:
    return _given(options, ["folds", *(field.name for field in dataclasses.fields(Settings))])


def train(options: argparse.Namespace) -> int:
    work = ready_to_fit(options.labels, options.out, options.resume, given_settings(options))
    start(options.device)
    work()
    return 0


def evaluate(options: argparse.Namespace) -> int:
    names = "out", "split", "checkpoint", "model", "any_band_names", "keep_seen", "overwrite"
    given = _given(options, [*names, "tolerance", *RESOURCES, *TABLE_SETTINGS])
    work = ready_to_evaluate(options.folder, options.table, **given)
    start(options.device)
    work()
    return 0


def export(options: argparse.Namespace) -> int:
    work = ready_to_export(
        options.folder, options.out, options.checkpoint, options.overwrite, options.model
    )
    import_jittor()
    for folder in work():
        print(f"Wrote {folder}")
    return 0
