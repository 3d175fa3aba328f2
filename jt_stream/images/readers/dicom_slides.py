"""Whole-slide images in DICOM, which keeps each level of a pyramid in a file of its own."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import openslide

from ..extra import library


def _slide_files(folder: Path) -> list[Path]:
    files = filter(Path.is_file, sorted(folder.glob("[!.]*")))
    return [own for own in files if is_dicom_slide(own)]


def is_dicom_slide(path: Path) -> bool:
    """Return whether a path is a DICOM whole-slide file, or a folder of such files."""
    if path.is_dir():
        files = filter(Path.is_file, path.glob("[!.]*"))
        return any(map(is_dicom_slide, itertools.islice(files, 16)))
    with path.open("rb") as file:
        return (
            file.read(132)[128:] == b"DICM" and openslide.OpenSlide.detect_format(path) == "dicom"
        )


def _series(files: Sequence[Path]) -> set[str]:
    read = library("pydicom", files[0]).dcmread
    return {read(own, stop_before_pixels=True).SeriesInstanceUID for own in files}


def is_one_slide(folder: Path, images: re.Pattern[str]) -> bool:
    """Return whether a folder holds one DICOM slide, and no other name that matches `images`."""
    if not (folder.is_dir() and is_dicom_slide(folder)):
        return False
    files = _slide_files(folder)
    others = (own for own in folder.glob("[!.]*") if own not in files)
    return (
        not any(own.is_dir() or images.search(own.name) for own in others)
        and len(_series(files)) == 1
    )


def file_of_folder(folder: Path) -> Path:
    """Return a file through which OpenSlide opens the only slide in a folder."""
    files = _slide_files(folder)
    if len(series := _series(files)) > 1:
        raise ValueError(f"{folder} holds {len(series)} slides. Name a file of the one you mean.")
    return files[0]


def stated_spacings(path: Path) -> dict[tuple[int, int], float]:
    """Return the row spacing of each level of a file's slide, keyed by the level's size."""
    read, spacings = library("pydicom", path).dcmread, {}
    series = read(path, stop_before_pixels=True).SeriesInstanceUID
    for file in _slide_files(path.parent):
        with contextlib.suppress(AttributeError, IndexError):
            level = read(file, stop_before_pixels=True)
            if level.SeriesInstanceUID == series and level.ImageType[2] == "VOLUME":
                measures = level.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
                size = level.TotalPixelMatrixRows, level.TotalPixelMatrixColumns
                spacings[size] = float(measures.PixelSpacing[0])
    return spacings
