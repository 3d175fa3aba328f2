"""One streamed call from PyTorch: its arguments go to the engine, and its results join autograd."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jittor as jt
import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_unflatten

from ..images.opened import Opened
from ..intercept.nests import leaves, substitute
from ..ops.foreign import Foreign
from ..ops.function import FirstOrder, Grads, cast, from_numpy
from ..ops.threads import grad_is_off, inferring
from ..stream.engine import Engine
from ..stream.trace.proxy import is_proxy
from .bridge import pinned
from .exchange import Spec, dtype_name, to_tensor, to_var
from .run import Argument, Result, trace_call
from .values import Entry, Place


def device_of(module: torch.nn.Module) -> torch.device:
    first = next(itertools.chain(module.parameters(), module.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def compute_dtype(module: torch.nn.Module) -> str | None:
    """Return the dtype of a module's parameters, or None if it has none."""
    names = {dtype_name(own.dtype) for own in module.parameters() if own.is_floating_point()}
    if halves := names - {"float32", "float64"}:
        raise TypeError(
            f"parameters must be float32 or float64, not {min(halves)}. Call module.float(), and "
            "use torch.autocast for activations of that type."
        )
    return max(names, default=None)


def on_host(value: Any) -> Any:
    """Return a tensor as an array, without a copy where that can be. All else stays as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    is_half = value.dtype == torch.bfloat16
    return (value.float() if is_half else value).detach().cpu().numpy()


class Program(Foreign):
    """The Jittor module that the engine traces in the place of a PyTorch module."""

    def __init__(self, module: torch.nn.Module, call: StreamedCall | None = None) -> None:
        self._call = call or StreamedCall(module, None, {}, None, None)
        if dtype := compute_dtype(module):  # the engine takes its dtype from the parameters
            self.dtype_marker = from_numpy(np.zeros(1), dtype)

    def foreign_layers(self) -> list[tuple[str, Any]]:
        return list(self._call.module.named_modules())

    def execute(self, *inputs: Any) -> Any:
        """Trace the module on the engine's `inputs`, or pass them on to be traced with the loss."""
        return inputs if self._call.loss else self._call.trace(inputs)


class StreamedCall:
    """A call of a PyTorch module, and the host of its trace.

    Each tensor that meets the image is copied to a Var. The results then depend on those tensors,
    in PyTorch's autograd, through one Function whose backward pass is Jittor's.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        args: Sequence[Any] | None,
        named: Mapping[str, Any],
        target: Any,
        loss: Callable[..., Any] | None,
    ) -> None:
        """Without `args`, the module gets the engine's inputs as they come."""
        self.module, self.loss, self.device = module, loss, device_of(module)
        self._arguments = None if args is None else (tuple(args), dict(named))
        self._target, self._has_out = target, False
        #: Each tensor that takes a gradient, with its Var. An entry's `sources` count these.
        self._sources: list[tuple[torch.Tensor, jt.Var]] = []
        #: The `sources` of the arguments that the engine got as Vars, by the tensor's id.
        self._given: dict[int, int] = {}
        self._stores: list[tuple[Place, jt.Var, Spec, int]] = []

    def lift(self, tensor: torch.Tensor) -> Entry:
        if not tensor.requires_grad or grad_is_off():
            return Entry(to_var(tensor).stop_grad())
        self._sources.append((pinned(tensor), var := to_var(tensor)))
        return Entry(var, 1 << len(self._sources) - 1)

    def store(self, place: Place, var: jt.Var, spec: Spec, sources: int) -> None:
        self._stores.append((place, var, spec, sources))

    def _for_engine(self, value: Any) -> Any:
        """Return an image or a target as the engine reads it. One on a GPU stays there."""
        if not (isinstance(value, torch.Tensor) and (value.requires_grad or value.is_cuda)):
            return on_host(value)
        var, sources, _ = self.lift(value)
        self._given[id(value)] = self._given.get(id(value), 0) | sources
        return var

    def _images(self) -> list[Any]:
        """Return the arguments that may be images. The engine decides which of them are."""
        given = leaves(self._arguments)
        arrays = np.ndarray | torch.Tensor
        found = [
            x for x in given if isinstance(x, Opened) or (isinstance(x, arrays) and x.ndim > 2)
        ]
        return found or given[:1]

    def _argument(self, given: Any, traced: Any) -> Any:
        """Return what the module gets for an argument that the engine made this of."""
        if is_proxy(traced):
            is_mask = dtype_name(given.dtype) == "bool"
            return Argument(traced, self._given.get(id(given), 0), torch.bool if is_mask else None)
        if not isinstance(given, np.ndarray):
            return given
        dtype = getattr(torch, compute_dtype(self.module) or "float32")
        return torch.tensor(
            given, dtype=dtype if given.dtype.kind == "f" else None, device=self.device
        )

    def trace(self, inputs: Sequence[Any], target: Any = None) -> Any:
        """Trace the module, and the loss if there is one. Return the proxies of the result."""
        if self._arguments is None:
            blanks = (own if is_proxy(own) else own.numpy() for own in inputs)
            args, named = [self._argument(own, own) for own in blanks], {}
        else:
            traced = dict(zip(map(id, self._images()), inputs, strict=True))
            args, named = substitute(
                self._arguments, lambda x: self._argument(x, traced.get(id(x)))
            )

        def run(args: Any, named: Any, target: Any) -> Any:
            result = self.module(*args, **named)
            return self.loss(result, target) if self.loss else result

        with torch.no_grad() if grad_is_off() else contextlib.nullcontext():
            arguments = args, named, self._argument(self._target, target)
            self._parts, self._structure = trace_call(run, arguments, self.module, self)
        proxies = [own.value if isinstance(own, Result) else None for own in self._parts]
        return tree_unflatten(proxies, self._structure) if self._has_out else proxies

    def run(self, engine: Engine, out: Any, mask: Any) -> Any:
        """Stream the call, and return its result as tensors."""
        self._has_out, arrays = out is not None, substitute(out, _writable)
        engine = dataclasses.replace(engine, module=Program(self.module, self))
        with contextlib.nullcontext() if torch.is_grad_enabled() and out is None else inferring():
            inputs, target = map(self._for_engine, self._images()), self._for_engine(self._target)
            loss = self.trace if callable(self.loss) else self.loss
            found, _ = engine.call(list(inputs), target=target, loss=loss, out=arrays, mask=mask)
        given = {id(array): own for array, own in zip(leaves(arrays), leaves(out), strict=True)}
        parts, outputs = list(self._parts), {}
        for i, (part, value) in enumerate(zip(self._parts, tree_leaves(found), strict=True)):
            if isinstance(part, Result) and isinstance(value, jt.Var):
                outputs[i] = value, part.spec, part.sources
            elif isinstance(part, Result):  # it was written to an array or a file
                parts[i] = given.get(id(value), value)
        tensors = self._join([*outputs.values(), *(own[1:] for own in self._stores)])
        for i, tensor in zip(outputs, tensors, strict=False):
            parts[i] = tensor
        for (place, *_), tensor in zip(self._stores, tensors[len(outputs) :], strict=True):
            if isinstance(place, tuple):
                setattr(place[0], place[1], tensor)
            elif place.grad_fn or (tensor.requires_grad and not place.requires_grad):
                place.copy_(tensor)
            else:
                place.data.copy_(tensor.detach())
        return tree_unflatten(parts, self._structure)

    def _join(self, outputs: Sequence[tuple[jt.Var, Spec, int]]) -> list[torch.Tensor]:
        """Return the Vars as tensors that depend on the sources in PyTorch's autograd."""
        sources, self._sources, self._parts = self._sources, [], []
        if not (sources and any(bits for *_, bits in outputs)):
            return [to_tensor(var, spec, self.device) for var, spec, _ in outputs]
        tensors, variables = zip(*sources, strict=True)
        return list(_Streamed.apply(outputs, variables, self.device, *tensors))


def _writable(out: Any) -> Any:
    if isinstance(out, torch.Tensor) and (out.is_cuda or out.dtype == torch.bfloat16):
        raise TypeError("out must be a tensor on the CPU, of a dtype that NumPy has, or an array")
    return on_host(out)


class _Streamed(torch.autograd.Function):
    """Gives Vars that Jittor has computed as tensors, and has Jittor take their gradients."""

    @staticmethod
    def forward(context: Any, outputs: Any, variables: Any, device: Any, *tensors: Any) -> Any:
        context.state = outputs, variables, [(Spec.of(own), own.device) for own in tensors]
        context.set_materialize_grads(False)
        results = [to_tensor(var, spec, device) for var, spec, _ in outputs]
        pairs = zip(results, outputs, strict=True)
        context.mark_non_differentiable(*(own for own, (*_, sources) in pairs if not sources))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "jt_stream gives first derivatives only, and create_graph=True asks for more. "
                "Leave it out, or take that gradient on a crop without the Stream."
            )
        if not context.state:
            raise RuntimeError(
                "this streamed call has been differentiated already. Pass retain_graph=True to the "
                "first backward, or add the losses up and call backward once."
            )
        outputs, variables, forms = context.state
        keeps = torch._C._autograd._get_current_graph_task_keep_graph()
        context.state = context.state if keeps else None
        seeds, reached = [], 0
        for (var, _, sources), grad in zip(outputs, upstream, strict=True):
            if grad is not None and sources:
                seeds.append((var, cast(to_var(grad), var.dtype).stop_grad()))
                reached |= sources
        # As in PyTorch, a parameter that the loss does not depend on gets no gradient at all.
        wanted = [i for i in range(len(variables)) if reached >> i & 1]
        grads: list[torch.Tensor | None] = [None] * len(variables)
        if wanted:
            with jt.enable_grad(), torch.autocast(forms[0][1].type, enabled=False):
                results, given = zip(*seeds, strict=True)
                found = jt.grad(_Seed(given)(*results), [variables[i] for i in wanted], keeps)
            jt.sync(found)
            for i in reversed(wanted):
                grads[i] = to_tensor(found.pop(), *forms[i])
        return None, None, None, *grads


class _Seed(FirstOrder):
    """A loss whose gradients by its arguments are the given ones."""

    def __init__(self, grads: Grads) -> None:
        self._grads = grads

    def execute(self, *_: jt.Var) -> jt.Var:
        return from_numpy(np.zeros(1), "float32")

    def backward(self, upstream: Grads) -> Grads:
        return self._grads
