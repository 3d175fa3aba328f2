"""Spare memory retains maps. That saves work, and changes no bit of any result."""

from unittest import mock

import jittor as jt
import numpy as np
import psutil
import pytest
from jittor import nn

import jt_stream as js
from jt_stream.stream.counters import counting
from jt_stream.stream.plan.memory import machine, policy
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
    """Return a stream whose budget leaves the given bytes for retained maps."""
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


def with_free(count):
    return mock.patch("jt_stream.stream.compiler.free_bytes", return_value=count)


@pytest.mark.spare_memory
def test_by_default_a_quarter_of_each_ranks_free_memory_is_spent_and_the_tile_stays():
    module = nn.Sequential(*(nn.Conv(64, 64, 1) for _ in range(40)), nn.AdaptiveAvgPool2d(1))
    plans = []
    for free, ranks in ((0, 1), (2e10, 1), (2e10, 2)):
        with with_free(free), mock.patch("jt_stream.ops.ranks.on_this_machine", lambda n=ranks: n):
            plans.append(js.Stream(module).plan((64, 1000, 1000)))
    alone, shared = (plan.peak_bytes - plans[0].peak_bytes for plan in plans[1:])
    assert 3.5e9 < alone <= 5e9 and 1.5e9 < shared <= 2.5e9
    assert len({plan.tile for plan in plans}) == 1


def test_spare_memory_keeps_seams_and_maps_off_the_disk_and_changes_nothing(rng, monkeypatch):
    monkeypatch.setattr(policy, "KEPT_IN_MEMORY", 0)
    module, image = network(rng, live=True), rng.normal(size=SHAPE).astype(np.float32)
    results, written = [], []
    for room in (0, 250_000, 10**8):
        monkeypatch.setattr(policy, "SPARE_SHARE", room / 1e10)
        with with_free(1e10):
            grads, done = step(js.Stream(module, 32), module, image)
        results.append(grads)
        written.append(done["bytes on disk"])
    np.testing.assert_equal(results[1:], results[:1] * 2)
    assert written[0] > written[1] > written[2] == 0


@pytest.mark.parametrize(
    ("membership", "group", "limit", "held"),
    [
        ("0::/", "", "memory.max", "anon"),
        ("0::/slurm/job_7/step_0", "slurm/job_7", "memory.high", "shmem"),
        ("5:cpu:/a\n4:memory:/docker/abc", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
    ids=["a container", "a batch job", "version 1"],
)
def test_a_control_groups_limit_counts(tmp_path, monkeypatch, membership, group, limit, held):
    (folder := tmp_path / group).mkdir(parents=True, exist_ok=True)
    (tmp_path / "memory.max").write_text("max\n")
    (folder / limit).write_text("5000\n")
    (folder / "memory.stat").write_text(f"file 3000\n{held} 1200\n")
    (tmp_path / "own").write_text(membership)
    monkeypatch.setattr(machine, "MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(machine, "GROUPS", tmp_path)
    assert machine.available_bytes() == 3800
