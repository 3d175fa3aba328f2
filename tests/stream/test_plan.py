"""Plans, checked by counting over sets of positions."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jt_stream.stream.plan.axis_maps import PadMap, TransposedMap, WindowMap
from jt_stream.stream.plan.grid import Layer, cut
from jt_stream.stream.plan.report import Plan, Sizes


def make_plan(layers, tile, batch=1, itemsize=4):
    return Plan(
        tuple(layers), cut(layers, tile), Sizes(batch, itemsize, itemsize, 0, ((),), 0), tile, 0
    )


def reads(rule, position, size):
    """The input positions that one output reads."""
    if isinstance(rule, TransposedMap):
        return {p for p in range(size) if 0 <= position + rule.pad - p * rule.stride < rule.extent}
    start = position * rule.stride - rule.pad
    if not isinstance(rule, PadMap):
        return {p for p in range(start, start + rule.extent) if 0 <= p < size}
    if rule.reflect:
        return {size - 1 - abs(size - 1 - abs(start))}
    return {min(max(start, 0), size - 1)}


@st.composite
def graphs(draw):
    """Chains with skips and side branches, over square maps."""
    size = draw(st.integers(1, 90))
    layers = [Layer(1, (size, size))]
    for _ in range(draw(st.integers(1, 7))):
        kind = draw(st.sampled_from(["slide", "slide", "border", "join", "spread"]))
        inputs = (max(0, len(layers) - draw(st.sampled_from([1, 1, 1, 3]))),)
        size = layers[inputs[0]].size[0]
        if kind == "slide":
            extent, stride = draw(st.integers(1, 9)), draw(st.sampled_from([1, 1, 1, 2, 3]))
            pad = draw(st.sampled_from([extent // 2, extent // 2, 0, extent + 1, -1]))
            rule, size = (
                WindowMap(extent, stride, pad),
                max(1, (size + 2 * pad - extent) // stride + 1),
            )
        elif kind == "spread" and size < 100:
            rule = TransposedMap(
                *(draw(st.integers(*limits)) for limits in ((1, 5), (1, 3), (0, 2)))
            )
            size = max(
                1, (size - 1) * rule.stride + rule.extent - 2 * rule.pad + draw(st.booleans())
            )
        elif kind == "border":
            before, after = (draw(st.integers(0, size - 1)) for _ in range(2))
            rule, size = PadMap(pad=before, reflect=draw(st.booleans())), size + before + after
        else:
            rule = WindowMap()
            inputs += (
                draw(st.sampled_from([i for i, m in enumerate(layers) if m.size[0] == size])),
            )
        layers.append(Layer(1, (size, size), inputs, (rule, rule)))
    return layers


@given(graphs(), st.integers(1, 40))
def test_cells_partition_each_map_and_tiles_hold_what_they_read(layers, tile):
    axis = cut(layers, (tile, tile)).rows
    read = {source for layer in layers for source in layer.inputs}
    for index, layer in enumerate(layers[1:], 1):
        owned = [p for cell in axis.cells[index] for p in range(*cell)]
        assert owned == sorted(set(owned)) and all(0 <= p < layer.size[0] for p in owned)
        assert index in read or owned == list(range(layer.size[0]))
        before = set()
        for i, cell in enumerate(axis.cells[index]):
            held = set(range(*axis.held[index][i]))
            assert held - set(range(*cell)) == set(range(*axis.margin(index, i))) <= before
            before = held
            for source in layer.inputs:
                needed = {
                    p
                    for o in range(*cell)
                    for p in reads(layer.rules[0], o, layers[source].size[0])
                }
                assert needed <= set(range(*axis.held[source][i]))


def chain(size, count, extent):
    rule = WindowMap(extent, 1, extent // 2)
    return [Layer(2, size), *(Layer(2, size, (i,), (rule, rule)) for i in range(count))]


def test_no_cell_outgrows_the_tile_under_a_wide_receptive_field():
    plan = make_plan(chain((500, 300), 30, 9), (16, 24))
    assert plan.receptive_field == (241, 241)
    for axis, tile in zip(plan._grid, (16, 24), strict=True):
        assert max(cell.size for cells in axis.cells[1:] for cell in cells) == tile


def test_an_image_that_fits_is_one_tile_without_seams():
    plan = make_plan(chain((64, 50), 5, 7), (64, 64))
    assert (plan.tiles, plan.seam_bytes) == ((1, 1), 0)


def test_seam_bytes_are_the_strips_that_tiles_send():
    layers = chain((100, 70), 4, 5)
    plan = make_plan(layers, (32, 20), 3, 8)
    grid = plan._grid
    sent = [
        r
        for index in range(len(layers))
        for tile in grid.tiles()
        for _, r in grid.seams_from(index, tile)
    ]
    assert plan.seam_bytes == sum(region.area for region in sent) * 2 * 3 * 8 > 0


def test_too_many_tiles_are_refused():
    with pytest.raises(ValueError, match="Use a larger tile"):
        make_plan(chain((100_000, 100_000), 1, 3), (8, 8))


def test_planning_needs_no_jittor():
    code = "import sys, jt_stream.stream.plan.report; sys.exit('jittor' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
