"""Walks a plan: forwards in raster order, and backwards in reverse with each tile recomputed."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jittor as jt
import numpy as np
from tqdm.auto import tqdm

from ..kernels.copy import copy
from ..kernels.launch import allocate, in_place_scope
from ..kernels.operands import UNBOUNDED, Sink, View
from ..ops.function import FirstOrder, Grads, cast
from .geometry import Region, Span
from .graph import Graph
from .nodes import State
from .piece import Piece
from .plan import Grid, Plan, Tile
from .scratch import ScratchFile
from .seams import Seams
from .source import Source

PROGRESS_DELAY = 2.0  # seconds before a pass shows its bar


class Sweep(FirstOrder):
    """One streamed call. Its arguments are the image, if a Var, and the graph's constants."""

    def __init__(self, graph: Graph, plan: Plan, source: Source) -> None:
        self.graph, self.links, self.grid, self.source = graph, graph.links, Grid.of(plan), source
        self.keeps_seams = self.links[-1].learns and not jt.flags.no_grad
        filed = self.keeps_seams and plan.seams_on_disk
        self.seams = Seams(ScratchFile(plan.seam_bytes) if filed else None)
        self.last_reader = {
            source: index for index, link in enumerate(self.links) for source in link.layer.inputs
        }

    def run(self) -> jt.Var:
        constants = [constant for link in self.links for constant in link.node.constants]
        return self.graph.restore(self(self.source.var, *constants))

    def execute(self, image: jt.Var | None, *constants: jt.Var | None) -> jt.Var:
        with jt.no_grad():
            self.constants = constants
            if image is not None:
                self.source.bind(image)
            states = self._states()
            output = self._new(-1, self._whole(-1))
            for tile, pixels in self._tiles("forward", self.grid.tiles()):
                pieces, _ = self._compute(tile, pixels, states, recomputing=False)
                cell = self.grid.cell(-1, tile)
                if cell.area:
                    copy(pieces[len(self.links) - 1].view, Sink(output.crop(cell).view))
                del pieces  # before the next tile allocates
        return output.view.var

    def backward(self, upstream: jt.Var) -> Grads:
        if not self.keeps_seams:
            return [None] * len(self.wanted)
        with in_place_scope():
            with jt.no_grad():
                states = self._states()
                image_grad = self._sweep_back(upstream, states)
            grads = [None if image_grad is None else cast(image_grad, self.source.dtype)]
            while states:  # each node's sums and arranged filters are freed as it is done
                grads += states.pop(0).gradients()
            return grads

    def _sweep_back(self, upstream: jt.Var, states: Sequence[State]) -> jt.Var | None:
        output_grad = Piece(View.of(cast(upstream, self.graph.dtype)), self._whole(-1))
        image_grad = None
        if self.links[0].learns:
            image_grad = allocate(self.source.shape, self.graph.dtype)
            image_grad.data[...] = 0  # on the host from here on
        scale = np.array(self.source.scale[:, None, None], self.graph.dtype)
        seam_grads = Seams()
        for tile, pixels in self._tiles("backward", self.grid.tiles()[::-1]):
            pixel_grad = self._differentiate(tile, pixels, states, output_grad, seam_grads)
            if image_grad is not None and pixel_grad:
                rows, columns = (slice(*span) for span in pixel_grad.region)
                image_grad.data[:, :, rows, columns] += pixel_grad.view.var.data * scale
        return image_grad

    def _compute(
        self, tile: Tile, pixels: Piece, states: Sequence[State], recomputing: bool
    ) -> tuple[dict[int, Piece], dict[int, Any]]:
        """What the tile holds of each map, and what each node keeps for its backward pass."""
        pieces, kept = {0: pixels}, {}
        exchange = self.seams.visit(tile, self.keeps_seams)
        for index, (node, layer, _, learns) in enumerate(self.links[1:], 1):
            piece = pieces[index] = self._new(index, self.grid.held(index, tile))
            exchange.receive(index, piece, add=False)
            cell = self.grid.cell(index, tile)
            if cell.area:
                inputs = [pieces[source] for source in layer.inputs]
                keep = recomputing and learns
                kept[index] = node.forward(states[index], inputs, piece.crop(cell), keep)
            if recomputing:
                continue
            for receiver, region in self.grid.seams_from(index, tile):
                exchange.send(receiver, index, piece.crop(region))
            for source in layer.inputs:
                if self.last_reader[source] == index:
                    pieces.pop(source, None)
        exchange.finish()
        return pieces, kept

    def _differentiate(
        self,
        tile: Tile,
        pixels: Piece,
        states: Sequence[State],
        output_grad: Piece,
        seam_grads: Seams,
    ) -> Piece | None:
        """Add the tile's share to the sums, hand seam gradients on, and return its pixels'."""
        pieces, kept = self._compute(tile, pixels, states, recomputing=True)
        exchange = seam_grads.visit(tile, keep=False)
        grads: dict[int, Piece] = {}

        def sink(index: int) -> Sink | None:
            held, link = pieces[index], self.links[index]
            if not link.learns or not held.region.area:
                return None
            earlier = grads.get(index)
            grads[index] = earlier or held.like()
            gate = None if link.node.bounds == UNBOUNDED else held.view
            add = earlier.view if earlier else None
            return Sink(grads[index].view, None, add, gate, link.node.bounds)

        last = len(self.links) - 1
        if start := sink(last):
            copy(output_grad.view, start, at=pieces[last].position(output_grad.region))
        for index in range(last, 0, -1):
            node, layer, _, _ = self.links[index]
            # Seam gradients were gated by the tile that made them.
            if index in exchange.incoming:
                if index not in grads:
                    grads[index] = pieces[index].like().zeroed()
                exchange.receive(index, grads[index], add=True)
            del pieces[index]  # its readers have all run
            if (grad := grads.pop(index, None)) is None:
                continue
            for sender, region in self.grid.seams_into(index, tile):
                exchange.send(sender, index, grad.crop(region))
            cell = self.grid.cell(index, tile)
            if cell.area:
                node.backward(
                    states[index],
                    [pieces[source] for source in layer.inputs],
                    grad.crop(cell),
                    lambda i, sources=layer.inputs: sink(sources[i]),  # type: ignore[misc]
                    kept.pop(index),
                )
        exchange.finish()
        return grads.get(0)

    def _states(self) -> list[State]:
        ends = [0, *itertools.accumulate(len(link.node.constants) for link in self.links)]
        # One sync, so that Jittor evaluates all folded weights before any kernel runs.
        jt.sync([constant for constant in self.constants if constant is not None], False, False)
        return [
            State(self.constants[start:stop], self.wanted[1 + start : 1 + stop])
            for start, stop in itertools.pairwise(ends)
        ]

    def _tiles(self, name: str, tiles: Sequence[Tile]) -> Iterator[tuple[Tile, Piece]]:
        regions = [self.grid.held(0, tile) for tile in tiles]
        with contextlib.closing(self.source.pieces(regions, self.graph.dtype)) as pieces:
            # disable=None shows the bar on a terminal only.
            bar = tqdm(tiles, name, unit="tile", leave=False, delay=PROGRESS_DELAY, disable=None)
            yield from zip(bar, pieces, strict=True)

    def _whole(self, index: int) -> Region:
        height, width = self.links[index].layer.size
        return Region(Span(0, height), Span(0, width))

    def _new(self, index: int, region: Region) -> Piece:
        link = self.links[index]
        return Piece.new(link.batch, link.layer.channels, region, self.graph.dtype)
