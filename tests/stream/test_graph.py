"""The graph that a plan shows of a module, and the factors of a reshaped map's axes."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jittor import models, nn

import jt_stream as js
from jt_stream.stream.ir.passes import optimise
from jt_stream.stream.trace.factors import Factors
from tests.whole import Net

LISTING = """\
phase 1:
  %0: float32[1, 3, h=50, w=70] = image
  %1: float32[1, 4, h=25, w=35] = convolution(%0, weight=conv.weight * norm.scale, \
bias=conv.bias * norm.scale + norm.shift, kernel=3x3, stride=2x2, pad=1x1, clamp=[0, inf])
  %2: float32[1, 4, 1, 1] = mean(sin(%1) * 0.5)
phase 2:
  %3: float32[1, 4, h=25, w=35] = pointwise(((sin(%1) * 0.5) * %2) + %1)
  %4: float32[1, 4] = max(%3)
at the end:
  %5: float32[1, 4] = exp(%4)
return %5"""


def network():
    def execute(self, x):
        x = nn.relu(self.norm(self.conv(x)))
        y = x.sin() * 0.5
        return (y * y.mean([2, 3], keepdims=True) + x).max([2, 3]).exp()

    return js.freeze_norm_stats(Net(execute, conv=nn.Conv(3, 4, 3, 2, 1), norm=nn.BatchNorm(4)))


def graph_of(module, size=(50, 70)):
    return js.Stream(module, 16).plan((3, *size)).graph


def test_a_graph_prints_as_a_listing():
    assert str(graph_of(network())) == LISTING


def test_graphs_are_equal_when_their_structure_is():
    first, second = graph_of(network()), graph_of(network())
    assert first == second and hash(first) == hash(second)
    changed = network()
    changed.conv.padding = (1, 0)
    assert graph_of(changed) != first != graph_of(network(), (50, 71))
    with pytest.raises(AttributeError):
        first.nodes = ()


def test_a_pass_leaves_its_graph_as_it_was():
    graph = graph_of(network())
    assert "bfloat16" in str(optimise(graph, "bfloat16")) and str(graph) == LISTING


def test_resnet_is_one_line_for_each_convolution():
    lines = str(graph_of(js.freeze_norm_stats(models.resnet18()), (300, 400))).splitlines()
    assert sum("convolution(" in line for line in lines) == 20 and len(lines) < 32


@st.composite
def regrouped(draw, shape):
    """Draw another shape with as many elements."""
    rest, lengths = math.prod(shape), []
    for _ in range(draw(st.integers(0, 4))):
        lengths.append(draw(st.sampled_from([n for n in range(1, rest + 1) if not rest % n])))
        rest //= lengths[-1]
    return *lengths, rest


@given(st.data())
def test_factors_say_where_each_position_is_after_reshapes_and_permutations(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=3, max_size=5))
    layout, places = Factors.planar(shape), list(np.indices(shape)[2:])
    for _ in range(3):
        order = data.draw(st.permutations(range(len(layout.shape))))
        layout, places = layout.permute(order), [own.transpose(order) for own in places]
        new = data.draw(regrouped(shape))
        if reshaped := layout.reshape(new):
            layout, places = reshaped, [own.reshape(new) for own in places]
        factors = layout.factors
        digits = np.indices([factor.size for factor in factors])
        assert {p.axis: p.size for p in layout.places} == {
            axis: n for axis, n in enumerate(shape[2:]) if n > 1
        }
        assert len(shape) != 4 or layout.size(2) == tuple(shape[2:])
        for digit, (*_, axis) in zip(digits, factors, strict=True):
            assert axis is None or (digit.reshape(layout.shape) == places[axis]).all()


def test_factors_of_tokens_and_of_split_rows():
    planar = Factors.planar((2, 6, 4, 5))
    tokens = planar.reshape((2, 6, 20)).permute((0, 2, 1))
    assert str(tokens) == "[2, h=4*w=5, 6]" and not tokens.is_apart(1)
    assert tokens.reshape((2, 4, 5, 6)) == planar.permute((0, 2, 3, 1))
    assert planar.reshape((12, 1, 4, 5)) == Factors.planar((12, 1, 4, 5))
    assert planar.reshape((2, 6, 2, 10)) is None
