"""The geometry of Jittor's own 3-D and transposed layers, which pad both ends equally."""

from __future__ import annotations

from collections.abc import Sequence

from ..kernels.calls.operands import Window
from .arguments import Geometry, Size, fitted, sizes


def _checked(ndim: int, kernel: Size, stride: Size, padding: Size, dilation: Size) -> Window:
    return Window(
        sizes("kernel_size", kernel, ndim),
        sizes("stride", stride, ndim),
        sizes("dilation", dilation, ndim),
        sizes("padding", padding, ndim, least=0),
    )


def sliding_window(
    size: Sequence[int],
    kernel: Size,
    stride: Size,
    padding: Size,
    dilation: Size,
    ceil: bool = False,
) -> Geometry:
    """Return a window's geometry over a map of `size`. Unlike `geometry`, allow any area.

    With `ceil`, a last window that overhangs is kept wherever it starts, as Jittor does.
    """
    window = _checked(len(size), kernel, stride, padding, dilation)
    axes = zip(window.pad, window.stride, strict=True)
    return fitted(size, window, [(pad, pad + ceil * (step - 1)) for pad, step in axes])


def transposed_window(
    size: Sequence[int],
    kernel: Size,
    stride: Size,
    padding: Size,
    output_padding: Size,
    dilation: Size,
) -> Geometry:
    """Return a transposed convolution's window, and its output size for an input of `size`."""
    window = _checked(len(size), kernel, stride, padding, dilation)
    extra = sizes("output_padding", output_padding, len(size), least=0)
    found = tuple(
        (n - 1) * step + (k - 1) * gap + 1 - 2 * pad + more
        for n, k, step, gap, pad, more in zip(size, *window, extra, strict=True)
    )
    if min(found) < 1:
        raise ValueError(f"the padding {window.pad} leaves nothing of the output")
    return Geometry(window, found)
