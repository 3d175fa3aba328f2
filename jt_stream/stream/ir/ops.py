"""The operations of a graph. Their attributes are plain values.

An operation reads *maps*, tile by tile, and *constants*, whole. A Var, function or array that it
needs is named by its place in the trace's table of objects.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from .tables import Array, Bands, Picks

Sizes = tuple[int, ...]
Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)


class Window(NamedTuple):
    """Along each axis, output i reads the inputs `i * stride - pad + tap * dilation`."""

    kernel: Sizes
    stride: Sizes
    dilation: Sizes
    pad: Sizes

    @classmethod
    def point(cls, rank: int) -> Window:
        return cls((1,) * rank, (1,) * rank, (1,) * rank, (0,) * rank)

    @property
    def covers_own_position(self) -> bool:
        """Whether input i lies within the span that output i reads."""
        axes = zip(*self, strict=True)
        return all(step == 1 and 0 <= pad <= (k - 1) * dilation for k, step, dilation, pad in axes)


@dataclass(frozen=True)
class Op:
    #: The names of its constants, of which any may be absent.
    roles: ClassVar[tuple[str, ...]] = ()

    def table(self, number: int) -> Array:
        """One of the arrays that its kernels read."""
        raise NotImplementedError


@dataclass(frozen=True)
class SheetOp(Op):
    """One whose kernels take two axes. In a volume it treats each *sheet* alone.

    Those lie `across` the axis 0 or 1, and the operation's sizes are for the other two.
    """

    across: int | None = field(default=None, kw_only=True)


def across_of(op: Op) -> int | None:
    return op.across if isinstance(op, SheetOp) else None


def bounds_of(op: Op) -> Bounds:
    """The range to which an operation clamps its result."""
    return getattr(op, "bounds", UNBOUNDED)


def method_of(op: Op) -> str:
    return getattr(op, "method", "direct")


def by_winograd(op: Op) -> bool:
    return method_of(op) == "winograd"


# What Jittor holds or computes whole.


@dataclass(frozen=True)
class Constant(Op):
    var: int
    name: str


@dataclass(frozen=True)
class SummaryOp(Op):
    """A function of constants and summaries, called once."""

    function: int
    text: str


@dataclass(frozen=True)
class FoldWeight(Op):
    """`weight * scale`, with one scale for each filter."""


@dataclass(frozen=True)
class FoldBias(Op):
    """`bias * scale + shift`. The shift may be absent."""


# Maps.


@dataclass(frozen=True)
class Input(Op):
    """An image, a target, or its one constant. Its pixels arrive in the dtype `read_as`."""

    name: str
    read_as: str
    requires_grad: bool = False

    @property
    def is_image(self) -> bool:
        return self.name.startswith("image")


@dataclass(frozen=True)
class Recall(Op):
    """A map of an earlier phase, read like an image: it has no seams, and may lag by any amount."""

    #: Those of the map.
    bounds: Bounds = UNBOUNDED


@dataclass(frozen=True)
class Convolution(Op):
    """`clamp(conv(first input) + bias + second input)`. A scale per channel is a 1 x 1 one.

    Both inputs are planned through the window, so a second needs one that covers its own position.
    Filters that are more than one slice deep have that axis first, before (O, C, KH, KW).
    """

    roles = "weight", "bias"
    window: Window
    groups: int = 1
    bounds: Bounds = UNBOUNDED
    #: The kernels of every tile, and whether they serve only its gradients.
    method: str = "direct"
    direct_forward: bool = False
    #: Whether its weight is a one for each channel, so that nothing need be multiplied by it.
    shifts_only: bool = False


@dataclass(frozen=True)
class TransposedConvolution(Op):
    """A convolution's input gradient, as a forward pass."""

    roles = ("weight",)
    window: Window
    groups: int = 1
    method: str = "direct"


@dataclass(frozen=True)
class Add(Op):
    bounds: Bounds = UNBOUNDED


@dataclass(frozen=True)
class Clamp(Op):
    """Without bounds, a copy."""

    bounds: Bounds = UNBOUNDED


@dataclass(frozen=True)
class Scale(Op):
    """`clamp((first input - centre) * scale + shift + second input)`.

    The constants have one value per sample and channel. The centre gets no gradient.
    """

    roles = "scale", "shift", "centre"
    bounds: Bounds = UNBOUNDED


@dataclass(frozen=True)
class Activation(Op):
    kind: str
    #: The slope of a leaky ReLU below zero.
    leak: float = 0.0


@dataclass(frozen=True)
class ChannelNorm(Op):
    """LayerNorm over the channels, without its scale and shift."""

    eps: float


@dataclass(frozen=True)
class Dropout(Op):
    """What is dropped follows from two uniform numbers, drawn once per call, and the position."""

    roles = ("draw",)
    share: float


@dataclass(frozen=True)
class MaxPool(SheetOp):
    window: Window


@dataclass(frozen=True)
class Winners(Op):
    """The tap, in raster order, that wins each window of a max-pool."""

    window: Window


@dataclass(frozen=True)
class Unpool(Op):
    """Puts each value of the first input where the second, the `Winners` of `pool`, points.

    As in Jittor, that place is `row * widths[0] + column` in the pool's input, and is read as
    `row * widths[1] + column` of the result. It counts only if it lies in the value's own `window`.
    """

    window: Window
    pool: Window
    widths: Sizes


@dataclass(frozen=True)
class Unfold(SheetOp):
    """Gives each channel one plane for each tap of the window. The padding is `fill`."""

    window: Window
    fill: float = 0.0


@dataclass(frozen=True)
class Fold(SheetOp):
    """The gradient of `Unfold`, as a forward pass."""

    window: Window


@dataclass(frozen=True)
class Resample(SheetOp):
    """A linear map along each axis that has bands."""

    bands: tuple[Bands | None, ...]

    def table(self, number: int) -> Array:
        """Each axis has four: the spans and the weights, and those for the gradient."""
        bands = self.bands[number // 4]
        assert bands
        bands = bands.transposed if number & 2 else bands
        return bands.weights if number & 1 else bands.spans

    @property
    def axes(self) -> list[int]:
        """In the order of the passes. Those down the rows are cheaper, and get the larger map."""
        rows = self.bands[0]
        found = [axis for axis, bands in enumerate(self.bands) if bands]
        return found[::-1] if rows and len(rows) > rows.size else found


@dataclass(frozen=True)
class Gather(Op):
    """Picks planes, which are counted through all samples."""

    planes: Picks

    def table(self, number: int) -> Array:
        """The ends and the sources, and those for the gradient."""
        picks = self.planes.transposed if number & 2 else self.planes
        return picks.sources if number & 1 else picks.ends


@dataclass(frozen=True)
class PixelProduct(Op):
    """At each pixel, products of matrices of `rows` x `inner` and `inner` x `columns` planes."""

    rows: int
    inner: int
    columns: int


@dataclass(frozen=True)
class Average(Op):
    """Turns the sums of `window` over a map of `size` into means, rounded as Jittor rounds them.

    Unless the padding is `counted`, a window at the border is divided by the number of real pixels
    in it. Even in float64, Jittor takes the reciprocal in float32: for the output in `ceil` mode,
    and otherwise for the gradient.
    """

    window: Window
    size: Sizes
    counted: bool
    ceil: bool


@dataclass(frozen=True)
class ConstantPad(Op):
    """`pad` is what comes before the map. What follows it is implied by the result's size."""

    pad: Sizes
    fill: float


@dataclass(frozen=True)
class BorderPad(SheetOp):
    """Reflection or replication around a map of `size`."""

    pad: Sizes
    size: Sizes
    reflect: bool


@dataclass(frozen=True)
class Concat(Op):
    """Along the channels."""


@dataclass(frozen=True)
class PointwiseOp(Op):
    """A function of one pixel that has no kernel of ours: `function(maps, constants)`."""

    function: int
    text: str


class Instruction(NamedTuple):
    """A member of a group. Its `operands` count the group's inputs, and then each result."""

    op: PointwiseOp
    operands: tuple[int, ...]
    #: How many of the group's constants it takes, in turn.
    constants: int
    stopped: bool
    values_per_pixel: int


@dataclass(frozen=True)
class PointwiseGroup(Op):
    """Operations that Jittor replays on each cell. A registered layer sees `reach` around it."""

    program: tuple[Instruction, ...]
    reach: Sizes = ()


# Reducers take in every position of their inputs, and have a result when their phase is over.


@dataclass(frozen=True)
class Reducer(Op):
    pass


@dataclass(frozen=True)
class Output(Reducer):
    """Assembles a map, or writes it to an `array` of the user's."""

    array: int | None = None


@dataclass(frozen=True)
class Bins(Reducer):
    """A pool into few windows, however large: their "sum", "mean", "max" or "first" maximum.

    Each tie of a "max" gets the whole gradient. Of a "first", only the first in raster order does.
    """

    kind: str
    kernel: Sizes
    stride: Sizes


@dataclass(frozen=True)
class Product(Reducer):
    """In each group of planes, the sum over all pixels of each first one times each second one."""

    groups: int


@dataclass(frozen=True)
class Statistic(Reducer):
    """One whose cells are joined on the device, as a running statistic of this `kind`."""

    kind: ClassVar[str]


@dataclass(frozen=True)
class Sum(Statistic):
    """The sum over each plane. The planes have the shape `lead`, of which `axes` are summed too."""

    kind = "sum"
    lead: Sizes
    axes: Sizes


@dataclass(frozen=True)
class Mean(Sum):
    kind = "mean"


@dataclass(frozen=True)
class Max(Reducer):
    """With the attributes of `Sum`. As in Jittor, each tie gets the whole gradient."""

    sign: ClassVar[int] = 1
    lead: Sizes
    axes: Sizes


@dataclass(frozen=True)
class Min(Max):
    sign = -1


@dataclass(frozen=True)
class SoftmaxShift(Max):
    """The maximum that a softmax subtracts. Its ties do not matter."""


@dataclass(frozen=True)
class SharedMax(Max):
    """Each plane's maximum, whose ties share its gradient."""


@dataclass(frozen=True)
class Moments(Statistic):
    """The mean and the variance of each plane, as float64 of shape (2, N, C)."""

    kind = "moments"


@dataclass(frozen=True)
class SoftmaxPool(Statistic):
    """The mean of the first input, (N, C), under the softmax of the second over all pixels."""

    kind = "softmax"
