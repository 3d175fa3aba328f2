"""`Expr`: an immutable tree of named operations on the values of one pixel.

Every value is a float, and a truth value is 0 or 1. A value either has one number for each channel
or, with one channel, a single number that all channels share.

| leaf | stands for | its `value` |
| --- | --- | --- |
| map | an input map at this pixel | the input's position |
| constant | a table with a number for each sample, each channel, or both | the table's position |
| number | a number that a kernel gets at run time | the number |
| literal | a number that is compiled in | the number |
| channel | the channel's index | |
| kept | whether dropout keeps this element | its seed constant's position, the share dropped |
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

#: The operations that reduce over the channels. Their `value` is the number of channels.
REDUCTIONS = ("sum", "max")
COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
ARITHMETIC = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}

_TREES: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()
_LOCK = threading.Lock()


class Expr:
    """An operation on `args`. Equal trees are one object, so comparing and hashing are quick.

    `value` is the operation's attribute, such as the rule for a maximum's ties.
    """

    __slots__ = "__weakref__", "args", "channels", "op", "value"
    op: str
    args: tuple[Expr, ...]
    value: Any
    channels: int

    def __new__(
        cls, op: str, args: tuple[Expr, ...] = (), value: Any = None, channels: int = 1
    ) -> Expr:
        if args:  # only a leaf takes its `channels` from the caller
            channels = 1 if op in REDUCTIONS else max(arg.channels for arg in args)
        key = op, args, repr(value), channels  # as text, NaN is itself and -0.0 is not 0.0
        with _LOCK:
            if (tree := _TREES.get(key)) is None:
                tree = _TREES[key] = super().__new__(cls)
                tree.op, tree.args, tree.value, tree.channels = op, args, value, channels
        return tree

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.args, self.value, self.channels)

    def __add__(self, other: Operand) -> Expr:
        return call("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return call("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return call("subtract", self, other)

    def __rsub__(self, other: float) -> Expr:
        return call("subtract", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return call("multiply", self, other)

    def __rmul__(self, other: float) -> Expr:
        return call("multiply", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return call("divide", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return call("divide", other, self)

    def __neg__(self) -> Expr:
        return call("negative", self)

    def __lt__(self, other: Operand) -> Expr:
        return call("less", self, other)

    def __le__(self, other: Operand) -> Expr:
        return call("less_equal", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return call("less", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return call("less_equal", other, self)

    def __repr__(self) -> str:
        return as_text(self, lambda leaf: f"{leaf.op}{leaf.value}")


#: A Python number among an operation's arguments is a literal.
Operand = Expr | float


def call(op: str, *args: Operand, value: Any = None) -> Expr:
    """Return the node that applies `op` to the arguments. Python numbers become literals."""
    trees = (arg if isinstance(arg, Expr) else Expr("literal", value=float(arg)) for arg in args)
    return Expr(op, tuple(trees), value)


def of_map(position: int, channels: int) -> Expr:
    """Return the leaf for the input map at this position."""
    return Expr("map", (), position, channels)


def of_constant(position: int, channels: int) -> Expr:
    """Return the leaf for the constant table at this position."""
    return Expr("constant", (), position, channels)


def number(value: float) -> Expr:
    """Return a leaf for a number that is passed at run time, so changing it compiles nothing."""
    return Expr("number", value=float(value))


def channel(channels: int) -> Expr:
    """Return the leaf for the index of the current channel."""
    return Expr("channel", channels=channels) if channels > 1 else Expr("literal", value=0.0)


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    return call("where", condition, then, otherwise)


def reduced(op: str, tree: Expr, channels: int) -> Expr:
    """Return the "sum" or "max" of a tree over its channels. Tied maxima all get the gradient."""
    return call(op, tree, value=channels) if channels > 1 else tree


def nodes_of(roots: Iterable[Expr], stops: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """List each node once, after its arguments. A node for which `stops` holds is a leaf."""
    found: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in found:
            for arg in () if stops(node) else node.args:
                visit(arg)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


def width_of(*roots: Expr) -> int:
    """Return the number of channels that a kernel must loop over to evaluate these trees."""
    return max((n.value if n.op in REDUCTIONS else n.channels for n in nodes_of(roots)), default=1)


def rewritten(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Return the tree with `change` applied to each node, from the leaves up."""
    new: dict[Expr, Expr] = {}
    for node in nodes_of([root]):
        args = tuple(new[arg] for arg in node.args)
        new[node] = change(Expr(node.op, args, node.value, node.channels))
    return new[root]


def substituted(root: Expr, maps: Mapping[int, Expr], constants: Mapping[int, int]) -> Expr:
    """Return the tree with its maps replaced by other trees, and its constants renumbered."""

    def change(node: Expr) -> Expr:
        if node.op == "constant":
            return of_constant(constants[node.value], node.channels)
        if node.op == "kept":
            return Expr("kept", (), (constants[node.value[0]], node.value[1]), node.channels)
        return maps[node.value] if node.op == "map" else node

    return rewritten(root, change)


def as_text(root: Expr, name_of: Callable[[Expr], str]) -> str:
    """Format a tree as a formula, with shared parts as temporaries. `name_of` names the inputs."""
    nodes, signs = nodes_of([root]), ARITHMETIC | COMPARISONS
    uses = [arg for node in nodes for arg in node.args]
    texts: dict[Expr, str] = {}
    lines: list[str] = []

    def inner(arg: Expr) -> str:
        return f"({texts[arg]})" if arg.op in signs and " " in texts[arg] else texts[arg]

    for node in nodes:
        if node.op in ("map", "constant"):
            text = name_of(node)
        elif node.op in ("number", "literal"):
            text = f"{node.value:g}"
        elif node.op in signs:
            text = f" {signs[node.op]} ".join(map(inner, node.args))
        elif node.args:
            text = f"{node.op}({', '.join(texts[arg] for arg in node.args)})"
        else:
            text = node.op
        if node.args and uses.count(node) > 1:
            lines.append(f"t{len(lines)} = {text}")
            text = f"t{len(lines) - 1}"
        texts[node] = text
    return "; ".join([*lines, texts[root]])
