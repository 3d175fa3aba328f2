"""Per-sample gradients against a loop over single samples in float64 PyTorch."""

import gc
from unittest import mock

import jittor as jt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from jt_stream.per_sample import layers
from jt_stream.per_sample.accumulators import Accumulator
from tests.compare import JITTOR_CONSTANTS, TOLERANCE, assert_close, to_var
from tests.pytorch import EPS, tensors
from tests.whole import Net, randomise

N, C = 4, 4  # as many samples as channels, so that no axis can be told by its length
EXACT = TOLERANCE["float64"]


@pytest.fixture(autouse=True)
def few_kernels():
    with jt.flag_scope(no_fuse=1):
        yield


def affine(p, name):
    return p[f"{name}.weight"], p[f"{name}.bias"]


def summed(output, y):
    return (output * y).sum()


def loop(reference, module, x, y, loss=summed):
    """Return each parameter's per-sample gradients, and those of x under the name "x"."""
    p = tensors(module)
    learned, rows = {name: v for name, v in p.items() if v.requires_grad}, []
    for n in range(len(x)):
        sample = torch.tensor(x[n : n + 1], requires_grad=True)
        value = loss(reference(p, sample), torch.tensor(y[n : n + 1]))
        rows.append(torch.autograd.grad(value, [*learned.values(), sample], materialize_grads=True))
    stacked = [torch.stack(column).numpy() for column in zip(*rows, strict=True)]
    return dict(zip(learned, stacked, strict=False)) | {"x": stacked[-1][:, 0]}


def convolutional(self, x):
    x = self.pool(nn.relu(self.norm(self.a(x))))
    x = self.twice(self.instance(self.twice(self.frozen(self.depthwise(x)))))
    return self.fc((x * self.gamma[:, None, None].exp()).sum([2, 3]))


def convolutional_reference(p, x):
    x = F.group_norm(F.conv2d(x, *affine(p, "a"), 2, (1, 2), (1, 2), 2), 2, *affine(p, "norm"), EPS)
    x = F.conv2d(F.max_pool2d(x.relu(), 2), *affine(p, "depthwise"), padding=1, groups=C)
    x = F.batch_norm(
        x, p["frozen.running_mean"], p["frozen.running_var"], *affine(p, "frozen"), eps=EPS
    )
    x = F.group_norm(F.conv2d(x, *affine(p, "twice"), padding=1), C, *affine(p, "instance"), EPS)
    x = F.conv2d(x, *affine(p, "twice"), padding=1) * p["gamma"][:, None, None].exp()
    return F.linear(x.sum((2, 3)), *affine(p, "fc"))


def convolutional_network():
    return Net(
        convolutional,
        a=nn.Conv(C, C, 3, 2, (1, 2), (1, 2), 2),
        norm=nn.GroupNorm(2, C),
        pool=nn.MaxPool2d(2),
        depthwise=js.nn.DepthwiseConv2d(C, 3, padding="same"),
        frozen=js.freeze_norm_stats(nn.BatchNorm(C)),
        instance=nn.InstanceNorm(C),
        twice=nn.Conv(C, C, 3, padding=1),
        gamma=jt.ones(C),
        fc=nn.Linear(C, 3),
        unused=jt.ones(2),
    )


def sequence(self, x):
    x = self.norm(self.conv(x).transpose(0, 2, 1) + self.position)
    return self.fc(x * self.gain).sum(1)


def sequence_reference(p, x):
    x = F.conv1d(x, *affine(p, "conv"), 2, 1).transpose(1, 2) + p["position"]
    return F.linear(
        F.layer_norm(x, (C,), *affine(p, "norm"), EPS) * p["gain"], *affine(p, "fc")
    ).sum(1)


def sequence_network():
    parts = {"conv": nn.Conv1d(C, C, 3, 2, 1), "norm": nn.LayerNorm(C), "fc": nn.Linear(C, 3)}
    return Net(sequence, **parts, position=jt.ones((1, 5, C)), gain=jt.ones((1, 1)))


CASES = {
    "images": (convolutional_network, convolutional_reference, (17, 23)),
    "sequences": (sequence_network, sequence_reference, (9,)),
    "volumes": (
        lambda: Net(
            lambda s, x: s.conv(x).reshape(x.shape[0], 3, -1).sum(2),
            conv=nn.Conv3d(C, 3, 2, (2, 1, 1), 1),
        ),
        lambda p, x: F.conv3d(x, *affine(p, "conv"), (2, 1, 1), 1).sum((2, 3, 4)),
        (3, 4, 5),
    ),
}


def case(name, rng):
    make, reference, size = CASES[name]
    module, x = randomise(make(), rng), rng.normal(size=(N, C, *size))
    return module, reference, x, rng.normal(size=(N, 3))


def assert_all_close(got, want, tolerance=EXACT):
    assert list(got) == list(want)
    largest = max(map(np.linalg.norm, want.values()))
    for name in want:  # a bias before a norm has no gradient but rounding
        assert got[name].shape == list(want[name].shape), name
        assert np.linalg.norm(got[name].numpy() - want[name]) <= tolerance * max(
            np.linalg.norm(want[name]), largest / 1e3
        ), name


@pytest.mark.parametrize("name", CASES)
def test_gradients(name, rng):
    module, reference, x, y = case(name, rng)
    want = loop(reference, module, x, y)
    grads, dx = js.per_sample_grads(
        module, summed, to_var(x, "float64"), to_var(y, "float64"), input_grad=True
    )
    assert_all_close(grads | {"x": dx}, want)
    assert all(type(p) is jt.Var for p in module.parameters())


WEIGHTS = np.array([1.0, 3.0, 2.0])
LOSSES = {
    "mean": (nn.cross_entropy_loss, F.cross_entropy),
    "sum": (lambda o, y: nn.cross_entropy_loss(o, y, reduction="sum"), F.cross_entropy),
    "weighted mean": (
        lambda o, y: nn.cross_entropy_loss(o, y, to_var(WEIGHTS, "float64")),
        lambda o, y: F.cross_entropy(o, y, torch.tensor(WEIGHTS)),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_sample_has_its_own_loss(name, rng):
    module, x = randomise(nn.Linear(C, 3), rng), rng.normal(size=(N, C))
    for y in np.array([[1, 1, 1, 1], [0, 1, 0, 1], [2, 0, 1, 2]]):  # the first hides the weights
        want = loop(lambda p, x: F.linear(x, p["weight"], p["bias"]), module, x, y, LOSSES[name][1])
        del want["x"]
        got = js.per_sample_grads(module, LOSSES[name][0], to_var(x, "float64"), y.tolist())
        assert_all_close(got, want, JITTOR_CONSTANTS)


def streamed(module):
    stream = js.Stream(module, (8, 12))
    return Net(
        lambda self, x: self.body(x * self.gain),
        body=stream,
        gain=to_var(np.ones((1, 1)), "float64"),
    )


@pytest.mark.parametrize("streams", [False, True])
def test_norms_and_the_clipped_sum(streams, rng):
    module, reference, x, y = case("images", rng)
    want, arguments = (
        loop(reference, module, x, y),
        (summed, to_var(x, "float64"), to_var(y, "float64")),
    )
    dx = want.pop("x")
    if streams:
        module = streamed(module)
        want = {"gain": (dx * x).sum((1, 2, 3)).reshape(N, 1, 1)} | {
            f"body.{k}": v for k, v in want.items()
        }
        assert_all_close(js.per_sample_grads(module, *arguments), want)
    norms = np.sqrt(sum((grad**2).reshape(N, -1).sum(1) for grad in want.values()))
    with mock.patch.object(Accumulator, "add", autospec=True, side_effect=Accumulator.add) as held:
        assert_close(js.per_sample_norms(module, *arguments), norms, EXACT)
    assert {call.args[1] for call in held.call_args_list} == (
        set() if streams else {"twice.weight", "twice.bias", "frozen.weight"}
    )
    limit = np.median(norms)
    clipped = {
        name: np.tensordot(np.minimum(limit / norms, 1), grad, 1) for name, grad in want.items()
    }
    assert_all_close(js.clipped_grads(module, *arguments, limit), clipped)


def test_noise_and_an_optimiser(rng):
    module, x, y = (
        randomise(nn.Linear(100, 100), rng),
        *(to_var(rng.normal(size=(N, 100)), "float64") for _ in "xy"),
    )
    quiet, before = js.clipped_grads(module, summed, x, y, 0.5), module.weight.numpy()
    optimizer = jt.optim.SGD(module.parameters(), 0.25)
    noisy, other = (
        js.clipped_grads(module, summed, x, y, 0.5, 4, optimizer=o, rng=s)
        for o, s in ((optimizer, rng), (None, None))
    )
    optimizer.step()
    noise = noisy["weight"].numpy() - quiet["weight"].numpy()
    assert abs(noise.std() - 2) < 0.07 and abs(noise.mean()) < 0.1  # five deviations of each
    assert (other["weight"].numpy() != noisy["weight"].numpy()).all()
    assert_close(module.weight, before - 0.25 * noisy["weight"].numpy(), EXACT)


def in_a_list():
    layer = nn.Linear(C, C)
    return Net(lambda self, x: x * self.held[0], layer=layer, held=[layer.bias])


REFUSED = {
    "batch norm": (lambda: nn.BatchNorm(C), r"layer '1' \(BatchNorm\) mixes.*freeze_norm_stats"),
    "batch mean": (
        lambda: Net(lambda _, x: x - x.sum(0, keepdims=True)),
        r"layer '1' \(Net\) mixes",
    ),
    "mixing with no gradient": (
        lambda: Net(lambda _, x: x - x.sum(0, keepdims=True).stop_grad()),
        r"layer '1' \(Net\) mixes",
    ),
    "comparison": (lambda: Net(lambda s, x: x * nn.relu(s.w), w=jt.ones(C)), "'1.w' goes into"),
    "lookup": (
        lambda: Net(lambda s, x: x + s.e(jt.array([0] * N)), e=nn.Embedding(3, C)),
        "'1.e.weight' goes into a lookup",
    ),
    "no rule": (lambda: Net(lambda s, x: x * s.w.sum(), w=jt.ones(C)), "'1.w' goes into"),
    "list": (in_a_list, "also holds '1.layer.bias' in a list"),
    "not the batch": (
        lambda: Net(lambda s, x: s.fc(x.reshape(-1, 2)).reshape(N, C), fc=nn.Linear(2, 2)),
        "'1.fc.weight' meets a Var of shape .8, 2.",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(name, rng):
    make, message = REFUSED[name]
    module, x = (
        randomise(nn.Sequential(nn.Linear(C, C), make()), rng),
        to_var(rng.normal(size=(N, C)), "float64"),
    )
    with pytest.raises(ValueError, match=message):
        js.per_sample_grads(module, summed, x, x)
    assert all(type(p) is jt.Var for p in module.parameters())


def test_a_parameter_in_the_loss_is_refused(rng):
    module, x = randomise(nn.Linear(C, C), rng), to_var(rng.normal(size=(N, C)), "float64")
    with pytest.raises(ValueError, match="the loss function uses 'bias'"):
        js.per_sample_grads(module, lambda o, y: summed(o * module.bias, y), x, x)


def test_a_scale_that_a_sequential_holds_and_keeps(rng):
    class Block(nn.Sequential):
        def execute(self, x):
            self.kept = self.gamma.exp()
            return super().execute(x) * self.kept

    module, (x, y) = Block(nn.Identity()), rng.normal(size=(2, N, C))
    module.gamma = to_var(np.zeros(C), "float64")
    got = js.per_sample_grads(module, summed, to_var(x, "float64"), to_var(y, "float64"))
    assert_all_close(got, {"gamma": x * y})
    assert type(module.kept) is jt.Var


def test_norms_on_jittors_own_code_as_on_a_gpu(rng):
    module, x = randomise(nn.Sequential(nn.GroupNorm(2, C)), rng), rng.normal(size=(N, C, 3, 5))
    want = loop(lambda p, x: F.group_norm(x, 2, *affine(p, "0"), EPS), module, x, x[::-1].copy())
    with mock.patch.object(layers, "on_gpu", return_value=True):
        got = js.per_sample_grads(
            module, summed, *(to_var(v.copy(), "float64") for v in (x, x[::-1]))
        )
    del want["x"]
    assert_all_close(got, want, JITTOR_CONSTANTS)


def test_calls_leave_nothing_behind(rng):
    module, _, x, y = case("images", rng)
    counts = []
    gc.collect()
    gc.disable()
    try:
        for _ in range(3):
            jt.sync(
                list(
                    js.per_sample_grads(
                        module, summed, to_var(x, "float64"), to_var(y, "float64")
                    ).values()
                )
            )
            counts.append(jt.core.number_of_lived_vars())
    finally:
        gc.enable()
    assert counts[2] == counts[1]
