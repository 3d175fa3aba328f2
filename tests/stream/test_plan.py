"""Plans in one, two and three dimensions, checked by counting over sets of positions."""

import functools
import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jt_stream.stream.plan.axis_maps import PadMap, TransposedMap, WindowMap
from jt_stream.stream.plan.frames import Frames
from jt_stream.stream.plan.grid import cut
from jt_stream.stream.plan.mask import Mask
from jt_stream.stream.plan.memory.waiting import waiting_for
from jt_stream.stream.plan.regions import neighbour
from jt_stream.stream.plan.selection import Selection
from jt_stream.stream.plan.shares import region_of, share_out
from jt_stream.stream.plan.stages import Stage

#: For each ndim, the longest side of an image and the shortest of a tile.
LIMITS = {1: (90, 1), 2: (24, 4), 3: (9, 3)}
NDIMS = pytest.mark.parametrize("ndim", LIMITS)


def reads(axis_map, position, size):
    """Return the input positions that one output reads, along one axis."""
    pad, stride, extent = axis_map.pad, axis_map.stride, axis_map.extent
    if isinstance(axis_map, TransposedMap):
        return {p for p in range(size) if 0 <= position + pad - p * stride < extent}
    start = position * stride - pad
    if not isinstance(axis_map, PadMap):
        return {p for p in range(start, start + extent) if 0 <= p < size}
    if axis_map.reflect:
        return {size - 1 - abs(size - 1 - abs(start))}
    return {min(max(start, 0), size - 1)}


def marks(box, size):
    marked = np.zeros(size, bool)
    if all(start < stop for start, stop in box):
        assert all(start >= 0 and stop <= n for (start, stop), n in zip(box, size, strict=True))
        marked[tuple(slice(*span) for span in box)] = True
    return marked


def draw_axis(draw, kind, size, most):
    """Draw an axis map, and return it with its output's size."""
    if kind == "window":
        extent, stride = draw(st.integers(1, 9)), draw(st.sampled_from([1, 1, 1, 2, 3]))
        pad = draw(st.sampled_from([extent // 2, extent // 2, 0, -1, (extent + 1) * (size < most)]))
        return WindowMap(extent, stride, pad), max(1, (size + 2 * pad - extent) // stride + 1)
    if kind == "transposed" and size < most:
        extent, stride, pad = (draw(st.integers(*limits)) for limits in ((1, 5), (1, 3), (0, 2)))
        size = (size - 1) * stride + extent - 2 * pad + draw(st.booleans())
        return TransposedMap(extent, stride, pad), max(1, size)
    if kind == "pad" and size < most:
        before, after = (draw(st.integers(0, size - 1)) for _ in range(2))
        return PadMap(pad=before, reflect=draw(st.booleans())), size + before + after
    return WindowMap(), size


def seam_bytes(stages, grid):
    return waiting_for(stages, grid, Frames(stages, grid, False), (), True, 0).seams


def draw_case(draw, ndim):
    """Draw a chain with skips and side branches, whose axes all differ, and its grid."""
    most, least = LIMITS[ndim]
    stages = [Stage(tuple(draw(st.integers(1, most)) for _ in range(ndim)), channels=1)]
    for _ in range(draw(st.integers(1, 7))):
        kind = draw(st.sampled_from(["window", "window", "pad", "join", "transposed"]))
        inputs = (max(0, len(stages) - draw(st.sampled_from([1, 1, 1, 3]))),)
        maps, size = zip(
            *(draw_axis(draw, kind, n, most) for n in stages[inputs[0]].size), strict=True
        )
        if kind == "join":
            inputs += (draw(st.sampled_from([i for i, s in enumerate(stages) if s.size == size])),)
        stages.append(Stage(size, inputs, maps, channels=1))
    return stages, cut(stages, [draw(st.integers(least, most // 2)) for _ in range(ndim)])


def lasts(stages):
    return sorted(set(range(len(stages))) - {i for stage in stages for i in stage.inputs})


def follow_tiles(stages, grid, complete):
    """What each stage computes, by position, if a value is right once all that it reads is.

    Values travel only by cells and seams. With `complete`, those fill all that a tile holds.
    """
    done = [np.zeros(stage.size, int) for stage in stages]
    right = [np.zeros(stage.size, bool) for stage in stages]
    known, sent = {}, 0
    for tile, (index, stage) in itertools.product(grid.tiles(), enumerate(stages)):
        held, cell = (
            marks(box(index, tile), stage.size) for box in (grid.held_boxes, grid.cell_boxes)
        )
        if not stage.inputs:
            known[tile, index] = held
            continue
        good, filled = cell.copy(), cell.astype(int)
        for source in stage.inputs if cell.any() else ():
            good &= ~spoilt(~known[tile, source], stage)
        right[index] |= good
        for axis in range(len(tile)):
            seam = marks(grid.seams(index, tile, axis), stage.size)
            if seam.any():
                good = good | (seam & known[neighbour(tile, axis, -1), index])
            filled, sent = filled + seam, sent + seam.sum()
        assert (filled <= held).all() and (not complete or (good == held).all())
        known[tile, index] = good
        done[index] += cell
    assert all(count.max() <= 1 for count in done)
    return right, sent


@functools.cache
def read_matrix(axis_map, outputs, inputs):
    matrix = np.zeros((inputs, outputs), np.float32)
    for position in range(outputs):
        matrix[list(reads(axis_map, position, inputs)), position] = 1
    return matrix


def spoilt(unknown, stage):
    """Return the outputs that read any unknown position."""
    for axis_map, length in zip(stage.axis_maps, stage.size, strict=True):  # each axis goes last
        unknown = np.tensordot(unknown, read_matrix(axis_map, length, len(unknown)), (0, 0)) > 0
    return unknown


@NDIMS
@given(data=st.data())
def test_cells_partition_each_map_and_seams_bring_all_that_tiles_read(ndim, data):
    stages, grid = draw_case(data.draw, ndim)
    right, sent = follow_tiles(stages, grid, complete=True)
    assert all(right[index].all() for index in lasts(stages))
    assert seam_bytes(stages, grid) == 4 * sent


@NDIMS
@settings(max_examples=60)
@given(data=st.data())
def test_a_selection_computes_what_a_mask_keeps_and_what_that_needs(ndim, data):
    stages, grid = draw_case(data.draw, ndim)
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    mask = Mask(rng.random(rng.integers(1, 6, ndim)) < 0.2)
    boxes = {i: lambda cell, i=i: mask.box(stages[i].size, cell) for i in lasts(stages)}
    right, _ = follow_tiles(stages, Selection(grid, stages, boxes), complete=False)
    for index in lasts(stages):
        kept = mask.pixels
        for axis, (have, size) in enumerate(zip(kept.shape, stages[index].size, strict=True)):
            meets = [
                [i * size < (p + 1) * have and p * have < (i + 1) * size for i in range(have)]
                for p in range(size)
            ]
            kept = np.stack([kept.compress(row, axis).any(axis) for row in meets], axis)
        assert (kept <= right[index]).all() and kept.any() == right[index].any()


@NDIMS
def test_shares_partition_a_map(ndim):
    size, kept = (37, 50, 21)[:ndim], np.random.default_rng(0).random((9, 7, 5)[:ndim]) < 0.5
    blocks = share_out(kept, size, 5)
    assert (sum(marks(region_of(block, size), size).astype(int) for block in blocks) == 1).all()


def chain(size, count, extent):
    maps = (WindowMap(extent, 1, extent // 2),) * len(size)
    return [Stage(size, channels=2), *(Stage(size, (i,), maps, channels=2) for i in range(count))]


def test_no_cell_outgrows_the_tile_under_a_wide_receptive_field():
    grid = cut(chain((500, 300, 40), 30, 9), (16, 24, 8))
    assert [axis.receptive_field for axis in grid.axes] == [241] * 3
    assert [np.diff(axis.cells[1:]).max() for axis in grid.axes] == [16, 24, 8]


def test_an_image_that_fits_is_one_tile_without_seams():
    grid = cut(stages := chain((64, 50), 5, 7), (64, 64))
    assert (grid.counts, seam_bytes(stages, grid)) == ((1, 1), 0)


def test_too_many_tiles_are_refused():
    with pytest.raises(ValueError, match="Use a larger tile"):
        cut(chain((100_000, 100_000), 1, 3), (8, 8))


def test_graphs_and_plans_load_no_jittor():
    modules = "jt_stream.stream.ir.passes", "jt_stream.stream.plan.memory.policy"
    code = f"import sys, {', '.join(modules)}; sys.exit('jittor' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
