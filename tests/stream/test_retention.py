"""A budget's spare memory retains maps. That saves work, and changes no bit of any result."""

from unittest import mock

import jittor as jt
import numpy as np
import psutil
import pytest
from jittor import nn

import jt_stream as js
from jt_stream.stream.counters import counting
from jt_stream.stream.plan.memory import policy
from tests.rig.poison import poisoned_arenas
from tests.whole import Net, randomise, trainables

SHAPE = 2, 3, 70, 93


def network(rng, live=False):
    def execute(self, x):
        x = self.pool(nn.relu(self.a(x)))
        y = nn.relu(self.norm(self.b(x)))
        y = nn.gelu(self.c(y)) + x
        return y, self.d(y.sin()).mean([2, 3])

    convolutions = {name: nn.Conv(6, 6, 3, 1, 1) for name in "bcd"}
    module = Net(
        execute, a=nn.Conv(3, 6, 3), pool=nn.Pool(3, 2, 1), norm=nn.BatchNorm(6), **convolutions
    )
    return randomise(module if live else js.freeze_norm_stats(module), rng, "float32")


def with_room(module, room=10**9, **settings):
    """A stream whose budget leaves this many bytes for retained maps."""
    stream = js.Stream(module, 32, memory="1000GB", **settings)
    spend = lambda plain, *_: plain.retaining(room)  # noqa: E731
    return stream, mock.patch.object(policy.Budget, "spend", staticmethod(spend))


def loss_of(stream, image):
    y, pooled = stream(image)
    return (y * y).sum() + pooled.sum()


def step(stream, module, image):
    with counting() as done, poisoned_arenas():
        grads = jt.fetch_sync(jt.grad(loss_of(stream, image), list(trainables(module).values())))
    return grads, done


@pytest.mark.parametrize(
    ("live", "settings"),
    [(False, {}), (True, {}), (False, {"mask": np.tri(5)})],
    ids=["one phase", "two phases", "masked"],
)
def test_more_room_saves_more_work_and_changes_nothing(live, settings, rng):
    module, image = network(rng, live), rng.normal(size=SHAPE).astype(np.float32)
    want, most = step(js.Stream(module, 32, **settings), module, image)
    works = []
    for room in (0, 120_000, 10**9):
        stream, limited = with_room(module, room, **settings)
        with limited:
            got, work = step(stream, module, image)
        np.testing.assert_equal(got, want)
        works.append(work)
    with counting() as forward, jt.no_grad():
        stream(image)
    calls = [work["kernel calls"] for work in (most, *works)]
    assert calls[0] == calls[1] > calls[2] > calls[3]
    assert works[2]["pixels convolved"] == forward["pixels convolved"]


def test_calls_that_overlap_and_a_second_backward_pass(rng):
    module, images = network(rng, live=True), rng.normal(size=(3, *SHAPE)).astype(np.float32)
    parameters, results = list(trainables(module).values()), []
    for stream in (js.Stream(module, 32), js.Stream(module, 32, memory="1000GB")):
        with poisoned_arenas():
            losses = [loss_of(stream, image) for image in images]
            order = 2, 2, 0, 2, 1
            results.append([jt.fetch_sync(jt.grad(losses[i], parameters)) for i in order])
    assert "retained maps" in str(stream.plan(SHAPE))
    np.testing.assert_equal(*results)


def test_a_frozen_stem_is_not_computed_again_for_one_map(rng):
    stem = nn.Sequential(nn.Conv(3, 64, 3), nn.ReLU(), nn.Conv(64, 2, 1))
    module = nn.Sequential(stem, nn.Conv(2, 2, 1), nn.AdaptiveAvgPool2d(1))
    stem.eval()
    stream, limited = with_room(module, 120_000)
    with limited, counting() as done:
        jt.sync(jt.grad(stream(np.ones(SHAPE, np.float32)).sum(), [module[1].weight]))
    assert done["pixels convolved"] == (3 + 1) * 2 * 68 * 91


def test_a_budget_beyond_the_machine_retains_only_what_is_free():
    module = nn.Sequential(*(nn.Conv(64, 64, 1) for _ in range(40)), nn.AdaptiveAvgPool2d(1))
    plan = js.Stream(module, 256, memory="1000GB").plan((64, 4000, 4000))
    assert plan.peak_bytes < psutil.virtual_memory().total
