"""The operations of a graph. Their attributes are plain values.

An operation reads *maps*, tile by tile, and *constants*, whole. A Var, function or array that it
needs is named by its place in the trace's table of objects.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ...expressions.tree import Expr, of_map
from .tables import Array, BandMatrix, Picks

Sizes = tuple[int, ...]
Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)


class WindowSpec(NamedTuple):
    """Along each axis, output i reads the inputs `i * stride - pad + tap * dilation`."""

    kernel: Sizes
    stride: Sizes
    dilation: Sizes
    pad: Sizes

    @classmethod
    def point(cls, ndim: int) -> WindowSpec:
        return cls((1,) * ndim, (1,) * ndim, (1,) * ndim, (0,) * ndim)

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


def bounds_of(op: Op) -> Bounds:
    """The range to which an operation clamps its result."""
    return getattr(op, "bounds", UNBOUNDED)


def method_of(op: Op) -> str:
    return getattr(op, "method", "direct")


def by_winograd(op: Op) -> bool:
    return method_of(op) == "winograd"


def by_library(op: Op) -> bool:
    return method_of(op) in ("library", "tf32")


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
    """`bias * scale + shift`. The scale or the shift may be absent."""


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
class Reload(Op):
    """A map of an earlier phase, read like an image: it has no seams, and may lag by any amount."""

    #: The range to which the recalled map is clamped.
    bounds: Bounds = UNBOUNDED


@dataclass(frozen=True)
class Convolution(Op):
    """`clamp(conv(first input) + bias + second input)`.

    Both inputs are planned through the window, so a second needs one that covers its own position.
    """

    roles = "weight", "bias"
    window: WindowSpec
    groups: int = 1
    bounds: Bounds = UNBOUNDED
    #: The kernels of every tile.
    method: str = "direct"
    #: cuDNN clamps from below only. Where it leaves the upper bound to the readers of its result,
    #: each of those reads its input as no more than that `ceiling`.
    leaves_ceiling: bool = False
    ceiling: float = math.inf
    #: Whether its input may hold NaN, which a ReLU that cuDNN fuses need not pass on.
    may_meet_nan: bool = False


@dataclass(frozen=True)
class TransposedConvolution(Op):
    """A convolution's input gradient, as a forward pass."""

    roles = ("weight",)
    window: WindowSpec
    groups: int = 1
    method: str = "direct"


@dataclass(frozen=True)
class Pointwise(Op):
    """An expression of each pixel, clamped to the bounds.

    Each input has the result's samples, and one channel or as many as the expression goes through.
    """

    expression: Expr
    bounds: Bounds = UNBOUNDED

    @classmethod
    def copy(cls, channels: int, bounds: Bounds = UNBOUNDED) -> Pointwise:
        return cls(of_map(0, channels), bounds)

    @property
    def is_copy(self) -> bool:
        return self.expression.op == "map"


@dataclass(frozen=True)
class Reorder(Op):
    """The same map in another memory format."""


@dataclass(frozen=True)
class MaxPool(Op):
    """The first maximum of each window, in raster order, takes its gradient.

    The CPU's kernels take two axes, and pool each *sheet* of a volume alone. Sheets lie `across`
    the axis 0 or 1, along which the window is a single position.
    """

    window: WindowSpec
    across: int | None = None


@dataclass(frozen=True)
class Winners(Op):
    """The tap, in raster order, that wins each window of a max-pool."""

    window: WindowSpec


@dataclass(frozen=True)
class Unpool(Op):
    """Puts each value of the first input where the second, the `Winners` of `pool`, points.

    As in Jittor, that place is `row * widths[0] + column` in the pool's input, and is read as
    `row * widths[1] + column` of the result. It counts only if it lies in the value's own `window`.
    """

    window: WindowSpec
    pool: WindowSpec
    widths: Sizes


@dataclass(frozen=True)
class Unfold(Op):
    """Gives each channel one plane for each tap of the window. The padding is `fill`."""

    window: WindowSpec
    fill: float = 0.0


@dataclass(frozen=True)
class Fold(Op):
    """The gradient of `Unfold`, as a forward pass."""

    window: WindowSpec


@dataclass(frozen=True)
class Resample(Op):
    """A linear map along each axis that has bands."""

    bands: tuple[BandMatrix | None, ...]
    #: Whether one kernel takes all axes, with no map between them.
    at_once: bool = False

    def table(self, number: int) -> Array:
        """Each axis has four: the spans and the weights, and those for the gradient."""
        bands = self.bands[number // 4]
        assert bands
        bands = bands.transposed if number & 2 else bands
        return bands.weights if number & 1 else bands.spans

    @property
    def passes(self) -> list[list[int]]:
        """The axes of each kernel in turn. The leading axes are cheaper, and get the larger map."""
        growth = {axis: len(own) > own.size for axis, own in enumerate(self.bands) if own}
        order = sorted(growth, key=lambda axis: (growth[axis], -axis if growth[axis] else axis))
        return [order] if self.at_once else [[axis] for axis in order]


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
    """Turns the sums of `window` over a map of `size` into means.

    Unless the padding is `counted`, a window at the border is divided by the number of real pixels
    in it. Even in float64, the reciprocal is `rounded` to float32 for the "output" or for the
    "gradient", if either is named.
    """

    window: WindowSpec
    size: Sizes
    counted: bool
    rounded: str = ""


@dataclass(frozen=True)
class ConstantPad(Op):
    """`pad` is what comes before the map. What follows it is implied by the result's size."""

    pad: Sizes
    fill: float


@dataclass(frozen=True)
class BorderPad(Op):
    """Reflection or replication around a map of `size`."""

    pad: Sizes
    size: Sizes
    reflect: bool


@dataclass(frozen=True)
class Concat(Op):
    """Along the channels."""


@dataclass(frozen=True)
class Opaque(Op):
    """A function of one pixel that no expression can name: `function(maps, constants)`."""

    function: int
    text: str


class Instruction(NamedTuple):
    """A member of a replay. Its `operands` count the replay's inputs, and then each result."""

    op: Opaque
    operands: tuple[int, ...]
    #: How many of the replay's constants it takes, in turn.
    constants: int
    stopped: bool
    values_per_pixel: int


@dataclass(frozen=True)
class Replay(Op):
    """Opaque functions that Jittor runs on each cell. A registered layer sees `reach` around it."""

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
class Statistic(Reducer):
    """A reducer whose cells are joined on the device, as a running statistic of this `kind`."""

    kind: ClassVar[str]


@dataclass(frozen=True)
class Bins(Statistic):
    """A pool into few windows, however large. This one takes their sums."""

    kind = "sum"
    kernel: Sizes
    stride: Sizes


@dataclass(frozen=True)
class MeanBins(Bins):
    kind = "mean"


@dataclass(frozen=True)
class MaxBins(Bins):
    """The maximum of each window. Its `ties` are as those of `Max`."""

    kind = "peak"
    sign: ClassVar[int] = 1
    ties: str = "each"


@dataclass(frozen=True)
class Product(Reducer):
    """In each group of planes, the sum over all pixels of each first one times each second one."""

    groups: int


@dataclass(frozen=True)
class Sum(Statistic):
    """The sum of an expression over each plane.

    The planes have the shape `lead`, of which `axes` are summed too.
    """

    kind = "sum"
    lead: Sizes
    axes: Sizes
    expression: Expr


@dataclass(frozen=True)
class Mean(Sum):
    kind = "mean"


@dataclass(frozen=True)
class Max(Statistic):
    """The maximum of each plane, and of the `axes` of planes that have the shape `lead`.

    Of its `ties`, "each" gets the whole gradient, or they "share" it, or the "first" in raster
    order takes it. They are "ignored" where the result has no gradient and is compared with
    nothing.
    """

    kind = "peak"
    sign: ClassVar[int] = 1
    lead: Sizes
    axes: Sizes
    ties: str = "each"


@dataclass(frozen=True)
class Min(Max):
    sign = -1


@dataclass(frozen=True)
class Moments(Statistic):
    """The mean and the variance of each plane, as float64 of shape (2, N, C)."""

    kind = "moments"


@dataclass(frozen=True)
class SoftmaxPool(Statistic):
    """The mean of the first input, (N, C), under the softmax of the second over all pixels."""

    kind = "softmax"
