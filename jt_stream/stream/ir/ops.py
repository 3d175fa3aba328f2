"""The operations of a graph. Their attributes are plain, hashable values.

An operation reads *maps* (feature maps) tile by tile, and *constants* (such as weights) whole. A
*plane* is one channel of one sample. A *summary* is a result of the whole image, such as a mean.
Operations refer to Vars, functions and arrays by their index in the trace's table of objects.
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
        """Whether the stride is 1 and the window of output i spans input i."""
        axes = zip(*self, strict=True)
        return all(step == 1 and 0 <= pad <= (k - 1) * dilation for k, step, dilation, pad in axes)


@dataclass(frozen=True)
class Op:
    #: The names of the operation's constants, in order. Any of them may be absent.
    roles: ClassVar[tuple[str, ...]] = ()

    def table(self, number: int) -> Array:
        """Return the lookup table with this number, for operations whose kernels read tables."""
        raise NotImplementedError


def bounds_of(op: Op) -> Bounds:
    """Return the range to which an operation clamps its result."""
    return getattr(op, "bounds", UNBOUNDED)


def method_of(op: Op) -> str:
    return getattr(op, "method", "direct")


def by_winograd(op: Op) -> bool:
    return method_of(op) == "winograd"


def by_library(op: Op) -> bool:
    """Return whether cuDNN runs the operation."""
    return method_of(op) in ("library", "tf32")


# Constants and summaries, which Jittor holds or computes whole.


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
    """An image, a target or a constant that is read as a map, from pixels of dtype `read_as`."""

    name: str
    read_as: str
    requires_grad: bool = False

    @property
    def is_image(self) -> bool:
        return self.name.startswith("image")


@dataclass(frozen=True)
class Reload(Op):
    """Reads a stored map of an earlier phase like an image: with no seams, and at any lag."""

    #: The range to which the stored map was clamped.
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
    #: The algorithm that all tiles use: "direct", "winograd", or cuDNN's "library" or "tf32".
    method: str = "direct"
    #: cuDNN can fuse only a lower bound. With `leaves_ceiling`, the convolutions that read this
    #: one's result apply its upper bound instead, as the `ceiling` of their input.
    leaves_ceiling: bool = False
    ceiling: float = math.inf
    #: Whether the input may hold NaN, which cuDNN's fused ReLU does not promise to propagate.
    may_meet_nan: bool = False


@dataclass(frozen=True)
class TransposedConvolution(Op):
    """A transposed convolution, which is computed as the input gradient of a convolution."""

    roles = ("weight",)
    window: WindowSpec
    groups: int = 1
    method: str = "direct"


AnyConvolution = Convolution | TransposedConvolution


@dataclass(frozen=True)
class Pointwise(Op):
    """Evaluates an expression at each pixel, and clamps the result to `bounds`.

    Each input has the result's batch size, and either one channel or as many as the expression.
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
    """Copies a map into the other memory format."""


@dataclass(frozen=True)
class MaxPool(Op):
    """A max-pool. The first maximum of each window, in raster order, takes the gradient.

    The CPU's kernels are 2-D, so they pool each slice of a volume separately. The slices are cut
    `across` axis 0 or 1, along which the window must be a single position.
    """

    window: WindowSpec
    across: int | None = None


@dataclass(frozen=True)
class Winners(Op):
    """The argmax of a max-pool: the index of each window's largest tap, in raster order."""

    window: WindowSpec


@dataclass(frozen=True)
class Unpool(Op):
    """Max-unpooling: scatters the first input to where the second, a `Winners`, points.

    As in Jittor, the index is `row * widths[0] + column` in the input of `pool`, and is read as
    `row * widths[1] + column` of the result. A value is dropped if it lands outside its `window`.
    """

    window: WindowSpec
    pool: WindowSpec
    widths: Sizes


@dataclass(frozen=True)
class Unfold(Op):
    """Expands each channel into one plane per tap of the window (im2col), padding with `fill`."""

    window: WindowSpec
    fill: float = 0.0


@dataclass(frozen=True)
class Fold(Op):
    """Adds the planes of each window's taps back into one map (col2im): the adjoint of `Unfold`."""

    window: WindowSpec


@dataclass(frozen=True)
class Resample(Op):
    """Multiplies a map by a banded matrix along each axis that has one, as a resize does."""

    bands: tuple[BandMatrix | None, ...]
    #: Whether one kernel resamples all axes, with no intermediate map.
    at_once: bool = False

    def table(self, number: int) -> Array:
        """Each axis has four tables: the matrix's spans and weights, and then its transpose's."""
        bands = self.bands[number // 4]
        assert bands
        bands = bands.transposed if number & 2 else bands
        return bands.weights if number & 1 else bands.spans

    @property
    def passes(self) -> list[list[int]]:
        """The axes that each kernel resamples. Leading axes cost less, so get the larger map."""
        growth = {axis: len(own) > own.size for axis, own in enumerate(self.bands) if own}
        order = sorted(growth, key=lambda axis: (growth[axis], -axis if growth[axis] else axis))
        return [order] if self.at_once else [[axis] for axis in order]


@dataclass(frozen=True)
class Gather(Op):
    """Selects planes, which are numbered across all samples."""

    planes: Picks

    def table(self, number: int) -> Array:
        """The four tables are the `ends` and `sources` of `planes`, and then of its transpose."""
        picks = self.planes.transposed if number & 2 else self.planes
        return picks.sources if number & 1 else picks.ends


@dataclass(frozen=True)
class PixelProduct(Op):
    """At each pixel, multiplies a `rows` x `inner` matrix of planes by an `inner` x `columns`."""

    rows: int
    inner: int
    columns: int


@dataclass(frozen=True)
class Average(Op):
    """Divides the sums of `window` over a map of `size`, to finish an average pool.

    Unless the padding is `counted`, a window at the border is divided by the number of real pixels
    in it. If `rounded` is "output" or "gradient", that pass rounds the reciprocal to float32.
    """

    window: WindowSpec
    size: Sizes
    counted: bool
    rounded: str = ""


@dataclass(frozen=True)
class ConstantPad(Op):
    """Pads a map with `fill`: by `pad` before it, and up to the result's size after it."""

    pad: Sizes
    fill: float


@dataclass(frozen=True)
class BorderPad(Op):
    """Pads a map of `size` by reflection or replication."""

    pad: Sizes
    size: Sizes
    reflect: bool


@dataclass(frozen=True)
class Concat(Op):
    """Concatenates maps along the channels."""


@dataclass(frozen=True)
class Opaque(Op):
    """A per-pixel function that has no expression, called as `function(maps, constants)`."""

    function: int
    text: str


class Instruction(NamedTuple):
    """One call of a `Replay`. `operands` index the replay's inputs, followed by its results."""

    op: Opaque
    operands: tuple[int, ...]
    #: How many of the replay's constants this call consumes, after those of the calls before it.
    constants: int
    stopped: bool
    values_per_pixel: int


@dataclass(frozen=True)
class Replay(Op):
    """Opaque functions that Jittor runs on each tile, with a margin of `reach` pixels."""

    program: tuple[Instruction, ...]
    reach: Sizes = ()


# Reducers.


@dataclass(frozen=True)
class Reducer(Op):
    """An operation that reads every position of its inputs, and has a result after its phase."""


@dataclass(frozen=True)
class Output(Reducer):
    """Assembles a whole map as a Var, or writes it to the user's `array`."""

    array: int | None = None


@dataclass(frozen=True)
class Statistic(Reducer):
    """A reducer that merges each tile into a running statistic of this `kind` on the device."""

    kind: ClassVar[str]


@dataclass(frozen=True)
class Bins(Statistic):
    """A sum-pool with few windows (bins), each of which may span many tiles."""

    kind = "sum"
    kernel: Sizes
    stride: Sizes


@dataclass(frozen=True)
class MeanBins(Bins):
    kind = "mean"


@dataclass(frozen=True)
class MaxBins(Bins):
    """A max-pool with few windows. `ties` means the same as in `Max`."""

    kind = "peak"
    sign: ClassVar[int] = 1
    ties: str = "each"


@dataclass(frozen=True)
class Product(Reducer):
    """Sums over all pixels each plane of one input times each plane of the other, per group."""

    groups: int


@dataclass(frozen=True)
class Sum(Statistic):
    """Sums an expression over each plane, and over the `axes` of the planes' shape `lead`."""

    kind = "sum"
    lead: Sizes
    axes: Sizes
    expression: Expr


@dataclass(frozen=True)
class Mean(Sum):
    kind = "mean"


@dataclass(frozen=True)
class Max(Statistic):
    """Takes the maximum over each plane, and over the `axes` of the planes' shape `lead`.

    `ties` says which equal maxima get the gradient: "each" gets all of it, they "share" it, or the
    "first" in raster order takes it. It is "ignored" if the result has no gradient and is compared
    with nothing.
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
    """Averages the first input over all pixels, weighted by the softmax of the second input."""

    kind = "softmax"
