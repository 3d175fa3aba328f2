"""`TensorSpec`: the type of a node's result."""

from __future__ import annotations

import math
from typing import NamedTuple

#: The names of the spatial axes. A 2-D map has the last two.
AXIS_NAMES = "dhw"
ITEMSIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
PLANAR, CHANNELS_LAST = "planar", "channels last"
#: A channels-last map pads its channels to a multiple of this number, as the kernels expect.
CHANNEL_STEP = 8


def stored_channels(channels: int, memory_format: str) -> int:
    return channels + -channels % CHANNEL_STEP * (memory_format == CHANNELS_LAST)


class TensorSpec(NamedTuple):
    """A dtype and a shape. A map is (samples, channels, *size); other results have no `size`."""

    dtype: str
    shape: tuple[int, ...]
    is_map: bool = False
    #: How a tile stores the map. `shape` has the same order in both formats.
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
