"""Checks an image or a target, and makes the `Source` that reads it."""

from __future__ import annotations

from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...images.base import STREAMED_DTYPES, full_scale
from ...images.opened import Opened
from ..errors import AXIS_NAMES, axes_hint
from ..storage.source import Source, dtype_of, shape_of, with_axis


def _require_pixels(name: str, pixels: Any) -> None:
    if not isinstance(pixels, Opened | jt.Var | np.ndarray):
        raise TypeError(
            f"the {name} must be a jt.Var, a NumPy array or the result of js.open_image(path) "
            f"or js.open_volume(path), not {type(pixels).__name__}"
        )


def image_source(name: str, image: Any, mean: NDArray[Any], std: NDArray[Any]) -> Source:
    _require_pixels(name, image)
    shape, dtype = shape_of(image), dtype_of(image)
    if len(shape) - 2 not in AXIS_NAMES or min(shape) < 1:
        raise ValueError(
            f"the {name} must have shape (N, C, H, W), (N, C, D, H, W) or (N, C, L) with no empty "
            f"axis, not {shape}. For one grey image, pass image[None, None]."
        )
    if dtype not in STREAMED_DTYPES:
        raise TypeError(f"the {name} must be one of {', '.join(STREAMED_DTYPES)}, not {dtype}")
    for role, vector in (("mean", mean), ("std", std)):
        if vector.size not in (1, shape[1]):
            raise ValueError(
                f"{role} has {vector.size} values, but the {name} has {shape[1]} channels. "
                + (axes_hint(shape) or f"Give {role} one value for each, or one for all.")
            )
    if "int" in dtype and (np.abs(mean).max() > 1 or np.abs(std).max() > 2):
        white = full_scale(np.dtype(dtype))
        raise ValueError(
            f"the {name} is {dtype}, which is divided by {white} before mean and std apply, so "
            f"mean={mean.tolist()} and std={std.tolist()} cannot be meant. Divide both by "
            f"{white}, or pass the {name} as float32."
        )
    return Source(name, image, 1 / (std * full_scale(np.dtype(dtype))), -mean / std)


def target_source(target: Any, ndim: int) -> Source:
    """Check a target, and return a source that reads its values unscaled."""
    _require_pixels("target", target)
    shape, dtype = shape_of(target), dtype_of(target)
    ndims = (ndim,) if isinstance(target, Opened) else (ndim, ndim - 1)
    if len(shape) - 2 not in ndims or min(shape) < 1:
        size = AXIS_NAMES[ndim]
        raise ValueError(
            f"the target must have shape (N, {size}) or (N, C, {size}) with no empty axis, not "
            f"{shape}. For one mask of shape ({size}), pass mask[None]."
        )
    if not dtype.startswith(("bool", "int", "uint", "float")):
        raise TypeError(f"the target must hold integers, floats or booleans, not {dtype}")
    return Source("target", target if len(shape) == ndim + 2 else with_axis(target, 1))
