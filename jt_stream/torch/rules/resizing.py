"""The rule for `interpolate`. Its weights are measured from PyTorch's own kernel, axis by axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ...stream.ir.tables import BandMatrix
from ...stream.trace.planes import assembled
from ...stream.trace.recording import recording
from ...stream.trace.rules.signals_and_volumes import resized_by
from ...stream.trace.spread import LARGEST_SUMMARY
from ...stream.trace.views import MAX_BLOCK
from ..registry import Call, rule, var

_NAMES = (
    *(f"upsample_nearest{ndim}d" for ndim in (1, 2, 3)),
    *(f"_upsample_nearest_exact{ndim}d" for ndim in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)


@functools.lru_cache(256)
def _weights(
    op: Any, ndim: int, old: int, new: int, flags: Any, scale: float | None, dtype: torch.dtype
) -> BandMatrix | None:
    """Return the matrix by which an operation resizes one axis, or None if that changes nothing."""

    def resize(rows: Any, dtype: torch.dtype) -> Any:
        lines = torch.as_tensor(rows, dtype=dtype).reshape(-1, 1, *[1] * (ndim - 1), old)
        size, scales = [*[1] * (ndim - 1), new], [*[None] * (ndim - 1), scale]
        return op(lines, size, *flags, *scales).reshape(-1, new).double().numpy()

    # A ramp shows about where each output reads. Float32 coordinates may be off by a few pixels.
    centres = np.rint(resize(np.arange(old), torch.float64)[0]).astype(np.int64)
    stretch = max(old / new, 1 / (scale or math.inf), 1) if "_aa" in op.__name__ else 1
    reach = math.ceil(3 * stretch) + (old >> 22)
    # Among any `period` pixels in a row, each comb has one that is 1. So it shows one weight.
    period = 2 * reach + 1
    combs = resize(np.arange(old) % period == np.arange(period)[:, None], dtype)
    taps = centres[:, None] + np.arange(-reach, reach + 1)
    weights = combs[taps % period, np.arange(new)[:, None]] * ((taps >= 0) & (taps < old))
    firsts = np.minimum.accumulate(np.where(weights != 0, taps, old).min(1)[::-1])[::-1]
    lasts = np.maximum.accumulate(np.where(weights != 0, taps, 0).max(1))
    if old == new and np.array_equal(firsts, np.arange(old)) and np.array_equal(firsts, lasts):
        return None
    is_read = (taps >= firsts[:, None]) & (taps <= lasts[:, None])
    return BandMatrix.of(old, np.where(is_read, taps, -1), weights)


@rule(" ".join(f"{name}.default" for name in _NAMES), grows=True)
def _resize(result: Call, x: torch.Tensor, size: Sequence[int], *settings: Any) -> Any:
    ndim, dtype = len(size), getattr(torch, recording().dtype)
    axes = zip(x.shape[2:], size, settings[-ndim:], strict=True)
    with _disable_current_modes():
        tables = [
            _weights(result.op, ndim, old, new, settings[:-ndim], scale, dtype)
            for old, new, scale in axes
        ]
    y = resized_by(var(x), tables, blends="nearest" not in result.op.__name__)
    is_coarse = any(old > MAX_BLOCK * new for old, new in zip(x.shape[2:], size, strict=True))
    if is_coarse and math.prod(size) <= LARGEST_SUMMARY and not recording().masked:
        return assembled(y)  # or each of its pixels would hold back much of the image
    return y
