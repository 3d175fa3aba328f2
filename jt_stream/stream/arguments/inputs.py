"""Sorts a call's arguments into those that are read tile by tile, and those passed as they are."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...images.base import MAX_SIDE
from ...images.opened import Opened, is_labels
from ...images.regions.gaps import Valid
from ...images.volumes.base import Volume
from ...images.volumes.views import laid_over
from ...images.warp import has_other_area, is_concentric, on_grid_of
from ...intercept.nests import leaves, substitute
from ...ops.function import from_numpy
from ..ir.node import Node
from ..ir.ops import Input
from ..ir.spec import TensorSpec
from ..storage.source import Source, shape_of
from ..trace.proxy import is_proxy
from ..trace.tracer import Tiled
from .gaps import valid_pixels
from .sources import image_source

#: A further input of one of these dtypes is no picture, and is read as it is.
_NUMBERS = ("bool", "int8", "int32", "int64")
#: The most samples of a signal. The longest human chromosome has 249 million bases.
MAX_LENGTH = 2**29


def _is_image(value: Any, ndim: int) -> bool:
    if isinstance(value, jt.Var | np.ndarray):
        return value.ndim == ndim + 2 and math.prod(tuple(value.shape)[2:]) > 1
    return isinstance(value, Opened)


def _ndim(given: Sequence[Any]) -> int:
    """Return the number of spatial axes of a call with these arguments.

    An opened image or volume decides. Among arrays, it is 3 if a volume is both first and largest,
    else 2 if there is any image, and 1 if there are only signals.
    """
    if opened := {2 + isinstance(x, Volume) for x in given if isinstance(x, Opened)}:
        if len(opened) > 1:
            raise ValueError("a call streams images or volumes, not both. Pass one as an array.")
        return opened.pop()
    shapes = [shape_of(x) for x in given if _is_image(x, 2) or _is_image(x, 3)]
    if not shapes:
        return 1 if any(_is_image(x, 1) for x in given) else 2
    return 3 if len(shapes[0]) == 5 == len(max(shapes, key=math.prod)) else 2


class Inputs:
    """The arguments of a call, with a `Source` for each that is read tile by tile.

    That is an opened image, or an array with the call's spatial axes and more than one pixel.
    """

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        mean: NDArray[Any],
        std: NDArray[Any],
        normalise: str | None = None,
    ) -> None:
        self.arguments = tuple(args), dict(kwargs)
        given = leaves(self.arguments)
        if any(map(is_proxy, given)):
            raise ValueError("a Stream cannot run inside another. Wrap the outer module only.")
        ndim = _ndim(given)
        self._places = [i for i, value in enumerate(given) if _is_image(value, ndim)] or [0]
        #: The first image, to which a mask belongs.
        self.image = given[self._places[0]] if given else None
        self.sources = [image_source("image", self.image, mean, std)]
        #: The first image's pixels that are not missing, or None if it has no gaps.
        self.valid = _fill_gaps(self.sources[0], self.image)
        #: The same for every image that has gaps and covers the first one's area.
        self.gaps: list[Valid] = [self.valid] if self.valid else []
        for number, place in enumerate(self._places[1:], 2):
            image = _beside(laid_over(given[place], self.image), self.image)
            if is_labels(image) if isinstance(image, Opened) else str(image.dtype) in _NUMBERS:
                self.sources.append(Source(f"input {number}", _unmasked(image)))
                continue
            is_alike = normalise != "first" and shape_of(image)[1] == self.sources[0].shape[1]
            changes = mean.any() or (std != 1).any()
            if is_alike and changes and shape_of(image)[1] == 1 and not normalise:
                raise ValueError(
                    f"image {number} has one channel, as the first has, and may be a picture or a "
                    'map of weights. Give the Stream normalise="all" to apply mean and std to it, '
                    'or normalise="first" not to.'
                )
            own = (mean, std) if is_alike else (np.zeros(1), np.ones(1))
            self.sources.append(image_source(f"image {number}", image, *own))
            valid = _fill_gaps(self.sources[-1], image)
            self.gaps += [valid] if valid and not has_other_area(image, self.image) else []

    def traced(self, wide: str) -> tuple[Any, Tiled]:
        """Return the args and kwargs for a trace in the dtype `wide`, and their largest image."""
        images = {
            place: tiled(own, wide) for place, own in zip(self._places, self.sources, strict=True)
        }
        places = iter(range(len(leaves(self.arguments))))

        def argument(value: Any) -> Any:
            if (place := next(places)) in images:
                return images[place]
            if not isinstance(value, np.ndarray):
                return value
            value = _unmasked(value)
            return (
                from_numpy(value, wide) if value.dtype.kind == "f" else jt.array(value)
            ).stop_grad()

        pictures = (image for image in images.values() if not image.dtype)
        largest = max(pictures, key=lambda image: math.prod(image.node.spec.size))
        return substitute(self.arguments, argument), largest


def _fill_gaps(source: Source, image: Any) -> Valid | None:
    if valid := valid_pixels(image):
        source.fill_gaps(valid)
    return valid


def _unmasked(value: Any) -> Any:
    if np.ma.is_masked(value):
        raise ValueError("only images and targets may be masked arrays. Pass array.filled(VALUE).")
    return np.ma.getdata(value) if np.ma.isMaskedArray(value) else value


def _beside(other: Any, image: Any) -> Any:
    """Warp a further scene to the first one's grid, unless it is a wider view of the same spot."""
    if not has_other_area(other, image):
        return other
    if not is_concentric(other, image):
        return on_grid_of(other, image)
    if other.shape[1:] == image.shape[1:]:
        raise ValueError(
            f"{other.path} has the size and centre of {image.path}, and other pixels on the "
            "ground. Open it with like= to pair them, or pass it as an array to keep its view."
        )
    return other


def tiled(source: Source, wide: str, has_channels: bool = True) -> Tiled:
    """Describe a source to the tracer, in the dtype that the module is to see."""
    size = source.shape[-source.spatial_ndim :]
    most = MAX_LENGTH if source.spatial_ndim == 1 else MAX_SIDE
    if max(size) > most:
        raise ValueError(
            f"the {source.name} is {' x '.join(map(str, size))}; the limit is {most:,} a side"
        )
    op, var = Input(source.name, source.read_as, source.requires_grad), source.var
    stopped = var is not None and var.dtype.is_float() and var.is_stop_grad()
    node = Node(op, TensorSpec(wide, source.shape, True), stopped=stopped)
    if op.is_image:
        return Tiled(node, spatial_ndim=source.spatial_ndim)
    is_mask = source.dtype == "bool" and source.name != "target"
    dtype = "bool" if is_mask else wide if "float" in source.dtype else "int32"
    return Tiled(node, dtype, has_channels, source.spatial_ndim)


def placeholders(shapes: Sequence[Sequence[int]], wide: str) -> list[NDArray[Any]]:
    """Return arrays of these shapes that take no memory."""
    return [np.broadcast_to(np.zeros((), wide), shape) for shape in shapes]
