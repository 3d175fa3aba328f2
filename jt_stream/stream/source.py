"""Where a sweep gets its pixels: a Var, a NumPy array or memory map, or an opened image."""

from __future__ import annotations

import zlib
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..images.base import Image
from ..kernels.copy import normalise
from ..kernels.operands import View
from ..ops.function import cast, trainable
from .geometry import Region
from .piece import Piece

#: The dtypes that an image may have, and the value that becomes 1.
FULL_SCALE = {"uint8": 255, "uint16": 65535, "float16": 1, "float32": 1, "float64": 1}


def per_channel(name: str, values: Any, default: float) -> NDArray[np.float64]:
    """`mean` or `std`, checked, as a vector."""
    try:
        vector = np.array(default if values is None else values, np.float64).reshape(-1)
    except (TypeError, ValueError):
        vector = np.array([np.nan])
    if not np.isfinite(vector).all() or not vector.size or (name == "std" and vector.min() <= 0):
        kind = "positive" if name == "std" else "finite"
        raise ValueError(f"{name} must be a {kind} number, or one per channel, not {values!r}")
    return vector


class Source:
    """An NCHW image, with the normalisation that each tile of it gets."""

    def __init__(self, image: Any, mean: NDArray[Any], std: NDArray[Any]) -> None:
        if not isinstance(image, Image | jt.Var | np.ndarray):
            raise TypeError(
                "the image must be a jt.Var, a NumPy array or the result of js.open_image(path), "
                f"not {type(image).__name__}"
            )
        self.shape = (1, *image.shape) if isinstance(image, Image) else tuple(image.shape)
        if len(self.shape) != 4 or min(self.shape) < 1:
            raise ValueError(
                f"the image must have shape (N, C, H, W) with no empty axis, not {self.shape}. "
                "For an array of shape (H, W, C), pass image.transpose(2, 0, 1)[None]."
            )
        self.dtype = str(image.dtype) if isinstance(image, jt.Var) else image.dtype.name
        if self.dtype not in FULL_SCALE:
            raise TypeError(f"the image must be one of {', '.join(FULL_SCALE)}, not {self.dtype}")
        channels = self.shape[1]
        for name, vector in (("mean", mean), ("std", std)):
            if vector.size not in (1, channels):
                raise ValueError(
                    f"{name} has {vector.size} values, but the image, of NCHW shape {self.shape}, "
                    f"has {channels} channels"
                )
        self.scale = np.broadcast_to(1 / (std * FULL_SCALE[self.dtype]), channels)
        self._affine = np.stack([self.scale, np.broadcast_to(-mean / std, channels)], 1)
        self.var = image if isinstance(image, jt.Var) else None
        self.learns = trainable(self.var) and not jt.flags.no_grad
        self._image = image
        self._checksums: dict[Region, int] = {}

    def bind(self, var: jt.Var) -> None:
        """Read from this handle on the image Var, which the caller cannot reassign."""
        self.var = None
        self._image = cast(var, "float32") if self.dtype == "float16" else var

    def pieces(self, regions: Sequence[Region], dtype: str) -> Generator[Piece, None, None]:
        """The regions, normalised. Each is read on a thread while the caller works on the last."""
        batch, channels = self.shape[:2]
        affine = jt.array(self._affine, "float64")
        # Asked for anew in each pass: an op between the two may have moved the Var to the GPU.
        image = self._image.data if isinstance(self._image, jt.Var) else self._image
        with ThreadPoolExecutor(1, "jt_stream-reader") as reader:
            ahead = reader.submit(self._read, image, regions[0])
            for index, region in enumerate(regions):
                pixels = ahead.result()
                if index + 1 < len(regions):
                    ahead = reader.submit(self._read, image, regions[index + 1])
                piece = Piece.new(batch, channels, region, dtype)
                if region.area:
                    normalise(View.of(jt.array64(pixels)), affine, piece.view)
                yield piece

    def _read(self, image: Any, region: Region) -> NDArray[Any]:
        (top, bottom), (left, right) = region
        if isinstance(image, Image):
            pixels = image.read(top, left, *region.shape)[None]
        else:
            pixels = image[:, :, top:bottom, left:right]
        pixels = np.ascontiguousarray(pixels, "float32" if self.dtype == "float16" else self.dtype)
        checksum = zlib.crc32(pixels.data) if pixels.size else 0
        if self._checksums.setdefault(region, checksum) != checksum:
            raise RuntimeError(
                "the image changed between the forward and backward pass, which reads it again. "
                "Leave the array alone until the gradients are taken, or pass a copy."
            )
        return pixels
