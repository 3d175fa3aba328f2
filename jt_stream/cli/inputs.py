"""The slides that `predict` and `explain` are given: files, folders and tables."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ..images.volumes import is_volume_folder
from ..train.data.files import Finder, slides_in
from ..train.data.labels import UNLABELLED, Slide, lone_slide, parse_labels
from ..train.data.table import Problems, is_table
from ..train.run.runs import Run, open_run


def run_of(options: argparse.Namespace) -> Run:
    return open_run(options.folder, options.checkpoint, options.model, options.any_band_names)


def resources_of(options: argparse.Namespace) -> dict[str, object]:
    return {name: getattr(options, name) for name in ("memory", "tile", "scratch")}


def slides_of(paths: Sequence[Path], run: Run, options: argparse.Namespace) -> list[Slide]:
    """In the order given. A file that is missing fails later, in its own row."""
    slides, volumes = list[Slide](), run.description.settings.on_volumes
    for path in paths:
        if is_table(path):
            problems = Problems(path)
            form = run.table_format(path, vars(options))._replace(unread=["split"])
            slides += parse_labels(path, form, UNLABELLED, problems).slides
            problems.report()
        elif path.is_dir() and not (volumes and is_volume_folder(path)):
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


def warn_if_unmasked(run: Run, slides: Sequence[Slide], mask: Path | None) -> None:
    if run.was_masked_by_files and not mask and not any(slide.mask for slide in slides):
        print(
            "jt-stream: this run was trained with masks, and now takes whole slides",
            file=sys.stderr,
        )
