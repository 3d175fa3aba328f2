"""How a run opens volumes and their masks, and notices those unlike the others. No Jittor."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...images.masks import NothingKept, require_proportion
from ...images.volumes import open_volume
from ...images.volumes.base import Volume, is_placed, marked, require_same_place
from ...images.volumes.views import Resampled, as_stored, windowed

#: The least that the backbone takes along each axis.
LEAST_SIDE = 8
#: Resolutions this close count as one.
ALIKE = 0.05


def open_scan(
    path: Path, spacing: Sequence[float] | None, intensity: Sequence[float] | None
) -> Volume:
    volume = open_volume(path, spacing)
    if min(volume.shape[1:]) < LEAST_SIDE:
        raise ValueError(
            f"{path} is {' x '.join(map(str, volume.shape[1:]))} at this spacing, and the model "
            f"needs {LEAST_SIDE} voxels a side"
        )
    return windowed(volume, *intensity) if intensity else volume


def open_scan_labels(source: str | Path, volume: Volume) -> Volume:
    """A mask or a file of labels, on the volume's grid."""
    mask, size = open_volume(source, labels=True), volume.shape[1:]
    require_same_place(volume, mask)
    if not (is_placed(volume) and is_placed(mask)):
        require_proportion(mask.shape[1:], as_stored(volume).shape[1:], str(source))
    return mask if mask.shape[1:] == size else Resampled(mask, size, nearest=True)


def open_scan_mask(source: str | Path, volume: Volume) -> NDArray[np.bool_]:
    kept = marked(open_scan_labels(source, volume))
    if not kept.any():
        raise NothingKept(f"{volume.path} is all background: the mask {source} is zero everywhere")
    return kept


class ScanGrid(NamedTuple):
    spacing: tuple[float, ...] | None
    #: Towards where its columns, rows and slices count, as in "LPS".
    orientation: str | None

    @classmethod
    def of(cls, volume: Volume) -> ScanGrid:
        steps = volume.affine[:3, :3].T
        nearest = zip(steps, np.abs(steps).argmax(1), strict=True)
        letters = "".join(("LR", "PA", "IS")[k][int(step[k] > 0)] for step, k in nearest)
        return cls(volume.spacing, letters if is_placed(volume) else None)


def _is_like(spacing: Sequence[float], usual: Sequence[float]) -> bool:
    return bool(np.abs(np.divide(spacing, usual) - 1).max() <= ALIKE)


@dataclass(frozen=True)
class Scans:
    """How a run reads volumes."""

    spacing: Sequence[float] | None
    intensity: Sequence[float] | None
    #: What its training volumes had: a spacing that all shared, and the commonest orientation.
    seen_spacing: Sequence[float] | None
    orientation: str | None

    @classmethod
    def of(
        cls,
        grids: Sequence[ScanGrid],
        spacing: Sequence[float] | None,
        intensity: Sequence[float] | None,
    ) -> Scans:
        stated, seen = [grid.spacing for grid in grids if grid.spacing], None
        if stated and not spacing:
            seen = np.median(stated, 0).tolist()
            if not all(_is_like(own, seen) for own in stated):
                middle, seen = " ".join(f"{n:.3g}" for n in seen), None
                warnings.warn(
                    f"the volumes differ in spacing. Pass --spacing {middle}, their median, to "
                    "bring them to one.",
                    stacklevel=2,
                )
        counts = Counter(grid.orientation for grid in grids if grid.orientation).most_common()
        return cls(spacing, intensity, seen, counts[0][0] if counts else None)

    def open(self, path: Path) -> Volume:
        volume = open_scan(path, self.spacing, self.intensity)
        spacing, orientation = ScanGrid.of(volume)
        if self.orientation and orientation not in (None, self.orientation):
            warnings.warn(
                f"{path} is read as it is stored, {orientation}, and most volumes of this run are "
                f"{self.orientation}. Bring all to one, as nibabel.as_closest_canonical does.",
                stacklevel=2,
            )
        if self.seen_spacing and spacing and not _is_like(spacing, self.seen_spacing):
            return open_scan(path, self.seen_spacing, self.intensity)
        return volume
