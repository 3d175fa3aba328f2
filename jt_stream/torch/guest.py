"""`from_torch`: a PyTorch module as a Jittor module, whose Vars are the parameters."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import jittor as jt
import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..intercept.nests import leaves, substitute
from ..ops.foreign import Foreign
from ..ops.function import cast, snapshot, trainable
from ..ops.threads import grad_is_off
from ..stream.trace.proxy import forwarded, is_proxy
from .bridge import as_leaf, differentiated, pinned
from .call import compute_dtype
from .exchange import Spec, to_tensor, to_var
from .run import Argument, Result, trace_call
from .values import Entry, Place

#: Attributes of a Jittor module that a layer or a parameter must not hide.
_JITTORS_NAMES = {"execute", "is_train", "dfs"}


def from_torch(module: torch.nn.Module) -> Guest:
    """Return a Jittor module that computes what a PyTorch module does, under the same names.

    Its Vars are copies of the module's parameters and buffers, and Jittor's optimisers train them.
    The PyTorch module lends its code and is not changed. Inside a `Stream` that code is traced, and
    elsewhere PyTorch runs it whole.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    compute_dtype(module)
    return Guest(module)


class Layer(jt.Module):
    """Holds the Vars and the mode of one PyTorch layer."""

    is_train: bool


class Norm(Layer, jt.nn.BatchNorm):
    """Holds a PyTorch BatchNorm, so that `freeze_norm_stats` finds it."""

    def __init__(self) -> None:
        """Make no Vars: those of the PyTorch layer are added."""


class Guest(Layer, Foreign):
    """The root of a tree of `Layer`s that mirrors a PyTorch module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._mirror = _Mirror(module, self)

    def foreign_layers(self) -> list[tuple[str, Any]]:
        return list(self._mirror.module.named_modules())

    def torch_state_dict(self) -> dict[str, torch.Tensor]:
        """Return the PyTorch module's `state_dict`, with the values that the Vars have now."""
        with _Binding(self._mirror, torch.device("cpu")).bound():
            return self._mirror.module.state_dict()

    def state_names(self) -> dict[str, str]:
        names = {id(var): name for name, var in self.named_parameters()}
        paths = self._mirror.module.named_modules(remove_duplicate=False)
        found = {
            f"{path}.{name}".lstrip("."): names[id(vars(self._mirror.layers[layer])[name])]
            for path, layer in paths
            for name, _ in _tensors_of(layer)
        }
        return {key: found[key] for key in self._mirror.module.state_dict() if key in found}

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        return self.call_method("__call__", *args, **kwargs)

    def call_method(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the PyTorch module, such as `forward_features`, on Vars or proxies."""
        function = getattr(self._mirror.module, method)
        arguments = substitute((args, kwargs), forwarded)
        on_gpu = bool(jt.flags.use_cuda) and torch.cuda.is_available()
        binding = _Binding(self._mirror, torch.device("cuda" if on_gpu else "cpu"))
        # Random numbers follow Jittor's seed, so that a run repeats and resumes exactly.
        seed = 0 if self.is_deterministic else int(jt.random([1], "float64").item() * 2**52)
        with (
            torch.random.fork_rng([binding.device] * on_gpu),
            torch.set_grad_enabled(not grad_is_off()),
            binding.bound(),
        ):
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
            run = binding.trace if any(map(is_proxy, leaves(arguments))) else binding.run_whole
            return run(function, arguments, not self.is_deterministic)


class _Listed(str):
    """The name of a Var. Jittor would neither train nor save one that starts with an underscore."""

    def startswith(self, *_: Any) -> bool:
        return False


class _Mirror:
    """A PyTorch module, with the Jittor layer that holds the Vars of each of its layers."""

    def __init__(self, module: torch.nn.Module, root: Layer) -> None:
        self.module, self.layers = module, {module: root}
        variables: dict[int, jt.Var] = {}  # shared weights stay shared
        for layer in module.modules():
            own = self.layers[layer]
            if taken := _JITTORS_NAMES & {*layer._modules, *dict(_tensors_of(layer))}:
                raise ValueError(f"Jittor needs the name {min(taken)!r} for itself. Rename it.")
            own.is_train = layer.training
            for name, child in layer._modules.items():
                if child is not None:
                    is_norm = isinstance(child, _BatchNorm) and child.running_mean is not None
                    holder = self.layers.setdefault(child, Norm() if is_norm else Layer())
                    own.__dict__[name] = holder
            for name, tensor in _tensors_of(layer):
                if id(tensor) not in variables:
                    var = variables[id(tensor)] = to_var(tensor)
                    if not tensor.requires_grad:
                        var.stop_grad()
                own.__dict__[_Listed(name)] = variables[id(tensor)]

    def __deepcopy__(self, memo: dict[int, Any]) -> _Mirror:
        twin = copy.copy(self)
        twin.layers = {layer: copy.deepcopy(own, memo) for layer, own in self.layers.items()}
        return twin


def _tensors_of(layer: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    members = *layer._parameters.items(), *layer._buffers.items()
    return [(name, tensor) for name, tensor in members if tensor is not None]


class _Binding:
    """One call of a guest, and the host of its trace. The module holds copies of the Vars."""

    def __init__(self, mirror: _Mirror, device: torch.device) -> None:
        self._mirror, self.device = mirror, device
        #: By the id of each copy: the copy, its Var, and that Var's value at the start.
        self._leaves: dict[int, tuple[torch.Tensor, jt.Var, jt.Var]] = {}

    def _leaf(self, var: jt.Var, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        dtype = getattr(torch, str(var.dtype)) if dtype.is_floating_point else dtype
        tensor = as_leaf(var, Spec.contiguous(shape, dtype), self.device)
        self._leaves[id(tensor)] = tensor, var, snapshot(var)
        return tensor

    @contextlib.contextmanager
    def bound(self) -> Iterator[None]:
        """Inside, the PyTorch module has the Vars' values and the Jittor layers' modes."""
        module, layers = self._mirror.module, self._mirror.layers
        copies: dict[int, torch.Tensor] = {}
        with contextlib.ExitStack() as undo:
            for layer, own in layers.items():
                undo.callback(setattr, layer, "training", layer.training)
                if isinstance(own, Norm) and "momentum" in vars(own):  # which a trainer has set
                    undo.callback(setattr, layer, "momentum", layer.momentum)
                    layer.momentum = own.momentum
                for name, tensor in _tensors_of(layer):
                    table = layer._parameters if name in layer._parameters else layer._buffers
                    undo.callback(table.__setitem__, name, tensor)
                    if id(var := vars(own)[name]) not in copies:
                        copies[id(var)] = self._leaf(var, tensor.shape, tensor.dtype)
                    table[name] = copies[id(var)]
            module.train(mode := bool(layers[module].is_train))  # which the module may override
            for layer, own in layers.items():
                layer.training = layer.training if bool(own.is_train) == mode else not mode
            yield

    def _as_vars(self, tensors: Sequence[torch.Tensor]) -> list[jt.Var]:
        """Return tensors as Vars, with gradients for the Vars that they were computed from."""
        found = [
            self._leaves[id(own)] for own in _leaves_behind(tensors) if id(own) in self._leaves
        ]
        return differentiated([own[2] for own in found], [own[0] for own in found], tensors)

    def lift(self, tensor: torch.Tensor) -> Entry:
        (var,) = self._as_vars([pinned(tensor)])
        return Entry(var, int(trainable(var)))

    def store(self, place: Place, var: jt.Var, spec: Spec, sources: int) -> None:
        if not isinstance(place, tuple):
            held = self._leaves[id(place)][1] if id(place) in self._leaves else None
        else:
            held = vars(self._mirror.layers[place[0]]).get(place[1])
        if isinstance(held, jt.Var):
            held.update(cast(var, held.dtype).stop_grad().sync(False, False))
        elif isinstance(place, tuple):
            setattr(place[0], place[1], to_tensor(var, spec, self.device))
        else:
            place.data.copy_(to_tensor(var, spec, place.device))

    def _argument(self, value: Any) -> Any:
        if is_proxy(value):
            return Argument(value, int(not value.is_stop_grad()))
        if isinstance(value, jt.Var):
            dtype = getattr(torch, "int64" if str(value.dtype) == "int32" else str(value.dtype))
            return self._leaf(value, tuple(value.shape), dtype)
        is_array = isinstance(value, np.ndarray)
        return torch.as_tensor(value, device=self.device) if is_array else value

    def _restored(self, parts: Sequence[Any], structure: Any) -> Any:
        """Return a flattened result with Jittor's values in the place of its tensors."""
        found = iter(self._as_vars([own for own in parts if isinstance(own, torch.Tensor)]))
        values = (own.value if isinstance(own, Result) else own for own in parts)
        return tree_unflatten(
            [next(found) if isinstance(own, torch.Tensor) else own for own in values], structure
        )

    def trace(self, function: Any, arguments: Any, drops: bool) -> Any:
        """Trace the module on proxies."""
        module, given = self._mirror.module, substitute(arguments, self._argument)
        return self._restored(
            *trace_call(lambda args, named: function(*args, **named), given, module, self, drops)
        )

    def run_whole(self, function: Any, arguments: Any, drops: bool) -> Any:
        """Have PyTorch run the module on whole tensors."""
        args, named = substitute(arguments, self._argument)
        with contextlib.nullcontext() if drops else _WithoutDropout():
            result = function(*args, **named)
        for layer in self._mirror.layers:
            for name, tensor in layer.named_buffers(recurse=False):
                self.store((layer, name), to_var(tensor), Spec.of(tensor), 0)
        return self._restored(*tree_flatten(result))


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_dropout = "dropout" in getattr(function, "__name__", "")
        return args[0] if is_dropout else function(*args, **kwargs or {})


def _leaves_behind(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the leaves of PyTorch's autograd graph that these tensors depend on."""
    found = {id(own): own for own in tensors if own.requires_grad and own.is_leaf}
    waiting = [own.grad_fn for own in tensors if own.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable"):
            found[id(node.variable)] = node.variable
        for parent, _ in node.next_functions:
            if parent and parent not in seen:
                seen.add(parent)
                waiting.append(parent)
    return list(found.values())
