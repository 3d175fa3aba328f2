"""Random window geometry for property tests."""

from typing import NamedTuple

from hypothesis import strategies as st

# Around one and two vectors of 4, 8 and 16 lanes, tiles of 4, 8 and 12 rows, and the widest block.
WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 64, 65, 130, 801]
HEIGHTS = [1, 2, 3, 4, 5, 8, 11, 12, 13, 16, 25, 40]
SAME = ((1, 1), (1, 1))


class Case(NamedTuple):
    batch: int
    size: tuple
    kernel: tuple
    stride: tuple
    sides: tuple
    dilation: tuple
    seed: int

    @property
    def padding(self):
        return (*self.sides[1], *self.sides[0])


def pairs(values):
    return st.tuples(st.sampled_from(values), st.sampled_from(values))


@st.composite
def cases(
    draw,
    kernels=(1, 2, 3, 3, 4, 5, 7, 8, 11, 16),
    widths=WIDTHS,
    dilations=(1, 1, 1, 2, 3),
    window=None,
):
    """`window` fixes the kernel and the stride, with no dilation."""
    kernel, dilation = (
        (window[0], (1, 1)) if window else (draw(pairs(kernels)), draw(pairs(dilations)))
    )
    sides = draw(pairs([0, 0, 1, 2, 3, 9])), draw(pairs([0, 0, 1, 2, 3, 9]))
    size = tuple(
        max(draw(st.sampled_from(lengths)), (k - 1) * d + 1 - sum(pads))
        for lengths, k, d, pads in zip((HEIGHTS, widths), kernel, dilation, sides, strict=True)
    )
    stride = window[1] if window else draw(pairs([1, 1, 2, 2, 3, 5]))
    seed = draw(st.integers(0, 2**16))
    return Case(draw(st.integers(1, 3)), size, kernel, stride, sides, dilation, seed)


SMALL_CASES = cases(kernels=(1, 2, 3, 3, 5, 7), widths=[1, 2, 3, 7, 8, 9, 14, 17])

#: (groups, channels read per group, channels written per group)
DENSE_CHANNELS = st.tuples(
    st.sampled_from([1, 1, 2, 3]), st.sampled_from([1, 2, 3, 5]), st.sampled_from([1, 3, 4, 7, 10])
)


def _square(side, batches, lengths, sides):
    window = (side, side), (side, side)
    rest = pairs(sides), st.just((1, 1)), st.integers(0, 2**16)
    return st.builds(Case, batches, pairs(lengths), *map(st.just, window), *rest)


#: Many small maps under a 1 x 1 filter, and 2 x 2 pools over narrow ones: both have their own code.
SMALL_POINTWISE = _square(1, st.sampled_from([41, 50]), [4, 5, 7, 8, 14], [(0, 0)])
NARROW_SQUARES = _square(2, st.integers(1, 9), [2, 3, 7, 8, 9, 16, 17, 32, 33], [(0, 0), (0, 1)])
