"""Traces a module with a dense loss, and decides whether the target is a picture or labels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..images.base import Image
from ..images.labels import as_classes, as_labels, shows_other_units, warn_if_lossy
from .errors import UnstreamableError
from .storage.source import Source, target_source
from .trace.tracer import Trace


def trace_target(target: Any, trace: Callable[[Source], Trace]) -> tuple[Trace, Source]:
    """An opened image is read as labels if the loss takes classes from it."""
    given = target_source(target)
    if not isinstance(target, Image):
        return trace(given), given
    try:
        traced = trace(given)
    except UnstreamableError:  # perhaps for the three channels of a palette's colours
        labels = target_source(as_classes(target))
        if labels.shape == given.shape or not (traced := trace(labels)).class_uses:
            raise
        warn_if_lossy(target)
        return traced, labels
    computes = not any(use.is_direct for use in traced.class_uses)
    if not traced.class_uses or (computes and shows_other_units(target)):  # as in `target // 255`
        return traced, given
    if not computes:
        warn_if_lossy(target)
    labels = target_source(as_labels(target))
    same = (labels.shape, labels.dtype) == (given.shape, given.dtype)
    return traced if same else trace(labels), labels
