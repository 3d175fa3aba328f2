"""A data set that stays on the device, and is shuffled and augmented there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..images.base import full_scale
from ..kernels.movement.batches import batch
from ..ops.arguments import integers, per_channel
from ..ops.function import from_numpy


class Batches:
    """Yields `(images, labels)` as Vars, with a new order and new augmentation in each pass.

    `images` is (N, C, H, W), and becomes float32 `(x - mean) / std`; uint8 is first divided by 255.
    `crop` pads by reflection and cuts the old size out at random, `flip` mirrors half the images,
    and `cutout` sets a square of that side to zero. With `shuffle`, a last short batch is left out.
    """

    def __init__(
        self,
        images: NDArray[Any],
        labels: NDArray[Any],
        size: int,
        *,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        shuffle: bool = False,
        crop: int = 0,
        flip: bool = False,
        cutout: int = 0,
        seed: int = 0,
    ) -> None:
        images, labels = np.asarray(images), np.asarray(labels)
        if images.ndim != 4 or not images.size or labels.shape[:1] != images.shape[:1]:
            raise ValueError(
                f"images must be (N, C, H, W) with one label each, not {images.shape} with "
                f"labels of shape {labels.shape}"
            )
        are_pixels = images.dtype == np.uint8 or images.dtype.kind == "f"
        if not are_pixels or labels.dtype.kind not in "iubf":
            raise TypeError(
                f"images must be uint8 or float and labels numbers, not {images.dtype} and "
                f"{labels.dtype}"
            )
        count, channels, *self._sides = images.shape
        (self._size,) = integers("size", size, (1,), least=1)
        if shuffle and self._size > count:
            raise ValueError(f"{count} images do not fill one batch of {size}")
        (self._crop,) = integers("crop", crop, (1,), least=0)
        (self._cutout,) = integers("cutout", cutout, (1,), least=0)
        if max(self._crop, self._cutout) >= min(self._sides):
            raise ValueError(f"crop and cutout must be less than the sides of NCHW {images.shape}")
        shift, spread = per_channel("mean", mean, 0), per_channel("std", std, 1)
        if {shift.size, spread.size} - {1, channels}:
            raise ValueError(
                f"mean and std need one value, or one per channel of NCHW {images.shape}"
            )
        affine = np.empty((channels, 2))
        affine[:, 0], affine[:, 1] = 1 / (spread * full_scale(images.dtype)), -shift / spread
        self._affine = from_numpy(affine, "float64")
        self._images = from_numpy(images, "uint8" if images.dtype == np.uint8 else "float32")
        self._labels = labels.astype("float32" if labels.dtype.kind == "f" else "int32")
        self._shuffle, self._flip, self._seed = shuffle, flip, seed
        #: The number of the next pass, which seeds it together with `seed`. Set it to resume.
        self.epoch = 0

    def __len__(self) -> int:
        count = len(self._labels)
        return count // self._size if self._shuffle else -(-count // self._size)

    def __iter__(self) -> Iterator[tuple[jt.Var, jt.Var]]:
        self.epoch += 1
        return self._pass(self.epoch - 1, range(len(self)))

    def examples(self) -> Iterator[tuple[jt.Var, jt.Var]]:
        """Yield the first and the last batch of the next pass, without advancing `epoch`."""
        return self._pass(self.epoch, (0, len(self) - 1))

    def _pass(self, epoch: int, numbers: Sequence[int]) -> Iterator[tuple[jt.Var, jt.Var]]:
        rng, count = np.random.default_rng([self._seed, epoch]), len(self._labels)
        order = rng.permutation(count) if self._shuffle else np.arange(count)
        columns = (
            order,
            *rng.integers(-self._crop, self._crop + 1, (2, count)),
            rng.integers(0, 1 + bool(self._flip), count),
            *(rng.integers(0, side - self._cutout + 1, count) for side in self._sides),
        )
        draws = from_numpy(np.stack(columns, 1), "int32")
        labels = from_numpy(self._labels[order], self._labels.dtype.name).stop_grad()
        for first in (number * self._size for number in numbers):
            size = min(self._size, count - first)
            x = batch(self._images, draws, first, size, self._affine, self._cutout)
            yield x, labels[first : first + size].stop_grad()
