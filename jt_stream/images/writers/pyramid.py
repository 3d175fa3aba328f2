"""Writes a pyramidal TIFF that slide viewers open, a tile at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import BinaryIO

import tifffile

from ..base import Image, rectangles

SIDE = 256


def write_pyramid(file: BinaryIO, levels: Sequence[Image], mpp: float | None) -> None:
    """`levels` are 8-bit RGB, from the finest, which has `mpp` micrometres per pixel."""
    with tifffile.TiffWriter(file, bigtiff=True) as writer:
        for level in levels:
            _, height, width = level.shape
            density = 1e4 / mpp * width / levels[0].shape[2] if mpp else 1
            writer.write(
                (level.read(*part).transpose(1, 2, 0) for part in rectangles(height, width, SIDE)),
                shape=(height, width, 3),
                dtype="uint8",
                tile=(SIDE, SIDE),
                photometric="rgb",
                compression="jpeg",
                subfiletype=int(level is not levels[0]),
                resolution=(density, density),
                resolutionunit="centimeter" if mpp else "none",
                metadata=None,
            )
