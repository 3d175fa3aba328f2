"""A Stream is used as any PyTorch module is."""

import copy
import gc
import io
import subprocess
import sys
import textwrap

import jittor as jt
import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import jt_stream as js
import jt_stream.torch as jst
from tests.torch_models.compare import Net, assert_same, assert_streams, noise, step

SHAPE = 2, 3, 37, 45


def small():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 4, 3, 2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)),
    ).double()


def test_an_optimiser_trains_it_as_it_trains_the_module():
    def train(wrap):
        module = small()
        module[3].bias.requires_grad_(False)
        model = wrap(module)
        optimiser = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        for number in range(6):  # two calls accumulate in each step
            model.train(number < 4)
            F.cross_entropy(model(noise(*SHAPE, seed=number)), torch.tensor([0, 1])).backward()
            if number % 2:
                optimiser.step()
                optimiser.zero_grad()
        return model.state_dict()

    assert_same(train(lambda module: jst.Stream(module, 16)), train(lambda module: module))


def test_its_state_is_the_modules_own():
    module = small()
    stream = jst.Stream(module, 16)
    assert stream.unwrap() is module
    assert dict(stream.named_parameters()).keys() == dict(module.named_parameters()).keys()
    parent, state = nn.ModuleDict({"net": stream}), copy.deepcopy(module.state_dict())
    assert list(parent.state_dict()) == [f"net.{name}" for name in state]
    parent.load_state_dict({f"net.{name}": own + 1 for name, own in state.items()})
    assert torch.equal(module[0].weight, state["0.weight"] + 1)
    parent.eval().float()
    assert (
        not stream.training and not module[1].training and module[0].weight.dtype == torch.float32
    )
    assert stream(torch.ones(SHAPE)).dtype == torch.float32


def test_copies_stream_their_own_weights():
    stream, x, file = jst.Stream(small().eval(), 16), noise(*SHAPE), io.BytesIO()
    want = stream(x)
    torch.save(stream, file)
    twins = copy.deepcopy(stream), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    nn.init.zeros_(stream.unwrap()[0].weight)
    for twin in twins:
        (got := twin(x)).sum().backward()
        assert torch.equal(got, want) and all(own.grad is not None for own in twin.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    module, x = small(), noise(*SHAPE)
    whole = copy.deepcopy(module)
    with mode():
        assert_same(step(jst.Stream(module, 16), module, x), step(whole, whole, x))


def test_parametrizations_and_shared_weights():
    def forward(m, x):
        for layer in (m.spectral, m.shared, m.norm, m.normed, m.shared, m.norm, m.tied):
            x = layer(x)
        return m.head(x.mean((2, 3)))

    torch.manual_seed(0)
    shared, tied = nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 3)
    tied.weight = shared.weight
    module = Net(
        forward,
        spectral=parametrizations.spectral_norm(nn.Conv2d(3, 3, 3)),
        normed=parametrizations.weight_norm(nn.Conv2d(3, 3, 3)),
        head=parametrizations.orthogonal(nn.Linear(3, 3)),
        **{"shared": shared, "tied": tied, "norm": nn.BatchNorm2d(3)},
    )
    assert_streams(module, noise(*SHAPE))


def test_what_the_loss_does_not_reach_gets_no_gradient():
    def forward(m, x):
        dropped = m.dropped(x)
        with torch.no_grad():
            frozen = m.frozen(x) + F.dropout(dropped)
        return m.used(x) + frozen + m.detached(x).detach(), m.ignored(x)

    names = "used", "frozen", "dropped", "detached", "ignored", "uncalled"
    module = Net(forward, **{name: nn.Conv2d(3, 4, 3) for name in names}).double()
    jst.Stream(module, 16)(noise(*SHAPE))[0].sum().backward()
    assert [name for name in names if getattr(module, name).weight.grad is not None] == ["used"]


def test_further_inputs_and_the_image_get_gradients():
    def forward(m, x, clinical, name):
        return {name: m.head(torch.cat([checkpoint(m.body, x, use_reentrant=False), clinical], 1))}

    inputs = noise(*SHAPE).requires_grad_(), noise(2, 5).requires_grad_(), "risk"
    module = Net(forward, body=small().eval(), head=nn.Linear(7, 1))
    assert_streams(module, *inputs)
    named = Net(lambda m, *given: m.inner(*given, "risk"), inner=module)
    assert jst.Stream(named, 16).plan(SHAPE, (2, 5)).output_shape == (2, 1)


def test_what_a_module_keeps_has_values_and_gradients():
    def forward(m, x):
        m.map = m.layer(x)
        m.penalty = m.map.square().mean()
        m.seen += len(x)
        m.level.mul_(0.5).add_(m.map.detach().mean())
        m.level.data = m.level.data + m.penalty.detach()
        m.log.append(torch.zeros(2).double().add_(m.map.mean()))
        return m.map.mean((2, 3))

    def results(wrap):
        torch.manual_seed(0)
        module = Net(forward, layer=nn.Conv2d(3, 4, 3), seen=nn.Buffer(torch.tensor(0)), log=[])
        module.level = nn.Buffer(torch.ones(()))
        model = wrap(module.double())
        return step(
            lambda x: model(x) + module.penalty + module.log[0].sum(), module, noise(*SHAPE)
        )

    assert_same(results(lambda module: jst.Stream(module, 16)), results(lambda module: module))


def test_planning_and_refusals_change_nothing():
    def forward(m, x):
        m.calls += 1
        m.norm.weight.data = m.norm.weight.data * 2
        return m.last(m.norm(x))

    module = Net(forward, norm=nn.BatchNorm2d(3), calls=0, last=torch.sort)
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with pytest.raises(js.UnstreamableError):
        jst.Stream(module)(torch.ones(SHAPE))
    module.last = F.dropout
    assert jst.Stream(module, 16).plan(SHAPE).tiles == (3, 3)
    assert_same(module.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), state) and module.calls == 0
    jst.Stream(module, 16)(torch.ones(SHAPE))
    assert module.calls == 1 and (module.norm.weight == 2).all()


def test_a_large_constant_that_a_module_caches_serves_the_next_step():
    def forward(m, x):
        if m.code is None:
            m.code = torch.arange(300.0)[:, None] + torch.arange(300.0)
        return x + m.code

    stream, x = jst.Stream(Net(forward, code=None)), torch.ones(1, 1, 300, 300)
    assert [stream(x)[0, 0, 299, 2] for _ in range(2)] == [302, 302]


def test_an_image_that_is_its_own_target_gets_both_gradients():
    module, x = nn.Conv2d(3, 3, 3, padding=1).double(), noise(*SHAPE).requires_grad_()
    (got,) = torch.autograd.grad(jst.Stream(module, 16)(x, target=x, loss=F.mse_loss), x)
    torch.testing.assert_close(got, *torch.autograd.grad(F.mse_loss(module(x), x), x))


def test_a_gradient_penalty_is_refused_and_not_dropped():
    x = noise(*SHAPE).requires_grad_()
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.autograd.grad(jst.Stream(small(), 16)(x).sum(), x, create_graph=True)


def test_any_layer_may_follow_the_pooling():
    def forward(m, x):
        tokens = F.adaptive_avg_pool2d(x, 2).flatten(2).mT
        return m.recurrent(m.attention(tokens, tokens, tokens)[0])[0].sort(1).values

    parts = {"attention": nn.MultiheadAttention(3, 1, batch_first=True), "recurrent": nn.GRU(3, 2)}
    assert_streams(Net(forward, **parts), noise(*SHAPE))


def test_a_second_backward_needs_a_retained_graph():
    module = small()
    loss = jst.Stream(module, 16)(noise(*SHAPE)).square().sum()
    loss.backward(retain_graph=True)
    once = module[0].weight.grad.clone()
    loss.backward()
    assert torch.equal(module[0].weight.grad, 2 * once)
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


def test_a_step_leaves_no_copy_of_the_weights_behind():
    stream, x = jst.Stream(small(), 16), noise(*SHAPE)
    counts = []
    gc.disable()  # which may not run for many steps
    try:
        for _ in range(3):
            stream(x).sum().backward()
            counts.append(jt.liveness_info()["hold_vars"])
    finally:
        gc.enable()
    assert counts[1] == counts[2]


@pytest.mark.parametrize("in_place", [False, True])
def test_dropout_is_one_draw_for_both_passes(in_place):
    stream, x = jst.Stream(nn.Dropout(0.25, in_place), 16), noise(*SHAPE).requires_grad_()
    torch.manual_seed(0)
    y = stream(x)
    y.sum().backward()
    assert torch.equal(x.grad, (y != 0).double() / 0.75) and 0.7 < (y != 0).double().mean() < 0.8
    assert not torch.equal(stream(x), y)
    torch.manual_seed(0)
    assert torch.equal(jst.Stream(nn.Dropout(0.25), 8)(x), y)


def test_autocast_stores_activations_in_its_dtype():
    module, x = small().float(), noise(*SHAPE).float()
    exact, stream = module(x), jst.Stream(module, 16)
    with torch.autocast("cpu", torch.bfloat16):
        got = stream(x)
    got.sum().backward()
    assert torch.equal(got, jst.Stream(module, 16, dtype=torch.bfloat16)(x))
    assert 1e-5 < (got - exact).abs().max() < 2e-2 and module[0].weight.grad.dtype == torch.float32


def test_files_masks_and_out(tmp_path, rng):
    pixels = rng.integers(0, 256, (37, 45, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(tmp_path / "a.png")
    module, mask = nn.Conv2d(3, 4, 3, padding=1).double(), torch.arange(45).expand(37, 45) < 20
    stream = jst.Stream(module, 16, mean=torch.tensor([0.5] * 3), std=0.25)
    want = module((torch.tensor(pixels).permute(2, 0, 1)[None].double() / 255 - 0.5) / 0.25)
    out = torch.empty(1, 4, 37, 45, dtype=torch.float64)
    assert stream(js.open_image(tmp_path / "a.png"), mask=mask, out=out) is out
    torch.testing.assert_close(out, want.detach() * mask)


def test_a_mask_leaves_pixels_out_of_running_statistics():
    x, norm, whole = noise(*SHAPE), nn.BatchNorm2d(3).double(), nn.BatchNorm2d(3).double()
    got = jst.Stream(norm, 16)(x, mask=torch.arange(45).expand(37, 45) < 20)
    torch.testing.assert_close(got[..., :20], whole(x[..., :20]))
    assert_same(norm.state_dict(), whole.state_dict())


def dice(output, target):
    shares, classes = output.softmax(1), torch.zeros(output.shape).scatter_(1, target[:, None], 1)
    return 1 - 2 * (shares * classes).sum((2, 3)) / (shares + classes).sum((2, 3))


def several_losses(output, target):
    weight, truth = torch.tensor([1, 2, 0.5, 3]).double(), F.one_hot(target, 4).movedim(3, 1)
    soft = truth.double() * 0.5 + 0.125
    return {
        "plain": F.cross_entropy(output, target),
        "all": F.cross_entropy(output, target, weight, ignore_index=1, label_smoothing=0.1),
        "soft": F.cross_entropy(output, soft, weight, reduction="sum"),
        "each": F.nll_loss(output, target, reduction="none"),
        "logits": F.binary_cross_entropy_with_logits(
            output, soft, pos_weight=weight[:, None, None]
        ),
        "saturated": F.binary_cross_entropy((output * 99).sigmoid(), truth.double()),
        "errors": F.mse_loss(output, soft) + F.l1_loss(output, soft) + F.huber_loss(output, soft),
        "smooth": F.smooth_l1_loss(output, soft, beta=0.3),
        "divergence": F.kl_div(output.log_softmax(1), soft, reduction="sum"),
        "dice": dice(output, target),
        "lookup": (weight[target] * output.gather(1, target[:, None])[:, 0]).mean(),
    }


def test_losses_written_in_pytorch():
    module, x = nn.Conv2d(3, 4, 3, padding=1).double(), noise(*SHAPE)
    target, whole = (noise(2, 37, 45).abs() * 9).long() % 4, copy.deepcopy(module)
    got = step(lambda x: jst.Stream(module, 16)(x, target=target, loss=several_losses), module, x)
    assert_same(got, step(lambda x: several_losses(whole(x), target), whole, x))


def test_labels_that_name_no_class_are_refused():
    target = torch.full((2, 37, 45), 7)
    with pytest.raises(ValueError, match="holds 7, and the 4 classes are 0 to 3"):
        jst.Stream(nn.Conv2d(3, 4, 1))(torch.ones(SHAPE), target=target, loss=F.cross_entropy)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, grad: -grad)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _, x: torch.fft.fft2(x), "aten._fft_r2c.*no streaming rule"),
        (lambda _, x: x if x.mean() > 0 else -x, "aten.is_nonzero.*reads values"),
        (lambda _, x: x[x > 0].mean(), "aten.index with a mask"),
        (lambda _, x: torch.fft.rfft(x.mean((2, 3))), "aten._fft_r2c.*complex"),
        (lambda _, x: x.register_hook(print), "gradient of a tensor inside"),
        (lambda _, x: x.flatten(2).max(2).indices + 1, "place along the rows or columns"),
        (lambda _, x: x.flatten(2).mT @ x.flatten(2), "aten.matmul.*between all pixels"),
        (lambda _, x: F.pad(x, (1, 1, 1, 1), "circular"), "aten.pad.*circular"),
    ],
)
def test_a_refusal_names_the_operation_the_submodule_and_the_line(function, reason):
    module = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Sequential(Net(function)))
    with pytest.raises(js.UnstreamableError, match=reason) as caught:
        jst.Stream(module)(torch.ones(SHAPE))
    assert str(caught.value).startswith("Cannot stream layer '1.0' (Net): it ")
    assert f"at {__file__}:{function.__code__.co_firstlineno}: (lambda" in str(caught.value)


def test_a_gradient_of_the_users_own_is_refused_and_not_ignored():
    with pytest.raises(js.UnstreamableError, match=r"inside a torch\.autograd\.Function"):
        jst.Stream(Net(lambda _, x: Reversal.apply(x.mean((2, 3)))))(torch.ones(SHAPE))


def test_backward_hooks_are_refused():
    module = small()
    module[3].register_full_backward_hook(print)
    with pytest.raises(js.UnstreamableError, match="backward hook on '3'"):
        jst.Stream(module)(noise(*SHAPE))


def test_each_framework_says_what_to_call_for_the_other():
    with pytest.raises(TypeError, match=r"jt_stream\.torch\.Stream\(module\)"):
        js.Stream(small())
    with pytest.raises(TypeError, match=r"use jt_stream\.Stream"):
        jst.Stream(js.nn.MaxPool2d(2))


TWO_RANKS = """
import sys, torch  # before Jittor, where the other tests have it after
import jt_stream.torch as jst
from tests.torch_models.compare import assert_same, noise
from tests.torch_models.test_module import SHAPE, small

rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
module, whole = small(), small()
model = torch.nn.parallel.DistributedDataParallel(jst.Stream(module, 16))
for turn in range(2):
    model(noise(*SHAPE, seed=2 * turn + rank)).square().sum().backward()
    for other in range(2):
        (whole(noise(*SHAPE, seed=2 * turn + other)).square().sum() / 2).backward()
grads = lambda own: {f"gradient of {name}": p.grad for name, p in own.named_parameters()}
assert_same(grads(module), grads(whole))

encoder = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2)).double()
torch.nn.init.constant_(encoder[1].bias, 1), encoder[1].weight.data.copy_(noise(2, 48))
image = noise(1, 3, 4, 20)
jst.Patches(encoder, 4, 2, distribute="patches")(image).embeddings.square().sum().backward()
loss = encoder(torch.cat(image.split(4, 3))).square().sum()
torch.testing.assert_close(encoder[1].weight.grad, *torch.autograd.grad(loss, encoder[1].weight))
torch.distributed.destroy_process_group()
"""


def test_two_ranks_average_a_streams_gradients_and_share_patches(tmp_path, monkeypatch):
    monkeypatch.delenv("FIX_TORCH_ERROR", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    line = [sys.executable, "-c", textwrap.dedent(TWO_RANKS)]
    ranks = [subprocess.Popen([*line, str(rank), tmp_path / "store"]) for rank in range(2)]
    try:
        assert [own.wait(300) for own in ranks] == [0, 0]
    finally:
        for own in ranks:
            own.kill()
