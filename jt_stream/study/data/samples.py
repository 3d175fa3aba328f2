"""`Sample`: an item as one step reads it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...images.augment import AXES, augment, variant
from ...images.opened import Extent, Opened, computed, cropped, read_middle
from ...images.regions.gaps import complete, filled
from ...images.regions.masks import MASK_SIDE
from ...stream.plan.mask import Mask
from ...stream.plan.regions import Region
from .labels import Item
from .statistics import ItemInfo


class Augmentation(NamedTuple):
    """The arguments of `augment` that an image, its labels and its mask share."""

    seed: Sequence[int]
    kinds: Sequence[str]
    flip_axes: Sequence[str] = AXES
    spacing: Sequence[float] | None = None


@dataclass(frozen=True, eq=False)
class Sample:
    """An item with its missing pixels filled, perhaps cropped, and perhaps augmented."""

    item: Item
    info: ItemInfo
    #: Opens the whole item. A step that finds its features in a cache never does.
    open: Callable[[], Opened]
    window: Extent | None = None
    augmentation: Augmentation | None = None
    #: What a task has opened of the item, such as labels. It lasts while the item stays open.
    kept: dict[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> tuple[int, ...]:
        """The sample's size before any augmentation."""
        return self.window[1] if self.window else self.info.shape[1:]

    def image(self, mean: Sequence[float]) -> Opened:
        """Return the transformed image, with `mean` in place of its missing pixels."""
        image, valid = self.open(), self.info.valid
        return self.transformed(filled(image, valid, mean) if valid else complete(image))

    def transformed(self, whole: Opened) -> Opened:
        """Crop and augment anything on the item's grid, just as the image is."""
        return self._augmented(whole, self.item.window, self.window)

    def _augmented(self, whole: Opened, part: Extent | None, window: Extent | None) -> Opened:
        """Augment a window. Rotation sees only the item's `part`: the rest may be held out."""
        if not self.augmentation:
            return cropped(whole, window) if window else whole
        if part and window:
            corner = tuple(np.subtract(window[0], part[0]).tolist())
            whole, window = cropped(whole, part), (corner, window[1])
        return augment(whole, **self.augmentation._asdict(), window=window)

    @cached_property
    def valid(self) -> Opened | None:
        """A map that is 1 at each pixel that is not missing, or None if none is missing."""
        return self.info.valid and self.transformed(self.info.valid.open(self.item.path))

    @cached_property
    def mask(self) -> Mask | None:
        if not self.info.mask:
            return None
        whole, extents = Mask(self.info.mask.array()), [self.item.window, self.window]
        size: Sequence[int] = whole.pixels.shape
        if self.window:
            step = -(-max(self.window[1]) // MASK_SIDE)
            size = [-(-n // step) for n in self.info.shape[1:]]
            extents = [extent and _coarser(extent, step) for extent in extents]

        def kept(spans: Sequence[range]) -> Any:
            return whole.over(size, Region.of([(own.start, own.stop) for own in spans]))[None]

        transformed = self._augmented(computed(self.item.path, (1, *size), "u1", kept), *extents)
        return Mask(read_middle(transformed, max(transformed.shape))[0] > 0)

    def was_touched(self) -> bool:
        """Return whether a file's dates changed since the last call. Refuses a replaced file."""
        return sum(file.require_unchanged() for file in self.info.files) > 0

    @property
    def identity(self) -> str | None:
        """A key shared by samples with equal pixels and masks. None if the sample never recurs."""
        info = self.info
        seed, kinds, axes, _ = self.augmentation or Augmentation((0,), ())
        pose = variant(seed, kinds, len(info.shape) - 1, axes)
        if pose is None or not info.files:
            return None
        files = info.fingerprints[: len(self.item.image_files)]
        masks = [info.mask, *(info.valid.blocks.values() if info.valid else ())]
        facts = files, info.calibrations, info.shape, self.item.mpp, self.window, pose, masks
        return hashlib.sha256(repr(facts).encode()).hexdigest()


def _coarser(extent: Extent, step: int) -> Extent:
    """Return the cells that a window touches, in a grid whose cells have `step` pixels a side."""
    first, last = np.floor_divide(extent[0], step), -(-np.add(*extent) // step)
    return tuple(first.tolist()), tuple((last - first).tolist())
