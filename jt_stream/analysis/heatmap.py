"""Draws where a model looks: over a thumbnail, and at full resolution as pyramidal TIFFs."""

from __future__ import annotations

import json
import math
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ..images.base import Image
from ..images.files.atomic import replacing, write_text
from ..images.files.paged import pyramid_of, pyramid_sizes, scratch_array
from ..images.opened import Opened
from ..images.readers.array import ArrayImage
from ..images.transforms.resample import Resampled, size_within, thumbnail
from ..images.transforms.views import Mapped
from ..images.writers.maps import Style, write_map
from ..images.writers.pyramid import write_pyramid
from ..stream.plan.memory.policy import require_room
from .regions import strongest_regions
from .thumbnails import displayable

THUMBNAIL_SIDE = 768
#: The share of a heat map that is drawn in the strongest colour.
SATURATED = 0.005


class ScratchImages:
    """An image's gradient, and a pyramid of its magnitude, in unnamed scratch files.

    For a model without saliency the gradient is None.
    """

    def __init__(self, image: Opened, folder: str, has_saliency: bool = True) -> None:
        self._path, self.folder = image.path, folder
        self.gradient: Any = None
        if has_saliency:
            require_room(folder, int(4 * (image.shape[0] + 1 / 3) * math.prod(image.shape[1:])))
            self.gradient = scratch_array((1, *image.shape), np.float32, folder)

    @cached_property
    def levels(self) -> list[Image]:
        """The pyramid of the gradient's greatest magnitude over the channels."""
        gradient = ArrayImage(self._path, self.gradient[0].view)
        sizes = Mapped(gradient, lambda values: np.abs(values).max(0, keepdims=True))
        return pyramid_of(sizes, True, self.folder)


class _Heat:
    """One heat map: its pyramid `levels`, a `small` thumbnail, and its colour scale."""

    def __init__(self, levels: list[Image], small: NDArray[Any], signed: bool) -> None:
        self.levels, self.small = levels, small[0]
        top = float(np.quantile(np.abs(small), 1 - SATURATED)) or float(np.abs(small).max()) or 1.0
        self.limits = -top if signed else 0.0, top
        self.colours = matplotlib.colormaps["RdBu_r" if signed else "inferno"]

    def coloured(self, values: NDArray[Any]) -> NDArray[Any]:
        low, high = self.limits
        rgba: NDArray[Any] = self.colours((values[0] - low) / (high - low), bytes=True)
        return rgba[..., :3].transpose(2, 0, 1)


class Explanation:
    """Where a model looks in one image, with methods to draw and save it.

    `gradient` is the (C, H, W) saliency, on disk, or None for patches. `evidence` is a coarse map
    over the image: attention relative to the strongest, or else what a position adds to the class's
    score. It is None for a model that pools by itself.
    """

    def __init__(
        self, title: str, image: Image, files: ScratchImages, evidence: Any, attends: bool
    ) -> None:
        self.title, self.evidence = title, None if evidence is None else evidence[0]
        self.gradient = None if files.gradient is None else files.gradient[0].view(np.ndarray)
        self._image, self._files, self._attends = image, files, attends

    @cached_property
    def _maps(self) -> dict[str, Image]:
        maps = {} if self.gradient is None else {"saliency": self._files.levels[0]}
        if self.evidence is not None:
            name = "attention" if self._attends else "activation"
            maps[name] = ArrayImage(self._image.path, self.evidence[None].view)
        return maps

    @cached_property
    def _heats(self) -> dict[str, _Heat]:
        heats, sizes = {}, pyramid_sizes(self._image.shape[1:])
        small = size_within(sizes[0], THUMBNAIL_SIDE)
        for name, own in self._maps.items():
            if name == "saliency":
                heats[name] = _Heat(self._files.levels, thumbnail(own, THUMBNAIL_SIDE), False)
            else:
                spread: list[Image] = [Resampled(own, size) for size in sizes]
                heats[name] = _Heat(
                    spread, Resampled(own, small).read(0, 0, *small), not self._attends
                )
        return heats

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Save a thumbnail of the image, and each map over it, as one picture."""
        picture = displayable(self._image, THUMBNAIL_SIDE)
        height = min(max(3.7 * picture.shape[0] / picture.shape[1], 1.5), 8) + 0.8
        figure = Figure((13, height), layout="constrained")
        first, *others = figure.subplots(1, 1 + len(self._heats))
        first.imshow(picture)
        for axes, (name, heat) in zip(others, self._heats.items(), strict=True):
            axes.imshow(picture.mean(2), cmap="gray")
            low, high = heat.limits
            drawn = axes.imshow(heat.small, cmap=heat.colours, vmin=low, vmax=high, alpha=0.7)
            figure.colorbar(drawn, ax=axes, shrink=0.6)
            axes.set_title(name)
        first.set_title(f"{self._image.path.name}\n{self.title}", parse_math=False)
        for axes in (first, *others):
            axes.set_axis_off()
        figure.savefig(path, dpi=110)

    def write_tiffs(self, stem: str | os.PathLike[str]) -> list[Path]:
        """Save each map at the image's size, as STEM_saliency.tif and the like."""
        paths = []
        for name, heat in self._heats.items():
            paths.append(Path(f"{os.fspath(stem)}_{name}.tif"))
            levels = [[Mapped(level, heat.coloured)] for level in heat.levels]
            spacing = (mpp, mpp) if (mpp := self._image.mpp) else None
            with replacing(paths[-1]) as draft:
                write_pyramid(draft, levels, np.uint8, spacing, compression="jpeg")
        return paths

    def write_scores(self, stem: str | os.PathLike[str]) -> list[Path]:
        """Save each map's raw float32 values, as STEM_saliency_scores.tif and the like."""
        paths = [Path(f"{os.fspath(stem)}_{name}_scores.tif") for name in self._maps]
        for path, own in zip(paths, self._maps.values(), strict=True):
            write_map(path, [own], self._image, Style(own.dtype), self._files.folder)
        return paths

    def write_geojson(self, path: str | os.PathLike[str]) -> None:
        """Save the regions of the strongest evidence, or else saliency, as QuPath's annotations."""
        name = list(self._maps)[-1]
        values = self._heats[name].small if self.evidence is None else self.evidence
        write_text(Path(path), json.dumps(strongest_regions(values, self._image, name)))
