"""Read a DICOM series through pydicom: a folder of slices, a disc, or one multi-frame file."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..base import damaged
from ..extra import library
from .base import Array, Box, Volume
from .chunks import Chunks

#: A slice may lie this fraction of the spacing away from where even spacing would put it.
EVEN = 0.05
#: DICOM counts to the patient's left and back, and NIfTI to the right and front.
TO_NIFTI = np.diag([-1.0, -1.0, 1.0, 1.0])
#: The file that marks a disc, whose slices lie in folders below it.
INDEX = "DICOMDIR"
#: Modalities that are derived from a scan, and often lie in its folder.
DERIVED = "RTDOSE", "RTIMAGE", "SEG"
#: The attributes that locate a slice, each after its functional group.
GEOMETRY = (
    ("PlaneOrientationSequence", "ImageOrientationPatient"),
    ("PixelMeasuresSequence", "PixelSpacing"),
    ("PlanePositionSequence", "ImagePositionPatient"),
)
#: The tags of the padding value and of its range.
PADDING = [0x280120, 0x280121]


def is_dicom(path: Path) -> bool:
    """Return whether a file has DICOM's signature, or its suffix, which a truncated one keeps."""
    with path.open("rb") as file:
        is_named = path.suffix.lower() in (".dcm", ".ima") and not path.name.startswith(".")
        return is_named or file.read(132)[128:] == b"DICM"


def dicom_files(folder: Path) -> list[Path]:
    found = (folder.rglob if (folder / INDEX).is_file() else folder.glob)("*")
    return [own for own in sorted(found) if own.is_file() and is_dicom(own)]


class _Slice(NamedTuple):
    path: Path
    series: str
    #: All slices of a volume share their size, directions and steps.
    size: tuple[int, int]
    directions: Array
    steps: Array
    position: Array
    frame: int
    #: The scale and intercept of an enhanced file's frame.
    rescale: tuple[float, float] | None


def _header(path: Path) -> Any:
    """Read a file's header, or return None if it has no pixels, as a DICOMDIR or a report."""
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
    return own


def _is_no_scan(header: Any) -> bool:
    """Return whether a header is that of a dose, a segmentation, a localiser or a screenshot."""
    kinds = set(np.ravel(header.get("ImageType", ())))
    is_capture = "Secondary Capture" in getattr(header.get("SOPClassUID"), "name", "")
    return bool(
        header.get("Modality") in DERIVED
        or kinds & {"LOCALIZER", "SCOUT", "SCREEN SAVE"}
        or (is_capture and "ImagePositionPatient" not in header)
    )


def _of_frame(header: Any, frame: int, group: str, name: str) -> Any:
    """Return a frame's attribute, from a functional group or else from the top of the header."""
    frames = header.get("PerFrameFunctionalGroupsSequence", [])
    for groups in (*frames[frame : frame + 1], *header.get("SharedFunctionalGroupsSequence", [])):
        if groups.get(group) and name in groups.get(group)[0]:
            return groups.get(group)[0].get(name)
    return header.get(name)


def _slices(path: Path, header: Any) -> Iterator[_Slice]:
    count = int(header.get("NumberOfFrames") or 1)
    is_enhanced = len(header.get("PerFrameFunctionalGroupsSequence", ())) == count
    if (count > 1 and not is_enhanced) or header.get("SamplesPerPixel", 1) > 1:
        raise ValueError(
            f"{path} has colours, or several frames without their positions. Convert it to NIfTI "
            "with dcm2niix."
        )
    series = f"{header.get('SeriesDescription') or 'unnamed'} ({header.get('SeriesInstanceUID')})"
    for frame in range(count):
        found = {name: _of_frame(header, frame, group, name) for group, name in GEOMETRY}
        if missing := [name for name, value in found.items() if not value]:
            raise ValueError(
                f"{path} has no {missing[0]}, so it is no slice of a volume. Move it away."
            )
        directions, steps, position = (np.array(own, float) for own in found.values())
        if (directions.size, steps.size, position.size) != (6, 2, 3):
            raise damaged(path, "its orientation, spacing or position has too few numbers")
        slope, intercept = (
            _of_frame(header, frame, "PixelValueTransformationSequence", f"Rescale{name}")
            for name in ("Slope", "Intercept")
        )
        rescale = (float(slope or 1), float(intercept or 0)) if is_enhanced else None
        size = header.Rows, header.Columns
        yield _Slice(path, series, size, directions, steps, position, frame, rescale)


def _require_one_series(folder: Path, slices: Sequence[_Slice]) -> None:
    counts, first = Counter(own.series for own in slices), slices[0]
    if len(counts) > 1:
        homes = {own.series: own.path.parent for own in slices}
        found = "; ".join(
            f"{name}, {count} slices in {homes[name]}" for name, count in counts.most_common(5)
        )
        raise ValueError(
            f"{folder} mixes {len(counts)} series: {found}. Name a folder that has one."
        )
    for own in slices:
        pairs = (own.directions, first.directions), (own.steps, first.steps)
        if own.size != first.size or not all(np.allclose(*pair, atol=1e-3) for pair in pairs):
            raise ValueError(
                f"{own.path} has another size, spacing or orientation than {first.path.name}, as a "
                "localiser does. Keep only the slices of one volume in the folder."
            )


def _even_step(folder: Path, slices: Sequence[_Slice]) -> Array:
    """Return the vector from each sorted slice to the next, or refuse uneven spacing."""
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
    """A DICOM series, sorted by position along the slices' normal and not by name or number."""

    def __init__(self, folder: Path, files: Sequence[Path], raw: bool) -> None:
        headers = {path: own for path in files if (own := _header(path))}
        scans = {path: own for path, own in headers.items() if not _is_no_scan(own)} or headers
        slices = [own for path, header in scans.items() for own in _slices(path, header)]
        if len(slices) < 2:
            raise ValueError(
                f"{folder} has {len(slices)} DICOM slice(s), and a volume needs more. Name the "
                "folder of its series."
            )
        _require_one_series(folder, slices)
        across, down = slices[0].directions.reshape(2, 3)
        slices.sort(key=lambda own: own.position @ np.cross(across, down))
        first, affine = slices[0], np.eye(4)
        steps = across * first.steps[1], down * first.steps[0], _even_step(folder, slices)
        affine[:3] = np.transpose([*steps, first.position])
        super().__init__(folder, (1, len(slices), *first.size), TO_NIFTI @ affine, True)
        decode = functools.partial(_decode, slices, raw)
        self._is_complete = raw or not any("PixelPaddingValue" in own for own in scans.values())
        self._chunks = Chunks(self.shape, (1, 1, *first.size), self.dtype, decode)
        self._cache_bytes = self._chunks.memory_bytes

    def _read(self, box: Box) -> Array:
        return self._chunks.read(box)


def _decode(slices: Sequence[_Slice], raw: bool, box: Box) -> Array:
    """Decode one slice, with NaN for padding and with the greatest value as the brightest."""
    path, *_, frame, rescale = slices[box[1].start]
    pydicom: Any = library("pydicom", path)
    invalid = pydicom.errors.InvalidDicomError
    try:
        if rescale:  # one frame of many
            own = pydicom.Dataset()
            stored = pydicom.pixels.pixel_array(
                path, index=frame, ds_out=own, specific_tags=PADDING
            )
        else:
            stored = pydicom.pixels.pixel_array(own := pydicom.dcmread(path), index=frame)
        padding = None if raw else _padding(own, stored)
        if own.get("PhotometricInterpretation") == "MONOCHROME1" and not raw:
            ends = -1 if own.PixelRepresentation else 2**own.BitsStored - 1
            stored = ends - stored.astype(np.int64)
        if rescale:
            values = stored * rescale[0] + rescale[1]
        else:
            values = pydicom.pixels.apply_modality_lut(stored, own)
        values = values if padding is None else np.where(padding, np.nan, values)
        return np.asarray(values, np.float32)[None, None]
    except (RuntimeError, NotImplementedError) as error:  # pydicom names the decoder to install
        raise ValueError(f"cannot decode {path}: {error}") from error
    except (ValueError, TypeError, AttributeError, EOFError, invalid) as error:
        raise damaged(path, error) from error


def _padding(header: Any, stored: Array) -> Array | None:
    if (value := header.get("PixelPaddingValue")) is None:
        return None
    limit = header.get("PixelPaddingRangeLimit")
    ends = np.array([value, value if limit is None else limit])
    if stored.dtype.kind == "i":  # writers often give signed pixels an unsigned tag
        ends = ends.astype(np.uint16).view(np.int16)
    return np.asarray((ends.min() <= stored) & (stored <= ends.max()))
