"""`Sample`: an item as one step reads it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ...images.augment import augment, variant
from ...images.opened import Extent, Opened, cropped, read_middle
from ...images.regions.gaps import complete, filled
from ...images.regions.masks import MASK_SIDE, mask_as_opened
from ...stream.plan.mask import Mask
from ...stream.plan.regions import Region
from .labels import Item
from .statistics import ItemInfo


@dataclass(frozen=True, eq=False)
class Sample:
    """An item with its missing pixels filled, perhaps cropped, and perhaps augmented."""

    item: Item
    info: ItemInfo
    #: Opens the whole item. A step that finds its features in a cache never does.
    open: Callable[[], Opened]
    window: Extent | None = None
    #: The augmentation's seed, or None for no augmentation.
    seed: Sequence[int] | None = None
    kinds: Sequence[str] = ()
    #: What a task has opened of the item, such as labels. It lasts while the item stays open.
    kept: dict[str, Any] = field(default_factory=dict)

    def image(self, mean: Sequence[float]) -> Opened:
        """Return the transformed image, with `mean` in place of its missing pixels."""
        image, valid = self.open(), self.info.valid
        return self.transformed(filled(image, valid, mean) if valid else complete(image))

    def transformed(self, whole: Opened) -> Opened:
        """Crop and augment anything on the item's grid, just as the image is."""
        return self._augmented(cropped(whole, self.window) if self.window else whole)

    def _augmented(self, opened: Opened) -> Opened:
        return augment(opened, self.seed, self.kinds) if self.seed else opened

    @cached_property
    def valid(self) -> Opened | None:
        """A map that is 1 at each pixel that is not missing, or None if none is missing."""
        return self.info.valid and self.transformed(self.info.valid.open(self.item.path))

    @cached_property
    def mask(self) -> Mask | None:
        if not self.info.mask:
            return None
        pixels = self.info.mask.array()
        if self.window:
            step = -(-max(self.window[1]) // MASK_SIDE)
            size = [-(-n // step) for n in self.info.shape[1:]]
            spans = [(a // step, -(-(a + n) // step)) for a, n in zip(*self.window, strict=True)]
            pixels = Mask(pixels).over(size, Region.of(spans))
        transformed = self._augmented(mask_as_opened(self.item.path, pixels))
        return Mask(read_middle(transformed, max(transformed.shape))[0] > 0)

    def was_touched(self) -> bool:
        """Return whether a file's dates changed since the last call. Refuses a replaced file."""
        return sum(file.require_unchanged() for file in self.info.files) > 0

    @property
    def identity(self) -> str | None:
        """A key shared by samples with equal pixels and masks. None if the sample never recurs."""
        info = self.info
        pose = variant(self.seed or (0,), self.kinds if self.seed else (), len(info.shape) == 4)
        if pose is None or not info.files:
            return None
        files = info.fingerprints[: len(self.item.image_files)]
        masks = [info.mask, *(info.valid.blocks.values() if info.valid else ())]
        facts = files, info.calibrations, info.shape, self.item.mpp, self.window, pose, masks
        return hashlib.sha256(repr(facts).encode()).hexdigest()
