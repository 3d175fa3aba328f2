"""The strongest regions of a map of evidence, as GeoJSON that QuPath imports."""

from __future__ import annotations

from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from ..images.base import Image
from ..images.regions.shapes import to_qupath

#: The share of the positions with positive evidence that form regions, and the most regions kept.
STRONGEST, MOST_REGIONS = 0.1, 20


def strongest_regions(evidence: NDArray[Any], image: Image, name: str) -> dict[str, Any]:
    """Return a FeatureCollection of annotations of the class `name`, the highest peak first."""
    from scipy import ndimage  # slow to import

    positive = evidence[evidence > 0]
    least = np.quantile(positive, 1 - STRONGEST, method="lower") if positive.size else np.inf
    numbers, count = ndimage.label(evidence >= least)
    peaks = np.atleast_1d(ndimage.maximum(evidence, numbers, np.arange(1, count + 1)))
    matrix = to_qupath(image) @ np.diag([*np.divide(image.shape[1:], evidence.shape)[::-1], 1])
    features = []
    for place, index in enumerate(np.argsort(-peaks, kind="stable")[:MOST_REGIONS], 1):
        rows, columns = np.nonzero(numbers == index + 1)
        area = shapely.union_all(shapely.box(columns, rows, columns + 1, rows + 1)).simplify(0)
        moved = shapely.transform(area, lambda p: (p @ matrix[:2, :2].T + matrix[:2, 2]).round(2))
        values = evidence[rows, columns]
        properties = {
            "objectType": "annotation",
            "name": f"region {place}",
            "classification": {"name": name, "color": [220, 40, 40]},
            "measurements": {"peak": float(values.max()), "mean": float(values.mean())},
        }
        geometry = shapely.geometry.mapping(moved)
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    return {"type": "FeatureCollection", "features": features}
