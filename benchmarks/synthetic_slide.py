"""A slide of any size, with five irregular pieces of the real slide's tissue on a fifth of it."""

from pathlib import Path

import numpy as np
import tifffile

import jt_stream as js

REAL = Path(__file__).parents[2] / "shared/data/cmu_small_region.svs"
TILE, SHRINK, SHARE = 256, 32, 0.2
CENTRES = (0.22, 0.2), (0.25, 0.72), (0.52, 0.47), (0.8, 0.23), (0.76, 0.78)


def outline(cells, rng):
    """Return a mask of the pieces of tissue, whose radius varies with the direction."""
    down, across = (np.indices((cells, cells)) + 0.5) / cells
    distances = []
    for y, x in CENTRES:
        angle = np.arctan2(down - y, across - x)
        waves = sum(0.4 / k * np.cos(k * angle + rng.uniform(0, 7)) for k in (2, 3, 5, 8, 13))
        distances.append(np.hypot(down - y, across - x) / (1 + waves))
    nearest = np.min(distances, 0)
    return nearest < np.quantile(nearest, SHARE)


def write(path, side):
    """Write a JPEG-tiled TIFF with two coarser levels. No two tiles of tissue are alike."""
    rng, real = np.random.default_rng(0), js.open_image(REAL)
    tissue = real.read(1900, 750, 1000, 600).transpose(1, 2, 0)
    glass = real.read(1900, 100, TILE, TILE).transpose(1, 2, 0)
    inside, step = outline(side // SHRINK, rng), TILE // SHRINK
    small = np.empty((side // 4, side // 4, 3), np.uint8)

    def tiles():
        for i, j in np.ndindex(side // TILE, side // TILE):
            cells, tile = np.s_[i * step : (i + 1) * step, j * step : (j + 1) * step], glass
            if inside[cells].any():
                top, left = rng.integers(np.array(tissue.shape[:2]) - TILE)
                piece = tissue[top : top + TILE, left : left + TILE] * rng.uniform(
                    0.85, 1, 3
                ).astype(np.float32)
                shown = inside[cells].repeat(SHRINK, 0).repeat(SHRINK, 1)
                tile = np.where(shown[..., None], piece.astype(np.uint8), glass)
            small[i * TILE // 4 :, j * TILE // 4 :][: TILE // 4, : TILE // 4] = tile[::4, ::4]
            yield tile

    settings = {"tile": (TILE, TILE), "photometric": "rgb", "compression": "jpeg", "metadata": None}
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        writer.write(tiles(), shape=(side, side, 3), dtype="uint8", **settings)
        for level in (small, small[::4, ::4]):
            writer.write(level, subfiletype=1, **settings)
