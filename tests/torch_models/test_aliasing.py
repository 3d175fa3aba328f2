"""Writes in place reach every tensor that shares the memory, and no other."""

import random

import pytest
import torch
from torch import nn

import jt_stream as js
import jt_stream.torch as jst
from jt_stream.torch import tracer
from tests.torch_models.compare import Cases, Net, assert_streams, noise

SHAPE = 2, 4, 21, 26


def through_a_slice(x):
    x[:, 1:3] *= 2
    x[..., 3:9, ::2] = 0.5
    return x


def view_sees_a_later_write(x):
    view = x.permute(0, 2, 3, 1)[..., :2]
    x.relu_()
    return view


def view_of_a_view(x):
    x.flatten(2).transpose(0, 1)[1][0].add_(3)
    return x


def chunks(x):
    first, second = x[:, :2], x.narrow(1, 2, 2)
    first += second
    second -= first
    return x, first


def reshape_copies_when_it_must(x):
    turned = x.permute(0, 2, 3, 1)
    copy, view = turned.reshape(-1, 4), x.reshape(8, -1)
    copy.mul_(2)
    view.add_(1)
    return x, copy


def no_ops_return_the_same_memory(x):
    for same in (x.contiguous(), x.to(x.dtype), x.type_as(x), nn.Dropout().eval()(x)):
        same.add_(1)
    x.clone().zero_()
    x.permute(0, 2, 3, 1).contiguous().zero_()
    return x


def after_a_channels_last_convolution(x):
    """PyTorch keeps that format, so the reshape is a view."""
    last = x.contiguous(memory_format=torch.channels_last)
    y = torch.conv2d(last, torch.ones(4, 4, 1, 1, dtype=x.dtype))
    y.permute(0, 2, 3, 1).reshape(-1, 4).mul_(2)
    return y


def into_zeros(x):
    total = torch.zeros(2, 6, 21, 26, dtype=x.dtype)
    early = total[:, 4:]
    total[:, 1:5] = x
    total += 1
    total[x[:, :1].expand(-1, 6, -1, -1) > 0] = 2
    return total, early


def into_a_summary(x):
    means = x.new_zeros(3, 4)
    means[1:] = x.mean((2, 3))
    means.t()[0].mul_(2)
    return means


def detached_sees_a_write(x):
    frozen = x.detach()
    x.mul_(2)
    return frozen, x


def maximum_after_a_write(x):
    adopted, alike, copy = x.new_zeros(x.shape), torch.zeros_like(x), x.detach().clone()
    early = copy[:, :2]
    for own in (adopted, alike, copy):
        own += x
    return adopted.max(1).values, alike.amax(1), early.amax(1), torch.ones(1) * early.requires_grad


def coordinates(x):
    rows, columns = torch.meshgrid(*(torch.arange(n).to(x) for n in x.shape[2:]), indexing="ij")
    grid = torch.stack([rows / 20, columns]).expand(2, -1, -1, -1)
    return torch.cat([x, grid, torch.ones(grid.shape).to(x).cumsum(2)], 1)


CASES = {
    case.__name__: case
    for case in (
        *(through_a_slice, view_sees_a_later_write, view_of_a_view, chunks, into_zeros),
        *(reshape_copies_when_it_must, no_ops_return_the_same_memory, into_a_summary),
        *(after_a_channels_last_convolution, detached_sees_a_write, coordinates),
        maximum_after_a_write,
    )
}


@pytest.mark.parametrize("largest", [0, tracer.LARGEST_CONSTANT], ids=["as maps", "whole"])
def test_writes_through_views(largest, monkeypatch):
    monkeypatch.setattr(tracer, "LARGEST_CONSTANT", largest)
    assert_streams(Cases(CASES, SHAPE), noise(*SHAPE), tile=8)


def random_program(seed):
    """Takes views of its tensors, copies them and writes to them, and then returns them all."""

    def program(x):
        rng, tensors = random.Random(seed), [x, x + 1]
        for _ in range(10):
            y, start = rng.choice(tensors), rng.randrange(2)
            match rng.randrange(8):
                case 0:
                    tensors.append(y[:, start : start + rng.randint(1, 3)] if y.shape[1] > 1 else y)
                case 1:
                    tensors.append(y[..., start:, : y.shape[3] - rng.randrange(3)])
                case 2:
                    tensors.append(y.transpose(0, 1))
                case 3:
                    tensors.append(rng.choice([y.clone, y.contiguous])())
                case 4:
                    tensors.append(y.reshape(-1, 1, *y.shape[2:]))
                case 5:
                    y.mul_(rng.choice([2, -1]))
                case 6:
                    y[-1].add_(1)
                case 7:
                    y.add_(rng.choice([own for own in tensors if own.shape == y.shape]).clone())
        return tensors

    return program


def test_random_programs_of_views_and_writes():
    programs = {f"seed {seed}": random_program(seed) for seed in range(12)}
    assert_streams(Cases(programs, SHAPE), noise(*SHAPE), tile=8)


def test_an_ordinary_tensor_may_change_after_it_has_met_the_image():
    def forward(m, x):
        gain, square = m.first * 1, m.square * 1
        y = (x * gain).mean((2, 3)) @ square.clone()
        z = x + gain + (x.mean((2, 3)) @ square.detach())[..., None, None]
        shift = m.first + 1
        z = z + shift
        shift += m.second
        turned = m.square + 1
        y = y + turned[0]
        return y + turned.t_()[0], z + shift, turned.detach_().sum() * z

    parts = {name: nn.Parameter(noise(4, 1, 1)) for name in ("first", "second")}
    assert_streams(Net(forward, square=nn.Parameter(noise(4, 4)), **parts), noise(*SHAPE))


def behind_autograd(m, x):
    y = m.layer(x)
    y.data.mul_(2)
    return y


def into_a_buffer(m, x):
    return m.kept.copy_(m.layer(x))


def through_an_old_view(m, x):
    m.kept[0, :, 0, 0] = x.mean((0, 2, 3))
    return x * m.corner


def through_an_expansion(m, x):
    return m.layer(x)[:, :1].expand(-1, 2, -1, -1)[:, 0].add_(1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (behind_autograd, "behind autograd's back"),
        (into_a_buffer, "there before the call"),
        (through_an_old_view, "another that shares its memory"),
        (through_an_expansion, "expanded tensor"),
        (lambda m, x: m.layer(x).unsqueeze_(0), "aten.unsqueeze_.* cannot stream in place"),
        (lambda m, x: x * torch.zeros(2).add_(x.mean()).tolist()[0], "tolist.*reads values"),
        (lambda m, x: x.mean((2, 3)).as_strided((2,), (1,)), "has no memory"),
        (lambda m, x: m.layer(x).normal_(), "aten.normal_.* cannot stream in place"),
    ],
)
def test_writes_that_cannot_be_followed_are_refused(function, reason):
    kept = torch.zeros(SHAPE)
    module = Net(function, layer=nn.Conv2d(4, 4, 1), kept=kept, corner=kept[0, 1, 0, 0])
    with pytest.raises(js.UnstreamableError, match=reason):
        jst.Stream(module)(torch.ones(SHAPE))
    assert not kept.any()
