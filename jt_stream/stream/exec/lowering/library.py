"""Lowers convolutions to cuDNN, on the windows that `plan/frames.py` gives them.

Forwards, cuDNN adds the bias and a second map and applies a ReLU. Backwards it fuses nothing, so
one kernel of ours applies the clamp's gradient, passes on the second map's and sums the bias's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import jittor as jt

from ....expressions.tree import Expr, number, of_map, where
from ....kernels.calls.operands import Buffer, Epilogue, Table, View, Window
from ....kernels.convolution import cudnn, dense
from ....kernels.device.memory import zeros
from ....kernels.generated.pointwise import Term, evaluate
from ....kernels.movement.copy import convert
from ...ir import ops
from ...plan.regions import Region, Span
from .base import Inputs, Scope, Targets
from .tile_buffer import TileBuffer, narrowed


def bias_of(scope: Scope) -> Any:
    bias = scope.constant(1)
    return bias and bias._replace(shape=(scope.stage.channels,))


def _filters(groups: int, dtype: str, weight: jt.Var, *_: object) -> jt.Var:
    return cudnn.arrange(weight, groups, dtype)


def _bias(dtype: str, weight: jt.Var, bias: jt.Var | None) -> jt.Var:
    if bias is None:
        return zeros(*cudnn.arranged_form((weight.shape[0],), 1, dtype))
    return cudnn.arrange(bias.reshape([-1]), 1, dtype)


class _Calls:
    """A stage's cuDNN calls in one tile.

    The *fine* side is a convolution's input, and the *coarse* side its output.
    """

    def __init__(self, op: ops.AnyConvolution, scope: Scope, x: TileBuffer) -> None:
        self._scope, self._use = scope, cudnn.Use(op.groups, op.method == "tf32")
        self._window, strides = Window(*op.window), op.window.stride
        outs, ins, *kernel = scope.constant(0).shape
        self._shape = outs, ins, math.prod(kernel[:-1]), kernel[-1]
        fine = scope.window
        if isinstance(op, ops.Convolution):
            coarse = (Span(a // n, b // n) for (a, b), n in zip(fine, strides, strict=True))
            self.of_input, self.of_output = fine, Region(coarse)
        else:  # the input's corner is counted in positions of the output
            starts = zip(fine.corner, x.region.corner, strides, strict=True)
            corner = [own + (start - own) // n for start, own, n in starts]
            shape = [length // n for length, n in zip(fine.shape, strides, strict=True)]
            self.of_input, self.of_output = Region.at(corner, shape), fine

    def _each(self, coarse: View, *views: View) -> Iterator[Any]:
        """Yield a function on views for each call: one for all samples, or else one per sample."""
        operations = 2 * math.prod(self._shape) * coarse.samples * math.prod(coarse.size)
        self._scope.program.counts["library operations"] += operations
        if all(map(cudnn.takes_at_once, (coarse, *views))):
            yield lambda view: view
            return
        for n in range(coarse.samples):
            yield functools.partial(View.take, samples=range(n, n + 1))

    def _arranged(self, part: int, shape: tuple[int, ...], recipe: Any) -> Buffer:
        form = cudnn.arranged_form(shape, self._use.groups, self._scope.stage.dtype)
        return self._scope.arranged(part, *form, recipe)

    def apply(self, source: View, back: bool, to: Epilogue) -> None:
        """Convolve from the fine side to the coarse side, or the other way with `back`."""
        dtype, bias = self._scope.stage.dtype, None
        recipe = functools.partial(_filters, self._use.groups, dtype)
        filters = self._arranged(0, self._shape, recipe)
        if not back and not to.accumulates and (to.bias or to.add or to.bounds != ops.UNBOUNDED):
            bias = self._arranged(1, self._shape[:1], functools.partial(_bias, dtype))
        weight = self._scope.constant(0)._replace(shape=self._shape)
        for own in self._each(source if back else to.out, source, *to.views):
            arguments = weight, (filters, bias), self._window, back, to.through(own)
            cudnn.convolve(own(source), *arguments, self._use)

    def pass_to(self, source: View, back: bool, x: TileBuffer, target: Epilogue) -> None:
        """Write, or add, the gradient of all that the tile holds of the stage's input."""
        grad = TileBuffer(target.out, x.region)
        if not target.add:
            grad.filled(0, but=self.of_input)
        window = grad.widened(self.of_input).view
        self.apply(source, back, Epilogue(window, add=target.add and window))

    def add_filter_grad(self, fine: View, coarse: View) -> None:
        dw = self._scope.total(0)._replace(shape=self._shape)
        for own in self._each(coarse, fine):
            if cudnn.has_filter_grad(fine.dtype, self._use.tf32):
                cudnn.filter_grad(own(fine), own(coarse), self._window, dw, True, self._use)
            else:
                spare = self._scope.total(2, self._shape[:1])
                dense.filter_grad(own(fine), own(coarse), self._window, dw, spare, True)


def convolve(op: ops.Convolution, scope: Scope, inputs: Inputs, out: TileBuffer) -> None:
    calls, (low, high) = _Calls(op, scope, inputs[0]), op.bounds
    added = inputs[1].widened(calls.of_output).view if len(inputs) > 1 else None
    fused = cudnn.RELU if low == 0 and not op.may_meet_nan else ops.UNBOUNDED
    to = Epilogue(out.widened(calls.of_output).view, bias_of(scope), added, bounds=fused)
    calls.apply(inputs[0].widened(calls.of_input).view, False, to)
    if (low, math.inf if op.leaves_ceiling else high) != fused:
        convert(out.view, Epilogue(out.view, bounds=op.bounds))


def _gated(op: ops.Convolution, scope: Scope) -> Expr:
    """Return the expression of the gradient (map 0) through the clamp whose result is map 1."""
    grad, y = (of_map(position, scope.stage.channels) for position in range(2))
    if not scope.stage.gates_itself:
        return grad
    return where(y <= number(op.bounds[0]), 0, where(y >= number(op.bounds[1]), 0, grad))


def gate(op: ops.Convolution, scope: Scope, grad: TileBuffer) -> None:
    """Apply the clamp's gradient in place, if the map's readers have not."""
    if scope.result:
        evaluate([grad.view, scope.result.view], results=[(_gated(op, scope), Epilogue(grad.view))])


def convolve_back(
    op: ops.Convolution, scope: Scope, inputs: Inputs, grad: TileBuffer, targets: Targets
) -> None:
    calls, tree, channels = _Calls(op, scope, inputs[0]), _gated(op, scope), scope.stage.channels
    results = [(tree, Epilogue(grad.view))] * bool(scope.result)
    if len(inputs) > 1 and (target := targets(1)):
        results.append((tree, narrowed(target, inputs[1], grad.region)))
    terms = [Term(tree, channels, Table.of(scope.total(1), channels))] if scope.wanted[1] else []
    if results or terms:
        evaluate([own.view for own in (grad, scope.result) if own], (), results, terms)
    dy = grad.widened(scope.frame).filled(0, but=grad.region).widened(calls.of_output).view
    if target := targets(0):
        calls.pass_to(dy, True, inputs[0], target)
    if scope.wanted[0]:
        calls.add_filter_grad(inputs[0].widened(calls.of_input).view, dy)


def transposed(op: ops.TransposedConvolution, scope: Scope, x: TileBuffer, out: TileBuffer) -> None:
    calls = _Calls(op, scope, x)
    calls.apply(x.widened(calls.of_input).view, True, Epilogue(out.widened(calls.of_output).view))


def transposed_back(
    op: ops.TransposedConvolution,
    scope: Scope,
    x: TileBuffer,
    grad: TileBuffer,
    target: Epilogue | None,
) -> None:
    calls = _Calls(op, scope, x)
    dy = grad.widened(scope.frame).filled(0, but=grad.region).widened(calls.of_output).view
    if target:
        calls.pass_to(dy, False, x, target)
    if scope.wanted[0]:
        calls.add_filter_grad(dy, x.widened(calls.of_input).view)
