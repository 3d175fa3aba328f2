import copy
from unittest import mock

import jittor as jt
import numpy as np
import pytest
from jittor import nn

import jt_stream as js
from tests.compare import TOLERANCE, assert_close, assert_equal, to_var
from tests.whole import assert_same, randomise, results


class Doubled(nn.Conv):
    def execute(self, x):
        return super().execute(x) * 2


def network(rng):
    layers = nn.Sequential(
        Doubled(3, 4, 3, padding=1),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.Conv(4, 4, 3, groups=4),
        nn.AvgPool2d(2),
    )
    return randomise(layers, rng, "float32")


def test_parameters_keys_and_results_stay_the_same(rng):
    model, image = network(rng), to_var(rng.normal(size=(2, 3, 20, 27)), "float32")
    want, before = results(model, model, image), model.state_dict()
    assert js.accelerate(js.accelerate(model)) is model
    assert [(k, id(v)) for k, v in model.state_dict().items()] == [
        (k, id(v)) for k, v in before.items()
    ]
    with mock.patch.object(nn.Conv, "execute", side_effect=AssertionError("stock code ran")):
        assert_same(results(model, model, image), want, TOLERANCE["float32"])
        assert_close(copy.deepcopy(model)(image), want["output"], TOLERANCE["float32"])


def test_stock_ceil_mode_keeps_its_extra_window():
    x = jt.array(np.arange(25, dtype=np.float32).reshape(1, 1, 5, 5))
    layer = nn.Pool(2, 2, 1, ceil_mode=True)
    size = tuple(layer(x).shape)
    y = js.accelerate(layer)(x)
    assert tuple(y.shape) == size == (1, 1, 4, 4)
    assert_equal(y.numpy()[0, 0, 1], np.array([10, 12, 14, -np.inf]))


def test_calls_that_we_do_not_cover_run_stock_code():
    layer = js.accelerate(nn.Conv(1, 1, 1))
    with mock.patch.object(nn.Conv, "execute", return_value="stock"):
        assert layer(jt.empty((1, 1, 2, 2), "float64")) == "stock"
        assert layer(jt.empty((1, 2, 2, 2))) == "stock"


def test_only_modules_are_taken():
    with pytest.raises(TypeError, match=r"expected a jt\.Module"):
        js.accelerate([nn.Conv(1, 1, 1)])
