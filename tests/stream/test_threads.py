"""Streams in several threads at once."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import jittor as jt
import numpy as np
import pytest
from jittor import nn

import jt_stream as js


@pytest.fixture
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def train(seed):
    """Twenty steps of a model that is built here, with a prediction into an array after each."""
    rng, found = np.random.default_rng(seed), []
    module = nn.Sequential(nn.Conv(3, 4, 3), nn.BatchNorm(4), nn.ReLU(), nn.Conv(4, 2, 3))
    for conv in (module[0], module[3]):
        for parameter in conv.parameters():
            parameter.assign(jt.array(rng.normal(0, 0.3, parameter.shape).astype(np.float32)))
    stream, optimizer = js.Stream(module, 16), jt.optim.SGD(module.parameters(), 0.01)
    for _ in range(20):
        image, out = rng.random((1, 3, 40, 50), np.float32), np.zeros((1, 2, 36, 46), np.float32)
        optimizer.step((stream(image) ** 2).mean())
        stream(image, out=out)
        found += [module[0].weight.opt_grad(optimizer).numpy(), out]
    return found


def test_threads_train_as_each_would_alone(frequent_switches):
    alone = list(map(train, range(2)))
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(train, range(2)))
    assert not jt.flags.no_grad
    for got, want in zip(together, alone, strict=True):
        for ours, theirs in zip(got, want, strict=True):
            assert theirs.any()
            np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def test_a_call_that_writes_to_an_array_keeps_nothing(rng):
    stream = js.Stream(nn.Sequential(nn.Conv(3, 4, 3), nn.GroupNorm(1, 4)), 16)
    stream(rng.random((1, 3, 40, 50), np.float32), out=(out := np.zeros((1, 4, 38, 48), "f")))
    written = weakref.ref(out)
    del out
    gc.collect()
    assert written() is None
