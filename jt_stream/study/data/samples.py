"""A slide as one step sees it: filled, perhaps cropped, and augmented. No Jittor."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ...images.augment import augment, variant
from ...images.opened import Opened, Window, cropped, read_middle
from ...images.regions.gaps import complete, filled
from ...images.regions.masks import MASK_SIDE, mask_as_opened
from ...stream.plan.mask import Mask
from ...stream.plan.regions import Region
from .labels import Slide
from .statistics import Header


@dataclass(frozen=True, eq=False)
class Sample:
    slide: Slide
    header: Header
    #: Opens the whole slide. A step that finds its features in a cache never does.
    open: Callable[[], Opened]
    window: Window | None = None
    #: Of the augmentation, if there is any.
    seed: Sequence[int] | None = None
    kinds: Sequence[str] = ()
    #: What a task has opened of the slide. It lasts for as long as the slide stays open.
    kept: dict[str, Any] = field(default_factory=dict)

    def image(self, mean: Sequence[float]) -> Opened:
        """With its gaps at the `mean`."""
        image, valid = self.open(), self.header.valid
        return self.posed(filled(image, valid, mean) if valid else complete(image))

    def posed(self, whole: Opened) -> Opened:
        """Anything on the slide's grid, cropped and augmented as the image is."""
        return self._augmented(cropped(whole, self.window) if self.window else whole)

    def _augmented(self, opened: Opened) -> Opened:
        return augment(opened, self.seed, self.kinds) if self.seed else opened

    @cached_property
    def valid(self) -> Opened | None:
        """1 at each pixel that is not missing."""
        return self.header.valid and self.posed(self.header.valid.open(self.slide.path))

    @cached_property
    def mask(self) -> Mask | None:
        if not self.header.mask:
            return None
        pixels = self.header.mask.array()
        if self.window:
            step = -(-max(self.window[1]) // MASK_SIDE)
            size = [-(-n // step) for n in self.header.shape[1:]]
            spans = [(a // step, -(-(a + n) // step)) for a, n in zip(*self.window, strict=True)]
            pixels = Mask(pixels).over(size, Region.of(spans))
        posed = self._augmented(mask_as_opened(self.slide.path, pixels))
        return Mask(read_middle(posed, max(posed.shape))[0] > 0)

    def was_touched(self) -> bool:
        """Whether a file's dates changed since the last call. Refuses one that was replaced."""
        return sum(file.require_unchanged() for file in self.header.files) > 0

    @property
    def identity(self) -> str | None:
        """Equal for samples of a run that have equal pixels and masks. None for one that will not
        come again."""
        header = self.header
        pose = variant(self.seed or (0,), self.kinds if self.seed else (), len(header.shape) == 4)
        if pose is None or not header.files:
            return None
        files = header.fingerprints[: len(self.slide.image_files)]
        masks = [header.mask, *(header.valid.blocks.values() if header.valid else ())]
        facts = files, header.calibrations, header.shape, self.slide.mpp, self.window, pose, masks
        return hashlib.sha256(repr(facts).encode()).hexdigest()
