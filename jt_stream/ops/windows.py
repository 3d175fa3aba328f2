"""The geometry of windows along any number of axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .arguments import Size, sizes

Sizes = tuple[int, ...]


class Windows(NamedTuple):
    #: Along each axis: the kernel, the stride, the dilation, and the padding before the map.
    window: tuple[Sizes, Sizes, Sizes, Sizes]
    #: Of the result.
    size: Sizes


def _checked(
    ndim: int, kernel: Size, stride: Size, padding: Size, dilation: Size
) -> tuple[Sizes, Sizes, Sizes, Sizes]:
    return (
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
) -> Windows:
    """With `ceil`, a last window that overhangs is kept, wherever it starts, as Jittor keeps it."""
    window = _checked(len(size), kernel, stride, padding, dilation)
    found = tuple(
        (n + 2 * pad - (k - 1) * gap - 1 + ceil * (step - 1)) // step + 1
        for n, k, step, gap, pad in zip(size, *window, strict=True)
    )
    if min(found) < 1:
        raise ValueError(
            f"kernel_size {window[0]} at dilation {window[2]} is larger than the input, "
            f"{tuple(size)}, with its padding. Use a larger input or more padding."
        )
    return Windows(window, found)


def transposed_window(
    size: Sequence[int],
    kernel: Size,
    stride: Size,
    padding: Size,
    output_padding: Size,
    dilation: Size,
) -> Windows:
    window = _checked(len(size), kernel, stride, padding, dilation)
    extra = sizes("output_padding", output_padding, len(size), least=0)
    found = tuple(
        (n - 1) * step + (k - 1) * gap + 1 - 2 * pad + more
        for n, k, step, gap, pad, more in zip(size, *window, extra, strict=True)
    )
    if min(found) < 1:
        raise ValueError(f"the padding {window[3]} leaves nothing of the output")
    return Windows(window, found)
