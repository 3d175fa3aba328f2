"""What mixes pixels locally or through a small summary streams, however it is written."""

import jittor as jt
import numpy as np
import pytest
from jittor import nn

import jt_stream as js
from tests.compare import JITTOR_CONSTANTS, TOLERANCE, assert_close, to_array, to_var
from tests.stream import spellings
from tests.stream.spellings import RESIZES, SPELLINGS, network
from tests.whole import Net, assert_agree, in_jittor

#: Each new chain of ops costs Jittor seconds, so the rest are slow tests.
QUICK = {"aliases", "to channels", "to a region", "into zeros", "accumulating", "coordinates"}
QUICK |= {"up, nearest", "fold", "transposed"}
QUICK |= {"channel attention", "einsum", "expanded factors", "detached view", "hand-written norm"}
#: These hold something of the image's size, or are made for small maps.
WHOLE = {"by a constant mask", "weight map", "small maps"}


def marked(name):
    return pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)


@pytest.mark.parametrize("name", [marked(name) for name in SPELLINGS if name not in RESIZES])
def test_it_gives_what_stock_jittor_does(name):
    pixels = np.random.default_rng(1).normal(size=(2, 3, 18, 24))
    ours, theirs = (network(name, np.random.default_rng(0)) for _ in range(2))
    got, want = in_jittor(js.Stream(ours, 7), ours, pixels), in_jittor(theirs, theirs, pixels)
    for results, module in ((got, ours), (want, theirs)):
        results["statistics"] = np.stack(
            [to_array(module.running_mean), to_array(module.running_var)]
        )
    assert_agree(got, want, JITTOR_CONSTANTS)


@pytest.mark.parametrize("name", sorted(SPELLINGS.keys() - WHOLE))
def test_it_holds_nothing_of_the_size_of_the_image(name, rng):
    module = network(name, rng, "float32")
    plan = js.Stream(module, 128).plan((2, 3, 12_000, 18_000))
    assert plan.peak_bytes - 2 * plan.output_bytes < 4 * 12_000 * 18_000 and min(plan.tiles) > 50
    jt.sync_all()  # and leaves nothing that large pending


@pytest.mark.parametrize("name", [marked(name) for name in RESIZES])
def test_resizing_follows_the_float32_coordinates_of_jittor(name, rng):
    image = to_var(rng.normal(size=(1, 1, 5, 7001)), "float64")
    module = Net(RESIZES[name], mix=nn.Identity())
    # A bicubic weight has terms up to 15. There and in tf_mode, Jittor's compiler rounds each use
    # of a coordinate in its own way.
    rough = 2.0**-24 * (15 if "aligned" in name else 7001)
    tolerance = 4 * rough if "bicubic" in name or name == "tf_mode" else TOLERANCE["float64"]
    assert_close(js.Stream(module, 500)(image), module(image), tolerance)


def test_a_helper_module_and_a_class_attribute_may_hold_a_function(rng):
    class Aliasing(jt.Module):
        wave = jt.sin

        def execute(self, x):
            from tests.stream.spellings import helper

            return self.wave(helper(x) + spellings.exp(x))

    pixels = rng.normal(size=(1, 2, 9, 9))
    with jt.flag_scope(no_fuse=1):
        got = js.Stream(Aliasing(), 4)(pixels)
    assert_close(got, np.sin(2 * np.exp(pixels)), TOLERANCE["float64"])
    assert Aliasing.wave is jt.sin and spellings.exp is jt.exp


def test_a_plan_moves_nothing_that_the_module_counts():
    def execute(self, x):
        self.count += 1
        self.level.update(x.mean())
        return x

    module = Net(execute, count=jt.zeros(1), level=jt.zeros(1))
    js.Stream(module).plan((3, 9, 9))
    assert (module.count.item(), module.level.item()) == (0, 0)
    js.Stream(module)(np.full((1, 3, 9, 9), 2, np.float32))
    assert (module.count.item(), module.level.item()) == (1, 2)


def test_a_constant_that_is_written_through_its_data_keeps_that():
    def execute(_, x):
        weights = jt.ones([20, 20])
        weights.data[:5] = 0
        return (x * weights).sum()

    assert js.Stream(Net(execute), 8)(np.ones((1, 1, 20, 20), np.float32)).item() == 300


def test_a_wide_linear_layer_streams():
    layer = nn.Linear(2048, 4096)
    module = Net(lambda self, x: self.layer(spellings.tokens(x)).mean(1), layer=layer)
    assert js.Stream(module, 16).plan((2, 2048, 64, 64)).output_shape == (2, 4096)
