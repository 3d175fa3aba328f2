"""The gradient of a score with respect to every pixel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..images.files.paged import zero_in_bands
from ..ops.function import substituted
from ..stream.module import Stream, engine_of
from ..stream.storage.source import shape_of


def saliency(
    stream: Stream,
    image: Any,
    score: Callable[[Any], jt.Var] | None = None,
    *,
    out: NDArray[Any] | None = None,
    target: Any = None,
    loss: Callable[[Any, jt.Var], Any] | None = None,
    mask: Any = None,
) -> NDArray[Any]:
    """Return the gradient of `score(stream(image))` for each pixel, as an array (N, C, *size).

    The gradient is with respect to the image's own values. `score` defaults to each sample's
    largest output. The gradient is added up tile by tile in `out`, a float32 or float64 array or
    memory map, if one is given. `target`, `loss` and `mask` go to the stream. The module is not
    changed.
    """
    if not isinstance(stream, Stream):
        raise TypeError(f"saliency takes a js.Stream, not {type(stream).__name__}")
    shape = shape_of(image) if hasattr(image, "shape") else ()
    if out is None:
        out = np.zeros(shape, np.float32)
    elif not isinstance(out, np.ndarray) or out.shape != shape or out.dtype.char not in "fd":
        raise ValueError(f"out must be a float32 or float64 array of the image's shape, {shape}")
    elif isinstance(image, np.ndarray) and np.may_share_memory(out, image):
        raise ValueError("out shares memory with the image. Use another array.")
    else:
        zero_in_bands(out, 2)
    add_saliency(stream, image, score or _largest, out, target=target, loss=loss, mask=mask)
    return out


def add_saliency(
    stream: Stream, image: Any, score: Callable[[Any], jt.Var], out: NDArray[Any], **call: Any
) -> None:
    """Add the saliency to `out`, without checking the arguments or clearing `out` first."""
    engine = engine_of(stream)
    # In float16 a pass that overflows runs again, and would add to `out` twice.
    if engine.compiler.dtype == "float16":
        engine = engine.compiling(dtype="bfloat16")
    parameters = stream.parameters()
    with jt.enable_grad(), substituted(parameters, [p.clone().stop_grad() for p in parameters]):
        result, handle = engine.call([image], gradient=out, **call)
        jt.grad(score(result).sum(), [handle], False)


def _largest(result: Any) -> jt.Var:
    if not isinstance(result, jt.Var):
        raise TypeError("the module has several outputs. Pass score=, a function that picks one.")
    return result.reshape([result.shape[0], -1]).max(1)
