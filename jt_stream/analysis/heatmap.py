"""Draws where a model looks: over a thumbnail, and at full resolution as pyramidal TIFFs."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ..images.array import ArrayImage
from ..images.base import Image, rectangles
from ..images.opened import Opened
from ..images.pyramid import SIDE, write_pyramid
from ..images.resample import Resampled, thumbnail
from ..images.views import Mapped
from ..stream.plan.memory.policy import require_room

THUMBNAIL_SIDE, PIECE = 768, 1024
#: The share of a heat map that is drawn in the strongest colour.
SATURATED = 0.005


class _Paged(np.ndarray):
    """A memory map that gives its pages back after each assignment, so that it takes no memory."""

    mapping: mmap.mmap | None = None

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        self.release()

    def release(self) -> None:
        if self.mapping is not None:
            self.mapping.madvise(mmap.MADV_DONTNEED)


class _OnDisk(ArrayImage):
    def __init__(self, path: Path, array: _Paged) -> None:
        super().__init__(path, lambda: array.reshape(array.shape[-3:]).view(np.ndarray))
        self._array = array

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        pixels = super()._read(top, left, height, width)
        self._array.release()
        return pixels


class ScratchImages:
    """An image's gradient, and the pyramid of its size, in files without names."""

    def __init__(self, image: Opened, folder: str) -> None:
        require_room(folder, int(4 * (image.shape[0] + 1 / 3) * math.prod(image.shape[1:])))
        self._path, self._folder = image.path, folder
        self.gradient = self._array((1, *image.shape))

    def _array(self, shape: tuple[int, ...]) -> _Paged:
        with tempfile.TemporaryFile(dir=self._folder) as file:
            os.posix_fallocate(
                file.fileno(), 0, 4 * math.prod(shape)
            )  # or a full disk would kill us
            mapping = mmap.mmap(file.fileno(), 0)
        array = np.frombuffer(mapping, np.float32).reshape(shape).view(_Paged)
        array.mapping = mapping
        return array

    @cached_property
    def levels(self) -> list[Image]:
        """Of the gradient's greatest magnitude over the channels, each made from the one before."""
        gradient = _OnDisk(self._path, self.gradient)
        levels: list[Image] = [
            Mapped(gradient, lambda values: np.abs(values).max(0, keepdims=True))
        ]
        for size in _halvings(gradient.shape[1:])[1:]:
            source, array = Resampled(levels[-1], size), self._array((1, *size))
            for top, left, height, width in rectangles(*size, PIECE):
                array[:, top : top + height, left : left + width] = source.read(
                    top, left, height, width
                )
            levels.append(_OnDisk(self._path, array))
        levels[0]._coarser = levels[1:]
        return levels


def _halvings(size: tuple[int, int]) -> list[tuple[int, int]]:
    sizes = [size]
    while max(sizes[-1]) > SIDE:
        sizes.append((-(-sizes[-1][0] // 2), -(-sizes[-1][1] // 2)))
    return sizes


def displayable(image: Image, side: int) -> NDArray[Any]:
    """A thumbnail as RGB. Anything but 8-bit RGB is stretched, from its first three channels."""
    pixels = thumbnail(image, side)
    if pixels.shape[0] == 3 and pixels.dtype == np.uint8:
        return pixels.transpose(1, 2, 0)
    bands = np.nan_to_num(pixels[:3] if len(pixels) >= 3 else pixels[[0, 0, 0]]).astype(float)
    low, high = np.percentile(bands, (0.5, 99.5), (1, 2), keepdims=True)
    return ((bands - low) / np.where(high > low, high - low, 1)).clip(0, 1).transpose(1, 2, 0)


class _Heat:
    """A map at each size of a pyramid, and its colours."""

    def __init__(self, levels: list[Image], small: NDArray[Any], signed: bool) -> None:
        self.levels, self.small = levels, small[0]
        top = float(np.quantile(np.abs(small), 1 - SATURATED)) or float(np.abs(small).max()) or 1.0
        self.limits = -top if signed else 0.0, top
        self.colours = matplotlib.colormaps["RdBu_r" if signed else "inferno"]

    def coloured(self, values: NDArray[Any]) -> NDArray[Any]:
        low, high = self.limits
        return self.colours((values[0] - low) / (high - low), bytes=True)[..., :3].transpose(
            2, 0, 1
        )


class Explanation:
    """`gradient` is the (C, H, W) saliency, on disk. `evidence` has one value per feature position:
    attention relative to the strongest, or else what the position adds to the class's score."""

    def __init__(
        self, title: str, image: Image, files: ScratchImages, evidence: NDArray[Any], attends: bool
    ) -> None:
        self.title, self.evidence = title, evidence[0]
        self.gradient = files.gradient[0].view(np.ndarray)
        self._image, self._files, self._attends = image, files, attends

    @cached_property
    def _heats(self) -> dict[str, _Heat]:
        levels, coarse = self._files.levels, ArrayImage(self._image.path, self.evidence[None].view)
        small: Any = thumbnail(levels[0], THUMBNAIL_SIDE)
        spread: list[Image] = [Resampled(coarse, level.shape[1:]) for level in levels]
        evidence = Resampled(coarse, small.shape[1:]).read(0, 0, *small.shape[1:])
        return {
            "saliency": _Heat(levels, small, signed=False),
            "attention" if self._attends else "activation": _Heat(
                spread, evidence, not self._attends
            ),
        }

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Save the slide, and each map over it, as one picture."""
        slide = displayable(self._image, THUMBNAIL_SIDE)
        figure = Figure(
            (13, min(max(3.7 * slide.shape[0] / slide.shape[1], 1.5), 8) + 0.8),
            layout="constrained",
        )
        first, *others = figure.subplots(1, 3)
        first.imshow(slide)
        for axes, (name, heat) in zip(others, self._heats.items(), strict=True):
            axes.imshow(slide.mean(2), cmap="gray")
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
            with paths[-1].open("wb") as file:
                write_pyramid(
                    file, [Mapped(level, heat.coloured) for level in heat.levels], self._image.mpp
                )
        return paths
