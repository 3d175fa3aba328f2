"""Dense and grouped convolution through cuDNN's graph interface. GPU only.

Its maps must be dense, and all planar or all channels last.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jittor as jt

from ..calls.launch import Written, allocate, launch, stand_in
from ..calls.operands import UNBOUNDED, Epilogue, Sizes, View, Window, padded, stored_as
from ..cuda import libraries as cuda
from ..device.memory import WORKSPACE_BYTES, zeros
from ..movement.copy import convert

PASSES, TYPES = ("forward", "input gradient", "filter gradient"), ("float32", "float16", "bfloat16")
RELU = (0.0, math.inf)
#: The most workspace that a plan may take in a tile program, which leaves room for a filter
#: gradient.
TILE_ROOM = WORKSPACE_BYTES * 15 // 16


class Problem(NamedTuple):
    """What cuDNN plans. Its twin is in `cuda/cudnn_plans.py`."""

    pass_: int
    axes: int
    type: int
    tf32: bool
    channels_last: bool
    samples: int
    ins: int
    outs: int
    groups: int
    x: Sizes
    y: Sizes
    kernel: Sizes
    stride: Sizes
    dilation: Sizes
    before: Sizes
    after: Sizes
    bias: bool = False
    add: bool = False
    relu: bool = False
    accumulates: bool = False

    @property
    def numbers(self) -> list[int]:
        return [int(n) for own in self for n in (own if isinstance(own, tuple) else [own])]


class Use(NamedTuple):
    """How a convolution uses the library."""

    groups: int
    #: Whether float32 may be rounded to 11 bits, for the tensor cores.
    tf32: bool
    #: Whether a call without a plan is an error, and does not go to our own kernel.
    trial: bool = False


def padding_after(window: Window, x: Sizes, y: Sizes) -> Sizes | None:
    """The padding by which a map of size x gives one of size y, if cuDNN takes it.

    Where several do, it is the one that equals the padding before, as in most networks.
    """
    found = []
    for axis, (old, new) in enumerate(zip(x, y, strict=True)):
        extent, step, pad = window.extent(axis), window.stride[axis], window.pad[axis]
        least = (new - 1) * step + extent - pad - old
        found.append(min(max(pad, least), least + step - 1))
        if not (0 <= pad < extent and 0 <= found[-1] < extent):
            return None
    return tuple(found)


def _problem(name: str, x: View, y: View, window: Window, use: Use) -> Problem:
    solid = window.solid
    after = padding_after(solid, x.size, y.size)
    assert after and x.is_channels_last == y.is_channels_last and is_dense(x) and is_dense(y)
    kind = PASSES.index(name), len(window.kernel), TYPES.index(x.dtype)
    channels = x.channels + x.padding, y.channels + y.padding, use.groups
    tf32 = use.tf32 and x.dtype == "float32"
    return Problem(
        *kind, tf32, x.is_channels_last, x.samples, *channels, x.size, y.size, *solid, after
    )


def is_dense(view: View) -> bool:
    """Whether a view has no gaps, from its first element to its last."""
    shape = view.samples, view.channels, *view.size
    dense = (View.channels_last if view.is_channels_last else View.of)(view.var, shape)
    pairs = zip(shape, view[2:7], dense[2:7], strict=True)
    return view.padding == dense.padding and all(n == 1 or a == b for n, a, b in pairs)


def takes_at_once(view: View) -> bool:
    """Whether one call can have all samples. From 2^31 elements, only slow kernels are offered."""
    return is_dense(view) and view.samples * view.sample < 2**31


def room_for(problem: Problem) -> int:
    """The workspace that a plan may take. Planar maps may be copied there, twice."""
    elements = problem.ins * math.prod(problem.x) + problem.outs * math.prod(problem.y)
    return TILE_ROOM + (not problem.channels_last) * 8 * problem.samples * elements


def _arguments(problem: Problem, use: Use) -> tuple[Any, ...]:
    return problem.numbers, room_for(problem), use.trial


def arranged_form(shape: Sizes, groups: int, dtype: str) -> tuple[Sizes, str]:
    """The shape and dtype of filters or a bias as cuDNN reads them with the channels last."""
    outs, ins, *kernel = shape if len(shape) > 1 else (*shape, 1)
    pitch = padded(ins) if groups == 1 and kernel else ins
    return (padded(outs), math.prod(kernel), 1, pitch), stored_as(dtype)


def arrange(values: jt.Var, groups: int, dtype: str) -> jt.Var:
    """Filters (O, C, *kernel) or a bias (O) in their `arranged_form`, for any number of calls."""
    shape, stored = arranged_form(tuple(values.shape), groups, dtype)
    arranged, outs = zeros(shape, stored), values.shape[0]
    own = outs, values.numel() // outs // shape[1], 1, shape[1]
    to = View.channels_last(arranged, own, shape[3])._replace(padding=0)
    convert(View.of(values, own), Epilogue(to))
    return arranged


def convolve(
    source: View,
    weight: jt.Var,
    arranged: tuple[jt.Var, jt.Var | None],
    window: Window,
    back: bool,
    to: Epilogue,
    use: Use,
) -> None:
    """The forward pass, or going `back`, the input gradient.

    The epilogue may add to its own output and do nothing else. Or forwards, it may add a map and
    apply `RELU`, but only beside a bias, which may be zeros. `arranged` has the filters and the
    bias in the maps' format and dtype.
    """
    assert not to.gate and to.bounds in (UNBOUNDED, RELU)
    filters, bias = arranged
    x, y = (to.out, source) if back else (source, to.out)
    problem = _problem(PASSES[back], x, y, window, use)._replace(accumulates=to.accumulates)
    if not problem.accumulates:
        problem = problem._replace(bias=bias is not None, add=bool(to.add), relu=to.bounds == RELU)
        assert not back * problem.bias and (problem.bias or not (problem.add or problem.relu))
    bias = stand_in(str(filters.dtype), 4) if bias is None else bias
    arguments = *_arguments(problem, use), source, filters, bias, weight, window, to
    launch(cuda.CONVOLVE, "library_convolve", source.dtype, *arguments)


def has_filter_grad(dtype: str, tf32: bool) -> bool:
    """Whether cuDNN's filter gradient is as exact as the maps' dtype promises.

    It rounds its sums to that dtype, and those of a tile would overflow float16. In true float32
    they are too long.
    """
    return dtype == "bfloat16" or (dtype == "float32" and tf32)


def filter_grad(x: View, dy: View, window: Window, dw: jt.Var, add: bool, use: Use) -> None:
    """Write, or with `add` add, the filter gradient to the float64 `dw`."""
    problem = _problem("filter gradient", x, dy, window, use)
    spare = (allocate if add else jt.empty)((dy.channels,), "float64")
    arguments = *_arguments(problem, use), x, dy, window, add, Written(dw), Written(spare)
    launch(cuda.FILTER_GRAD, "library_filter_grad", x.dtype, *arguments)
