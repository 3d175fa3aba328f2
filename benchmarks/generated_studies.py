"""Generated images and labels for segmentation benchmarks. Each follows from its seed."""

import numpy as np
from scipy import ndimage

#: The reflectance in six bands of crops, forest, water, bare soil and a roof.
SPECTRA = np.array(
    [
        [0.05, 0.08, 0.07, 0.35, 0.22, 0.12],
        [0.03, 0.05, 0.03, 0.28, 0.14, 0.06],
        [0.06, 0.06, 0.04, 0.03, 0.02, 0.01],
        [0.10, 0.14, 0.18, 0.25, 0.32, 0.26],
        [0.12, 0.15, 0.18, 0.23, 0.28, 0.25],
    ]
)


def _smooth(rng, size, scale):
    """Draw a field of deviation 1 whose features are about `scale` pixels wide."""
    field = np.fft.ifftn(ndimage.fourier_gaussian(np.fft.fftn(rng.normal(size=size)), scale)).real
    return (field - field.mean()) / field.std()


def scene(seed, side=512):
    """Return six bands of uint16, and labels: 0 fields, 1 forest, 2 water and 3 buildings.

    Land cover comes in regions as large as a crop. Buildings are 2 to 6 pixels a side, cover about
    0.5%, and have nearly the colour of bare fields and of the roads, which count as fields.
    """
    rng, size = np.random.default_rng(seed), (side, side)
    cover = np.where(_smooth(rng, size, 12) > 0.8, 3, 0)
    cover[_smooth(rng, size, 40) > 0.5] = 1
    cover[_smooth(rng, size, 50) > 1.0] = 2
    cover[(np.abs(_smooth(rng, size, 45)) < 0.02) & (cover != 2)] = 3
    labels, shade = np.where(cover == 3, 0, cover), np.ones(size)
    places = np.argwhere((_smooth(rng, size, 25) > 0.3) & (labels == 0))
    for top, left in rng.choice(places, side * side // 3000):
        height, width = rng.integers(2, 7, 2)
        part = np.s_[top : top + height, left : left + width]
        cover[part], labels[part], shade[part] = 4, 3, rng.uniform(0.8, 1.3)
    light = rng.uniform(0.9, 1.1) * shade * (1 + 0.08 * _smooth(rng, size, 2))
    bands = ndimage.gaussian_filter(SPECTRA[cover].transpose(2, 0, 1) * light, (0, 0.7, 0.7))
    bands += rng.normal(0, 0.015, bands.shape)
    return (bands * 10_000 + 1000).clip(1).astype(np.uint16), labels.astype(np.uint8)


def scan(seed, size=(24, 40, 40)):
    """Return an MRI-like scan, and labels: 1 for an organ, and 2 for a tumour in it.

    The tumour has about 30 to 160 voxels, and is three deviations of the noise brighter than its
    organ. Each scan has its own gain.
    """
    rng, places = np.random.default_rng(seed), np.indices(size).T

    def ball(centre, radii):
        return ((((places - centre) / radii) ** 2).sum(-1) < 1).T

    organ = ball(np.multiply(size, rng.uniform(0.4, 0.6, 3)), np.multiply(size, 0.3))
    tumour = ball(rng.choice(np.argwhere(organ)), rng.uniform(2, 3.4))
    values = 10 + _smooth(rng, size, 4) + 4 * (organ | tumour) + 3 * tumour + rng.normal(size=size)
    return np.float32(values * 10 ** rng.uniform(1, 3)), np.where(tumour, 2, organ).astype(np.uint8)
