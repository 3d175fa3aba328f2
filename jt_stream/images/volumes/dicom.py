"""A folder of DICOM slices, through pydicom."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..base import damaged
from ..extra import library
from .base import Array, Box, Volume
from .chunks import Chunks

#: A slice may lie this share of the spacing away from its place in an even stack.
EVEN = 0.05
#: DICOM counts to the patient's left and back, and NIfTI to the right and front.
TO_NIFTI = np.diag([-1.0, -1.0, 1.0, 1.0])


def is_dicom(path: Path) -> bool:
    """Or is named so, which a slice that is cut short still is."""
    with path.open("rb") as file:
        is_named = path.suffix.lower() in (".dcm", ".ima") and not path.name.startswith(".")
        return is_named or file.read(132)[128:] == b"DICM"


class _Slice(NamedTuple):
    path: Path
    series: str
    #: What all slices of a volume share.
    size: tuple[int, int]
    directions: Array
    steps: Array
    position: Array


def _slice(path: Path) -> _Slice | None:
    """None for a file without pixels, such as a DICOMDIR or a report."""
    pydicom = library("pydicom", path)
    try:
        own = pydicom.dcmread(path, stop_before_pixels=True)
    except (pydicom.errors.InvalidDicomError, EOFError, OSError, NotImplementedError) as error:
        raise damaged(path, error) from error
    if "Rows" not in own:
        kind = getattr(own.file_meta.get("MediaStorageSOPClassUID"), "name", "Image Storage")
        if "Image Storage" in kind or not own:
            raise damaged(path, "it ends before its pixels")
        return None
    names = "ImageOrientationPatient", "PixelSpacing", "ImagePositionPatient"
    if int(own.get("NumberOfFrames") or 1) > 1 or own.get("SamplesPerPixel", 1) > 1:
        raise ValueError(
            f"{path} has several frames or colours. Convert it to NIfTI with dcm2niix."
        )
    if missing := [name for name in names if not own.get(name)]:
        raise ValueError(
            f"{path} has no {missing[0]}, so it is no slice of a volume. Move it away."
        )
    series = f"{own.get('SeriesDescription') or 'unnamed'} ({own.get('SeriesInstanceUID')})"
    directions, steps, position = (np.array(own.get(name), float) for name in names)
    if (directions.size, steps.size, position.size) != (6, 2, 3):
        raise damaged(path, "its orientation, spacing or position has too few numbers")
    return _Slice(path, series, (own.Rows, own.Columns), directions, steps, position)


def _one_series(folder: Path, slices: Sequence[_Slice]) -> None:
    counts, first = Counter(own.series for own in slices), slices[0]
    if len(counts) > 1:
        listed = "; ".join(f"{name}, {count} slices" for name, count in counts.most_common(5))
        raise ValueError(
            f"{folder} mixes {len(counts)} series: {listed}. Give each its own folder."
        )
    for own in slices:
        pairs = (own.directions, first.directions), (own.steps, first.steps)
        if own.size != first.size or not all(np.allclose(*pair, atol=1e-3) for pair in pairs):
            raise ValueError(
                f"{own.path} has another size, spacing or orientation than {first.path.name}, as a "
                "localiser does. Keep only the slices of one volume in the folder."
            )


def _even_step(folder: Path, slices: Sequence[_Slice]) -> Array:
    """From one of the sorted slices to the next."""
    positions = np.array([own.position for own in slices])
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    usual, step = np.sort(gaps)[(len(gaps) - 1) // 2], (positions[-1] - positions[0]) / len(gaps)
    off = np.linalg.norm(positions - positions[0] - np.arange(len(slices))[:, None] * step, axis=1)
    if gaps.min() > 0 and off.max() <= EVEN * usual:
        return np.asarray(step)
    is_doubled = gaps.min() <= EVEN * gaps.mean()
    at = int(gaps.argmin() if is_doubled else abs(gaps - usual).argmax())
    pair = f"{slices[at].path.name} and {slices[at + 1].path.name}"
    if is_doubled:
        raise ValueError(f"in {folder}, {pair} lie at one position. Keep one slice for each.")
    raise ValueError(
        f"{folder} has missing or uneven slices: {pair} are {gaps[at]:.3g} mm apart, and most are "
        f"{usual:.3g} mm. Copy the series again, or resample it to NIfTI with dcm2niix."
    )


class Series(Volume):
    """Sorted by position along the slices' normal, whatever their names or numbers."""

    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        slices = list(filter(None, map(_slice, files)))
        if len(slices) < 2:
            raise ValueError(f"{folder} has {len(slices)} DICOM slice(s), and a volume needs more")
        _one_series(folder, slices)
        across, down = slices[0].directions.reshape(2, 3)
        slices.sort(key=lambda own: own.position @ np.cross(across, down))
        first, affine = slices[0], np.eye(4)
        steps = across * first.steps[1], down * first.steps[0], _even_step(folder, slices)
        affine[:3] = np.transpose([*steps, first.position])
        super().__init__(folder, (1, len(slices), *first.size), TO_NIFTI @ affine, True)
        decode = functools.partial(_decode, [own.path for own in slices])
        self._chunks = Chunks(self.shape, (1, 1, *first.size), self.dtype, decode)
        self._cache_bytes = self._chunks.memory_bytes

    def _read(self, box: Box) -> Array:
        return self._chunks.read(box)


def _decode(files: Sequence[Path], box: Box) -> Array:
    path = files[box[1].start]
    pydicom: Any = library("pydicom", path)
    try:
        own = pydicom.dcmread(path)
        values = pydicom.pixels.apply_modality_lut(own.pixel_array, own)
        return np.asarray(values, np.float32)[None, None]
    except (RuntimeError, NotImplementedError) as error:  # it names the decoder to install
        raise ValueError(f"cannot decode {path}: {error}") from error
    except (
        ValueError,
        TypeError,
        AttributeError,
        EOFError,
        pydicom.errors.InvalidDicomError,
    ) as error:
        raise damaged(path, error) from error
