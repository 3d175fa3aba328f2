"""Pixels that lie uncompressed in a file: .npy, and the plainest TIFFs."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import MAX_CHANNELS, Image, damaged


class ArrayImage(Image):
    """`pixels()` gives a CHW array. A memory map is made anew each time, so none stays resident."""

    def __init__(self, path: Path, pixels: Callable[[], NDArray[Any]]) -> None:
        array = pixels()
        super().__init__(path, array.shape, array.dtype.newbyteorder("="))
        self._pixels = pixels

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        return np.array(
            self._pixels()[:, top : top + height, left : left + width], self.dtype, order="C"
        )


def open_npy(path: Path, start: bytes) -> list[Image]:
    if not start.startswith(b"\x93NUMPY"):
        return []

    def pixels() -> NDArray[Any]:
        try:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError, SyntaxError, TokenError) as error:
            raise damaged(path, error) from error
        return _channels_first(path, array)

    return [ArrayImage(path, pixels)]


def _channels_first(path: Path, array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 2:
        array = array[None]
    elif array.ndim == 3 and array.shape[2] < array.shape[0]:
        array = array.transpose(2, 0, 1)
    clear = array.ndim == 3 and (len(array) == 1 or len(array) < min(array.shape[1:]))
    if not clear or len(array) > MAX_CHANNELS or array.dtype.kind not in "buif":
        raise ValueError(
            f"{path} holds {array.dtype} of shape {array.shape}. An image is numbers of shape "
            "(H, W), (C, H, W) or (H, W, C), with fewer channels than rows and columns."
        )
    return array
