"""`js.from_torch` gives a Jittor module that computes what the PyTorch module does."""

import copy

import jittor as jt
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import jt_stream as js
from tests.torch_models.compare import Net, assert_same, noise
from tests.torch_models.test_module import SHAPE, small


def test_it_has_pytorchs_names_and_trains_alike_without_changing_the_module():
    module, x = small(), noise(*SHAPE)
    parametrizations.spectral_norm(module[3])
    whole, before, model = (
        copy.deepcopy(module),
        copy.deepcopy(module.state_dict()),
        js.from_torch(module),
    )
    assert model.state_dict().keys() == before.keys()
    learned = [own for own in model.parameters() if not own.is_stop_grad()]
    ours, theirs = jt.optim.SGD(learned, 0.5), torch.optim.SGD(whole.parameters(), 0.5)
    for _ in range(2):
        ours.step(js.Stream(model, 16)(x.numpy()).sqr().sum())
        theirs.zero_grad()
        whole(x).square().sum().backward()
        theirs.step()
    assert_same(model.torch_state_dict(), whole.state_dict())
    assert_same(module.state_dict(), before)


def test_check_compares_it_with_pytorch_and_ignores_chance():
    def forward(m, x):
        y = nn.functional.dropout(m.body(x), 0.5, m.training)
        return m.head(y * (torch.rand(len(x), 1, 1, 1) + 1))

    report = js.check(
        js.from_torch(Net(forward, body=small()[:3], head=small()[3:]).float()), SHAPE
    )
    assert {"gradient of body.0.weight", "body.1.running_var"} <= report.errors.keys()
    assert max(report.errors.values()) < 1e-10


def test_saliency_with_frozen_norms():
    module, x = small(), noise(*SHAPE).requires_grad_()
    stream = js.Stream(js.freeze_norm_stats(js.from_torch(module)).train(), 16)
    got = js.saliency(stream, x.detach().numpy(), out=np.zeros(SHAPE))
    module.eval()(x).amax(1).sum().backward()
    np.testing.assert_allclose(got, x.grad, rtol=1e-9, atol=1e-14)


def test_dropout_follows_jittors_seed():
    stream, x = js.Stream(js.from_torch(nn.Dropout(0.5)), 16), np.ones(SHAPE, np.float32)
    draws = []
    for seed in (3, 3, 4):
        jt.set_global_seed(seed)
        draws.append(stream(x).numpy())
    assert np.array_equal(draws[0], draws[1]) and not np.array_equal(draws[0], draws[2])


def test_a_refusal_names_the_layer_inside_a_jittor_model():
    inner = js.from_torch(nn.Sequential(nn.ReLU(), Net(lambda _, x: x.sort(2))))
    with pytest.raises(js.UnstreamableError, match=r"layer '1.1' \(Net\): it calls aten.sort"):
        js.Stream(jt.nn.Sequential(jt.nn.ReLU(), inner)).plan(SHAPE)
