"""`Tracer`: the dispatch mode that answers each ATen operation of a module while it is traced.

| operands | who computes the result |
| --- | --- |
| ordinary tensors alone, such as a weight and its norm | PyTorch, at once, under its own autograd |
| a summary of the image, and no map | PyTorch, when the summary is known |
| a map | our kernels, by a rule in `rules/` |

A composite operation without a rule is traced as PyTorch defines it. Any other is refused.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..intercept.nests import leaves, substitute
from ..stream.trace.recording import Refusal, recording, refuse
from ..stream.trace.spread import LARGEST_SUMMARY, map_layout
from . import rules  # noqa: F401  (importing them registers them)
from .aliases import View
from .exchange import Spec
from .registry import VALUES, Call, decomposed
from .schemas import Operation, operation_of
from .shapes import result_specs, specs_in
from .summaries import deferred
from .values import Entry, Host, Values

#: A constant or summary of more elements than this, in the shape of a map, is never held whole.
LARGEST_CONSTANT = 2**16
_READS_VALUES = (
    "reads values that come from the image before they exist. Use torch.where in place of a "
    "branch, and return what you want to see."
)
_KEYS = "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"
#: Without these, the mode sees `conv2d`, `batch_norm` and `linear` whole.
_AUTOGRAD = [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)) for key in _KEYS]


def _saving_tensors() -> contextlib.AbstractContextManager[Any]:
    """Have autograd save its tensors, where a checkpoint would run traced code again for them."""
    if not torch._C._autograd._top_saved_tensors_default_hooks(False):
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda own: own)


class _DirectAccess(TorchFunctionMode):
    """Watches the ways to a tensor's memory that pass the dispatcher by."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, is_traced = getattr(function, "__name__", ""), self._values.is_traced
        if name in ("tolist", "numpy", "__array__", "data_ptr") and is_traced(args[0]):
            refuse(f"calls Tensor.{name}, which {_READS_VALUES}")
        if name == "__set__" and function.__self__.__name__ == "data":
            old, new = args
            if (old.shape, old.dtype) == (new.shape, new.dtype):
                with torch.no_grad():
                    return old.data.copy_(new.detach())
            if is_traced(old) or is_traced(new):
                refuse("assigns another shape or dtype to a tensor's `.data`. Assign the tensor.")
        return function(*args, **kwargs or {})


class Tracer(TorchDispatchMode):
    """Records what a PyTorch module does, into the Jittor trace that is running."""

    def __init__(self, host: Host, drops: bool = True) -> None:
        """Unless it `drops`, dropout is the identity."""
        super().__init__()
        self.values, self._drops = Values(host, self._evaluate, self.in_pytorch), drops
        self._keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )
        self._differentiates = torch.is_grad_enabled()
        #: The result of the last operation, if that was a factory such as `zeros`.
        self._created: Any = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Inside, operations are traced."""
        token = VALUES.set(self.values)
        try:
            keys = functools.reduce(torch._C.DispatchKeySet.__or__, _AUTOGRAD)
            with torch._C._ExcludeDispatchKeyGuard(keys), _DirectAccess(self.values), self:
                yield
        finally:
            VALUES.reset(token)

    @contextlib.contextmanager
    def in_pytorch(self) -> Iterator[None]:
        """Inside, operations run as they would outside the trace."""
        with _disable_current_modes(), torch._C._ForceDispatchKeyGuard(*self._keys):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known = operation_of(op)
        args, kwargs = known.complete(args, kwargs or {})
        if known.detaches and args[0] is self._created:
            # That is how PyTorch hands a factory's result to Python. No gradient ends there.
            known = operation_of(torch.ops.aten.alias.default)
        result = self._answer(known, args, kwargs)
        self._created = result if known.is_factory else None
        return result

    def _answer(self, known: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        op, values = known.op, self.values
        if known.is_dropout and not self._drops:
            return args[0]
        if known.rewrite:
            with self:
                if (result := known.rewrite(op, *args, **kwargs)) is not NotImplemented:
                    return result
        tensors = [own for own in leaves((args, kwargs)) if isinstance(own, torch.Tensor)]
        is_traced = any(map(values.is_traced, tensors))
        if is_traced:
            self._require_traceable(known, tensors)
        is_traced = is_traced or self._grows(known, args, kwargs, tensors)
        if known.is_decomposed and (is_traced or op.is_view):
            with self:
                return decomposed(op, *args, **kwargs)
        view = op.is_view and View(args[0], op, args[1:], known.detaches or self._is_grad_off())
        if not is_traced:
            return self._run_ordinary(known, args, kwargs, tensors, view)
        if known.written:
            return self._write(known, args, kwargs)
        if view:
            spec = result_specs(op, args, kwargs)
            return values.new(self._evaluate(view, spec), spec, view)
        return self._compute(known, args, kwargs, tensors)

    def _is_grad_off(self) -> bool:
        return self._differentiates and not torch.is_grad_enabled()

    def _require_traceable(self, known: Operation, tensors: Sequence[torch.Tensor]) -> None:
        if known.reads_values:
            refuse(f"calls {known.op}, which {_READS_VALUES}")
        # PyTorch turns forward-mode gradients off inside a custom Function, and for inference.
        is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if self._differentiates and is_in_function:
            refuse(
                f"calls {known.op} inside a torch.autograd.Function, whose own gradient cannot be "
                "streamed. Write it with plain operations. For activation checkpoints, which "
                "streaming makes needless, pass use_reentrant=False or turn them off."
            )

    def _grows(self, known: Operation, args: Any, kwargs: Any, tensors: Sequence[Any]) -> bool:
        """Return whether an operation makes something of a map's size from smaller tensors."""
        if not known.grows:
            return False
        shape = specs_in(result_specs(known.op, args, kwargs))[0].shape
        if known.is_resize:
            size = shape[2:]
            return len(size) == recording().spatial_ndim and math.prod(size) > LARGEST_SUMMARY
        largest = max([LARGEST_CONSTANT, *(own.numel() for own in tensors)])
        return math.prod(shape) > largest and map_layout(shape, False) is not None

    def _run_ordinary(
        self, known: Operation, args: Any, kwargs: Any, tensors: Sequence[Any], view: Any
    ) -> Any:
        values = self.values
        for tensor in tensors:
            values.require_current(tensor)
        for tensor in known.written_tensors(args, kwargs):
            values.note_change(tensor, not known.changes_shape)
        with torch._C._ForceDispatchKeyGuard(*self._keys), _saving_tensors():
            result = known.op(*args, **kwargs)
        for tensor in leaves(result):
            is_new = known.is_fresh or not any(tensor is own for own in tensors)
            if view and not known.is_fresh:
                values.aliases.add(tensor, view)
            elif is_new and isinstance(tensor, torch.Tensor):
                values.note_made(tensor)
        return result

    def _write(self, known: Operation, args: Any, kwargs: Any) -> torch.Tensor:
        """Trace an operation in place as its functional form and a write."""
        if not known.functional:
            refuse(f"calls {known.op}, which cannot stream in place. Compute a new tensor.")
        result_specs(known.op, args, kwargs)
        with self:
            new = known.functional(*args, **kwargs)
            self.values.write(args[0], new.to(args[0].dtype))
        return args[0]

    def _evaluate(self, view: View, spec: Spec) -> Entry:
        known, base = operation_of(view.op), view.base
        with _disable_current_modes(), torch.set_grad_enabled(not view.is_detached):
            result = self._compute(known, (base, *view.args), {}, [base], spec)
        return self.values.read(result)

    def _compute(
        self, known: Operation, args: Any, kwargs: Any, tensors: Sequence[Any], form: Any = None
    ) -> Any:
        """Record an operation whose results are new tensors, of the `form` if that is known."""
        values, op = self.values, known.op
        recipe = self._recipe(op, args, kwargs, tensors)
        has_map = any(map(values.is_map, tensors))
        if has_map and not known.rule and not recipe:
            refuse(f"calls {op}, which has no streaming rule. {known.remedy}")
        if known.has_unknown_shape and not (has_map and known.rule):
            refuse(f"calls {op}, whose shape depends on values from the image. {known.remedy}")
        form = form or result_specs(op, args, kwargs)
        specs = specs_in(form)
        if any(spec.dtype.is_complex for spec in specs):
            refuse(f"calls {op}, whose result is complex. Apply it to the streamed output.")
        outer, values.sources_read = values.sources_read, 0
        if has_map or self._grows(known, args, kwargs, tensors):
            found = self._by_rule(known, Call(op, specs), args, kwargs, bool(recipe))
        else:
            found = deferred(op, known.name, args, kwargs, specs)
        sources, values.sources_read = values.sources_read, outer
        if found is None:  # a large constant is computed whole after all
            with self.in_pytorch():
                values.note_made(result := recipe())
            return result
        pairs = zip(found, specs, strict=True)
        results = [values.new(self._entry(*own, sources, recipe), own[1]) for own in pairs]
        if isinstance(form, Spec):
            return results[0]
        return type(form)(None if own is None else results.pop(0) for own in form)

    def _by_rule(self, known: Operation, call: Call, args: Any, kwargs: Any, may_fail: bool) -> Any:
        """Return the results of an operation's rule, or None if it `may_fail` and does."""
        refusals = recording().refusals
        count = len(refusals)
        try:
            with self:
                return leaves(known.rule(call, *args, **kwargs)) if known.rule else None
        except Refusal as refusal:
            if may_fail:
                del refusals[count:]
                return None
            if "aten." not in str(refusal):
                refusal.args = (f"calls {known.op}, and so {refusal}",)
            raise

    def _entry(self, result: Any, spec: Spec, sources: int, recipe: Any) -> Entry:
        """Check a rule's result against PyTorch's spec, and end its gradient where that does."""
        if isinstance(result, torch.Tensor):
            result, sources, _ = self.values.read(result)
        if isinstance(result, str) or not hasattr(result, "shape"):
            return Entry(result)
        if tuple(result.shape) != spec.var_shape:
            raise RuntimeError(f"a rule gave shape {result.shape}, and PyTorch {spec.shape}")
        if not spec.dtype.is_floating_point:
            sources = 0
        elif sources and not torch.is_grad_enabled():
            result, sources = result.clone().stop_grad(), 0
        return Entry(result, sources, recipe)

    def _recipe(self, op: Any, args: Any, kwargs: Any, tensors: Sequence[Any]) -> Any:
        """Return a function that computes an operation's one result whole, if it is a constant."""
        values = self.values
        recipes = {id(own): values.read(own).recipe for own in tensors if values.is_traced(own)}
        if not all(recipes.values()) or any(map(values.learns, tensors)):
            return None
        if [str(own.type) for own in op._schema.returns] != ["Tensor"]:
            return None
        # An ordinary operand is copied, since the module may go on to change it.
        parts = [recipes.get(id(own)) or own.detach().clone().clone for own in tensors]

        def recipe() -> torch.Tensor:
            given = (part() for part in parts)
            whole = substitute(
                (args, kwargs), lambda own: next(given) if isinstance(own, torch.Tensor) else own
            )
            return op(*whole[0], **whole[1])

        return recipe
