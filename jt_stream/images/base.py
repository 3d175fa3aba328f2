"""What every opened image offers."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray


class Image(ABC):
    """An image file from which rectangles can be read."""

    def __init__(self, path: Path, shape: tuple[int, int, int], dtype: np.dtype[Any]) -> None:
        self.path, self.shape, self.dtype = path, shape, dtype

    def read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        """The rectangle as a new CHW array in the file's own dtype."""
        top, left, height, width = map(operator.index, (top, left, height, width))
        channels, rows, columns = self.shape
        if not (0 <= top <= top + height <= rows and 0 <= left <= left + width <= columns):
            raise ValueError(
                f"read(top={top}, left={left}, height={height}, width={width}) does not lie within "
                f"{self.path}, which has {rows} rows and {columns} columns"
            )
        if height == 0 or width == 0:
            return np.empty((channels, height, width), self.dtype)
        return self._read(top, left, height, width)

    @abstractmethod
    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]: ...

    def __repr__(self) -> str:
        return f"<image {self.path}, shape {self.shape}, {self.dtype}>"


def flatten(picture: PIL.Image.Image, background: str) -> PIL.Image.Image:
    """An RGBA or LA picture laid over a background colour."""
    flat = PIL.Image.new(picture.mode[:-1], picture.size, background)
    flat.paste(picture, mask=picture)
    return flat


def channels_first(picture: PIL.Image.Image) -> NDArray[Any]:
    bands = picture.split() if len(picture.getbands()) > 1 else [picture]
    return np.stack([np.asarray(band) for band in bands])
