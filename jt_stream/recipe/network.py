"""Networks as data: a nested dict of named nodes and their inputs."""

from __future__ import annotations

import difflib
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jittor as jt
from jittor.nn import Flatten, Identity

__all__ = ["Add", "Concat", "Flatten", "Identity", "Network", "Scale", "WeightedAdd"]

INPUT = "input"


class Add(jt.Module):
    """Sums its inputs."""

    def execute(self, *inputs: jt.Var) -> jt.Var:
        return functools.reduce(operator.add, inputs)


class WeightedAdd(jt.Module):
    """Sums its inputs, each multiplied by a fixed weight."""

    def __init__(self, *weights: float) -> None:
        self.weights = tuple(map(float, weights))

    def execute(self, *inputs: jt.Var) -> jt.Var:
        if len(inputs) != len(self.weights):
            raise ValueError(
                f"WeightedAdd has {len(self.weights)} weights for {len(inputs)} inputs"
            )
        return functools.reduce(operator.add, map(operator.mul, inputs, self.weights))


class Scale(jt.Module):
    """Multiplies its input by a fixed number."""

    def __init__(self, factor: float) -> None:
        self.factor = float(factor)

    def execute(self, x: jt.Var) -> jt.Var:
        return x * self.factor


class Concat(jt.Module):
    """Concatenates its inputs along the channels."""

    def execute(self, *inputs: jt.Var) -> jt.Var:
        return jt.concat(list(inputs), 1)


class _Group(jt.Module):
    """Holds the nodes of one dict, so that parameters are named by their path."""


class _Node(NamedTuple):
    #: The layer is looked up in each call, so that it can be replaced.
    path: tuple[str, ...]
    inputs: tuple[str, ...]


def unknown_name(kind: str, name: str, known: Iterable[str]) -> ValueError:
    """Return the error for an unknown name, which suggests the closest known ones."""
    names = list(known)
    likely = difflib.get_close_matches(name, names, 3) or names[:8]
    return ValueError(f"{kind} {name!r} is not one of {', '.join(map(repr, likely))}, ...")


class Network(jt.Module):
    """A network that is built from a nested dict of named nodes.

    Each value of `nodes` is a layer or function, `(layer, [inputs])`, a dict of more nodes, or
    None. A node with no inputs takes the node before it. An input is "input" or the name of an
    earlier node or dict, looked up in the node's own dict and then outwards. Paths join names with
    dots.

    `network(x)` returns the value of `output`, by default the last node. `network(x, name)` returns
    that node's value, and `network(x, names)` a dict. Only the nodes needed are computed.
    """

    def __init__(self, nodes: Mapping[str, Any], output: str | Sequence[str] | None = None) -> None:
        self._nodes: dict[str, _Node] = {}
        #: For each path, the node that gives its value.
        self._names = {INPUT: INPUT}
        self._add(self, (), nodes)
        if not self._nodes:
            raise ValueError("a Network needs at least one node")
        self._output = self._last if output is None else output
        self._find(self._output)

    @property
    def _last(self) -> str:
        return next(reversed(self._nodes), INPUT)

    def _add(self, owner: jt.Module, scope: tuple[str, ...], nodes: Mapping[str, Any]) -> None:
        for key, entry in nodes.items():
            if entry is None:
                continue
            plain = isinstance(key, str) and key and "." not in key and key[0] != "_"
            if not plain or hasattr(owner, key) or (key == INPUT and not scope):
                raise ValueError(
                    f"{key!r} cannot name a node. Use text with no dot or leading underscore, "
                    f"other than {INPUT!r} and the methods of jt.Module."
                )
            path = (*scope, key)
            name = ".".join(path)
            if isinstance(entry, Mapping):
                setattr(owner, key, _Group())
                self._add(getattr(owner, key), path, entry)
            else:
                layer, inputs = _layer_and_inputs(name, entry)
                found = [self._resolve(name, scope, given) for given in inputs] or [self._last]
                setattr(owner, key, layer)
                self._nodes[name] = _Node(path, tuple(found))
            self._names[name] = self._last

    def _resolve(self, node: str, scope: tuple[str, ...], given: str) -> str:
        for depth in range(len(scope), -1, -1):
            if found := self._names.get(".".join((*scope[:depth], given))):
                return found
        raise unknown_name(f"node {node!r} takes earlier nodes, and", given, self._names)

    def _find(self, names: str | Sequence[str]) -> dict[str, str]:
        names = [names] if isinstance(names, str) else names
        for name in names:
            if name not in self._names:
                raise unknown_name("the node", name, self._names)
        return {name: self._names[name] for name in names}

    def execute(self, x: jt.Var, output: str | Sequence[str] | None = None) -> Any:
        output = self._output if output is None else output
        wanted, values = self._find(output), {INPUT: x}
        needed = set(wanted.values())
        for name, node in reversed(self._nodes.items()):
            if name in needed:
                needed.update(node.inputs)
        for name, node in self._nodes.items():
            if name in needed:
                layer = functools.reduce(getattr, node.path, self)
                values[name] = layer(*(values[source] for source in node.inputs))
        found = {name: values[node] for name, node in wanted.items()}
        return found[output] if isinstance(output, str) else found


def _layer_and_inputs(name: str, entry: Any) -> tuple[Any, Sequence[str]]:
    layer, inputs = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, ())
    inputs = [inputs] if isinstance(inputs, str) else inputs
    named = isinstance(inputs, tuple | list) and all(isinstance(given, str) for given in inputs)
    if not callable(layer) or isinstance(layer, type) or not named:
        raise TypeError(
            f"node {name!r} must be a layer such as Add(), a pair of a layer and its inputs' "
            f"names, or a dict, not {entry!r}"
        )
    return layer, inputs
