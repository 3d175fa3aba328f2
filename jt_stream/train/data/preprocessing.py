"""What a run expects of its images, and how it opens them. No Jittor."""

from __future__ import annotations

import dataclasses
import itertools
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...images import Image, open_at, open_levels
from ...images.base import STREAMED_DTYPES, Choices, full_scale
from ...images.geodata import metres_per_pixel
from ...images.opened import Opened, cropped, windows
from ...images.resample import at_resolution
from ...images.stack import band_names
from ...images.volumes import is_only_a_volume
from .labels import Slide
from .survey import Header
from .volumes import ALIKE, Scans, open_scan

#: Images that are not 8-bit RGB are normalised by pieces of this many slides.
SAMPLED = 32
#: The side and the number of those pieces, for an image and for a volume.
PIECES = {2: (256, 16), 3: (128, 8)}
#: The output stride of every backbone.
STRIDE = 32


class Reading(NamedTuple):
    """The settings of a run that decide how its slides are read."""

    mpp: float | None
    level: int | None
    choices: Choices
    on_volumes: bool
    spacing: tuple[float, ...] | None
    intensity: tuple[float, ...] | None

    def open(self, slide: Slide) -> Opened:
        if self.on_volumes:
            return open_scan(_one_file(slide), self.spacing, self.intensity)
        if is_only_a_volume(slide.path):
            raise ValueError(
                f"{slide.path} is a volume or a folder. For volumes, pass --model resnet18_3d, or "
                "unet3d to segment them."
            )
        choices = self.choices._replace(assumed_mpp=slide.mpp)
        return usable(open_at(slide.image_files, self.level, self.mpp, choices))


def _one_file(slide: Slide) -> Path:
    if slide.bands:
        raise ValueError(f"{slide.name} lists several files. Save a volume's channels in one.")
    return slide.path


@dataclass(frozen=True)
class Intake:
    """The channels, dtype, normalisation and resolution of a run's images."""

    channels: int
    dtype: str
    #: Empty until the run starts, if they are to be those that the weights expect.
    mean: Sequence[float]
    std: Sequence[float]
    mpp: float | None
    level: int | None
    #: The resolution that the training slides had at that level, if they stated and shared one.
    seen_mpp: float | None
    #: Whether the run was started in format 1. See `Choices`.
    by_tags: bool = False
    #: Of a run on volumes.
    scans: Scans | None = None
    #: Whether the run was started in format 4 or later. See `Masking`.
    finds_gaps: bool = False
    #: The names that the training scenes gave their bands.
    bands: Sequence[str] | None = None
    #: The usual size of those scenes' pixels on the ground.
    metres: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.scans, dict):  # as it is stored
            object.__setattr__(self, "scans", Scans(**self.scans))

    @property
    def resolution(self) -> str:
        """All that decides which pixels a file gives, as text."""
        scans = self.scans and dataclasses.astuple(self.scans)
        return json.dumps([self.mpp, self.level, self.seen_mpp, self.by_tags, scans])

    def open(self, slide: Slide, choices: Choices = Choices()) -> Opened:  # noqa: B008
        image: Opened
        if self.scans:
            image = self.scans.open(_one_file(slide))
        else:
            choices = choices._replace(by_tags=self.by_tags, assumed_mpp=slide.mpp)
            image = self._at_resolution(slide, choices)
        names = band_names(image) if self.bands else None
        if (image.shape[0], image.dtype.name) != (self.channels, self.dtype):
            theirs, ours = (f" ({', '.join(own)})" if own else "" for own in (names, self.bands))
            raise ValueError(
                f"{slide.path} has {image.shape[0]} channel(s) of {image.dtype}{theirs}, and this "
                f"run takes {self.channels} of {self.dtype}{ours}"
            )
        if names and self.bands and names != list(self.bands):
            raise ValueError(
                f"{slide.path} has the bands {', '.join(names)}, and this run takes "
                f"{', '.join(self.bands)}, in that order. If only their names differ, pass "
                "--any-band-names."
            )
        if self.metres and (own := metres_per_pixel(image)) and not 0.8 < own / self.metres < 1.25:
            warnings.warn(
                f"{slide.path} has pixels of {own:.3g} m, and most scenes of this run "
                f"{self.metres:.3g} m. Bring it to those, as with gdalwarp -tr.",
                stacklevel=2,
            )
        return usable(image) if isinstance(image, Image) else image

    def _at_resolution(self, slide: Slide, choices: Choices) -> Image:
        files = slide.image_files
        if self.seen_mpp is None:
            return open_at(files, self.level, self.mpp, choices)
        levels = open_levels(files, choices)
        if levels[0].mpp is None:
            return open_at(files, self.level, None, choices) if self.level else levels[0]
        alike = (x for x in levels if x.mpp and abs(x.mpp / self.seen_mpp - 1) <= ALIKE)
        return next(alike, None) or at_resolution(levels[0], self.seen_mpp)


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


def intake_for(
    training: Sequence[Slide],
    headers: Mapping[int, Header],
    reading: Reading,
    bands: Sequence[str] | None,
) -> Intake:
    channels, dtype = (first := headers[training[0].row]).shape[0], first.dtype
    stated, seen = [header.mpp for header in headers.values() if header.mpp], None
    if stated and reading.mpp is None:
        middle = float(np.median(stated))
        if max(abs(mpp / middle - 1) for mpp in stated) <= ALIKE:
            seen = middle
        else:
            warnings.warn(
                f"the slides have from {min(stated):.3g} to {max(stated):.3g} micrometres per "
                "pixel. Pass --mpp to bring them to one resolution.",
                stacklevel=2,
            )
    is_rgb = (channels, dtype) == (3, "uint8")
    mean, std = ([], []) if is_rgb else _statistics(training, headers, reading)
    grids = [header.grid for header in headers.values() if header.grid]
    scans = Scans.of(grids, reading.spacing, reading.intensity) if grids else None
    sizes = [header.metres for header in headers.values() if header.metres]
    metres = float(np.median(sizes)) if sizes else None
    resolution = reading.mpp, reading.level, seen
    return Intake(
        channels,
        dtype,
        mean,
        std,
        *resolution,
        scans=scans,
        finds_gaps=True,
        bands=bands,
        metres=metres,
    )


def _statistics(
    slides: Sequence[Slide], headers: Mapping[int, Header], reading: Reading
) -> tuple[list[float], list[float]]:
    means, variances = [], []
    for slide in slides[:: -(-len(slides) // SAMPLED)]:
        image = reading.open(slide)
        side, count = PIECES[len(image.shape) - 1]
        side = int(side / max(image.shape[0] / 4, 1) ** (1 / (len(image.shape) - 1)))
        pieces = itertools.islice(_pieces(slide, image, headers[slide.row], side), count)
        pixels = np.concatenate(list(pieces), 1)
        means.append(pixels.mean(1, np.float64) / full_scale(image.dtype))
        variances.append(pixels.var(1, np.float64) / full_scale(image.dtype) ** 2)
    std = np.sqrt(np.mean(variances, 0) + np.var(means, 0))
    return np.mean(means, 0).tolist(), np.where(std > 0, std, 1).tolist()


def _pieces(slide: Slide, image: Opened, header: Header, side: int) -> Iterator[NDArray[Any]]:
    """The valid pixels, as (C, count), of pieces from all over the slide's window."""
    valid = header.valid and header.valid.open(slide.path)
    if slide.window:
        image, valid = cropped(image, slide.window), valid and cropped(valid, slide.window)
    places = list(windows(image.shape[1:], side))
    for index in np.random.RandomState(0).permutation(len(places)):
        corner, size = places[index]
        kept = valid.read(*corner, *size).ravel() > 0 if valid else None
        if kept is None or kept.any():
            pixels = image.read(*corner, *size).reshape(image.shape[0], -1)
            yield pixels if kept is None else pixels[:, kept]
