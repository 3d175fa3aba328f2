"""The CPU's convolution of a stack, as a sum of convolutions of slices, one per depth tap."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .copy import convert, fill_around
from .operands import UNBOUNDED, Epilogue, View


class Depth(NamedTuple):
    """Output slice z reads the input slices `z * stride - pad + tap * dilation`."""

    kernel: int
    stride: int
    dilation: int
    pad: int

    def read(self, outputs: range, tap: int) -> range:
        first = outputs.start * self.stride - self.pad + tap * self.dilation
        return range(first, first + len(outputs) * self.stride, self.stride)

    def readers(self, inputs: range, tap: int) -> range:
        """For inputs that are a stride apart. It is empty if the tap passes between them."""
        first, rest = divmod(inputs.start + self.pad - tap * self.dilation, self.stride)
        return range(0) if rest else range(first, first + len(inputs))


def _runs(
    depth: Depth, sources: int, results: int, back: bool
) -> Iterator[tuple[range, dict[int, range]]]:
    """Slices of the result that have the same taps, with the source's slices for each tap."""
    step, find = (depth.stride, depth.readers) if back else (1, depth.read)

    def taps(z: int) -> list[int]:
        found = ((tap, find(range(z, z + 1), tap)) for tap in range(depth.kernel))
        return [tap for tap, own in found if own and 0 <= own[0] < sources]

    for phase in range(min(step, results)):
        for own, group in itertools.groupby(range(phase, results, step), taps):
            members = list(group)
            run = range(members[0], members[-1] + 1, step)
            yield run, {tap: find(run, tap) for tap in own}


def _without_taps(to: Epilogue) -> None:
    """For slices that read only padding, and so get no more than the epilogue adds."""
    if not to.add:
        fill_around(to.out)
    convert(to.add or to.out, to._replace(add=None))


def convolve(
    source: View,
    depth: Depth,
    back: bool,
    epilogue: Epilogue,
    by_tap: Callable[[int, View, Epilogue], None],
) -> None:
    """The forward pass, or going `back`, the input gradient. `by_tap` does so for one tap."""
    for run, taps in _runs(depth, source.samples, epilogue.out.samples, back):
        to = epilogue.through(lambda view, run=run: view.take(run))  # type: ignore[misc]
        if not taps:
            _without_taps(to)
        for number, (tap, slices) in enumerate(taps.items(), 1):
            is_last = number == len(taps)
            by_tap(
                tap,
                source.take(slices),
                to if is_last else to._replace(gate=None, bounds=UNBOUNDED),
            )
            to = to._replace(bias=None, add=to.out)


def filter_grad(
    x: View, dy: View, depth: Depth, by_tap: Callable[[int, View, View, bool], None]
) -> None:
    """`by_tap` adds to one tap's gradient and, if its last argument says so, to the bias's."""
    every = range(dy.samples)
    inside = [
        [z for z, own in enumerate(depth.read(every, tap)) if 0 <= own < x.samples]
        for tap in range(depth.kernel)
    ]
    spans = [range(own[0], own[-1] + 1) if own else range(0) for own in inside]
    widest = max(spans, key=len)
    for tap, span in enumerate(spans):
        if span:
            by_tap(tap, x.take(depth.read(span, tap)), dy.take(span), tap == spans.index(widest))
    for rest in (every[: widest.start], every[widest.stop :]):
        if rest:
            by_tap(0, x.nothing(len(rest)), dy.take(rest), True)
