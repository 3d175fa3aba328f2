"""What a streamed call returns: maps that are assembled or written to arrays, and summaries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...intercept.nests import leaves, substitute
from ..ir.ops import Output
from .planes import arrangement, floats, planes, unpacking
from .proxy import Proxy, is_map, is_proxy
from .recording import Value, recording
from .views import settled


class _Part(NamedTuple):
    """One leaf of the result. `finish` gives the computed `value` the shape that was traced."""

    value: Value
    finish: Callable[[Any], Any]


class Outputs:
    """The values that a traced call returns, and how to rebuild its result from them.

    `out` is None, or mirrors the `result` with an array or None in the place of each map.
    """

    def __init__(self, result: Any, out: Any) -> None:
        self._result = result
        arrays = _arrays_for(result, out)
        self._parts = [
            _part(leaf, array)
            for leaf, array in zip(leaves(result), arrays, strict=True)
            if is_proxy(leaf)
        ]
        self.values = [part.value for part in self._parts]

    def restore(self, results: Sequence[Any]) -> Any:
        """Rebuild the module's result from the computed results of `values`."""
        parts = (part.finish(y) for part, y in zip(self._parts, results, strict=True))
        return substitute(self._result, lambda leaf: next(parts) if is_proxy(leaf) else leaf)


def _arrays_for(result: Any, out: Any) -> list[Any]:
    """Match `out` to the result, and return an array or None for each leaf."""
    if out is None:
        return [None] * len(leaves(result))
    if isinstance(result, dict) and isinstance(out, dict) and out.keys() <= result.keys():
        return [array for key in result for array in _arrays_for(result[key], out.get(key))]
    sequences = isinstance(result, list | tuple) and isinstance(out, list | tuple)
    if sequences and len(result) == len(out):
        return [array for pair in zip(result, out, strict=True) for array in _arrays_for(*pair)]
    if callable(out) and is_map(
        result
    ):  # the engine turns a path into a function that creates the array
        size = result.layout.size(recording().axes)[-recording().spatial_ndim :]
        out = out(result.layout.shape, result.value.dtype, size)
    if not (is_proxy(result) and isinstance(out, np.ndarray)):
        raise TypeError(
            "out must mirror what the module returns, with an array, memory map or path for each "
            f"map that is to be written and None for the rest. It has a {type(out).__name__} for "
            f"{result}."
        )
    if out.shape != result.layout.shape or not out.flags.writeable:
        raise ValueError(
            f"out must be a writable array of the output's shape, {result.layout.shape}, not a "
            f"{'writable' if out.flags.writeable else 'read-only'} one of shape {out.shape}"
        )
    if out.dtype.kind not in ("f" if "float" in result.value.dtype else "fiub"):
        raise TypeError(
            f"out is {out.dtype}, which cannot hold a {result.value.dtype} map. Use a float array, "
            "or let the module round or take an argmax."
        )
    return [out]


def _part(leaf: Proxy, array: Any) -> _Part:
    def write(result: Any) -> Any:
        array[...] = result.numpy()
        return array

    if not is_map(leaf):
        return _Part(leaf.value, (lambda result: result) if array is None else write)
    leaf = settled(leaf)
    source = floats(planes(leaf))
    spec = source.spec._replace(dtype=leaf.value.dtype)
    if array is None:
        return _Part(Value(Output(), spec, (source,)), unpacking(leaf.layout, spec.dtype))
    sizes, order = arrangement(leaf.layout)
    missing = [axis - len(source.size) for axis, n in enumerate(source.size) if n == 1]
    by_planes = np.expand_dims(array.reshape(sizes).transpose(order), missing)
    return _Part(Value(Output(recording().keep(by_planes)), spec, (source,)), lambda _: array)
