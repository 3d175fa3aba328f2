"""Optimiser steps against PyTorch and NumPy, groups by prefix, and the moving average."""

import jittor as jt
import numpy as np
import pytest
import torch
from jittor import nn

import jt_stream as js
from tests.compare import JITTOR_CONSTANTS, assert_close, to_var
from tests.pytorch import tensors
from tests.whole import Net, randomise

kit = js.train


@pytest.fixture(autouse=True)
def few_kernels():
    with jt.flag_scope(no_fuse=1):
        yield


def give(optimizer, model, grads):
    optimizer.backward(
        sum((p * to_var(grads[name], "float64")).sum() for name, p in model.named_parameters())
    )


def random_grads(model, rng):
    return {name: rng.normal(size=tuple(p.shape)) for name, p in model.named_parameters()}


@pytest.mark.parametrize("nesterov", [True, False])
def test_sgd_with_schedules(nesterov, rng):
    model = randomise(nn.Linear(3, 2), rng)
    p = tensors(model)
    groups = kit.parameter_groups(model, lr={"bias": 0.125})
    rate = kit.PiecewiseLinear([0, 2], [0.5, 0.25])
    ours = kit.SGD(groups, rate, lambda step: 0.9 - step / 10, 0.25, nesterov)
    theirs = torch.optim.SGD(
        [{"params": [v]} for v in p.values()], 0.125, 0.9, weight_decay=0.25, nesterov=nesterov
    )
    for step, lr in enumerate([0.5, 0.375, 0.25, 0.25]):
        grads = random_grads(model, rng)
        give(ours, model, grads), give(ours, model, grads)  # two backward calls are one step
        ours.step()
        for name, group in zip(p, theirs.param_groups, strict=True):
            p[name].grad, group["momentum"] = torch.tensor(2 * grads[name]), 0.9 - step / 10
        theirs.param_groups[0]["lr"] = lr
        theirs.step()
    for name, value in model.named_parameters():
        assert_close(value, p[name].detach().numpy(), JITTOR_CONSTANTS, name)
    resumed = kit.SGD(kit.parameter_groups(model, lr={"bias": 0.125}), rate)
    resumed.load_state_dict(ours.state_dict())
    assert resumed.steps == 4


def test_lars(rng):
    model = randomise(Net(None, a=nn.Linear(3, 2), blank=jt.ones((2, 2))), rng)
    model.blank.assign(to_var(np.zeros((2, 2)), "float64"))
    want = {name: p.numpy() for name, p in model.named_parameters()}
    velocity, optimizer = (
        dict.fromkeys(want, 0),
        kit.LARS(model.parameters(), 0.5, 0.75, 0.25, trust=0.125),
    )
    for _ in range(3):
        give(optimizer, model, grads := random_grads(model, rng))
        optimizer.step()
        for name, w in want.items():
            size, slope = np.linalg.norm(w), np.linalg.norm(grads[name])
            ratio = size / 8 / (slope + size / 4) if w.ndim > 1 and size else 1
            velocity[name] = 0.75 * velocity[name] + ratio * (grads[name] + w / 4)
            want[name] = w - velocity[name] / 2
    for name, value in model.named_parameters():
        assert_close(value, want[name], JITTOR_CONSTANTS, name)


def test_the_longest_prefix_counts_and_a_typo_is_an_error():
    model = Net(
        None, layer1=nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), layer10=nn.Linear(1, 1)
    )
    groups = kit.parameter_groups(
        model, lr={"layer1": 1, "layer1.1": 2}, weight_decay={"*.bias": 0}
    )
    found = {id(p): (g.get("lr"), g.get("weight_decay")) for g in groups for p in g["params"]}
    assert [found[id(p)] for p in model.parameters()] == [
        (lr, decay) for lr in (1, 2, None) for decay in (None, 0)
    ]
    with pytest.raises(ValueError, match=r"'layr1' is not one of 'layer1'"):
        kit.parameter_groups(model, lr={"layr1": 1})
    with pytest.raises(ValueError, match="'momentun' is not one of 'momentum'"):
        kit.SGD(kit.parameter_groups(model, momentun={"layer1": 1}), 1)
    with pytest.raises(ValueError, match="lr must be"):
        kit.SGD(model.parameters(), lambda _: -1)
    with pytest.raises(ValueError, match="rising"):
        kit.PiecewiseLinear([0, 0], [1, 2])


def test_moving_average(rng):
    model = randomise(nn.Linear(3, 2), rng)
    average, values = kit.MovingAverage(model, 0.5, every=2), rng.normal(size=(7, 2, 3))
    for now in values:
        model.weight.assign(to_var(now, "float64"))
        average()
    with average.applied():
        assert_close(model.weight, np.average(values[1::2], 0, (1, 4, 16)), JITTOR_CONSTANTS)
        assert not model.weight.is_stop_grad()
        model.bias.assign(to_var(np.ones(2), "float64"))
    assert (model.weight.numpy() == now).all() and not model.weight.is_stop_grad()
    assert (average.values["bias"].numpy() == 1).all() and (model.bias.numpy() != 1).all()
    assert average.values["bias"].is_stop_grad()
