"""Reads NRRD and MetaImage through SimpleITK, with the segments that 3D Slicer names in them."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..base import damaged
from ..extra import library
from .base import Array, Box, Volume, by_spacing
from .chunks import CHUNK_BYTES, Chunks

#: ITK decodes these formats whole. Such a file has at most this many values.
MOST_VALUES = 2**31
#: The most of a header that is searched for the name of its file of voxels.
HEADER_BYTES = 2**16
_DATA_FILE = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)[ \t]*(.*?)\s*$", re.MULTILINE)


def reader_for(start: bytes) -> str | None:
    """Return the name of ITK's reader for a file that starts so, if it is NRRD or MetaImage."""
    if start.startswith(b"NRRD000"):
        return "NrrdImageIO"
    return "MetaImageIO" if re.match(rb"(\w+ *=.*\n)*NDims *=", start) else None


def data_files(header: Path) -> list[Path]:
    """Return the file that holds the voxels of a .mhd or .nhdr, if it names one."""
    with header.open("rb") as file:
        names = _DATA_FILE.findall(file.read(HEADER_BYTES))[:1]
    return [own for own in (header.parent / os.fsdecode(n) for n in names) if os.path.isfile(own)]


class ItkVolume(Volume):
    """A file that is decoded at its first read, and then kept in chunks."""

    def __init__(self, path: Path, kind: str) -> None:
        self._itk = library("SimpleITK", path)
        self._reader = reader = self._itk.ImageFileReader()
        reader.SetImageIO(kind)
        reader.SetFileName(os.fspath(path))
        with _decoding(path):
            reader.ReadImageInformation()
        size, pixel = reader.GetSize(), self._itk.GetPixelIDValueAsString(reader.GetPixelID())
        channels = reader.GetNumberOfComponents() * math.prod(size[3:])
        if not 3 <= len(size) <= 3 + (reader.GetNumberOfComponents() == 1) or "complex" in pixel:
            raise ValueError(
                f"{path} holds {pixel} of size {size}. A volume is real numbers along three axes, "
                "and perhaps one more for its channels."
            )
        if channels * math.prod(size[:3]) > MOST_VALUES:
            raise ValueError(
                f"{path} has more than {MOST_VALUES:,} values, and its format is decoded whole. "
                "Convert it to NIfTI or OME-Zarr."
            )
        fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
        is_placed = kind == "MetaImageIO" or "NRRD_space" in fields
        affine = _affine(reader) if is_placed else by_spacing(reader.GetSpacing()[2::-1])
        super().__init__(path, (channels, *size[2::-1]), affine, is_placed)
        #: The name of each label value, if 3D Slicer saved the file as a segmentation.
        self.segments = _segments(fields)
        self._is_complete = "float" not in pixel
        stored = self._itk.GetArrayFromImage(self._itk.Image([1] * 3, reader.GetPixelID())).dtype
        self._depth = max(CHUNK_BYTES // (channels * math.prod(size[:2]) * stored.itemsize), 1)
        chunk = channels, self._depth, *self.shape[2:]
        self._chunks = Chunks(self.shape, chunk, stored, self._decode)
        self._cache_bytes = self._chunks.memory_bytes

    def _read(self, box: Box) -> Array:
        return self._chunks.read(box)

    def _decode(self, box: Box) -> Array:
        """Decode the file, keep all its chunks, and return one."""
        with _decoding(self.path):
            image = self._reader.Execute()
        values = self._itk.GetArrayViewFromImage(image)
        if image.GetDimension() == 3:
            values = np.moveaxis(values.reshape(*self.shape[1:], -1), -1, 0)
        for number, front in enumerate(range(0, self.shape[1], self._depth)):
            self._chunks.keep((0, number, 0, 0), values[:, front : front + self._depth].copy())
        return np.array(values[box])


@contextlib.contextmanager
def _decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise damaged(path, str(error).strip().rpartition("\n")[2][:200]) from error


def _affine(reader: Any) -> Array:
    """Return a file's affine in RAS. ITK's coordinates are LPS."""
    count, affine = reader.GetDimension(), np.eye(4)
    steps = np.reshape(reader.GetDirection(), (count, count)) * reader.GetSpacing()
    affine[:3] = np.column_stack([steps[:3, :3], reader.GetOrigin()[:3]]) * [[-1], [-1], [1]]
    return affine


def _segments(fields: dict[str, str]) -> dict[int, str]:
    prefixes = [key.removesuffix("Name") for key in fields if re.fullmatch(r"Segment\d+_Name", key)]
    # Slicer before 4.11 gave each segment a channel, in which it is 1.
    return {int(fields.get(f"{own}LabelValue", 1)): fields[f"{own}Name"] for own in prefixes}
