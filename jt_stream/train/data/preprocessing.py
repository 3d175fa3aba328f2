"""What a run expects of its images, and how it opens them. No Jittor."""

from __future__ import annotations

import math
import warnings
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from tqdm.auto import tqdm

from ...images import Image, open_at, open_image, open_levels
from ...images.augment import check_kinds
from ...images.base import STREAMED_DTYPES, Choices, full_scale
from ...images.masks import NothingKept, as_image, placed, read_mask
from ...images.opened import Opened, cache_bytes, read_middle
from ...images.resample import at_resolution
from ...images.tissue import find_tissue
from ...images.volumes import is_only_a_volume
from ...images.volumes.arrays import in_memory
from ...images.volumes.base import Volume
from .fingerprints import Watched, fingerprint
from .labels import Problems, Slide
from .volumes import ALIKE, ScanGrid, Scans, open_scan, open_scan_mask

#: Images that are not 8-bit RGB are normalised by the central pixels of this many slides.
SAMPLED, SAMPLE_SIDE, SAMPLE_DEPTH = 32, 1024, 16
#: The output stride of every backbone.
STRIDE = 32


class Reading(Protocol):
    """The settings of a run that decide how its slides are read."""

    @property
    def mpp(self) -> float | None: ...
    @property
    def level(self) -> int | None: ...
    @property
    def mask(self) -> str | None: ...
    @property
    def augment(self) -> tuple[str, ...]: ...
    @property
    def choices(self) -> Choices: ...
    @property
    def on_volumes(self) -> bool: ...
    @property
    def spacing(self) -> tuple[float, ...] | None: ...
    @property
    def intensity(self) -> tuple[float, ...] | None: ...


def open_slide(path: Path, settings: Reading, by_tags: bool = False) -> Opened:
    if settings.on_volumes:
        return open_scan(path, settings.spacing, settings.intensity)
    if is_only_a_volume(path):
        raise ValueError(f"{path} is a volume or a folder. For volumes, pass --model resnet18_3d.")
    choices = settings.choices._replace(by_tags=by_tags)
    return usable(open_at(path, settings.level, settings.mpp, choices))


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

    def __post_init__(self) -> None:
        if isinstance(self.scans, dict):  # as it is stored
            object.__setattr__(self, "scans", Scans(**self.scans))

    def open(self, path: Path, choices: Choices = Choices()) -> Opened:  # noqa: B008
        image: Opened
        if self.scans:
            image = self.scans.open(path)
        else:
            image = self._at_resolution(path, choices._replace(by_tags=self.by_tags))
        if (image.shape[0], image.dtype.name) != (self.channels, self.dtype):
            raise ValueError(
                f"{path} has {image.shape[0]} channel(s) of {image.dtype}, and this run takes "
                f"{self.channels} of {self.dtype}"
            )
        return usable(image) if isinstance(image, Image) else image

    def _at_resolution(self, path: Path, choices: Choices) -> Image:
        if self.seen_mpp is None:
            return open_at(path, self.level, self.mpp, choices)
        levels = open_levels(path, choices)
        if levels[0].mpp is None:
            return open_at(path, self.level, None, choices) if self.level else levels[0]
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


def open_mask(
    source: str | Path | None, image: Opened, orient: bool | None = None
) -> Opened | None:
    """The slide's tissue or a file, as an image of one channel that augmentation can turn."""
    if source is None:
        return None
    if isinstance(image, Volume):
        return open_scan_mask(source, image)
    if source == "tissue":
        return as_image(image.path, placed(find_tissue(image), image, image, "its tissue mask"))
    mask = open_image(source, labels=True, orient=orient)
    return as_image(image.path, placed(read_mask(mask), mask, image, f"the mask {source}"))


class PackedMask(NamedTuple):
    """A slide's mask, found once for a run and kept in a few kilobytes."""

    shape: tuple[int, ...]
    bits: bytes

    def open(self, path: Path) -> Opened:
        flat = np.unpackbits(
            np.frombuffer(zlib.decompress(self.bits), np.uint8), count=math.prod(self.shape)
        )
        if len(self.shape) == 4:
            return in_memory(path, flat.reshape(self.shape))
        return as_image(path, flat.reshape(self.shape[1:]) > 0)


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    mpp: float | None
    grid: ScanGrid | None
    cache_bytes: int
    #: The share of the slide that its mask keeps. A slide at 0 is left out.
    kept: float
    mask: PackedMask | None
    file: Watched
    #: Of the slide, and of its mask if that is a file.
    fingerprints: list[str]

    @property
    def work(self) -> int:
        return math.ceil(math.prod(self.shape[1:]) * self.kept)


def survey(
    slides: Sequence[Slide], settings: Reading, problems: Problems, by_tags: bool = False
) -> dict[int, Header]:
    """Opens every slide and mask. The headers are by row."""
    headers = {}
    for slide in tqdm(slides, "opening slides", leave=False, delay=2, disable=None):
        try:
            file, image = Watched(slide.path), open_slide(slide.path, settings, by_tags)
            check_kinds(settings.augment, image)
            kept = _kept(slide.mask or settings.mask, image, settings.choices.orient)
            prints = [file.fingerprint, *([fingerprint(slide.mask)] if slide.mask else [])]
            mpp, grid = (
                (image.mpp, None) if isinstance(image, Image) else (None, ScanGrid.of(image))
            )
            headers[slide.row] = Header(
                image.shape, image.dtype.name, mpp, grid, cache_bytes(image), *kept, file, prints
            )
        except (OSError, ValueError) as error:
            problems.add(slide.row, str(error))
    kinds = [f"{header.shape[0]} channel(s) of {header.dtype}" for header in headers.values()]
    for usual, _ in Counter(kinds).most_common(1):
        for row, kind in zip(headers, kinds, strict=True):
            if kind != usual:
                problems.add(row, f"has {kind}, and most slides have {usual}")
    return headers


def _kept(
    source: str | Path | None, image: Opened, orient: bool | None
) -> tuple[float, PackedMask | None]:
    try:
        mask = open_mask(source, image, orient)
    except NothingKept:
        return 0.0, None
    if mask is None:
        return 1.0, None
    pixels = read_middle(mask, max(mask.shape)) > 0
    return float(pixels.mean()), PackedMask(mask.shape, zlib.compress(np.packbits(pixels).data))


def intake_for(training: Sequence[Slide], headers: Sequence[Header], settings: Reading) -> Intake:
    channels, dtype = headers[0].shape[0], headers[0].dtype
    stated, seen = [header.mpp for header in headers if header.mpp], None
    if stated and settings.mpp is None:
        middle = float(np.median(stated))
        if max(abs(mpp / middle - 1) for mpp in stated) <= ALIKE:
            seen = middle
        else:
            warnings.warn(
                f"the slides have from {min(stated):.3g} to {max(stated):.3g} micrometres per "
                "pixel. Pass --mpp to bring them to one resolution.",
                stacklevel=2,
            )
    mean, std = ([], []) if (channels, dtype) == (3, "uint8") else _statistics(training, settings)
    grids = [header.grid for header in headers if header.grid]
    scans = Scans.of(grids, settings.spacing, settings.intensity) if grids else None
    return Intake(channels, dtype, mean, std, settings.mpp, settings.level, seen, scans=scans)


def _statistics(slides: Sequence[Slide], settings: Reading) -> tuple[list[float], list[float]]:
    means, variances = [], []
    for slide in slides[:: -(-len(slides) // SAMPLED)]:
        image = open_slide(slide.path, settings)
        values = SAMPLE_SIDE**2 * (1 if isinstance(image, Image) else SAMPLE_DEPTH)
        side = (values / max(image.shape[0] / 4, 1)) ** (1 / (len(image.shape) - 1))
        pixels = read_middle(image, int(side)).reshape(image.shape[0], -1)
        if not np.isfinite(pixels).all():
            raise ValueError(
                f"{slide.path} holds NaN or infinity. Fill those pixels with a number."
            )
        means.append(pixels.mean(1, np.float64) / full_scale(image.dtype))
        variances.append(pixels.var(1, np.float64) / full_scale(image.dtype) ** 2)
    std = np.sqrt(np.mean(variances, 0) + np.var(means, 0))
    return np.mean(means, 0).tolist(), np.where(std > 0, std, 1).tolist()
