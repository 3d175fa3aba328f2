"""`jt-stream check`."""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.check import check
from ..models import create
from ..models.own import from_file


def run(model: str, shapes: Sequence[Sequence[int]], tile: int | None, dtype: str) -> int:
    module = from_file(model) if ":" in model else create(model, in_channels=shapes[0][1])
    return int(not check(module, *shapes, tile=tile, dtype=dtype))
