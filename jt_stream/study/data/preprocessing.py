"""What a run expects of its images, and how it opens them."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from ...images import Image, open_at, open_levels
from ...images.band_files import band_names
from ...images.base import STREAMED_DTYPES, Choices, full_scale
from ...images.features import FeatureFile
from ...images.opened import Opened, cropped, windows
from ...images.readers.geodata import metres_per_pixel
from ...images.transforms.resample import MOST_ENLARGEMENT, at_resolution, scaled
from ...images.volumes import is_only_a_volume, open_volume
from ...images.volumes.arrays import grid_of
from .labels import Item
from .statistics import Infos, ItemInfo
from .volumes import ALIKE, VolumeReader

#: The mean and std of images that are not 8-bit RGB come from pieces of this many items.
SAMPLED = 32
#: By the number of axes, the side of those pieces and their number in each item.
PIECES = {2: (256, 16), 3: (128, 8)}
#: The output stride of every backbone.
STRIDE = 32
#: Scenes whose pixels differ by less than this factor on the ground, as by latitude, are alike.
ALIKE_ON_EARTH = 1.25


class Reader(NamedTuple):
    """Opens a run's items, and brings them to one resolution."""

    mpp: float | None
    level: int | None
    choices: Choices
    #: How volumes are read, or None for a run on 2-D images.
    scans: VolumeReader | None
    #: Whether a scene or a scan that is unlike the others is brought to their grid.
    resamples: bool = True
    #: The median pixel size of the run's slides in micrometres, and of its scenes in metres.
    seen_mpp: float | None = None
    metres: float | None = None
    #: For a run on stored features, how many each patch has, or 0 until that is known.
    features: int | None = None

    @property
    def noun(self) -> str:
        """The user's word for an item, as messages say it."""
        if self.scans or self.metres:
            return "scan" if self.scans else "scene"
        return "slide" if self.mpp or self.seen_mpp or self.features is not None else "image"

    @property
    def spacing(self) -> Sequence[float] | None:
        """The spacing of the run's volumes, if it is known."""
        return self.scans.spacing or self.scans.seen_spacing if self.scans else None

    def fitted(self, items: Sequence[Item]) -> Reader:
        """Return a reader for these items' median resolution. Bad files are reported later."""
        mpps, metres, grids, widths = [], [], [], []
        for item in tqdm(items, "finding resolutions", leave=False, delay=2, disable=None):
            with contextlib.suppress(OSError, ValueError):
                if self.features is not None:
                    widths.append(FeatureFile(item.path).width)
                elif self.scans:
                    grids.append(grid_of(open_volume(item.path, raw=True)))
                else:
                    image = self._at_level(item)
                    mpps.append(image.mpp if self.resamples and not self.mpp else None)
                    metres.append(metres_per_pixel(image))
        if widths:
            return self._replace(features=statistics.mode(widths))
        scans = self.scans and self.scans.fitted(grids, self.resamples)
        return self._replace(scans=scans, seen_mpp=_median(mpps), metres=_median(metres))

    def open(self, item: Item) -> Opened:
        if self.features is not None:
            return self._open_features(item)
        if self.scans:
            return self.scans.open(item.image_files, self.choices, self.resamples)
        if is_only_a_volume(item.path):
            raise ValueError(
                f"{item.path} is a volume or a folder. For volumes, pass --model resnet18_3d, or "
                "unet3d to segment them."
            )
        image = self._at_level(item)
        metres, usual = metres_per_pixel(image), self.metres
        if not (metres and usual and max(metres / usual, usual / metres) >= ALIKE_ON_EARTH):
            return usable(image)
        unlike = (
            f"{item.path} has pixels of {metres:.3g} m, and most scenes of this run {usual:.3g} m"
        )
        if not self.resamples:
            warnings.warn(f"{unlike}. The run does not resample.", stacklevel=2)
        elif metres / usual > MOST_ENLARGEMENT:
            raise ValueError(f"{unlike}. That is too coarse to be brought to theirs.")
        return usable(scaled(image, metres / usual) if self.resamples else image)

    def _open_features(self, item: Item) -> FeatureFile:
        if item.bands:
            raise ValueError(
                f"{item.name} lists several files. Give each a row, with --bag patient."
            )
        if (file := FeatureFile(item.path)).width != self.features:
            raise ValueError(
                f"{item.path} has {file.width} features for each patch, and this run takes "
                f"{self.features}. All files must come from one encoder."
            )
        return file

    def _at_level(self, item: Item) -> Image:
        files, choices = item.image_files, self.choices._replace(assumed_mpp=item.mpp)
        if self.seen_mpp is None:
            return open_at(files, self.level, self.mpp, choices)
        levels = open_levels(files, choices)
        if levels[0].mpp is None:
            return open_at(files, self.level, None, choices) if self.level else levels[0]
        alike = (x for x in levels if x.mpp and abs(x.mpp / self.seen_mpp - 1) <= ALIKE)
        return next(alike, None) or at_resolution(levels[0], self.seen_mpp)


def _median(sizes: Sequence[float | None]) -> float | None:
    return statistics.median_high(stated) if (stated := list(filter(None, sizes))) else None


@dataclass(frozen=True)
class Preprocessing:
    """The channels, dtype, normalisation and resolution of a run's images, as run.json has them."""

    channels: int
    dtype: str
    #: `mean` and `std` are empty until the run starts, if they are to come from the weights.
    mean: Sequence[float]
    std: Sequence[float]
    mpp: float | None
    level: int | None
    #: The median resolution of the run's slides at `level`, if they stated one.
    seen_mpp: float | None
    #: How volumes are read, or None for a run on 2-D images.
    scans: VolumeReader | None
    #: The names that the training scenes gave their bands.
    bands: Sequence[str] | None
    #: The median size of the training scenes' pixels on the ground.
    metres: float | None
    resamples: bool
    #: The number of stored features of each patch, or None for a run on pixels.
    features: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.scans, dict):  # as it is stored
            object.__setattr__(self, "scans", VolumeReader(**self.scans))

    def reader(self, choices: Choices) -> Reader:
        seen = self.seen_mpp, self.metres, self.features
        return Reader(self.mpp, self.level, choices, self.scans, self.resamples, *seen)

    def open(self, item: Item, choices: Choices) -> Opened:
        image = self.reader(choices).open(item)
        names = band_names(image) if self.bands else None
        if (image.shape[0], image.dtype.name) != (self.channels, self.dtype):
            theirs, ours = (
                f" ({', '.join(bands)})" if bands else "" for bands in (names, self.bands)
            )
            raise ValueError(
                f"{item.path} has {image.shape[0]} channel(s) of {image.dtype}{theirs}, and this "
                f"run takes {self.channels} of {self.dtype}{ours}"
            )
        if names and self.bands and names != list(self.bands):
            raise ValueError(
                f"{item.path} has the bands {', '.join(names)}, and this run takes "
                f"{', '.join(self.bands)}, in that order. If only their names differ, pass "
                "--any-band-names."
            )
        return image


def usable(image: Image) -> Image:
    if image.dtype.name not in STREAMED_DTYPES:
        raise ValueError(
            f"{image.path} is {image.dtype}. Save it as one of {', '.join(STREAMED_DTYPES)}."
        )
    if min(image.shape[1:]) < STRIDE:
        raise ValueError(
            f"{image.path} is {image.shape[1]} x {image.shape[2]} at this resolution, and the "
            f"models need {STRIDE} pixels a side"
        )
    return image


def preprocessing_for(
    training: Sequence[Item], infos: Infos, reader: Reader, bands: Sequence[str] | None
) -> Preprocessing:
    """Return a new run's preprocessing, with the statistics of its training items."""
    channels, dtype = (first := infos[training[0].row]).shape[0], first.dtype
    is_rgb = (channels, dtype) == (3, "uint8")
    mean, std = [0.0] * channels * (not is_rgb), [1.0] * channels * (not is_rgb)
    if not (is_rgb or reader.features or (reader.scans and reader.scans.scalings)):
        mean, std = _statistics(training, infos, reader)
    resolution = reader.mpp, reader.level, reader.seen_mpp, reader.scans
    return Preprocessing(
        channels,
        dtype,
        mean,
        std,
        *resolution,
        bands,
        reader.metres,
        reader.resamples,
        reader.features,
    )


def sampled(items: Sequence[Item]) -> Sequence[Item]:
    """Return the items, spread over the table, from which a dataset's statistics are taken."""
    return items[:: -(-len(items) // SAMPLED)]


def _statistics(
    items: Sequence[Item], infos: Infos, reader: Reader
) -> tuple[list[float], list[float]]:
    means, variances = [], []
    for item in sampled(items):
        image = reader.open(item)
        side, count = PIECES[len(image.shape) - 1]
        side = int(side / max(image.shape[0] / 4, 1) ** (1 / (len(image.shape) - 1)))
        pieces = itertools.islice(_pieces(item, image, infos[item.row], side), count)
        pixels = np.concatenate(list(pieces), 1)
        means.append(pixels.mean(1, np.float64) / full_scale(image.dtype))
        variances.append(pixels.var(1, np.float64) / full_scale(image.dtype) ** 2)
    std = np.sqrt(np.mean(variances, 0) + np.var(means, 0))
    return np.mean(means, 0).tolist(), np.where(std > 0, std, 1).tolist()


def _pieces(item: Item, image: Opened, info: ItemInfo, side: int) -> Iterator[NDArray[Any]]:
    """Yield the valid pixels, as (C, count), of random pieces of the item's window."""
    valid = info.valid and info.valid.open(item.path)
    if item.window:
        image, valid = cropped(image, item.window), valid and cropped(valid, item.window)
    places = list(windows(image.shape[1:], side))
    for index in np.random.RandomState(0).permutation(len(places)):
        corner, size = places[index]
        kept = valid.read(*corner, *size).ravel() > 0 if valid else None
        if kept is None or kept.any():
            pixels = image.read(*corner, *size).reshape(image.shape[0], -1)
            yield pixels if kept is None else pixels[:, kept]
