"""Writers of georeferenced files."""

import numpy as np
import rasterio

UTM = "EPSG:32633"
#: Pixels of 10 m, from a corner in central Europe.
GRID = rasterio.Affine(10, 0, 400_000, 0, -10, 5_600_000)


def write_scene(path, pixels, transform=GRID, crs=UTM, names=(), mask=None, **profile):
    pixels = pixels.reshape(-1, *pixels.shape[-2:])
    count, height, width = pixels.shape
    profile = {"driver": "GTiff", "dtype": pixels.dtype, "transform": transform} | profile
    with rasterio.open(
        path, "w", count=count, height=height, width=width, crs=crs, **profile
    ) as file:
        file.write(pixels)
        for band, name in enumerate(names, 1):
            file.set_band_description(band, name)
        if mask is not None:
            file.write_mask(mask)
    return path


def land(seed, size=(96, 200)):
    """Four bands of 16 bits, and labels 10, 20 and 30 in squares that the bands tell apart."""
    rng = np.random.default_rng(seed)
    classes = np.kron(rng.integers(3, size=np.floor_divide(size, 12) + 1), np.ones((12, 12), int))
    classes = classes[: size[0], : size[1]]
    means = np.array([[900, 2500, 1200], [1500, 900, 3000], [800, 800, 800], [3000, 1000, 2000]])
    bands = means[:, classes] + rng.normal(0, 150, (4, *size))
    return bands.astype(np.uint16), (10 + 10 * classes).astype(np.uint8)
