"""Normalises each channel of a scan: by the dataset's statistics for CT, and else by its own."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...images.opened import Opened, windows
from ...images.volumes.base import Volume, slabs
from ...images.volumes.views import Mapped

#: The ways to normalise a channel. "ct" also clips it.
SCHEMES = ("ct", "scan", "dataset")
#: Statistics come from this many voxels of each scan, and "all voxels" from this many slices.
VOXELS, SLICES = 20_000, 9
#: A CT is clipped to these percentiles of its foreground, as in nnU-Net.
PERCENTILES = 0.5, 99.5
#: A channel is in Hounsfield units if most scans have this share of voxels in the range of air.
AIR, LEAST_AIR = (-1100, -850), 0.002


class Scaling(NamedTuple):
    """Takes a channel to `(clip(x, low, high) - mean) / std`."""

    mean: float
    std: float
    low: float | None = None
    high: float | None = None


#: For each channel its scaling, or None if each scan has its own.
Scalings = Sequence[Scaling | None]


def normalised(volume: Volume, scalings: Scalings) -> Volume:
    """Normalise a volume. Its own statistics are taken when it is first read."""
    own = functools.cache(functools.partial(_own_scalings, volume))

    def normalise(values: NDArray[Any]) -> NDArray[Any]:
        result = np.empty_like(values)
        for channel, given in enumerate(scalings):
            mean, std, low, high = given or own()[channel]
            band = values[channel] if low is None else values[channel].clip(low, high)
            result[channel] = np.where(np.isfinite(values[channel]), (band - mean) / std, np.nan)
        return result

    return Mapped(volume, normalise)


def _own_scalings(volume: Volume) -> list[Scaling]:
    """Take each channel's mean and deviation, without the zeros that pad or mask a scan."""
    parts: list[list[Any]] = [[] for _ in range(volume.shape[0])]
    for slab in slabs(volume):
        for band, found in zip(slab, parts, strict=True):
            if (kept := band[np.isfinite(band) & (band != 0)]).size:
                found.append((kept.size, kept.mean(dtype=float), kept.var(dtype=float)))
    moments = (pooled_moments(found or [(1, 0, 0)]) for found in parts)
    return [Scaling(mean, variance**0.5 or abs(mean) or 1) for mean, variance in moments]


def pooled_moments(parts: Sequence[tuple[float, float, float]]) -> tuple[float, float]:
    """Return the mean and variance of all values, from each part's count, mean and variance."""
    counts, means, variances = np.transpose(parts)
    mean = float(np.average(means, weights=counts))
    return mean, float(np.average(variances + (means - mean) ** 2, weights=counts))


def fit_scalings(
    scans: Iterator[tuple[Opened, Opened | None]], schemes: Sequence[str | None]
) -> list[Scaling | None]:
    """Choose each channel's scaling, from scans that each come with a map of their foreground.

    A scheme of None is "ct" for Hounsfield units, and else "scan". A CT without any foreground
    is not clipped.
    """
    if set(schemes) == {"scan"}:
        return [None] * len(schemes)
    everywhere, inside = [], []
    for scan, foreground in scans:
        everywhere.append(values := _sampled(_slices(scan)))
        if foreground and ("ct" in schemes or any(map(_has_air, values))):
            inside.append(_sampled(_inside(scan, foreground)))
    scalings: list[Scaling | None] = []
    for channel, scheme in enumerate(schemes):
        is_ct = 2 * sum(_has_air(values[channel]) for values in everywhere) > len(everywhere)
        scheme = scheme or ("ct" if is_ct else "scan")
        values = np.concatenate([[], *(own[channel] for own in inside)])
        if scheme == "ct" and values.size and np.ptp(ends := np.percentile(values, PERCENTILES)):
            scalings.append(Scaling(float(values.mean()), float(values.std()), *ends.tolist()))
        elif scheme == "scan":
            scalings.append(None)
        else:
            values = np.concatenate([own[channel] for own in everywhere]).astype(float)
            scalings.append(Scaling(float(values.mean()), float(values.std() or 1)))
    return scalings


def _has_air(values: NDArray[Any]) -> bool:
    return bool(np.count_nonzero((values > AIR[0]) & (values < AIR[1])) > LEAST_AIR * values.size)


def _slices(scan: Opened) -> Iterator[NDArray[Any]]:
    channels, depth, *size = scan.shape
    for front in np.unique((np.arange(SLICES) + 0.5) * depth // SLICES).astype(int):
        box = front, *[0] * len(size), 1, *size
        yield scan.read(*box).reshape(channels, -1)


def _inside(scan: Opened, foreground: Opened) -> Iterator[NDArray[Any]]:
    yield np.empty((scan.shape[0], 0), np.float32)
    for corner, size in windows(scan.shape[1:]):
        if (kept := foreground.read(*corner, *size)[0] > 0).any():
            yield scan.read(*corner, *size)[:, kept]


def _sampled(parts: Iterator[NDArray[Any]]) -> NDArray[Any]:
    """Return a uniform sample of the finite voxels in some parts, as (C, count)."""
    rng, kept, keys = np.random.default_rng(0), list[NDArray[Any]](), np.empty(0)
    for part in parts:
        values = np.concatenate([*kept, part[:, np.isfinite(part).all(0)]], 1)
        keys = np.append(keys, rng.random(values.shape[1] - len(keys)))
        chosen = np.argpartition(keys, VOXELS)[:VOXELS] if len(keys) > VOXELS else slice(None)
        kept, keys = [values[:, chosen]], keys[chosen]
    return kept[0]


def described(scaling: Scaling | None) -> str:
    if scaling is None:
        return "by each scan's own mean and deviation"
    figures = f"a mean of {scaling.mean:.4g} and a deviation of {scaling.std:.4g}"
    if scaling.low is None:
        return f"by the dataset, with {figures}"
    return f"as CT: clipped to {scaling.low:.4g} to {scaling.high:.4g}, then by {figures}"
