"""Tile programs are lowered once, shared between tiles, and never taken for another's."""

import ctypes

import jittor as jt
import pytest
from jittor import nn

import jt_stream as js
from jt_stream.kernels.calls import launch, native
from jt_stream.kernels.calls.operands import Buffer, Variable
from jt_stream.stream.counters import counting
from jt_stream.stream.exec import cache
from tests.compare import to_var
from tests.whole import assert_streams, randomise


@pytest.fixture
def module(rng):
    cache.clear()
    layers = nn.Conv(2, 3, 3, 1, 1), nn.ReLU(), nn.Pool(2), nn.Conv(3, 2, 3, 1, 1)
    return randomise(nn.Sequential(*layers), rng)


def lowered(module, rng, *size):
    with counting() as done:
        assert_streams(module, to_var(rng.normal(size=(1, 2, *size)), "float64"), [8])
    return done["programs lowered"], done["forward tiles"] + done["backward tiles"]


def test_tiles_steps_and_image_sizes_share_programs(module, rng):
    programs, tiles = lowered(module, rng, 80, 96)
    assert tiles > 250 and programs <= 2 * 4 * 4  # the first, middle and last two, on each axis
    assert lowered(module, rng, 80, 96)[0] == 0
    assert lowered(module, rng, 120, 64)[0] == 0


def test_a_module_that_changes_between_calls_gets_other_programs(module, rng):
    changes = (
        lambda: None,
        lambda: setattr(module[0], "padding", (0, 1)),
        lambda: module.layers.update({"1": nn.ReLU6()}),
        lambda: module[0].weight.stop_grad(),
        lambda: module[0].bias.stop_grad(),
    )
    for change in changes:
        change()
        assert lowered(module, rng, 20, 24)[0] > 0


def test_a_tile_is_one_native_call_in_which_convolutions_apply_their_relu(module, rng):
    pixels = to_var(rng.normal(size=(1, 2, 8, 8)), "float64")
    counts = []
    for layers in (module, nn.Sequential(module[0], module[2], module[3])):
        with counting() as done:
            js.Stream(layers, 8)(pixels).sync()
        counts.append({name: count for name, count in done.items() if "calls" in name and count})
    assert counts[0] == counts[1]
    assert (counts[0]["native calls"], counts[0]["calls of convolve"]) == (1, 2)


def test_a_cache_too_small_for_any_program_changes_no_result(module, rng, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 0)
    programs, tiles = lowered(module, rng, 30, 30)
    assert programs == tiles


FILL = """
void fill(I value, double* out) {
    if (value < 0) throw std::bad_alloc();
    out[0] = value;
}
"""


def test_the_loop_passes_offsets_and_variables_and_reports_a_failure():
    def call(value, offset):
        out = launch.Written(Buffer("out", offset, (1,), "float64"))
        return launch.Call(FILL, "fill", "float64", (value, out))

    symbols, out = native.Symbols(), (ctypes.c_double * 3)()
    table = native.CallTable([call(7, 0), call(Variable("v"), 8), call(9, 16)], symbols)
    with pytest.raises(RuntimeError, match="a kernel failed: std::bad_alloc"):
        table.run(native.Linkage(list(symbols.kernels), [ctypes.addressof(out)], [-1], 0))
    assert list(out) == [7, 0, 0]
    table.run(native.Linkage(list(symbols.kernels), [ctypes.addressof(out)], [8], 0))
    assert list(out) == [7, 8, 9]


def test_a_registered_layer_that_breaks_its_promise_is_an_error(rng):
    @js.register_layer
    class Fickle(jt.Module):
        def execute(self, x):
            return x if x.shape[3] < 5 else x.sum(3, keepdims=True)

    with pytest.raises(ValueError, match=r"Fickle gives the shape \(1, 2, 8, 1\)"):
        js.Stream(Fickle(), 8)(rng.normal(size=(1, 2, 16, 16)))
