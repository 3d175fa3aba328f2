"""The weight gradient of a convolution, for a rectangle of its output."""

from __future__ import annotations

from collections.abc import Sequence

import jittor as jt

from ..kernels.copy import narrow
from ..kernels.operands import View
from .arguments import Padding, Size, check_var, geometry, integers
from .convolution import filter_grad
from .function import cast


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
) -> jt.Var:
    """The gradient (O, C / groups, KH, KW) of a convolution's weight.

    `x` (N, C, H, W) is the convolution's input and `grad_output` (N, O, OH, OW) the gradient of
    its whole output. `region`, as (top, left, height, width), limits the sum to that rectangle of
    the output. The result has the dtype of `x` and is not differentiable.

    With `into`, a Var of the weight's shape, the gradient is added to it at once and `into` is
    returned. It is float64 from then on, which keeps a sum over any number of tiles accurate.
    """
    check_var("x", x, "N, C, H, W")
    check_var("grad_output", grad_output, "N, O, OH, OW")
    if str(grad_output.dtype) != str(x.dtype):
        raise TypeError(f"grad_output is {grad_output.dtype} but x is {x.dtype}; cast one of them")
    (groups,) = integers("groups", groups, (1,), least=1)
    channels, outs = x.shape[1], grad_output.shape[1]
    if channels % groups or outs % groups:
        raise ValueError(
            f"groups={groups} must divide the channels of x ({channels}) and grad_output ({outs})"
        )
    window, size = geometry(x, kernel_size, stride, padding, dilation)
    expected = (x.shape[0], outs, *size)
    if tuple(grad_output.shape) != expected:
        raise ValueError(
            f"grad_output must have the shape of this convolution's whole output, {expected}, not "
            f"{tuple(grad_output.shape)}; choose a part of it with region="
        )
    top, left, height, width = _rectangle(region, size)
    if into is not None:
        check_var("into", into, "O, C / groups, KH, KW")
        shape = (outs, channels // groups, *window.kernel)
        if tuple(into.shape) != shape:
            raise ValueError(f"into must have the weight's shape, {shape}, not {tuple(into.shape)}")

    pad = window.pad[0] - top * window.stride[0], window.pad[1] - left * window.stride[1]
    # Cut x where the last window ends, so that nothing beyond the region is read at all.
    rows, columns = (
        min(x.shape[2 + a], max(0, (count - 1) * window.stride[a] + window.extent(a) - pad[a]))
        for a, count in enumerate((height, width))
    )
    with jt.no_grad():
        dw, _ = filter_grad(
            View.of(x).crop(0, 0, rows, columns),
            View.of(grad_output).crop(top, left, height, width),
            window._replace(pad=pad),
            groups,
        )
        if into is None:
            return narrow(dw, str(x.dtype))
        # Run now, or a loop over tiles would keep every tile alive until the sum is read.
        return into.assign(cast(into, "float64") + dw).sync(False, False)


def _rectangle(region: Sequence[int] | None, size: tuple[int, int]) -> tuple[int, ...]:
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
