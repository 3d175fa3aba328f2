"""The error for a module that cannot be streamed, and the hint for an input's axes."""

from collections.abc import Sequence

#: The names of the spatial axes, by their number.
AXIS_NAMES = {1: "L", 2: "H, W", 3: "D, H, W"}


class UnstreamableError(ValueError):
    """The module cannot be streamed exactly on this image. Raised before any pixel is read."""


def axes_hint(shape: Sequence[int]) -> str:
    """Return the remedy for an input whose axes seem to be in another order, or else ""."""
    axes, shape = AXIS_NAMES[len(shape) - 2], tuple(shape)
    read = f"The input's shape, {shape}, is read as (N, C, {axes})."
    if len(shape) == 3 and shape[2] < shape[0]:
        return f"{read} For an image of shape (H, W, C), pass image.transpose(2, 0, 1)[None]."
    if len(shape) == 3:
        return f"{read} For an image of shape (C, H, W), pass image[None]."
    if shape[-1] < min(shape[1:-1]):
        order = 0, len(shape) - 1, *range(1, len(shape) - 1)
        return f"{read} If it is (N, {axes}, C), pass image.transpose{order}."
    return ""
