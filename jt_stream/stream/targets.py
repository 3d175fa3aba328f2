"""Traces a module with a dense loss, and decides whether the target is a picture or labels."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

from ..images.base import Image
from ..images.labels import as_classes, as_labels, has_other_units, warn_if_lossy
from ..images.volumes.base import Volume
from ..images.volumes.views import unblended
from ..images.warp import has_other_grid, is_concentric, on_grid_of
from .errors import UnstreamableError
from .storage.source import Source, target_source
from .trace.tracer import Trace


def trace_target(
    target: Any, image: Any, rank: int, trace: Callable[[Source], Trace]
) -> tuple[Trace, Source]:
    """A target with a place on earth is warped to its image's grid, unless it fits as it is."""
    if has_other_grid(target, image):
        if target.shape[1:] != image.shape[1:] and is_concentric(target, image):
            with contextlib.suppress(UnstreamableError):  # the output may be coarser, or cropped
                return _trace_as_read(target, rank, trace)
        target = on_grid_of(target, image, announce=True, blend=False)
    return _trace_as_read(target, rank, trace)


def _trace_as_read(
    target: Any, rank: int, trace: Callable[[Source], Trace]
) -> tuple[Trace, Source]:
    """An opened image is read as labels if the loss takes classes from it."""
    given = target_source(target, rank)
    if isinstance(target, Volume):
        if not (traced := trace(given)).class_uses or _computes(traced):
            return traced, given
        return traced, target_source(unblended(target), rank)
    if not isinstance(target, Image):
        return trace(given), given
    try:
        traced = trace(given)
    except UnstreamableError:  # perhaps for the three channels of a palette's colours
        labels = target_source(as_classes(target), rank)
        if labels.shape == given.shape or not (traced := trace(labels)).class_uses:
            raise
    else:
        if not traced.class_uses:
            return traced, given
        if _computes(traced) and has_other_units(target):  # as in `target // 255`
            _warn_of_units(target, "a picture, in which white is the greatest value")
            return traced, given
        labels = target_source(as_labels(target), rank)
        if (labels.shape, labels.dtype) != (given.shape, given.dtype):
            traced = trace(labels)
    if not _computes(traced):
        warn_if_lossy(target)
    elif has_other_units(target):
        _warn_of_units(target, "its stored numbers")
    return traced, labels


def _computes(traced: Trace) -> bool:
    return not any(use.is_direct for use in traced.class_uses)


def _warn_of_units(target: Image, reading: str) -> None:
    warnings.warn(
        f"the loss computes its classes from {target.path}, which is read as {reading}. To leave "
        "no doubt, open it with labels=True and write the loss for the stored numbers.",
        stacklevel=9,
    )
