"""One kernel that picks a batch from a data set, augments it and normalises it."""

from __future__ import annotations

import jittor as jt

from ..calls.launch import launch_anywhere
from ..calls.operands import Epilogue, View

BATCH = r"""
struct Draw { int32_t index, down, across, flipped, hole_top, hole_left; };

template <class Pixel> struct Augmented {
    View<Pixel> set;
    const Draw* draws;
    const double* affine;  // a scale and a shift per channel
    I hole;
    static DEVICE I reflected(I at, I size) {
        return at < 0 ? -at : at >= size ? 2 * size - 2 - at : at;
    }
    DEVICE T operator()(I n, I c, I, I i, I j) const {
        const Draw d = draws[n];
        if (uint64_t(i - d.hole_top) < uint64_t(hole) && uint64_t(j - d.hole_left) < uint64_t(hole))
            return 0;
        const I y = reflected(i + d.down, set.H);
        const I x = reflected((d.flipped ? set.W - 1 - j : j) + d.across, set.W);
        return set.data[set.at(d.index, c, y, x)] * affine[2 * c] + affine[2 * c + 1];
    }
};

template <class Pixel>
void batch(View<Pixel> set, const int32_t* draws, I first, const double* affine, I hole,
           Epilogue epilogue) {
    each_element(epilogue, Augmented<Pixel>{set, (const Draw*)draws + first, affine, hole});
}
"""


def batch(
    images: jt.Var, draws: jt.Var, first: int, count: int, affine: jt.Var, hole: int
) -> jt.Var:
    """Return a float32 batch, with one sample for each of `count` rows of `draws` from `first`.

    A row is a C++ `Draw`: the image's index, shift, flip and cutout. `hole` is the cutout's side.
    """
    out = jt.empty([count, *list(images.shape)[1:]], "float32")
    arguments = View.of(images), draws, first, affine, hole, Epilogue(View.of(out))
    launch_anywhere(BATCH, "batch", "float32", *arguments)
    return out.stop_grad()
