"""`TensorSpec`: the type of a node's result."""

from __future__ import annotations

import math
from typing import NamedTuple

#: Of the last spatial axes.
AXIS_NAMES = "dhw"
ITEMSIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}


PLANAR, CHANNELS_LAST = "planar", "channels last"
#: With the channels last, a pixel is padded to a multiple of this many, as kernels expect.
CHANNEL_STEP = 8


def stored_channels(channels: int, memory_format: str) -> int:
    return channels + -channels % CHANNEL_STEP * (memory_format == CHANNELS_LAST)


class TensorSpec(NamedTuple):
    """A map is (samples, channels, *size). A constant or a summary has no spatial axes."""

    dtype: str
    shape: tuple[int, ...]
    is_map: bool = False
    #: How a tile lays the map out. Its `shape` has the same order in either.
    memory_format: str = PLANAR

    @property
    def size(self) -> tuple[int, ...]:
        return self.shape[2:] if self.is_map else ()

    @property
    def planes(self) -> int:
        return math.prod(self.shape[:2])

    def __str__(self) -> str:
        names = AXIS_NAMES[len(AXIS_NAMES) - len(self.size) :]
        plain = self.shape[: len(self.shape) - len(self.size)]
        sides = (f"{name}={n}" for name, n in zip(names, self.size, strict=True))
        remark = [CHANNELS_LAST] * (self.memory_format == CHANNELS_LAST)
        return f"{self.dtype}[{', '.join([*map(str, plain), *sides, *remark])}]"
