"""Volumes that are arrays with named axes: .npy files, 3-D TIFFs and OME-Zarr."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from ..base import damaged
from ..extra import library
from ..readers.array import map_npy
from ..values.calibration import calibrate, of_imagej
from .base import Array, Box, Volume, by_spacing
from .chunks import CHUNK_BYTES, Chunks
from .views import Mapped

#: Units of length in millimetres, under the names that OME, NGFF and ImageJ give them.
UNITS = {
    **dict.fromkeys(("nm", "nanometer"), 1e-6),
    **dict.fromkeys(("µm", "μm", "um", "micron", "microns", "micrometer", "\\u00B5m"), 1e-3),
    **dict.fromkeys(("mm", "millimeter"), 1.0),
    **dict.fromkeys(("cm", "centimeter"), 10.0),
    **dict.fromkeys(("m", "meter"), 1e3),
}
#: An axis of a saved array is taken for its channels only up to this length.
MOST_CHANNELS = 16


class ArrayVolume(Volume):
    """The array that `opened()` returns. `axes` has a letter for each of its axes; Z is depth."""

    def __init__(
        self, path: Path, opened: Callable[[], Any], axes: str, affine: Array | None
    ) -> None:
        array = opened()
        lengths = dict(zip(axes, array.shape, strict=True))
        others = {name: n for name, n in lengths.items() if name not in "CZYX" and n > 1}
        if others or not set("ZYX") <= set(axes) or array.dtype.kind not in "buif":
            raise ValueError(
                f"{path} holds {array.dtype} of shape {array.shape}, with the axes {axes}. A "
                "volume is numbers along Z, Y, X and perhaps C. Save each time point on its own."
            )
        super().__init__(path, [lengths.get(name, 1) for name in "CZYX"], affine)
        self._part = functools.partial(_part, path, opened, axes)
        self._chunks, self._is_complete = None, array.dtype.kind != "f"
        if own := getattr(array, "chunks", None):
            stored = dict(zip(axes, own, strict=True))
            chunk = _joined([stored.get(name, 1) for name in "CZYX"], self.shape, array.dtype)
            self._chunks = Chunks(self.shape, chunk, array.dtype, self._part)
            self._cache_bytes = self._chunks.memory_bytes

    def _read(self, box: Box) -> Array:
        return self._chunks.read(box) if self._chunks else self._part((slice(None), *box))


def _joined(chunk: list[int], shape: Sequence[int], dtype: np.dtype[Any]) -> list[int]:
    """Grow a small chunk shape up to CHUNK_BYTES, keeping it as near to a cube as possible."""
    while math.prod(chunk) * dtype.itemsize * 2 <= CHUNK_BYTES and (
        axes := [axis for axis in range(4) if chunk[axis] < shape[axis]]
    ):
        chunk[min(axes, key=chunk.__getitem__)] *= 2
    return chunk


def _part(path: Path, opened: Callable[[], Any], axes: str, box: Box) -> Array:
    """Read the values within four slices, as (C, D, H, W)."""
    wanted = dict(zip("CZYX", box, strict=True))
    with _decoding(path):
        values = np.array(opened()[tuple(wanted.get(name, 0) for name in axes)])
    kept = [name for name in axes if name in wanted]
    values = values.transpose([kept.index(name) for name in "CZYX" if name in kept])
    return values if "C" in kept else values[None]


@contextlib.contextmanager
def _decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, SyntaxError, RuntimeError, KeyError) as error:
        raise damaged(path, error) from error


def in_memory(path: Path, array: Array) -> Volume:
    """Wrap a (C, D, H, W) array as a volume. It counts as labels unless it holds floats."""
    volume = ArrayVolume(path, array.view, "CZYX", None)
    volume._is_labels = array.dtype.kind != "f"
    return volume


def open_npy(path: Path) -> Volume:
    load = functools.partial(map_npy, path)  # anew for each read, so that no page stays resident
    shape = load().shape
    axes = {3: "ZYX", 4: "CZYX", 5: "NCZYX"}.get(len(shape))
    if len(shape) == 4 and shape[3] < shape[0] and shape[3] <= MOST_CHANNELS:
        axes = "ZYXC" if shape[0] > MOST_CHANNELS else None
    if not axes:
        raise ValueError(
            f"{path} holds an array of shape {shape}. Save a volume as (D, H, W) or (C, D, H, W)."
        )
    return ArrayVolume(path, load, axes, None)


def _millimetres(sizes: Sequence[Any], units: Sequence[Any]) -> list[float] | None:
    if None in sizes or not set(units) <= UNITS.keys():
        return None
    return [float(size) * UNITS[unit] for size, unit in zip(sizes, units, strict=True)]


def open_tiff(path: Path, raw: bool) -> Volume:
    zarr = library("zarr", path)
    with _decoding(path):
        file = tifffile.TiffFile(path)
        if file.is_shaped and len(file.series) == len(file.pages) > 1:  # written page by page
            file.close()
            file = tifffile.TiffFile(path, is_shaped=False)
        series, spacing = file.series[0], _tiff_spacing(file)
        array = zarr.open(series.aszarr(level=0), mode="r")
        is_whole = _has_all_planes(file)
    if not is_whole:
        raise damaged(path, "some of its planes are missing")
    if len(file.series) > 1:
        raise ValueError(f"{path} holds {len(file.series)} series. Save each in its own file.")
    axes = series.axes
    if "Z" not in axes:  # plain pages are slices
        axes = axes[::-1].replace("I" if "I" in axes else "Q", "Z", 1)[::-1]
    axes = axes if "C" in axes else axes.replace("S", "C").replace("Q", "C", 1)
    volume = ArrayVolume(path, lambda: array, axes, by_spacing(spacing))
    calibration = None if raw else of_imagej(path, file.imagej_metadata)
    return Mapped(volume, functools.partial(calibrate, calibration)) if calibration else volume


def _has_all_planes(file: tifffile.TiffFile) -> bool:
    """Check for a broken chain of pages or absent ones, which tifffile would silently accept."""
    series, layout, stream = file.series[0], file.tiff, file.filehandle
    stream.seek(file.pages.next_page_offset or 0)
    if stream.read(layout.offsetsize) != bytes(layout.offsetsize):
        return False
    stated = (file.imagej_metadata or {}).get("images", 0)
    planes = series.size // series.keyframe.size
    return stated <= planes and (series.dataoffset is not None or None not in list(series.pages))


def _tiff_spacing(file: tifffile.TiffFile) -> list[float] | None:
    if file.ome_metadata:
        pixels = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
        given = {} if pixels is None else pixels.attrib
        units = [given.get(f"PhysicalSize{axis}Unit", "µm") for axis in "ZYX"]
        return _millimetres([given.get(f"PhysicalSize{axis}") for axis in "ZYX"], units)
    given = file.imagej_metadata or {}
    across, down = file.pages.first.resolution
    units = [given.get(f"{axis}unit", given.get("unit", "")) for axis in ("z", "y", "")]
    return _millimetres([given.get("spacing", 1), 1 / (down or 1), 1 / (across or 1)], units)


def open_zarr(path: Path) -> Volume:
    """Open the finest level of an OME-Zarr, of version 0.3 or later."""
    zarr = library("zarr", path)
    with _decoding(path):
        group = zarr.open(path, mode="r")
    described = dict(group.attrs.get("ome", group.attrs)).get("multiscales")
    if not described or "axes" not in described[0]:
        raise ValueError(
            f"{path} is Zarr, but has no OME multiscales with named axes. Open the folder of one "
            "image, which may lie in it, as 0 does after bioformats2raw."
        )
    with _decoding(path):
        whole, finest = described[0], described[0]["datasets"][0]
        axes = [own if isinstance(own, dict) else {"name": own} for own in whole["axes"]]
        scale, shift = np.ones(len(axes)), np.zeros(len(axes))
        for step in (
            s for own in (finest, whole) for s in own.get("coordinateTransformations", ())
        ):
            scale, shift = scale * step.get("scale", 1), shift * step.get("scale", 1)
            shift = shift + step.get("translation", 0)
        names, array = "".join(own["name"][0].upper() for own in axes), group[finest["path"]]
    found = [names.index(name) for name in "ZYX" if name in names]
    units = [axes[i].get("unit") for i in found]
    affine = by_spacing(_millimetres(scale[found].tolist(), units)) if len(found) == 3 else None
    if affine is not None:
        affine[2::-1, 3] = _millimetres(shift[found].tolist(), units)
    return ArrayVolume(path, lambda: array, names, affine)


def grid_of(volume: Volume) -> Volume:
    """Return zeros with a volume's shape and affine. They hold no file and take no memory."""
    zeros = np.broadcast_to(np.float32(0), volume.shape)
    grid = ArrayVolume(volume.path, zeros.view, "CZYX", volume._affine)
    grid._is_placed = volume._is_placed
    return grid
