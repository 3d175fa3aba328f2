"""Reads and writes the HDF5 files in which TRIDENT and CLAM keep the features of a slide."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import Image, damaged
from .extra import library
from .files.atomic import replacing

#: The most patches of an image, twenty times a large slide's, and the most values in a file.
MOST_PATCHES, MOST_VALUES = 2**22, 2**32
#: A map of patches has up to this many pixels for a patch's side, and for its own.
PIXELS, MOST_SIDE = 8, 2048
#: The attribute of `coords` with a patch's side at full resolution, as TRIDENT names it.
SIDE = "patch_size_level0"


class Layout:
    """Where the patches of an image lie, on a grid that is finer than they are."""

    def __init__(self, positions: NDArray[Any], side: float, extent: Any) -> None:
        """`positions` has each top and left, in the unit of `side` and of the image's `extent`."""
        step = max(side / PIXELS, max(extent) / MOST_SIDE)
        self.size = np.ceil(np.divide(extent, step)).astype(int)
        self.steps = np.divide(extent, self.size)
        self._starts = np.minimum(np.rint(positions / self.steps), self.size - 1).astype(int)
        self._stops = np.maximum(
            np.rint((positions + side) / self.steps).astype(int), self._starts + 1
        )

    def painted(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Spread (C, patches) over (C, *size): the greatest where patches overlap, else NaN."""
        result = np.full((len(values), *self.size), np.nan, np.float32)
        for own, (top, left), (bottom, right) in zip(
            values.T, self._starts, self._stops, strict=True
        ):
            part = result[:, top:bottom, left:right]
            np.fmax(part, own[:, None, None], out=part)
        return result


class FeatureFile(Image):
    """A file of `features` and `coords`. As an image, it shows where its patches lie."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._arrays() as (features, coords):
            #: The number of features of each patch.
            self.width: int = features.shape[1]
            places, side = np.array(coords, float)[:, ::-1], coords.attrs.get(SIDE)
        if not np.isfinite(places).all():
            raise damaged(path, "its coords are not numbers")
        if not (isinstance(side, Real) and float(side) > 0):  # the usual step, then
            steps = np.diff(places[np.lexsort(places.T[::-1])], axis=0)
            steps = np.abs(steps).max(1) if len(steps) else steps
            side = np.quantile(steps[steps > 0], 0.25, method="lower") if steps.any() else 1
        corner = places.min(0)
        self.layout = Layout(places - corner, float(side), np.ptp(places, 0) + side)
        super().__init__(path, (1, *self.layout.size), np.dtype(np.uint8))
        (down, across), (top, left), self._count = self.layout.steps, corner, len(places)
        self._to_file = np.array([[across, 0, left], [0, down, top], [0, 0, 1]])

    @contextlib.contextmanager
    def _arrays(self) -> Iterator[tuple[Any, Any]]:
        h5py = library("h5py", self.path)
        self.path.stat()  # a missing file raises the system's own error
        if not h5py.is_hdf5(self.path):
            raise ValueError(f"{self.path} is no HDF5 file, and this run takes files of features")
        try:
            with h5py.File(self.path, "r") as file:
                features, coords = (file.get(name) for name in ("features", "coords"))
                self._check(features, coords, list(file))
                yield features, coords
        except OSError as error:
            raise damaged(self.path, error) from error

    def _check(self, features: Any, coords: Any, names: list[str]) -> None:
        shapes: Any = [getattr(own, "shape", None) or () for own in (features, coords)]
        is_sound = len(shapes[0]) == 2 and min(shapes[0]) > 0 and shapes[1] == (shapes[0][0], 2)
        if not (is_sound and {features.dtype.kind, coords.dtype.kind} <= set("iuf")):
            raise ValueError(
                f"{self.path} has {', '.join(names) or 'nothing'}, with features of shape "
                f"{shapes[0]} and coords of shape {shapes[1]}. It needs a row of each for every "
                "patch, as a patch encoder writes them."
            )
        if len(features) > MOST_PATCHES or features.size > MOST_VALUES:
            raise ValueError(
                f"{self.path} has features of shape {features.shape}. The limits are "
                f"{MOST_PATCHES:,} patches and {MOST_VALUES:,} values."
            )

    def features(self) -> NDArray[np.float32]:
        """Return all features, as (patches, width)."""
        with self._arrays() as (features, _):
            values = np.asarray(features, np.float32)
        if not np.isfinite(values).all():
            raise ValueError(f"{self.path} has features that are not finite. Compute them again.")
        return values

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        is_blank = np.isnan(self.layout.painted(np.ones((1, self._count))))
        return np.where(is_blank, 255, 96).astype(np.uint8)[
            :, top : top + height, left : left + width
        ]


def write_features(
    path: Path, features: NDArray[Any], positions: NDArray[Any], size: int, image: Image
) -> None:
    """Write features, with the `positions` of patches of `size` as x and y at full resolution."""
    h5py, matrix = library("h5py", path), image._to_file
    centres = (positions[:, ::-1] + size / 2) @ matrix[:2, :2].T + matrix[:2, 2]
    side = size * np.sqrt(abs(np.linalg.det(matrix)))
    with replacing(path) as draft, h5py.File(draft, "w") as file:
        file["features"], file["coords"] = (
            features,
            np.rint(centres - side / 2).clip(0).astype("i8"),
        )
        file["coords"].attrs.update({"patch_size": size, SIDE: round(side), "name": path.stem})
