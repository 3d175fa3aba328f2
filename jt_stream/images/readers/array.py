"""Images that are arrays, in memory or in a .npy file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base import MAX_CHANNELS, Choices, Coding, Image, Raster, damaged

#: An axis that is this many times shorter than both others is taken for the channels.
FEWER = 2


class ArrayImage(Image):
    """The CHW array that `pixels()` returns. Each read calls it, so no mapped page stays."""

    def __init__(self, path: Path, pixels: Callable[[], NDArray[Any]]) -> None:
        array = pixels()
        super().__init__(path, array.shape, array.dtype.newbyteorder("="))
        self._pixels = pixels

    def bands(self) -> list[Image]:
        return [ArrayImage(self.path, band[None].view) for band in self._pixels()]

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        return np.array(
            self._pixels()[:, top : top + height, left : left + width], self.dtype, order="C"
        )


def doubt_axis(path: Path, shape: Sequence[int], choices: Choices) -> None:
    choices.doubt(
        f"{path} holds an array of shape {tuple(shape)}, whose channels could come first or last. "
        f"Pass channel_axis=0 (--channel-axis 0) for {shape[0]} channels, or -1 for {shape[-1]}."
    )


def map_npy(path: Path) -> Any:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError, SyntaxError, TokenError) as error:
        raise damaged(path, error) from error


def open_npy(path: Path, start: bytes, choices: Choices) -> Raster | None:
    if not start.startswith(b"\x93NUMPY"):
        return None

    def load() -> Any:
        array = map_npy(path)
        return array[0] if array.ndim == 4 and len(array) == 1 else array

    axis = _channel_axis(path, load(), choices)
    image = ArrayImage(path, lambda: np.moveaxis(np.atleast_3d(load()), axis, 0))
    return Raster([image], Coding(alpha=bool(choices.alpha) and image.shape[0] in (2, 4)))


def _channel_axis(path: Path, array: NDArray[Any], choices: Choices) -> int:
    shape, chosen = array.shape, choices.channel_axis
    if array.dtype.kind in "buif" and len(shape) == 2:
        return -1
    if array.dtype.kind in "buif" and len(shape) == 3:
        if chosen is not None:
            return chosen
        axis = -1 if shape[2] < shape[0] else 0
        channels, side = shape[axis], min(shape[1], shape[-1 - axis])
        if channels == 1 or channels < min(side, MAX_CHANNELS + 1):
            if channels > 1 and FEWER * channels > side:
                doubt_axis(path, shape, choices)
            return axis
    raise ValueError(
        f"{path} holds {array.dtype} of shape {shape}. An image is numbers of shape (H, W), "
        "(C, H, W) or (H, W, C), with fewer channels than rows and columns unless channel_axis "
        "(--channel-axis) is 0 or -1."
    )
