"""Compares a streamed PyTorch module with itself on the whole image, in float64."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import jt_stream.torch as jst

#: Sums of a few thousand float64 terms, in another order.
TOLERANCE = 1e-10


class Net(nn.Module):
    """Runs `function(self, *inputs)`, and holds the named parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Cases(nn.Module):
    """Many functions of one input in one graph. A gain for each shows its gradient apart."""

    def __init__(self, cases, shape):
        super().__init__()
        self.cases, ones = cases, torch.ones(*shape[:2], *[1] * (len(shape) - 2))
        self.gains = nn.ParameterDict({name: nn.Parameter(ones.clone()) for name in cases})
        self.shifts = nn.ParameterDict({name: nn.Parameter(ones * 0) for name in cases})
        self.layers = nn.ModuleDict({k: v for k, v in cases.items() if isinstance(v, nn.Module)})

    def forward(self, x):
        return {k: case(x * self.gains[k] + self.shifts[k]) for k, case in self.cases.items()}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def step(run, module, *inputs):
    """Every output, gradient and buffer of one step under a random upstream gradient, by name."""
    torch.manual_seed(1)
    result = run(*inputs)
    named = result if isinstance(result, dict) else {"": result}
    found = {f"output {k} {i}": y for k in named for i, y in enumerate(tree_leaves(named[k]))}
    terms = [y * noise(*y.shape, seed=i) for i, y in enumerate(found.values()) if y.requires_grad]
    if terms:
        sum(term.sum() for term in terms).backward()
    found |= {f"gradient of {name}": own.grad for name, own in module.named_parameters()}
    found |= {f"gradient of input {i}": getattr(x, "grad", None) for i, x in enumerate(inputs)}
    return found | {f"buffer {name}": own for name, own in module.named_buffers()}


def assert_same(got, want, tolerance=TOLERANCE):
    """A gradient that is zero but for rounding is judged against the largest of its kind."""
    assert got.keys() == want.keys()
    sizes = {
        name: float(own.detach().double().norm()) for name, own in want.items() if own is not None
    }
    floor = 1e-3 * max([n for name, n in sizes.items() if name.startswith("gradient")], default=0)
    wrong = {}
    for name, expected in want.items():
        found = got[name]
        if expected is None or found is None:
            wrong |= {} if expected is found else {name: "only one is None"}
        elif (found.shape, found.dtype) != (expected.shape, expected.dtype):
            wrong[name] = found.shape, found.dtype, expected.shape, expected.dtype
        elif found.requires_grad != expected.requires_grad:
            wrong[name] = "only one requires a gradient"
        else:
            error = float((found.double() - expected.double()).detach().norm())
            scale = max(sizes[name], floor * name.startswith("gradient"))
            wrong |= {} if error <= tolerance * scale else {name: error / (scale or 1)}
    assert not wrong, wrong


def assert_streams(module, *inputs, tile=16, tolerance=TOLERANCE, whole=None):
    """`whole` is a twin of the module, for one that cannot be copied."""
    module = module.double()
    whole = (whole or copy.deepcopy(module)).double()
    want = step(whole, whole, *(copy.deepcopy(x) for x in inputs))
    assert_same(step(jst.Stream(module, tile), module, *inputs), want, tolerance)
