"""The size of an image's or a volume's pixels, in the unit that its field uses."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .opened import Opened
from .readers.geodata import EARTH_RADIUS, georeference_of
from .volumes.base import Volume

UNITS = MILLIMETRES, MICROMETRES, METRES, PIXELS = ("mm", "\u00b5m", "m", "pixels")


def pixel_size(opened: Opened) -> tuple[Sequence[float], str]:
    """Return the distance between pixels along each axis, and its unit."""
    if isinstance(opened, Volume):
        return (opened.spacing, MILLIMETRES) if opened.spacing else ((1, 1, 1), PIXELS)
    if (place := georeference_of(opened)) and place.crs:
        steps = place.matrix[:2, 1::-1] * place.crs.units_factor[1]
        if place.crs.is_geographic:  # in radians, and a degree of longitude shrinks with latitude
            middle = place.matrix[1] @ [opened.shape[2] / 2, opened.shape[1] / 2, 1]
            steps = steps * EARTH_RADIUS * [[np.cos(middle * place.crs.units_factor[1])], [1]]
        return np.linalg.norm(steps, axis=0).tolist(), METRES
    return (opened._spacing, MICROMETRES) if opened._spacing else ((1, 1), PIXELS)
