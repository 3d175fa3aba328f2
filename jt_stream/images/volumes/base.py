"""`Volume`, the base class of every opened volume, and its position in space."""

from __future__ import annotations

import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base import MAX_CHANNELS, MAX_PIXELS, MAX_SIDE

Array = NDArray[Any]
#: A slice without a step for each of depth, rows and columns.
Box = tuple[slice, ...]
#: The most voxels in a mask, and in one slab of a volume that is read piece by piece.
MASK_VOXELS, PIECE_VOXELS = 2**30, 2**23
#: Two volumes cover the same box if their corners agree to this fraction of a voxel.
SAME_PLACE = 0.1


class Volume(ABC):
    """A file or folder from which boxes of voxels can be read."""

    _cache_bytes = 0
    _is_labels = False
    #: Whether the volume is known to have no missing voxel.
    _is_complete = False

    def __init__(
        self, path: Path, shape: Sequence[int], affine: Array | None, is_placed: bool = False
    ) -> None:
        """No `affine` means an unknown voxel size. `is_placed` means a scanner's orientation."""
        channels, depth, height, width = map(int, shape)
        size = depth, height, width
        too_large = channels > MAX_CHANNELS or max(size) > MAX_SIDE or math.prod(size) > MAX_PIXELS
        if min(shape) < 1 or too_large:
            raise ValueError(
                f"{path} has {channels} channels of {depth} x {height} x {width} voxels. The "
                f"limits are {MAX_CHANNELS} channels, {MAX_SIDE:,} a side and {MAX_PIXELS:,} "
                "in all."
            )
        if affine is not None and not (np.isfinite(affine).all() and np.linalg.det(affine)):
            raise ValueError(f"{path} states a voxel size of zero, or none. Correct its header.")
        self.path, self.shape, self.dtype = path, (channels, *size), np.dtype(np.float32)
        self._affine, self._is_placed = affine, is_placed

    @property
    def affine(self) -> Array:
        """The matrix from (column, row, slice, 1) to millimetres in RAS, as NIfTI has it."""
        return np.eye(4) if self._affine is None else self._affine.copy()

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """Millimetres between slices, rows and columns, or None if the file does not say."""
        if self._affine is None:
            return None
        return tuple(np.linalg.norm(self._affine[:3, 2::-1], axis=0).tolist())

    def read(self, front: int, top: int, left: int, depth: int, height: int, width: int) -> Array:
        """Return a box as a new float32 array (C, D, H, W), after the file's rescaling."""
        corner = tuple(map(operator.index, (front, top, left)))
        size = tuple(map(operator.index, (depth, height, width)))
        box = tuple(slice(start, start + n) for start, n in zip(corner, size, strict=True))
        if not all(0 <= s.start <= s.stop <= n for s, n in zip(box, self.shape[1:], strict=True)):
            raise ValueError(
                f"a box of {size} at {corner} does not lie within {self.path}, which has "
                f"{self.shape[1:]} slices, rows and columns"
            )
        if not math.prod(size):
            return np.empty((self.shape[0], *size), self.dtype)
        values = np.array(stored := self._read(box), self.dtype, order="C")
        if self._is_labels and stored.dtype.kind in "iu" and (values != stored).any():
            raise ValueError(
                f"{self.path} has labels beyond {2**24:,}, which float32 would merge. Number its "
                "classes from 0."
            )
        return values

    @abstractmethod
    def _read(self, box: Box) -> Array: ...

    def __repr__(self) -> str:
        return f"<volume {self.path}, shape {self.shape}, spacing {self.spacing}>"


def by_spacing(spacing: Sequence[float] | None) -> Array | None:
    """Return the affine of a file that states a spacing but no orientation."""
    return None if spacing is None else np.diag([*spacing[::-1], 1.0])


def stretched(affine: Array, old: Sequence[int], new: Sequence[int]) -> Array:
    """Return the affine of the same box at a `new` size. Sizes are (D, H, W)."""
    scales = np.divide(old, new)[::-1]
    grid = np.diag([*scales, 1.0])
    grid[:3, 3] = (scales - 1) / 2
    moved: Array = affine @ grid
    return moved


def slabs(volume: Volume) -> Iterator[Array]:
    """Yield a whole volume, a few slices at a time."""
    channels, depth, height, width = volume.shape
    step = max(PIECE_VOXELS // (channels * height * width), 1)
    for front in range(0, depth, step):
        yield volume.read(front, 0, 0, min(step, depth - front), height, width)


def marked(volume: Volume) -> NDArray[np.bool_]:
    """Return a boolean array that is true where a mask volume is neither 0 nor NaN."""
    if (count := math.prod(volume.shape[1:])) > MASK_VOXELS:
        raise ValueError(
            f"the mask {volume.path} has {count:,} voxels, and the limit is {MASK_VOXELS:,}. Open "
            "it with a coarser spacing."
        )
    return np.concatenate([((own != 0) & (own == own)).any(0) for own in slabs(volume)])


def is_placed(volume: Any) -> bool:
    """Return whether a volume's affine gives its orientation in a scanner."""
    return isinstance(volume, Volume) and volume._is_placed


def require_same_place(image: Any, other: Any) -> None:
    """Refuse two volumes of known spacing that differ in extent or orientation.

    Unless both have a scanner's orientation, only their extents are compared.
    """
    if not all(isinstance(own, Volume) and own.spacing for own in (image, other)):
        return

    def corners(volume: Volume) -> Array:
        edges = [(-0.5, n - 0.5) for n in volume.shape[:0:-1]]
        found: Array = np.array(list(itertools.product(*edges, [1]))) @ volume.affine.T
        if is_placed(image) and is_placed(other):
            return found
        return np.linalg.norm(found - found[0], axis=1, keepdims=True)

    gap = float(np.linalg.norm(corners(image) - corners(other), axis=1).max())
    if gap > SAME_PLACE * min(image.spacing):
        raise ValueError(
            f"the affine of {other.path} differs from that of {image.path}: their corners lie up "
            f"to {gap:.3g} mm apart. Resample it to that volume's grid, as "
            "with nibabel.processing.resample_from_to, at order=0 for labels."
        )
