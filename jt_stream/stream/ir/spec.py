"""`TensorSpec`: the type of a node's result."""

from __future__ import annotations

import math
from typing import NamedTuple

#: Of the last spatial axes.
AXIS_NAMES = "dhw"
ITEMSIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}


class TensorSpec(NamedTuple):
    """A map is (samples, channels, *size). A constant or a summary has no spatial axes."""

    dtype: str
    shape: tuple[int, ...]
    is_map: bool = False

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
        return f"{self.dtype}[{', '.join([*map(str, plain), *sides])}]"
