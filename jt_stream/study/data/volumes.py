"""How a run opens volumes and their masks, and brings them to one grid."""

from __future__ import annotations

import statistics
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...images.base import Choices
from ...images.opened import Opened, nearest
from ...images.regions.masks import NothingKept, require_proportion
from ...images.volumes import open_volume
from ...images.volumes.base import Volume, is_placed, marked
from ...images.volumes.itk import ItkVolume
from ...images.volumes.views import (
    as_stored,
    at_spacing,
    in_orientation,
    laid_over,
    orientation_of,
    uncropped,
    windowed,
)
from .intensity import Scaling, Scalings, normalised

#: The fewest voxels that the backbone takes along each axis.
LEAST_SIDE = 8
#: Resolutions within this share of each other count as one.
ALIKE = 0.05


def open_scan_labels(source: str | Path, volume: Volume) -> Volume:
    """Open a mask or a label file on a volume's grid."""
    labels = open_volume(source, labels=True)
    # Slicer may crop a segmentation to its segments. In other files, the rest is not known.
    return on_scan_grid(uncropped(labels, volume) if segments_of(labels) else labels, volume)


def segments_of(labels: Volume) -> dict[int, str]:
    """Return the name of each value, if the labels are a segmentation from 3D Slicer."""
    return stored.segments if isinstance(stored := as_stored(labels), ItkVolume) else {}


def on_scan_grid(labels: Volume, volume: Volume) -> Volume:
    """Bring a volume that covers a scan's box to the scan's grid, by the nearest voxel."""
    if not (is_placed(volume) and is_placed(labels)):
        require_proportion(labels.shape[1:], as_stored(volume).shape[1:], str(labels.path))
    placed = nearest(laid_over(labels, volume), volume.shape[1:])
    assert isinstance(placed, Volume)
    return placed


def open_scan_mask(source: str | Path, volume: Volume) -> NDArray[np.bool_]:
    kept = marked(open_scan_labels(source, volume))
    if not kept.any():
        raise NothingKept(f"{volume.path} is all background: the mask {source} is zero everywhere")
    return kept


@dataclass(frozen=True)
class VolumeReader:
    """Opens a run's volumes at one spacing, orientation and range of intensities."""

    spacing: Sequence[float] | None
    intensity: Sequence[float] | None
    #: The volumes' median spacing, unless one was asked for, and their commonest orientation.
    seen_spacing: Sequence[float] | None = None
    orientation: str | None = None
    #: How each channel is normalised, or None to leave that to the run's mean and std.
    scalings: Scalings | None = None

    def __post_init__(self) -> None:
        if self.scalings:  # which are stored as lists
            object.__setattr__(self, "scalings", [own and Scaling(*own) for own in self.scalings])

    def fitted(self, volumes: Sequence[Volume], resamples: bool) -> VolumeReader:
        """Return a reader for these volumes' usual spacing and orientation. No voxel is read."""
        counts = Counter(filter(None, map(orientation_of, volumes))).most_common()
        orientation = counts[0][0] if counts else None
        spaced = [volume for volume in volumes if volume.spacing and resamples]
        stated = [in_orientation(volume, orientation).spacing for volume in spaced]
        seen = list(map(statistics.median_high, zip(*stated, strict=True)))
        seen_spacing = None if self.spacing else seen or None
        return VolumeReader(self.spacing, self.intensity, seen_spacing, orientation)

    def open(self, files: Sequence[Path], choices: Choices, turns: bool) -> Opened:
        volume, path = open_volume(files, raw=choices.raw), files[0]
        if turns:
            volume = in_orientation(volume, self.orientation)
        elif self.orientation and (found := orientation_of(volume)) not in (None, self.orientation):
            warnings.warn(
                f"{path} is {found}, and most scans of this run are {self.orientation}. The run "
                "does not turn them.",
                stacklevel=2,
            )
        if self.spacing:
            volume = at_spacing(volume, self.spacing)
        elif self.seen_spacing and volume.spacing:
            is_like = np.abs(np.divide(volume.spacing, self.seen_spacing) - 1).max() <= ALIKE
            volume = volume if is_like else at_spacing(volume, self.seen_spacing)
        if min(volume.shape[1:]) < LEAST_SIDE:
            raise ValueError(
                f"{path} is {' x '.join(map(str, volume.shape[1:]))} at this spacing, and the "
                f"model needs {LEAST_SIDE} voxels a side"
            )
        if self.scalings:
            return normalised(volume, self.scalings)
        return windowed(volume, *self.intensity) if self.intensity else volume
