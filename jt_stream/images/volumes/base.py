"""What every opened volume offers, and where it lies in space."""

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
#: One for each of depth, rows and columns, without a step.
Box = tuple[slice, ...]
#: The most voxels of a mask, and of one piece in which a volume is gone through.
MASK_VOXELS, PIECE_VOXELS = 2**30, 2**23
#: Volumes whose corners are within this share of a voxel lie in one place.
SAME_PLACE = 0.1


class Volume(ABC):
    """A file or folder from which boxes of voxels can be read."""

    _cache_bytes = 0
    _is_labels = False
    #: Whether it is known to have no missing voxel.
    _is_complete = False

    def __init__(
        self, path: Path, shape: Sequence[int], affine: Array | None, is_placed: bool = False
    ) -> None:
        """Without an `affine`, the voxels' size is unknown. One that `is_placed` is a scanner's."""
        channels, depth, height, width = map(int, shape)
        size = depth, height, width
        if (
            min(shape) < 1
            or channels > MAX_CHANNELS
            or max(size) > MAX_SIDE
            or (math.prod(size) > MAX_PIXELS)
        ):
            raise ValueError(
                f"{path} has {channels} channels of {depth} x {height} x {width} voxels. The "
                f"limits are {MAX_CHANNELS} channels, {MAX_SIDE:,} a side and {MAX_PIXELS:,} "
                "in all."
            )
        if affine is not None and not (np.isfinite(affine).all() and np.linalg.det(affine)):
            raise ValueError(f"{path} states a voxel size of zero, or none. Mend its header.")
        self.path, self.shape, self.dtype = path, (channels, *size), np.dtype(np.float32)
        self._affine, self._is_placed = affine, is_placed

    @property
    def affine(self) -> Array:
        """From (column, row, slice, 1) to millimetres right, front and up, as NIfTI has it."""
        return np.eye(4) if self._affine is None else self._affine.copy()

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """Millimetres between slices, rows and columns, or None if the file does not say."""
        if self._affine is None:
            return None
        return tuple(np.linalg.norm(self._affine[:3, 2::-1], axis=0).tolist())

    def read(self, front: int, top: int, left: int, depth: int, height: int, width: int) -> Array:
        """The box as a new float32 array (C, D, H, W), of the values that the file means."""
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
    """The affine of a file that states no orientation."""
    return None if spacing is None else np.diag([*spacing[::-1], 1.0])


def stretched(affine: Array, old: Sequence[int], new: Sequence[int]) -> Array:
    """That of another grid over the same box. Sizes are (D, H, W)."""
    scales = np.divide(old, new)[::-1]
    grid = np.diag([*scales, 1.0])
    grid[:3, 3] = (scales - 1) / 2
    moved: Array = affine @ grid
    return moved


def slabs(volume: Volume) -> Iterator[Array]:
    """All of a volume, some slices at a time."""
    channels, depth, height, width = volume.shape
    step = max(PIECE_VOXELS // (channels * height * width), 1)
    for front in range(0, depth, step):
        yield volume.read(front, 0, 0, min(step, depth - front), height, width)


def marked(volume: Volume) -> NDArray[np.bool_]:
    """Where a mask has a number other than 0."""
    if (count := math.prod(volume.shape[1:])) > MASK_VOXELS:
        raise ValueError(
            f"the mask {volume.path} has {count:,} voxels, and the limit is {MASK_VOXELS:,}. Open "
            "it with a coarser spacing."
        )
    return np.concatenate([((own != 0) & (own == own)).any(0) for own in slabs(volume)])


def is_placed(volume: Any) -> bool:
    return isinstance(volume, Volume) and volume._is_placed


def require_same_place(image: Any, other: Any) -> None:
    """If both are volumes of a known extent, they cover one box, the same way round.

    Unless both have a scanner's orientation, their extents alone are compared.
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
