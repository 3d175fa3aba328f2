"""`conv_weight_grad`: a convolution's weight gradient, per batch or sample, or over a region."""

from __future__ import annotations

from collections.abc import Sequence

import jittor as jt

from ..kernels.calls.operands import View, Window
from ..kernels.movement.copy import narrow
from .arguments import Padding, Size, along_a_row, check_var, geometry, integers
from .convolution import filter_grad, per_sample_filter_grad
from .function import cast

AXES = {3: "L", 4: "H, W", 5: "D, H, W"}


def conv_weight_grad(
    x: jt.Var,
    grad_output: jt.Var,
    kernel_size: Size,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    region: Sequence[int] | None = None,
    into: jt.Var | None = None,
    per_sample: bool = False,
) -> jt.Var:
    """Return a convolution's weight gradient (O, C / groups, *kernel), or N of them `per_sample`.

    `x` (N, C, ...) is the input of a convolution over one, two or three axes, and `grad_output`
    (N, O, ...) the gradient of its whole output. With two axes, `region`, as (top, left, height,
    width), limits the sum to that rectangle of the output. The result has the dtype of `x` and is
    not differentiable.

    With `into`, a Var of the result's shape, the gradient is added to it at once and `into` is
    returned. It is float64 from then on, which keeps a sum over any number of tiles accurate.
    """
    axes = AXES.get(getattr(x, "ndim", 4), AXES[4])
    check_var("x", x, f"N, C, {axes}")
    check_var("grad_output", grad_output, "N, O, O" + axes.replace(" ", " O"))
    if str(grad_output.dtype) != str(x.dtype):
        raise TypeError(f"grad_output is {grad_output.dtype} but x is {x.dtype}; cast one of them")
    (groups,) = integers("groups", groups, (1,), least=1)
    channels, outs = x.shape[1], grad_output.shape[1]
    if channels % groups or outs % groups:
        raise ValueError(
            f"groups={groups} must divide the channels of x ({channels}) and grad_output ({outs})"
        )
    if region is not None and x.ndim != 4:
        raise ValueError("region is for convolutions over two axes. Zero the rest of grad_output.")
    is_1d, maps = x.ndim == 3, (x, grad_output)
    if is_1d:
        padding, kernel_size, stride, dilation = along_a_row(
            padding, kernel_size=kernel_size, stride=stride, dilation=dilation
        )
        maps = x.unsqueeze(2), grad_output.unsqueeze(2)
    window, size = geometry(maps[0], kernel_size, stride, padding, dilation)
    _require_shape(grad_output, x, size[1:] if is_1d else size)
    source, dy = map(View.of, maps)
    if x.ndim < 5:
        source, dy, window = _cropped(source, dy, window, _rectangle(region, size))
    dw, _ = (per_sample_filter_grad if per_sample else filter_grad)(source, dy, window, groups)
    dw = dw.squeeze(-2) if is_1d else dw
    if into is None:
        return narrow(dw, str(x.dtype)).stop_grad()
    check_var("into", into, "N, " * per_sample + "O, C / groups, K" + axes.replace(" ", " K"))
    if tuple(into.shape) != tuple(dw.shape):
        raise ValueError(
            f"into must have the weight's shape{', per sample' * per_sample}, "
            f"{tuple(dw.shape)}, not {tuple(into.shape)}"
        )
    # Run now, or a loop over tiles would keep every tile alive until the sum is read.
    return into.assign((cast(into, "float64") + cast(dw, "float64")).stop_grad()).sync(False, False)


def _require_shape(grad_output: jt.Var, x: jt.Var, size: Sequence[int]) -> None:
    expected = (x.shape[0], grad_output.shape[1], *size)
    if tuple(grad_output.shape) != expected:
        raise ValueError(
            f"grad_output must have the shape of this convolution's whole output, {expected}, not "
            f"{tuple(grad_output.shape)}" + "; choose a part of it with region=" * (x.ndim == 4)
        )


def _cropped(x: View, dy: View, window: Window, region: Sequence[int]) -> tuple[View, View, Window]:
    """Restrict a 2-D convolution to a (top, left, height, width) region of its output."""
    top, left, height, width = region
    pad = window.pad[0] - top * window.stride[0], window.pad[1] - left * window.stride[1]
    # Cut x where the last window ends, so that nothing beyond the region is read at all.
    rows, columns = (
        min(x.size[1 + a], max(0, (count - 1) * window.stride[a] + window.extent(a) - pad[a]))
        for a, count in enumerate((height, width))
    )
    x, dy = x.crop((0, 0), (rows, columns)), dy.crop((top, left), (height, width))
    return x, dy, window._replace(pad=pad)


def _rectangle(region: Sequence[int] | None, size: Sequence[int]) -> tuple[int, ...]:
    if region is None:
        return 0, 0, *size
    if not isinstance(region, tuple | list) or len(region) != 4:
        raise ValueError(f"region must be (top, left, height, width), not {region!r}")
    top, left, height, width = integers("region", region, (4,), least=0)
    if top + height > size[0] or left + width > size[1]:
        raise ValueError(
            f"region (top, left, height, width) = {tuple(region)} reaches outside the output, "
            f"which is {size[0]} x {size[1]}"
        )
    return top, left, height, width
