"""Generates the source of a kernel that evaluates expressions, for both devices.

The source depends only on the structure of the trees. Numbers and shapes arrive at run time.

A kernel has up to three loops. The pixel loop computes every reduction over the channels. Two plane
loops, one for values with all channels and one for values with a single channel, compute the rest
and sum over the pixels. The pixel loop passes its results to the plane loops in temporary
one-channel maps, called *figures*. A *wide* value has more than one channel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...expressions.functions import expanded
from ...expressions.tree import COMPARISONS, REDUCTIONS, Expr, nodes_of
from ..calls.launch import C_TYPES
from .arithmetic import FORMULAS, FUNCTIONS


class Operand(NamedTuple):
    """The properties of an input or output map that the generated source depends on."""

    dtype: str
    is_wide: bool
    #: Whether a channels-last kernel must access it element by element, as it is not packed.
    is_scattered: bool


class Request(NamedTuple):
    """A description of what one kernel computes, which is the key of its cached source."""

    maps: tuple[Operand, ...]
    constants: int
    results: tuple[tuple[Expr, Operand], ...]
    #: The terms to sum over the pixels, each with whether it is wide.
    sums: tuple[tuple[Expr, bool], ...]
    channels_last: bool


class Source(NamedTuple):
    """The generated C++ of `evaluate`, and the maps and numbers to pass to it."""

    text: str
    maps: tuple[int, ...]
    numbers: tuple[float, ...]
    thresholds: tuple[int, ...]
    #: Whether the kernel needs each pixel's position, as dropout does.
    uses_positions: bool


def _is_reduction(node: Expr) -> bool:
    return node.op in REDUCTIONS


def _literal(value: float) -> str:
    return f"splat({value!r})" if math.isfinite(value) else f"splat({'-' * (value < 0)}INF)"


class _Writer:
    """Writes the lines of the loops for one request."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.results = [(expanded(tree), own) for tree, own in request.results]
        self.sums = [(expanded(tree), is_wide) for tree, is_wide in request.sums]
        nodes = nodes_of(tree for tree, _ in (*self.results, *self.sums))
        self.names = {node: f"v{number}" for number, node in enumerate(nodes)}
        self.maps = sorted({node.value for node in nodes if node.op == "map"})
        self.draws = [node for node in nodes if node.op == "kept"]
        self.numbers: list[float] = []
        #: The length of the longest chain of reductions that leads to each node.
        self.levels: dict[Expr, int] = {}
        for node in nodes:
            behind = max((self.levels[arg] for arg in node.args), default=0)
            self.levels[node] = behind + _is_reduction(node)
        self._uses: dict[tuple[Expr, int], str] = {}

    def _use(self, node: Expr, position: int) -> str:
        """Return the C++ for a node's argument. Equal numbers get separate run-time slots."""
        arg = node.args[position]
        if arg.op != "number":
            return _literal(arg.value) if arg.op == "literal" else self.names[arg]
        if (node, position) not in self._uses:
            self._uses[node, position] = f"splat(a.numbers[{len(self.numbers)}])"
            self.numbers.append(arg.value)
        return self._uses[node, position]

    def _value(self, tree: Expr) -> str:
        return self._use(Expr("stop_grad", (tree,)), 0)

    def _formula(self, node: Expr) -> str:
        if node.op in ("map", "constant") and node.channels > 1:
            return f"{node.op}{node.value}[i]"
        if node.op == "map":
            return f"grab_one(a.map{node.value}, first)"
        if node.op == "constant":
            return f"splat(a.constants[{node.value}].of(first.n, 0))"
        if node.op == "channel":
            return "splat(channel_of(p, i))"
        if node.op == "kept":
            draw = f"a.constants[{node.value[0]}].data, a.thresholds[{self.draws.index(node)}]"
            return f"kept({draw}, a.corner, {'a.C, p, i' if node.channels > 1 else '1, first, 0'})"
        args = [self._use(node, position) for position in range(len(node.args))]
        test = node.args[0]
        if node.op == "where" and test.op in COMPARISONS and test in self._in_scope:
            sides = f" {COMPARISONS[test.op]} ".join(self._use(test, k) for k in (0, 1))
            return f"{sides} ? {args[1]} : {args[2]}"
        return FORMULAS[node.op].format(*args)

    def _define(self, nodes: Iterable[Expr]) -> list[str]:
        lines = []
        for node in nodes:
            if node.op not in ("number", "literal"):
                lines.append(f"const Vec {self.names[node]} = {self._formula(node)};")
                self._in_scope.add(node)
        return lines

    def _body(self, trees: Iterable[Expr], known: set[Expr], uses: list[str]) -> list[str]:
        """Return the lines that compute the trees' wide nodes for one run of elements.

        One-channel nodes go to `_before`, to be computed first, and are added to `known`. The wide
        constants that the lines read go to `_tables`.
        """
        nodes = [node for node in nodes_of(trees, known.__contains__) if node not in known]
        wide = [node for node in nodes if node.channels > 1]
        self._before = self._define(node for node in nodes if node.channels == 1)
        known.update(node for node in nodes if node.channels == 1)
        loads = []
        for position in (node.value for node in wide if node.op == "map"):
            how = "gather" if self.request.maps[position].is_scattered else "grab"
            loads.append(f"const Run map{position} = {how}(a.map{position}, p);")
        self._tables = [node.value for node in wide if node.op == "constant"]
        return [*loads, "EACH(i) {", *self._define(wide), *uses, "}"]

    def _puts(self, results: Sequence[int]) -> tuple[list[str], list[str], list[str]]:
        """Return the lines that declare, that fill and that store the runs of these results."""
        ways = ["scatter" if self.results[k][1].is_scattered else "put" for k in results]
        return (
            [f"Run result{k};" for k in results],
            [f"result{k}[i] = {self._value(self.results[k][0])};" for k in results],
            [f"{way}(a.to{k}, p, result{k});" for k, way in zip(results, ways, strict=True)],
        )

    def _over_channels(
        self, trees: Sequence[Expr], known: set[Expr], parts: Sequence[list[str]]
    ) -> list[str]:
        """Return a loop over one pixel's channels. `parts` are lines as `_puts` returns them."""
        body = self._body(trees, known, parts[1])
        return [
            *self._before,
            "ROLLED for (I c = pixel.first; c < pixel.end; c += pixel.step) {",
            "const At p = pixel.at(c);",
            *(f"const Run constant{k} = grab(a.constants[{k}], a.C, p);" for k in self._tables),
            *parts[0],
            *body,
            *parts[2],
            "}",
        ]

    def pixel_loop(self, results: Sequence[int], figures: Sequence[Expr]) -> list[str]:
        """Return the C++ struct that reduces over the channels of one pixel."""
        self._in_scope: set[Expr] = set()
        roots = [*(self.results[k][0] for k in results), *figures]
        reductions = list(filter(_is_reduction, nodes_of(roots)))
        lines, known = ["const At first = pixel.at(0);"], set[Expr]()
        for level in sorted({self.levels[node] for node in reductions}):
            own = [node for node in reductions if self.levels[node] == level]
            steps = []
            for node in own:
                name, nothing = self.names[node], "splat(0)" if node.op == "sum" else "splat(-INF)"
                term = f"in_pixel(p, i, {self._use(node, 0)}, {nothing})"
                joined = FORMULAS["add" if node.op == "sum" else "maximum"].format(name, term)
                lines.append(f"Vec {name} = {nothing};")
                steps.append(f"{name} = {joined};")
            lines += self._over_channels([node.args[0] for node in own], known, ([], steps, []))
            lines += [f"{self.names[n]} = pixel.{n.op}({self.names[n]});" for n in own]
            known.update(own)
        narrow = {f"to{k}": self.results[k][0] for k in results if not self.results[k][1].is_wide}
        narrow |= {f"figure({k})": node for k, node in enumerate(figures)}
        self._body(narrow.values(), known, [])
        lines += self._before
        if wide := [k for k in results if self.results[k][1].is_wide]:
            lines += self._over_channels(
                [self.results[k][0] for k in wide], known, self._puts(wide)
            )
        puts = (f"put_one(a.{to}, first, {self._value(tree)});" for to, tree in narrow.items())
        return [
            "struct OverPixels {",
            "Arguments a;",
            "DEVICE void operator()(const Pixel pixel) const {",
            *lines,
            "if (!pixel.leads) return;",
            *puts,
            "} };",
        ]

    def plane_loop(
        self, name: str, results: Sequence[int], sums: Sequence[int], figures: Sequence[Expr]
    ) -> list[str]:
        """Return the C++ struct that computes results and sums within one plane."""
        self._in_scope = set()
        trees = [*(self.results[k][0] for k in results), *(self.sums[k][0] for k in sums)]
        read = [node for node in nodes_of(trees, figures.__contains__) if node in figures]
        declared, filled, stored = self._puts(results)
        terms = (self._value(self.sums[k][0]) for k in sums)
        filled += [f"s.sums[{j}][i] += in_plane(p, {t}, splat(0));" for j, t in enumerate(terms)]
        body = self._body(trees, set(figures), filled)
        lines = [
            f"struct {name} {{",
            "Arguments a;",
            "I C;",
            "double* sums;",
            f"struct State {{ Run sums[{len(sums) or 1}];",
            *(f"Run constant{k};" for k in self._tables),
            "};",
            "DEVICE State start(At p, I) const {",
            "return {{}"
            + "".join(f", grab(a.constants[{k}], a.C, p)" for k in self._tables)
            + "}; }",
            "DEVICE void visit(State& s, At p) const {",
            "const At first = {p.n, 0, p.z, p.y, p.x, p.count};",
            *(f"const Run& constant{k} = s.constant{k};" for k in self._tables),
            *(
                f"const Vec {self.names[n]} = grab_one(a.figure({figures.index(n)}).out, first);"
                for n in read
            ),
            *self._before,
            *declared,
            *body,
            *stored,
            "}",
        ]
        if sums:
            each = range(len(sums))
            lines += [
                f"typedef Sums<{len(sums)}> Joining;",
                "typedef Joining::Total Total;",
                "static DEVICE Total nothing() { return {}; }",
                "static DEVICE Total join(Total a, Total b) { return Joining::join(a, b); }",
                "DEVICE Total total(const State& s, int i, int j) const {",
                f"return {{{{{', '.join(f'lane(s.sums[{k}][i], j)' for k in each)}}}}}; }}",
                "DEVICE void finish(I n, I c, I, Total total) const {",
                *(f"sums[({k} * a.N + n) * C + c] = total.at[{k}];" for k in each),
                "}",
            ]
        return [*lines, "};"]

    def figures_for(self, trees: Iterable[Expr]) -> list[Expr]:
        """Return the outermost one-channel nodes of these trees that depend on a reduction."""

        def is_figure(node: Expr) -> bool:
            return node.channels == 1 and self.levels[node] > 0

        return list(filter(is_figure, nodes_of(trees, is_figure)))


def _launch_lines(name: str, channels: str, sums: Sequence[int]) -> list[str]:
    """Return the C++ that runs a plane loop and adds its sums to the totals."""
    if not sums:
        return [f"each_place(a.N, {channels}, all, {name}{{a}});"]
    return [
        f"{{ const I C = {channels};",
        f"const Scratch<double> sums({len(sums)} * a.N * C);",
        f"reduce_planes(a.N, C, all, {name}{{a, C, sums.data}});",
        *(
            f"add_planes(sums.data + {j} * a.N * C, a.N, C, total{k}, add);"
            for j, k in enumerate(sums)
        ),
        "}",
    ]


@functools.lru_cache(4096)
def source_for(request: Request) -> Source:
    """Generate the kernel for a request."""
    writer = _Writer(request)
    results, sums = writer.results, writer.sums
    reduces = any(writer.levels.values())
    # In a planar map a pixel's channels lie far apart, so wide results are written plane by plane.
    by_pixel = [
        k
        for k, (_, own) in enumerate(results)
        if (not own.is_wide and (reduces or request.channels_last))
        or (reduces and request.channels_last)
    ]
    by_plane = [k for k in range(len(results)) if k not in by_pixel]
    figures = writer.figures_for([*(results[k][0] for k in by_plane), *(t for t, _ in sums)])
    structs, starts = [], []
    if by_pixel or figures:
        structs += writer.pixel_loop(by_pixel, figures)
        starts.append("each_pixel(a.N, a.C, all, OverPixels{a});")
    for name, is_wide in (("OverPlanes", True), ("OverOnePlane", False)):
        own = [k for k in by_plane if results[k][1].is_wide == is_wide]
        summed = [k for k, (_, wide) in enumerate(sums) if wide == is_wide]
        if own or summed:
            structs += writer.plane_loop(name, own, summed, figures)
            starts += _launch_lines(name, "a.C" if is_wide else "1", summed)
    lines = [
        "struct Arguments {",
        "I N, C;",
        *(f"View<{C_TYPES[request.maps[k].dtype]}> map{k};" for k in writer.maps),
        *(f"Destination<{C_TYPES[own.dtype]}> to{k};" for k, (_, own) in enumerate(results)),
        f"Table<T> constants[{request.constants or 1}];",
        f"T numbers[{len(writer.numbers) or 1}];",
        f"I thresholds[{len(writer.draws) or 1}];",
        "Corner corner;",
        "View<T> figures;" * bool(figures),
        _FIGURE * bool(figures),
        "};",
        *structs,
        "void evaluate(Arguments a, I D, I H, I W, bool add"
        + "".join(f", Table<double> total{k}" for k in range(len(sums)))
        + ") {",
        "const OneBox all(D, H, W);",
        _FIGURES.replace("COUNT", str(len(figures))) * bool(figures),
        *starts,
        "}",
    ]
    return Source(
        FUNCTIONS + "\n".join(lines) + "\n",
        tuple(writer.maps),
        tuple(writer.numbers),
        tuple(round(node.value[1] * 2**32) for node in writer.draws),
        bool(writer.draws),
    )


_FIGURES = """const I area = all.area(), size = a.N * COUNT * area;
const Scratch<T> figures(size);
a.figures = {figures.data, size, 0, COUNT * area, area, H * W, W, 1, a.N, 1, D, H, W, 0};"""

_FIGURE = """DEVICE Destination<T> figure(int k) const {
    Destination<T> one = {figures, nullptr, {}, {}, -INF, INF, 0, 0, 0};
    one.out.origin += k * figures.plane;
    return one;
}"""
