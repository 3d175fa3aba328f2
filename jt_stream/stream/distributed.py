"""What the ranks that share an image must agree on before they start."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import numpy as np

from .exec.process_group import ProcessGroup
from .plan.mask import Mask
from .plan.schedule import Schedule, schedule
from .storage.source import Source


def agreed_schedule(
    group: ProcessGroup, own: Schedule, sources: Iterable[Source], mask: Mask | None
) -> Schedule:
    """Check that all ranks make the same call, and schedule it with the smallest of their tiles."""
    group.require_equal("image and target", [source.fingerprint() for source in sources])
    checksum = mask and (mask.pixels.shape, zlib.crc32(np.packbits(mask.pixels).data))
    group.require_equal("mask", checksum)
    shapes = [(*s[:3], s.planes, s.phase, s.requires_grad) for s in own.stages]
    group.require_equal("module, in the same mode", shapes)
    return schedule(own.graph, own.masked, min(group.gather(own.tile)), own.limit)
