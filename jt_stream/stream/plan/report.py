"""`Plan`: the read-only view of a schedule that users get."""

from __future__ import annotations

from ..ir.graph import Graph
from .schedule import Schedule


class Plan:
    """How an image of one shape is streamed. Print it for a summary."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._training = schedule, schedule.waiting(True)

    @property
    def graph(self) -> Graph:
        """The traced computation, for printing. Its form may change between releases."""
        return self._schedule.graph

    @property
    def tile(self) -> tuple[int, ...]:
        return self._schedule.by_axis(self._schedule.tile)

    @property
    def tiles(self) -> tuple[int, ...]:
        """The number of tiles along each axis."""
        return self._schedule.by_axis(self._schedule.grid.counts)

    @property
    def order(self) -> tuple[int, ...]:
        """The spatial axes in the order of the loops over tiles, outermost first."""
        return self._schedule.grid.order if self.graph.spatial_ndim > 1 else (0,)

    @property
    def stride(self) -> tuple[float, ...]:
        """The stride of the coarsest map that is returned or pooled; below 1 if it is upsampled."""
        return self._schedule.stride

    @property
    def receptive_field(self) -> tuple[int, ...]:
        """The pixels that one output position sees, not counting whole-image statistics."""
        return self._schedule.by_axis(axis.receptive_field for axis in self._schedule.grid.axes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the first output, which for a map is (N, C, *size)."""
        return self._schedule.output_shapes[0]

    @property
    def phases(self) -> int:
        """The number of sweeps over the image in each direction."""
        return len(self._schedule.phases)

    @property
    def seam_bytes(self) -> int:
        """The bytes of seams that a forward pass keeps for the backward pass."""
        return self._training.seams

    @property
    def scratch_bytes(self) -> int:
        """The most bytes that a training step keeps on disk."""
        return self._training.on_disk

    @property
    def seams_on_disk(self) -> bool:
        return self._training.seams_on_disk

    @property
    def peak_bytes(self) -> int:
        """The predicted memory of a training step, beyond the process, the model and the image."""
        return self._schedule.peak_bytes

    @property
    def whole_image_bytes(self) -> int:
        """A lower bound on the memory that the activations would take without tiling."""
        return self._schedule.whole_image_bytes

    @property
    def output_bytes(self) -> int:
        return self._schedule.output_bytes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and (self.graph, repr(self)) == (other.graph, repr(other))

    def __hash__(self) -> int:
        return hash(self.graph)

    def __repr__(self) -> str:
        return repr(self._schedule)
