"""Dense and grouped convolution on a GPU, through cuDNN's graph API.

The maps of one call must be contiguous, and either all planar or all channels-last.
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
#: The limit on a plan's workspace in a tile program. The rest is kept for a filter gradient.
TILE_ROOM = WORKSPACE_BYTES * 15 // 16


class Problem(NamedTuple):
    """One convolution pass for cuDNN to plan. `cuda/cudnn_plans.py` has the same struct in C++."""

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
    """The options of a cuDNN call."""

    groups: int
    #: Whether float32 may be rounded to 11 bits, for the tensor cores.
    tf32: bool
    #: Whether a call that cuDNN cannot plan raises, instead of falling back to our own kernel.
    trial: bool = False


def padding_after(window: Window, x: Sizes, y: Sizes) -> Sizes | None:
    """Return the end padding that turns size `x` into size `y`, or None if cuDNN refuses it.

    Where several would do, choose the one nearest to the start padding: most networks pad evenly.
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
    """Return whether a view is contiguous from its first element to its last."""
    shape = view.samples, view.channels, *view.size
    dense = (View.channels_last if view.is_channels_last else View.of)(view.var, shape)
    pairs = zip(shape, view[2:7], dense[2:7], strict=True)
    return view.padding == dense.padding and all(n == 1 or a == b for n, a, b in pairs)


def takes_at_once(view: View) -> bool:
    """Return whether one call should take all samples. From 2^31 elements, cuDNN is slow."""
    return is_dense(view) and view.samples * view.sample < 2**31


def room_for(problem: Problem) -> int:
    """Return the bytes of workspace that a plan may use. It may copy planar maps there, twice."""
    elements = problem.ins * math.prod(problem.x) + problem.outs * math.prod(problem.y)
    return TILE_ROOM + (not problem.channels_last) * 8 * problem.samples * elements


def _arguments(problem: Problem, use: Use) -> tuple[Any, ...]:
    return problem.numbers, room_for(problem), use.trial


def arranged_form(shape: Sizes, groups: int, dtype: str) -> tuple[Sizes, str]:
    """Return the shape and dtype in which cuDNN reads channels-last filters or a bias."""
    outs, ins, *kernel = shape if len(shape) > 1 else (*shape, 1)
    pitch = padded(ins) if groups == 1 and kernel else ins
    return (padded(outs), math.prod(kernel), 1, pitch), stored_as(dtype)


def arrange(values: jt.Var, groups: int, dtype: str) -> jt.Var:
    """Copy filters (O, C, *kernel) or a bias (O) into their `arranged_form`, which calls reuse."""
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
    """Compute the forward pass or, with `back`, the input gradient.

    `arranged` holds the filters and the bias in the maps' format and dtype. cuDNN supports two
    kinds of epilogue: one that only accumulates into its output, and, in the forward pass, a bias
    (which may be zeros) with an optional added map and an optional `RELU`.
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
    """Return whether cuDNN's filter gradient is accurate enough for maps of this dtype.

    cuDNN rounds its sums to the maps' dtype. A tile's sums would overflow float16, and are too long
    to keep the accuracy of true float32.
    """
    return dtype == "bfloat16" or (dtype == "float32" and tf32)


def filter_grad(x: View, dy: View, window: Window, dw: jt.Var, add: bool, use: Use) -> None:
    """Write the filter gradient to the float64 `dw`, or with `add`, add it to `dw`."""
    problem = _problem("filter gradient", x, dy, window, use)
    spare = (allocate if add else jt.empty)((dy.channels,), "float64")
    arguments = *_arguments(problem, use), x, dy, window, add, Written(dw), Written(spare)
    launch(cuda.FILTER_GRAD, "library_filter_grad", x.dtype, *arguments)
