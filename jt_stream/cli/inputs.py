"""The slides that `predict` and `explain` are given: files, folders and tables."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ..study.data.files import Finder, is_slide_folder, slides_in
from ..study.data.labels import NO_COLUMN, Slide, lone_slide, parse_labels
from ..study.data.table import Problems, is_table
from ..study.run.runs import Run, open_run
from ..study.run.settings import RESOURCES


def run_of(options: argparse.Namespace) -> Run:
    return open_run(options.folder, options.checkpoint, options.model, options.any_band_names)


def resources_of(options: argparse.Namespace) -> dict[str, object]:
    return {name: getattr(options, name) for name in RESOURCES}


def slides_of(paths: Sequence[Path], run: Run, options: argparse.Namespace) -> list[Slide]:
    """In the order given. A file that is missing fails later, in its own row."""
    slides, volumes = list[Slide](), run.description.settings.on_volumes
    tables = sum(map(is_table, paths))
    for path in paths:
        if is_table(path):
            problems = Problems(path)
            form = run.table_format(path, vars(options) | {"split_column": NO_COLUMN})
            listed = parse_labels(path, form, run.task.label_format().unlabelled(), problems).slides
            problems.report()
            slides += [_of_table(own, path) for own in listed] if tables > 1 else listed
        elif path.is_dir() and not is_slide_folder(path, volumes):
            if not (found := list(slides_in(path, volumes=volumes))):
                raise FileNotFoundError(
                    f"{path} holds no file with the extension of a slide, a scene or a volume. "
                    "Name the files themselves."
                )
            slides += map(lone_slide, found)
        elif ";" in str(path):
            slides.append(lone_slide(*Finder(Path()).find_all(str(path))))
        else:
            slides.append(lone_slide(path))
    return slides


def _of_table(slide: Slide, table: Path) -> Slide:
    """Among several tables, each has its own names and patients."""
    patient = slide.patient and f"{table}: {slide.patient}"
    written = patient and f"{table}: {slide.patient_as_written}"
    name = ";".join(map(str, slide.image_files))
    return slide._replace(name=name, patient=patient, patient_as_written=written or "")


def warn_if_unmasked(run: Run, slides: Sequence[Slide], mask: Path | None) -> None:
    if mask and any(slide.mask for slide in slides):
        print("jt-stream: a row that names a mask keeps its own", file=sys.stderr)
    if run.was_masked_by_files and not mask and not any(slide.mask for slide in slides):
        print(
            "jt-stream: this run was trained with masks, and now takes whole slides",
            file=sys.stderr,
        )
