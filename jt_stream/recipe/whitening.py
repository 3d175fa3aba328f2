"""A first convolution that decorrelates the pixels of each patch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jittor as jt
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ..ops.arguments import integers
from ..ops.function import from_numpy
from .batches import Batches

#: The patches that are enough for the covariance, and the values that are summed at a time.
ENOUGH, CHUNK = 2_000_000, 2**22


def whitening_conv(images: Any, size: int = 3, eps: float = 1e-2) -> jt.nn.Conv:
    """Return a frozen whitening convolution to C x size x size channels, padded by `size // 2`.

    Its filters are the eigenvectors of the patches' covariance, from the largest eigenvalue down,
    each divided by `sqrt(eigenvalue + eps)`. Its bias subtracts the mean patch. `images` is an NCHW
    array or Var as the network will see it, or `Batches`.
    """
    (size,) = integers("size", size, (1,), least=1)
    if not eps > 0:
        raise ValueError(f"eps must be positive, not {eps}")
    count, total, products = 0, np.zeros(1), np.zeros(1)
    for patches in _patches(images, size):
        count += len(patches)
        total, products = total + patches.sum(0), products + patches.T @ patches
        if count >= ENOUGH:
            break
    mean = total / count
    values, vectors = np.linalg.eigh(products / count - np.outer(mean, mean))
    filters = (vectors / np.sqrt(np.maximum(values, 0) + eps)).T[::-1]
    layer = jt.nn.Conv(len(filters) // size**2, len(filters), size, padding=size // 2)
    layer.weight = from_numpy(filters.reshape(tuple(layer.weight.shape)), "float32").stop_grad()
    layer.bias = from_numpy(-filters @ mean, "float32").stop_grad()
    return layer


def _patches(images: Any, size: int) -> Iterator[NDArray[np.float64]]:
    """Yield all size x size patches of the images, a chunk at a time, one patch to a row."""
    parts = [images]
    if isinstance(images, Batches):
        parts = (x for x, _ in images._pass(images.epoch, range(len(images))))  # type: ignore[assignment]
    for part in parts:
        array = part.numpy() if isinstance(part, jt.Var) else np.asarray(part)
        are_images = array.ndim == 4 and array.dtype.kind == "f" and array.size > 0
        if not are_images or min(array.shape[2:]) < size:
            raise ValueError(
                f"whitening takes normalised float images (N, C, H, W) of at least {size} a side, "
                f"not {array.dtype} {array.shape}"
            )
        step = max(CHUNK // (array[0].size * size**2), 1)
        for start in range(0, len(array), step):
            axes: Any = 2, 3
            windows = sliding_window_view(array[start : start + step], (size, size), axes)
            by_position = windows.transpose(0, 2, 3, 1, 4, 5)
            yield by_position.reshape(-1, array.shape[1] * size**2).astype(float)
