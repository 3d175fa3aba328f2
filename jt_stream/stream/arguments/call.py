"""Traces a streamed call, and gathers what its run reads and writes: sources, mask and files."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jittor as jt
import numpy as np

from ...intercept.nests import leaves, substitute
from ..storage.source import Source, shape_of
from ..trace.tracer import Call, Trace, trace
from .classes import check_classes
from .gaps import without_gaps
from .inputs import Inputs, tiled
from .map_files import MapFile, is_path
from .masks import given_mask, mask_from
from .targets import trace_target


class TracedCall:
    """One call of a module, traced in the dtype `wide`, with its arguments as the run needs them.

    `target`, `loss`, `out` and `mask` are as `Stream` takes them.
    """

    def __init__(
        self,
        module: jt.Module,
        inputs: Inputs,
        wide: str,
        scratch: str | None,
        *,
        target: Any,
        loss: Callable[[Any, jt.Var], Any] | None,
        out: Any,
        mask: Any,
    ) -> None:
        _check_options(inputs.arguments, target, loss, out)
        given, ndim = leaves((inputs.arguments, target, mask)), inputs.sources[0].spatial_ndim
        out = substitute(
            out, lambda x: MapFile(x, inputs.image, given, scratch) if is_path(x) else x
        )
        self._files = [own for own in leaves(out) if isinstance(own, MapFile)]
        self._valid = inputs.valid
        mask, gaps = given_mask(mask, inputs.image), inputs.gaps

        def trace_with(labels: Source | None, has_gaps: bool = False) -> Trace:
            dense = tiled(labels, wide, len(shape_of(target)) == ndim + 2) if labels else None
            call = Call(module, *inputs.traced(wide), loss, dense)
            return trace(call, out, mask is not None or bool(gaps) or has_gaps)

        #: What is read tile by tile, by the names that the graph's inputs have.
        self.sources = {own.name: own for own in inputs.sources}
        if loss is None:
            self.trace = trace_with(None)
        else:
            self.trace, self.sources["target"], valid = trace_target(
                target, inputs.image, ndim, trace_with
            )
            gaps = [*gaps, valid] if valid else gaps
        kept = None if mask is None else mask_from(mask, inputs.image)
        #: The positions that count: those that the user's mask keeps and that no image lacks.
        self.mask = without_gaps(kept, gaps, bool(self._files))
        for source in self.sources.values():
            source.mask = self.mask

    def check_classes(self, tile: Sequence[int], seen: set[float]) -> None:
        """Raise unless the target holds the classes of the loss, and add them to `seen`."""
        uses = [use for use in self.trace.class_uses if use.is_direct]
        if uses and (target := self.sources["target"]).shape[1] == 1:
            # Of a loss with several terms, the cross-entropy knows best what is left out.
            use = max(uses, key=lambda use: (use.ignore_index is not None, use.divides))
            check_classes(target, tile, use, seen)

    def finish(self, outputs: Sequence[Any], writes: bool) -> Any:
        """Return the module's result from the graph's `outputs`, with paths for maps in files."""
        for file in self._files if writes else ():
            file.write(self.mask, self._valid)
        result = self.trace.restore(outputs)
        paths = {id(file.array): file.path for file in self._files}
        return substitute(result, lambda x: paths.get(id(x), x)) if paths else result


def _check_options(inputs: Any, target: Any, loss: Any, out: Any) -> None:
    if (target is None) != (loss is None) or not (loss is None or callable(loss)):
        raise TypeError("pass both target= and loss=, a function of (output, target), or neither")
    sides = out, (inputs, target)
    arrays = [[x for x in leaves(side) if isinstance(x, np.ndarray)] for side in sides]
    if any(itertools.starmap(np.may_share_memory, itertools.product(*arrays))):
        raise ValueError(
            "out shares memory with an input, which later tiles still read. Use another array."
        )
