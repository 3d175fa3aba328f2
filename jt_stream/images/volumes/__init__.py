"""Open volumes of any size, and read boxes of them."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from ..readers.dicom_slides import is_dicom_slide
from ..readers.tiff import SIGNATURES
from .arrays import open_npy, open_tiff, open_zarr
from .base import Volume
from .dicom import INDEX, Series, dicom_files, is_dicom
from .itk import ItkVolume, reader_for
from .nifti import Nifti, is_nifti
from .views import Stacked, as_classes, at_spacing


def open_volume(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    spacing: float | Sequence[float] | None = None,
    *,
    labels: bool = False,
    raw: bool = False,
) -> Volume:
    """Open NIfTI, NRRD, MetaImage, a DICOM folder or file, an OME-Zarr, a 3-D TIFF or a .npy file.

    A list of files gives the channels of one scan, on the grid of the first.

    The result has `.shape` (C, D, H, W), `.spacing`, `.affine` and `.read(front, top, left, depth,
    height, width)`. Voxels are read when they are needed, as float32 after the file's scale and
    intercept, and keep the file's orientation. `spacing` resamples them to that many millimetres
    between slices, rows and columns. `labels` are whole numbers, and never blended or normalised.
    `raw` ignores ImageJ's calibration, and DICOM's padding and inversion.
    """
    wanted = checked_spacing(spacing)
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if len(paths) != 1 and (labels or not paths):
        raise ValueError(f"pass one file, or one for each channel of a scan, not {path!r}")
    first, *others = (_by_content(Path(own), raw) for own in paths)
    volume = Stacked(first, *others) if others else first
    volume._is_labels = bool(labels)
    volume = as_classes(volume) if labels else volume
    return at_spacing(volume, wanted) if wanted else volume


def checked_spacing(spacing: Any) -> tuple[float, ...] | None:
    if spacing is None:
        return None
    given: Any = tuple(spacing) if hasattr(spacing, "__len__") else (spacing,)
    sound = (isinstance(n, Real) and 0 < float(n) < math.inf for n in given)
    if len(given) not in (1, 3) or not all(sound):
        raise ValueError(
            "spacing must be a positive number of millimetres, or one each for slices, rows and "
            f"columns, not {spacing!r}"
        )
    return tuple(map(float, given)) * (3 // len(given))


def _start(path: Path) -> bytes:
    with path.open("rb") as file:  # a missing or unreadable file raises the system's own error
        return file.read(4096)


def is_only_a_volume(path: Path) -> bool:
    """Return whether a path must be a volume. A TIFF or a .npy file may also be an image."""
    is_volume = path.is_dir() or is_nifti(start := _start(path)) or reader_for(start)
    return bool(is_volume or is_dicom(path)) and not is_dicom_slide(path)


def _is_zarr(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("zarr.json", ".zgroup", ".zarray"))


def is_volume_folder(path: Path) -> bool:
    """Return whether a folder is itself one volume or DICOM slide, not a collection of them."""
    files = filter(Path.is_file, path.iterdir() if path.is_dir() else ())
    return (
        _is_zarr(path)
        or (path / INDEX).is_file()
        or any(map(is_dicom, itertools.islice(files, 64)))
    )


def _by_content(path: Path, raw: bool) -> Volume:
    if path.is_dir():
        if _is_zarr(path):
            return open_zarr(path)
        if files := dicom_files(path):
            return Series(path, files, raw)
        raise ValueError(
            f"{path} holds no DICOM slices, and is no OME-Zarr. Name one series' folder."
        )
    if is_nifti(start := _start(path)):
        return Nifti(path)
    if kind := reader_for(start):
        return ItkVolume(path, kind)
    if start.startswith(b"\x93NUMPY"):
        return open_npy(path)
    if is_dicom(path):
        return Series(path, dicom_files(path.parent) if path.name == INDEX else [path], raw)
    if start.startswith(SIGNATURES):
        return open_tiff(path, raw)
    raise ValueError(
        f"{path} is not a NIfTI file, NRRD, MetaImage, a 3-D TIFF or a .npy file. Convert a volume "
        "to NIfTI, or open an image with js.open_image."
    )
