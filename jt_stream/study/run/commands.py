"""`fit`, `evaluate` and `export`. Each checks what it can, and only then starts Jittor."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...images.files.atomic import require_places
from ..data.labels import TABLE_SETTINGS
from . import evaluation
from . import export as exporting
from .folder import Folder
from .own_model import require_named
from .prepare import prepare
from .runs import Pathlike, open_run, trained_members
from .selection import select_items
from .settings import RESOURCES


def fit(
    labels: Pathlike, out: Pathlike, *, resume: bool = False, **settings: Any
) -> list[dict[str, float]]:
    """Train on the images of a table, in the folder `out`. Returns each epoch's measures.

    The settings are the flags of `jt-stream train`. With `resume`, a run in that folder goes on
    with its own settings, and an empty folder starts one.
    """
    return ready_to_fit(Path(labels), Path(out), resume, settings)()


def ready_to_fit(
    labels: Path, out: Path, resume: bool, settings: Mapping[str, Any]
) -> Callable[[], list[dict[str, float]]]:
    """Check the table and the settings without Jittor, and return a function that trains."""
    study = prepare(labels, Folder(out), resume, settings)

    def work() -> list[dict[str, float]]:
        from .study import train  # starts Jittor

        return train(study)

    return work


def evaluate(run: Pathlike, table: Pathlike | None = None, **options: Any) -> dict[str, Any]:
    """Score a run on its test split, or on an outside table. Returns the content of metrics.json.

    The options are the flags of `jt-stream evaluate`.
    """
    return ready_to_evaluate(Path(run), None if table is None else Path(table), **options)()


def ready_to_evaluate(
    folder: Path,
    table: Path | None,
    *,
    out: Pathlike | None = None,
    split: str | None = None,
    checkpoint: str = "best",
    model: str | None = None,
    any_band_names: bool = False,
    keep_seen: bool = False,
    overwrite: bool = False,
    tolerance: float | None = None,
    **given: Any,
) -> Callable[[], dict[str, Any]]:
    """Check the run and the table without Jittor, and return a function that evaluates."""
    if unknown := given.keys() - {*RESOURCES, *TABLE_SETTINGS}:
        raise TypeError(f"evaluate has no option {min(unknown)!r}")
    run = open_run(folder, checkpoint, model, any_band_names)
    run = run if tolerance is None else run.with_tolerance(tolerance)
    place = Path(out or folder / "evaluation")
    inputs = *run.own_files, *(Path(path) for path in (table, run.description.table) if path)
    require_results([place / name for name in evaluation.FILES], place, overwrite, inputs)
    selection = select_items(run, table, split, keep_seen, given)
    resources = {name: given.get(name) for name in RESOURCES}
    return lambda: evaluation.run_evaluation(run, selection, place, resources)


def export(
    run: Pathlike,
    out: Pathlike | None = None,
    *,
    checkpoint: str = "best",
    overwrite: bool = False,
    model: str | None = None,
) -> list[Path]:
    """Write a run's whole model for PyTorch. Returns the folder, or one for each fold.

    `model` names a patch encoder that is your own, or whose folder has moved.
    """
    return ready_to_export(Path(run), out, checkpoint, overwrite, model)()


def ready_to_export(
    run: Path, out: Pathlike | None, checkpoint: str, overwrite: bool, model: str | None
) -> Callable[[], list[Path]]:
    members, name = trained_members(Folder(run), checkpoint)
    first = members[0][1]
    is_run = first.settings.on_patches  # whose checkpoints lack the frozen weights
    named = require_named(first, model, Folder(run)) if is_run else first.settings.model
    top = Path(out or run / "export")
    places = [top / folder.path.name for folder, _ in members] if len(members) > 1 else [top]
    for place in places:
        require_results(
            [place / file for file in exporting.FILES if file != exporting.ENCODER],
            place,
            overwrite,
            (),
        )

    def work() -> list[Path]:
        for member, place in zip(members, places, strict=True):
            exporting.export_member(*member, name, named, place)
        return places

    return work


def require_results(
    paths: Sequence[Path], folder: Path | None, overwrite: bool, inputs: Iterable[Path]
) -> None:
    """Refuse results that cannot be written or would replace a file. `folder` may be missing."""
    if folder and not folder.is_dir():
        above = next(
            path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
        )
        if not (above.is_dir() and os.access(above, os.W_OK)):
            raise NotADirectoryError(f"cannot make the folder {folder}. Choose another --out.")
        return
    require_places(paths, inputs)
    for path in paths:
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists. Pass --overwrite, or choose another name.")
