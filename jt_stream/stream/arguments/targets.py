"""Traces a module with a dense loss, and decides whether the target is a picture or labels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ...images.base import Image, full_scale
from ...images.opened import coding_of, is_labels
from ...images.regions.gaps import Valid, complete
from ...images.values.labels import as_classes, as_labels, has_other_units, require_same_orientation
from ...images.volumes.base import Volume
from ...images.volumes.views import as_classes as whole_voxels
from ...images.volumes.views import laid_over, unblended
from ...images.warp import has_other_grid, is_concentric, on_grid_of
from ..errors import UnstreamableError
from ..ir.graph import Graph, ancestry
from ..ir.ops import Reducer
from ..storage.source import Source, shape_of
from ..trace.tracer import Trace
from .gaps import valid_pixels
from .sources import target_source


def trace_target(
    target: Any, image: Any, ndim: int, trace: Callable[[Source, bool], Trace]
) -> tuple[Trace, Source, Valid | None]:
    """Return the trace, the target's source, and its valid pixels if the others must be masked.

    `trace` traces the call with a source as the target, and is told whether there will be a mask.
    A georeferenced target is warped to its image's grid, unless it fits as it is.
    """
    target, plain = laid_over(target, image), lambda source: trace(source, False)
    require_same_orientation(target, image)
    outside = None
    if isinstance(target, Image) and target.dtype.kind in "iu" and coding_of(target).nodata == 0:
        outside = full_scale(target.dtype)
        # Programs give labels that nodata so that their background is transparent.
        if target.shape[0] == 1 and (target.dtype.itemsize == 1 or is_labels(target)):
            target = complete(target)
    if has_other_grid(target, image):
        if target.shape[1:] != image.shape[1:] and is_concentric(target, image):
            with contextlib.suppress(UnstreamableError):  # the output may be coarser, or cropped
                return _less_gaps(target, ndim, *_trace_as_read(target, ndim, plain), trace)
        target = on_grid_of(target, image, blend=False, outside=outside)
    return _less_gaps(target, ndim, *_trace_as_read(target, ndim, plain), trace)


def _less_gaps(
    target: Any, ndim: int, traced: Trace, source: Source, trace: Callable[[Source, bool], Trace]
) -> tuple[Trace, Source, Valid | None]:
    """Mask a target's missing pixels, unless the loss skips them itself, as cross-entropy does."""
    if np.ma.isMaskedArray(target):
        target = target if len(shape_of(target)) == ndim + 2 else target[:, None]
    elif traced.class_uses and (not _computes_classes(traced) or source.nodata == 0):
        return traced, source, None
    if not (valid := valid_pixels(target)):
        return traced, source, None
    if _uses_statistics(traced.graph):
        raise ValueError(
            "the target has missing pixels. Masking them would also leave them out of the "
            "statistics that the module takes of the image, as in its norms. Pass a plain array or "
            'open it with nodata="none", and leave them out in the loss.'
        )
    source.fill_gaps(valid)
    return trace(source, True), source, valid


def _uses_statistics(graph: Graph) -> bool:
    """Return whether one sum, mean or extreme over the image depends on another."""
    nodes = graph.nodes
    read = [i for node in nodes if isinstance(node.op, Reducer) for i in node.operands]
    earlier = ancestry(read, lambda index: nodes[index].operands)
    return any(isinstance(nodes[index].op, Reducer) for index in earlier)


def _trace_as_read(
    target: Any, ndim: int, trace: Callable[[Source], Trace]
) -> tuple[Trace, Source]:
    """Trace with the target read as labels if the loss takes classes from it, else as it is."""
    given = target_source(target, ndim)
    if isinstance(target, Volume):
        if not (traced := trace(given)).class_uses or _computes_classes(traced):
            return traced, given
        return traced, target_source(whole_voxels(unblended(target)), ndim)
    if not isinstance(target, Image):
        return trace(given), given
    try:
        traced = trace(given)
    except UnstreamableError:  # perhaps for the three channels of a palette's colours
        labels = target_source(as_classes(target), ndim)
        if labels.shape == given.shape or not (traced := trace(labels)).class_uses:
            raise
    else:
        if not traced.class_uses:
            return traced, given
        if _computes_classes(traced) and has_other_units(target):  # as in `target // 255`
            raise _other_units(target)
        labels = target_source(as_labels(target), ndim)
        if (labels.shape, labels.dtype) != (given.shape, given.dtype):
            traced = trace(labels)
    if _computes_classes(traced) and has_other_units(target):
        raise _other_units(target)
    if not _computes_classes(traced) and coding_of(target).lossy:
        raise ValueError(
            f"{target.path} has JPEG compression, which changes the classes along every edge. Save "
            "labels as PNG, or as TIFF with deflate."
        )
    return traced, labels


def _computes_classes(traced: Trace) -> bool:
    """Return whether the loss does arithmetic on the target before it takes classes from it."""
    return not any(use.is_direct for use in traced.class_uses)


def _other_units(target: Image) -> ValueError:
    return ValueError(
        f"the loss computes its classes from {target.path}, whose picture has other values than "
        "the file stores. Open it with labels=True, and write the loss for the stored numbers."
    )
