"""`jt-stream train`, `predict` and `explain`. Each checks what it can before Jittor starts."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from ..train.data.table import csv_line
from ..train.run.folder import Folder, replacing
from ..train.run.prepare import prepare
from ..train.run.settings import Settings
from .device import start
from .errors import describe

if TYPE_CHECKING:
    from ..train.run.predictor import Predictor


def given_settings(options: argparse.Namespace) -> dict[str, Any]:
    values = {
        field.name: getattr(options, field.name, None) for field in dataclasses.fields(Settings)
    }
    return {name: value for name, value in values.items() if value is not None}


def train(options: argparse.Namespace) -> int:
    prepared = prepare(options.labels, Folder(options.out), options.resume, given_settings(options))
    start(options.device)
    from ..train.run.trainer import Training

    Training(prepared).run()
    return 0


def require_place(path: Path, *inputs: Path) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise FileNotFoundError(f"cannot write {path}. Name a file in a folder that exists.")
    if any(_is_same(path, other) for other in inputs):
        raise ValueError(f"{path} is also an input. Choose another name for the result.")


def _is_same(path: Path, other: Path) -> bool:
    if path.exists() and other.exists():
        return path.samefile(other)
    return path.resolve() == other.resolve()


def _require_new(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Pass --overwrite, or choose another name.")


def _predictor(options: argparse.Namespace, masked: bool) -> Predictor:
    start(options.device)
    from ..train.run.predictor import Predictor

    resources = {name: getattr(options, name) for name in ("memory", "tile", "scratch")}
    predictor = Predictor(options.folder, options.checkpoint, **resources)
    if predictor.trained_with_masks and not masked:
        print(
            "jt-stream: this run was trained with masks, and now pools whole slides",
            file=sys.stderr,
        )
    return predictor


def predict(options: argparse.Namespace) -> int:
    run = Folder(options.folder)
    run.description()
    out, files = options.out or options.folder / "predictions.csv", options.files
    masks = options.masks or [options.mask] * len(files)
    if len(masks) != len(files):
        raise ValueError(f"there are {len(files)} files and {len(masks)} masks. Give one for each.")
    if options.embeddings and _is_same(out, options.embeddings):
        raise ValueError(f"the table and --embeddings are both {out}. Give each its own name.")
    for path in filter(None, (out, options.embeddings)):
        require_place(path, *files, *filter(None, masks), *run.own_files)
        _require_new(path, options.overwrite)
    predictor, embeddings, failures = _predictor(options, any(masks)), {}, 0
    with out.open("w", encoding="utf-8", errors="backslashreplace", newline="") as table:
        classes = predictor.classes
        table.write(csv_line(["file", "prediction", *(f"p_{name}" for name in classes), "error"]))
        for file, mask in zip(
            tqdm(files, unit="slide", leave=False, disable=None), masks, strict=True
        ):
            try:
                prediction = predictor.predict(file, mask)
                cells = [prediction.label, *prediction.probabilities.values(), ""]
                embeddings[str(file)] = prediction.embedding
            except (OSError, ValueError, MemoryError) as error:
                tqdm.write(f"jt-stream: skipped {file}: {describe(error)}", sys.stderr)
                cells, failures = (
                    [*[""] * (1 + len(classes)), describe(error).partition("\n")[0]],
                    failures + 1,
                )
            table.write(csv_line([str(file), *cells]))
            table.flush()  # so that a run that is stopped keeps what it has
    if options.embeddings:
        with replacing(options.embeddings) as draft, draft.open("wb") as archive:
            np.savez(
                archive, files=np.array(list(embeddings), str), embeddings=list(embeddings.values())
            )
    print(f"Predicted {len(files) - failures} of {len(files)} slides, in {out}")
    return int(failures > 0)


def explain(options: argparse.Namespace) -> int:
    run = Folder(options.folder)
    description = run.description()
    description.intake.open(options.file, description.settings.choices)
    out = options.out or options.folder / f"{stem_of(options.file)}_explained.png"
    inputs = *filter(None, (options.file, options.mask)), *run.own_files
    require_picture(out, *inputs)
    maps = "saliency", "attention" if description.settings.head == "attention" else "activation"
    suffix = ".nii.gz" if description.settings.on_volumes else ".tif" * options.tiff
    for path in (out, *(Path(f"{out.with_suffix('')}_{name}{suffix}") for name in maps if suffix)):
        require_place(path, *inputs)
        _require_new(path, options.overwrite)
    explanation: Any = _predictor(options, bool(options.mask)).explain(
        options.file, options.label, options.mask
    )
    explanation.draw(out)
    if description.settings.on_volumes:
        written = explanation.write_niftis(out.with_suffix(""))
    else:
        written = explanation.write_tiffs(out.with_suffix("")) if options.tiff else []
    print(explanation.title, *(f"Wrote {path}" for path in (out, *written)), sep="\n")
    return 0


def stem_of(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def require_picture(path: Path, *inputs: Path) -> None:
    require_place(path, *inputs)
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        raise ValueError(f"{path} must end in .png, .jpg, .pdf or .svg")
