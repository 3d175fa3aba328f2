"""The loop, against the same training in PyTorch."""

import jittor as jt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from tests.compare import HALF_NETWORK, TOLERANCE, assert_close
from tests.pytorch import EPS, tensors
from tests.whole import randomise

kit = js.train


@pytest.fixture(autouse=True)
def few_kernels():
    with jt.flag_scope(no_fuse=1):
        yield


@pytest.fixture
def parts(rng):
    nodes = {
        "conv": nn.Conv(2, 4, 3, bias=False),
        "norm": kit.BatchNorm(4),
        "head": nn.Conv(4, 3, 3),
        "scores": kit.Flatten(),
    }
    images, labels = rng.integers(0, 256, (20, 2, 5, 5), np.uint8), rng.integers(0, 3, 20)
    model = randomise(js.accelerate(kit.Network(nodes)), rng, "float32")
    return model, kit.Batches(images, labels, 8), torch.tensor(images / 255), torch.tensor(labels)


def reference(p, x, training=True):
    running = (None, None) if training else (p["norm.running_mean"], p["norm.running_var"])
    y = F.batch_norm(
        F.conv2d(x, p["conv.weight"]), *running, p["norm.weight"], p["norm.bias"], training, eps=EPS
    )
    return F.conv2d(y, p["head.weight"], p["head.bias"]).flatten(1)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_epoch_after_a_warm_up(dtype, parts):
    model, batches, images, labels = parts
    p, optimizer = tensors(model), kit.SGD(model.parameters(), lambda step: 0.1 / (1 + step))
    start, average = (
        {k: v.detach().numpy().copy() for k, v in p.items()},
        kit.MovingAverage(model, 0.5),
    )
    log = kit.Log({"head": model.head.weight})
    forward = kit.Forward(model, kit.cross_entropy, dtype=dtype, activations=["conv"])
    loop = kit.Loop(forward, log, kit.Backward(optimizer), kit.Optimise(optimizer), average)
    loop.warm_up(batches)
    for name, value in (*model.named_parameters(), *average.values.items()):
        assert np.array_equal(value.numpy(), start[name]), name
    found = loop.run(batches)

    learned = {name: v for name, v in p.items() if v.requires_grad}
    theirs, rows = torch.optim.SGD(learned.values(), 0.1, 0.9, nesterov=True), []
    for step, (x, y) in enumerate(zip(images.split(8), labels.split(8), strict=True)):
        theirs.zero_grad()
        theirs.param_groups[0]["lr"], loss = 0.1 / (1 + step), F.cross_entropy(reference(p, x), y)
        spread = F.conv2d(x, p["conv.weight"]).std(correction=0)
        rows.append([v.item() for v in (loss, spread, p["head.weight"].std(correction=0))])
        loss.backward(), theirs.step()
    tolerance = (TOLERANCE | HALF_NETWORK)[dtype]
    for name, want in zip(("loss", "conv std", "head std"), np.transpose(rows), strict=True):
        assert_close(log.history[name], want, tolerance, name)
        assert found[name] == pytest.approx(want @ [0.4, 0.4, 0.2], tolerance)
    for name, value in model.named_parameters():
        assert value.dtype == "float32"
        if name in learned:
            moved = learned[name].detach().numpy() - start[name]
            assert_close(value.numpy() - start[name], moved, tolerance, name)
    assert not np.array_equal(model.norm.running_var.numpy(), start["norm.running_var"])


def test_evaluation_over_views(parts, capsys):
    model, batches, images, labels = parts
    p, views = tensors(model), [lambda x: x, lambda x: x * 3]
    found = kit.Loop(
        kit.Forward(model, kit.cross_entropy, training=False, views=views), kit.Log()
    ).run(batches)
    scores = (reference(p, images, False) + reference(p, images * 3, False)) / 2
    assert found["loss"] == pytest.approx(F.cross_entropy(scores, labels).item(), 1e-4)
    assert found["accuracy"] == pytest.approx((scores.argmax(1) == labels).double().mean().item())
    assert model.norm.is_train and not model.conv.weight.is_stop_grad()
    kit.Table().add(epoch=1, test={"loss": 0.5})
    assert capsys.readouterr().out.split() == ["epoch", "test", "loss", "1", "0.5"]


def test_a_label_of_no_class_is_an_error(parts):
    model, _, images, labels = parts
    loop = kit.Loop(kit.Forward(model, kit.cross_entropy), kit.Log())
    with pytest.raises(FloatingPointError, match="Check the labels"):
        loop.run(kit.Batches((images.numpy() * 255).astype(np.uint8), labels.numpy() + 1, 8))


def test_layers_take_the_mode_of_the_step():
    class Lazy(jt.Module):
        def execute(self, x):
            seen.append((self.is_training(), model[1].is_train))
            return x

    seen, model = [], nn.Sequential(Lazy(), nn.Dropout(0))
    for training in (False, True):
        kit.Loop(kit.Forward(model, lambda *_: 0, training=training)).run([(jt.ones(2), 1)])
    assert seen == [(False, False), (True, True)]


def test_half_precision_with_a_stock_norm_and_a_dense_loss(rng):
    layers = nn.Conv(2, 4, 3, bias=False), nn.BatchNorm(4), nn.Conv(4, 3, 3)
    model, grads = randomise(js.accelerate(nn.Sequential(*layers)), rng, "float32"), []
    x = jt.array(rng.normal(0, 300, (2, 2, 200, 200)).astype(np.float32))
    for dtype in ("float32", "float16"):
        optimizer = kit.SGD(model.parameters(), 0)
        forward = kit.Forward(model, lambda y, _: y.sqr().mean() / 300, dtype=dtype)
        kit.Loop(forward, kit.Backward(optimizer)).run([(x, None)])
        grads.append(model[0].weight.opt_grad(optimizer))
    assert_close(grads[1], grads[0], HALF_NETWORK["float16"])
