"""Volumes computed from others as they are read. No voxel depends on the box it is in."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..transforms.resample import MOST_ENLARGEMENT, filtered, nearest_positions, triangle_taps
from ..transforms.rotation import Rotation
from .base import (
    PIECE_VOXELS,
    SAME_PLACE,
    Array,
    Box,
    Volume,
    is_placed,
    require_same_place,
    stretched,
)

#: A label may lie this far from a whole number. A NIfTI's scale often leaves it a little off.
NEARLY_WHOLE = 0.05
#: The letters for the two ends of each axis of the patient, as NIfTI counts them.
ENDS = "LR", "PA", "IS"


class _Derived(Volume):
    def __init__(self, source: Volume, size: Sequence[int], affine: Array | None) -> None:
        super().__init__(source.path, (source.shape[0], *size), affine, source._is_placed)
        self._source, self._cache_bytes = source, source._cache_bytes
        self._is_labels, self._is_complete = source._is_labels, source._is_complete


class Mapped(_Derived):
    """A pointwise function of a volume, and of any `others` of its size. It is given float32."""

    #: Whether the function makes new labels, so that `unblended` must keep it.
    _makes_labels = False

    def __init__(self, source: Volume, function: Callable[..., Array], *others: Any) -> None:
        super().__init__(source, source.shape[1:], source._affine)
        self._sources, self._function = (source, *others), function

    def _read(self, box: Box) -> Array:
        return self._function(*(np.asarray(own._read(box), np.float32) for own in self._sources))


class Cropped(_Derived):
    """A box cut from a volume, for training. It has no affine."""

    def __init__(self, source: Volume, corner: Sequence[int], size: Sequence[int]) -> None:
        super().__init__(source, size, None)
        self._corner, self._is_placed = corner, False

    def _read(self, box: Box) -> Array:
        spans = zip(box, self._corner, strict=True)
        return self._source._read(tuple(slice(s.start + n, s.stop + n) for s, n in spans))


class Rotated(_Derived):
    """A rotated and scaled box of a volume, for augmentation. It has no affine."""

    def __init__(self, source: Volume, rotation: Rotation, nearest: bool) -> None:
        super().__init__(source, rotation.size, None)
        self._rotation, self._nearest, self._is_placed = rotation, nearest, False

    def _read(self, box: Box) -> Array:
        corner, size = [s.start for s in box], [s.stop - s.start for s in box]
        return np.asarray(self._rotation.read(self._source, corner, size, self._nearest))


class Stacked(_Derived):
    """The channels of several files that cover one box, on the grid of the first."""

    def __init__(self, first: Volume, *others: Volume) -> None:
        super().__init__(first, size := first.shape[1:], first._affine)
        self._parts = [first]
        for other in (laid_over(own, first) for own in others):
            if other.shape[1:] != size and not (first.spacing and other.spacing):
                raise ValueError(
                    f"{other.path} has {other.shape[1:]} voxels and {first.path} has {size}, so "
                    "they cannot be channels of one scan. Resample them to one grid."
                )
            self._parts.append(other if other.shape[1:] == size else Resampled(other, size, False))
        self.shape = (sum(own.shape[0] for own in self._parts), *size)
        self._cache_bytes = sum(own._cache_bytes for own in self._parts)
        self._is_complete = all(own._is_complete for own in self._parts)

    def _read(self, box: Box) -> Array:
        return np.concatenate([np.asarray(own._read(box), np.float32) for own in self._parts])


class _Padded(_Derived):
    """A volume that starts at a `corner` of another's grid, with zeros in the rest of that."""

    def __init__(self, source: Volume, corner: Sequence[int], grid: Volume) -> None:
        super().__init__(source, grid.shape[1:], grid._affine)
        self._corner = np.array(corner)

    def _read(self, box: Box) -> Array:
        start, stop = np.transpose([(s.start, s.stop) for s in box]) - self._corner
        first, last = (own.clip(0, self._source.shape[1:]) for own in (start, stop))
        result = np.zeros((self.shape[0], *(stop - start)), np.float32)
        if (last > first).all():
            part = map(slice, first - start, last - start)
            result[:, *part] = self._source.read(*first, *(last - first))
        return result


def uncropped(labels: Volume, scan: Volume) -> Volume:
    """Return labels on the grid of a scan's file, if they are a box of that grid's voxels."""
    if not (is_placed(labels) and is_placed(grid := as_stored(scan))):
        return labels
    aligned = _aligned_to(labels, _directions(grid))
    matrix = np.linalg.solve(grid.affine, aligned.affine)
    corner, drift = matrix[2::-1, 3], np.abs(matrix[:3, :3] - np.eye(3)) @ aligned.shape[:0:-1]
    start = np.rint(corner).astype(int)
    is_within = (start >= 0).all() and (start + aligned.shape[1:] <= grid.shape[1:]).all()
    if not is_within or max(drift.max(), np.abs(corner - start).max()) > SAME_PLACE:
        return labels
    return _Padded(aligned, start.tolist(), grid)


def _mirrored(box: Box, size: Sequence[int], flips: Sequence[bool]) -> Box:
    """Return where a box lies after some axes of its volume are reversed."""
    sides = zip(box, size, flips, strict=True)
    return tuple(slice(n - s.stop, n - s.start) if flip else s for s, n, flip in sides)


class Flipped(_Derived):
    """A volume with some axes reversed, for augmentation. Its affine no longer orients it."""

    def __init__(self, source: Volume, flips: Sequence[bool]) -> None:
        super().__init__(source, source.shape[1:], source._affine)
        self._flips, self._is_placed = flips, False

    def _read(self, box: Box) -> Array:
        own = _mirrored(box, self.shape[1:], self._flips)
        return np.flip(self._source._read(own), tuple(np.flatnonzero(self._flips) + 1))


class Reoriented(_Derived):
    """A volume with its axes put in `order` and then flipped. Its affine keeps it in place."""

    def __init__(self, source: Volume, order: Sequence[int], flips: Sequence[bool]) -> None:
        size, grid = [source.shape[1 + axis] for axis in order], np.diag([0.0, 0, 0, 1])
        for own, (axis, flip) in enumerate(zip(order, flips, strict=True)):
            grid[2 - axis, [2 - own, 3]] = (-1, size[own] - 1) if flip else (1, 0)
        super().__init__(source, size, None if source._affine is None else source._affine @ grid)
        self._order, self._flips = list(order), list(flips)

    def _read(self, box: Box) -> Array:
        own = _mirrored(box, self.shape[1:], self._flips)
        values = self._source._read(tuple(own[axis] for axis in np.argsort(self._order)))
        turned = np.transpose(values, (0, *np.add(self._order, 1)))
        return np.flip(turned, tuple(np.flatnonzero(self._flips) + 1))


class _Classes(_Derived):
    """A volume's values rounded to class numbers. Values far from a whole number are refused."""

    def _read(self, box: Box) -> Array:
        values = self._source.read(*(s.start for s in box), *(s.stop - s.start for s in box))
        if (off := np.abs(values - (classes := np.rint(values))) > NEARLY_WHOLE).any():
            raise ValueError(
                f"{self.path} has labels such as {values[off][0]:.4g}, which is no class. Save "
                "whole numbers, and resample them by the nearest voxel."
            )
        return classes


def as_classes(volume: Volume) -> Volume:
    return _Classes(volume, volume.shape[1:], volume._affine)


def _nearest_axes(cosines: Array) -> tuple[list[int], list[bool]]:
    """Match each row of direction cosines to a column, and say whether it points backwards."""
    orders = map(list, itertools.permutations(range(3)))
    order = max(orders, key=lambda own: np.abs(cosines[range(3), own]).sum())
    return order, (cosines[range(3), order] < 0).tolist()


def _directions(volume: Volume) -> Array:
    """Return the unit vectors along which the slices, rows and columns count, one in each row."""
    steps = volume.affine[:3, 2::-1].T
    return np.asarray(steps / np.linalg.norm(steps, axis=1, keepdims=True))


def _aligned_to(volume: Volume, directions: Array) -> Volume:
    order, flips = _nearest_axes(directions @ _directions(volume).T)
    return volume if order == [0, 1, 2] and not any(flips) else Reoriented(volume, order, flips)


def orientation_of(volume: Volume) -> str | None:
    """Return the axis codes of the columns, rows and slices, such as "LPS", if they are known."""
    axes = zip(*_nearest_axes(_directions(volume)), strict=True)
    return "".join(ENDS[k][not flip] for k, flip in axes)[::-1] if is_placed(volume) else None


def in_orientation(volume: Volume, orientation: str | None) -> Volume:
    """Reorient a volume to axis codes such as "LPS", if those and its own are known."""
    if not orientation or orientation_of(volume) in (None, orientation):
        return volume
    signs = [[(end == own[1]) - (end == own[0]) for own in ENDS] for end in orientation[::-1]]
    return _aligned_to(volume, np.array(signs))


def laid_over(other: Any, image: Any) -> Any:
    """Reorient labels, a mask or a second volume to match `image`, whose box it must cover.

    A volume without an orientation is taken to have that of the image's file.
    """
    if isinstance(other, Volume) and is_placed(image):
        if is_placed(other):
            other = _aligned_to(other, _directions(image))
        elif (turn := _reorientation_of(image)) and not _reorientation_of(other):
            other = Reoriented(other, turn._order, turn._flips)
    require_same_place(image, other)
    return other


def _reorientation_of(volume: Volume) -> Reoriented | None:
    while isinstance(volume, _Derived) and not isinstance(volume, Reoriented):
        volume = volume._source
    return volume if isinstance(volume, Reoriented) else None


def on_stored_grid(result: Volume, volume: Volume, nearest: bool) -> Volume:
    """Bring a `result` computed on `volume` back to the voxels and axes of the volume's file."""
    if turn := _reorientation_of(volume):
        back = np.argsort(turn._order).tolist()
        result = Reoriented(result, back, [turn._flips[axis] for axis in back])
    size = as_stored(volume).shape[1:]
    return result if result.shape[1:] == size else Resampled(result, size, nearest)


class Resampled(_Derived):
    """A volume resized by a triangle filter as wide as the larger voxel, or by the `nearest`."""

    def __init__(self, source: Volume, size: Sequence[int], nearest: bool) -> None:
        affine = source._affine
        moved = None if affine is None else stretched(affine, source.shape[1:], size)
        super().__init__(source, size, moved)
        self._nearest = nearest

    def _taps(self, axis: int, span: slice) -> tuple[Array, Array]:
        old, new = self._source.shape[axis], self.shape[axis]
        if not self._nearest and old != new:
            return triangle_taps(span.start, span.stop - span.start, old / new, old)
        places = nearest_positions(span.start, span.stop - span.start, old, new)[None]
        return places, np.ones(places.shape, np.float32)

    def _read(self, box: Box) -> Array:
        taps = [self._taps(axis, span) for axis, span in enumerate(box, 1)]
        needed = tuple(slice(int(places.min()), int(places.max()) + 1) for places, _ in taps)
        first, middle = box[0], (box[0].start + box[0].stop) // 2
        if middle > first.start and math.prod(s.stop - s.start for s in needed) > PIECE_VOXELS:
            halves = slice(first.start, middle), slice(middle, first.stop)
            return np.concatenate([self._read((half, *box[1:])) for half in halves], 1)
        values = self._source.read(*(s.start for s in needed), *(s.stop - s.start for s in needed))
        for axis, ((places, weights), span) in enumerate(zip(taps, needed, strict=True), 1):
            values = filtered(values, places - span.start, weights, axis)
        return values


def at_spacing(volume: Volume, spacing: Sequence[float]) -> Volume:
    """Resample a volume to a spacing, as nearly as a whole number of voxels allows."""
    if (own := volume.spacing) is None:
        raise ValueError(
            f"{volume.path} does not say how large its voxels are, so it cannot be brought to "
            f"{tuple(spacing)} mm. Save it with its spacing, as NIfTI, or leave spacing out."
        )
    scales = np.divide(own, spacing)
    if scales.max() > MOST_ENLARGEMENT:
        raise ValueError(
            f"{volume.path} has voxels of {' x '.join(f'{n:.3g}' for n in own)} mm, and "
            f"{tuple(spacing)} would enlarge it more than {MOST_ENLARGEMENT} times. Check both."
        )
    size = tuple(max(round(n), 1) for n in scales * volume.shape[1:])
    return volume if size == volume.shape[1:] else Resampled(volume, size, volume._is_labels)


def unblended(volume: Volume) -> Volume:
    """Return the volume without interpolation or changes of intensity, as labels need it."""
    if isinstance(volume, Resampled):
        return Resampled(volume._source, volume.shape[1:], nearest=True)
    if isinstance(volume, Rotated):
        return Rotated(unblended(volume._source), volume._rotation, nearest=True)
    if isinstance(volume, Flipped):
        return Flipped(unblended(volume._source), volume._flips)
    if isinstance(volume, Reoriented):
        return Reoriented(unblended(volume._source), volume._order, volume._flips)
    if isinstance(volume, Mapped) and not volume._makes_labels:
        return unblended(volume._source)
    return volume


def as_stored(volume: Volume) -> Volume:
    """Return the volume as its file stores it, before any resampling or reorientation."""
    return as_stored(volume._source) if isinstance(volume, _Derived) else volume


def windowed(volume: Volume, low: float, high: float) -> Volume:
    """Clip a volume's intensities to a range, and scale that range to 0 to 1."""
    return Mapped(volume, lambda values: (values.clip(low, high) - low) / (high - low))
