"""Networks as data, whole and streamed."""

import jittor as jt
import pytest
import torch
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from tests.compare import JITTOR_CONSTANTS
from tests.pytorch import EPS, in_pytorch, tensors
from tests.whole import assert_agree, in_jittor, randomise

kit = js.train


def network(output=None):
    nodes = {
        "stem": {"conv": nn.Conv(3, 4, 3, padding=1), "norm": kit.BatchNorm(4, relu=True)},
        "block": {
            "in": kit.Identity(),
            "left out": None,
            "conv": nn.Conv(4, 4, 3, padding=1),
            "add": (kit.Add(), ["in", "conv"]),
            "mix": (kit.WeightedAdd(0.25, 2), ["stem", "add"]),
        },
        "joined": (kit.Concat(), ["block", "input"]),
        "pool": lambda x: x.sum([2, 3], keepdims=True),
        "flat": kit.Flatten(),
        "scores": kit.Scale(0.5),
    }
    return js.accelerate(kit.Network(nodes, output))


def reference(p, x):
    y = F.conv2d(x, p["stem.conv.weight"], p["stem.conv.bias"], padding=1)
    y = F.batch_norm(
        y, None, None, p["stem.norm.weight"], p["stem.norm.bias"], True, eps=EPS
    ).relu()
    added = y + F.conv2d(y, p["block.conv.weight"], p["block.conv.bias"], padding=1)
    return added, torch.cat([y / 4 + 2 * added, x], 1).sum((2, 3)) / 2


@pytest.mark.parametrize("streamed", [False, True])
def test_values_and_gradients(streamed, rng):
    module, pixels = (
        randomise(network(["block.add", "scores"]), rng),
        rng.normal(size=(2, 3, 19, 23)),
    )
    want = in_pytorch(reference, tensors(module), pixels)
    run = js.Stream(module, 8) if streamed else module
    assert_agree(in_jittor(run, module, pixels), want, JITTOR_CONSTANTS)


def test_only_what_is_asked_for_runs():
    module = kit.Network({"a": kit.Scale(2), "broken": lambda x: 1 / 0, "b": (kit.Scale(3), "a")})
    assert (module(1), module(1, "a"), module(1, ["b", "input"])) == (6, 2, {"b": 6, "input": 1})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ({"conv": kit.Identity(), "b": (kit.Add(), ["cnov"])}, "'cnov' is not one of 'conv'"),
        ({"a": (kit.Add(), ["b"]), "b": kit.Identity()}, "takes earlier nodes"),
        ({"a": kit.Add}, "such as Add()"),
        ({"a": [kit.Identity(), kit.Identity()]}, "a pair of a layer"),
        ({"a": jt.Var}, "must be a layer"),
        ({"train": kit.Identity()}, "cannot name a node"),
        ({"a.b": kit.Identity()}, "cannot name a node"),
        ({}, "at least one node"),
    ],
)
def test_refusals(nodes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kit.Network(nodes)
