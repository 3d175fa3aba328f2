"""`js.check`, its command, and layers that users register."""

import re
from pathlib import Path

import jittor as jt
import numpy as np
import pytest
from jittor import nn

import jt_stream as js
from jt_stream.cli.main import main
from tests.whole import Net

SHAPE = (2, 3, 23, 31)
PAGE = (Path(__file__).parents[2] / "docs/layers.md").read_text()
EXAMPLE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture(autouse=True)
def few_kernels():
    with jt.flag_scope(no_fuse=1):
        yield


def test_the_example_in_the_manual(capsys):
    exec(EXAMPLE, {"__name__": __name__})
    assert re.search(r"gradient of amount +\S+ +ok\n3 of 3 agree", capsys.readouterr().out)


@pytest.mark.parametrize(("reach", "status"), [("(0, 1)", 0), ("(1, 0)", 1)])
def test_the_command_finds_a_broken_promise(reach, status, tmp_path, capsys):
    source = EXAMPLE.replace("(0, 1)", reach).replace("assert js.check", "# js.check")
    (tmp_path / "net.py").write_text(source)
    assert main(["check", f"{tmp_path}/net.py:Sharpen", "--shape", *map(str, SHAPE)]) == status
    assert ("DIFFERS" in capsys.readouterr().out) == bool(status)


def test_the_command_explains_a_wrong_name(timm, tmp_path, capsys):
    (tmp_path / "net.py").write_text("")
    assert main(["check", f"{tmp_path}/net.py:Net"]) == main(["check", "resnet19"]) == 1
    assert re.search("has no Net.*\n.*Choose from", capsys.readouterr().err)


class Cube(jt.Function):
    def execute(self, x):
        self.x = x
        return x * x * x

    def grad(self, upstream):
        return upstream * self.x * self.x * 3


@js.register_layer
class Cubed(jt.Module):
    def __init__(self):
        self.gain = jt.array([0.5])

    def execute(self, x):
        return Cube.apply(x * self.gain)


def test_the_module_is_left_as_it_was():
    module = nn.Sequential(Cubed(), nn.BatchNorm(3), nn.Dropout(0.5, is_train=True))
    before = [(p.id, p.dtype, p.is_stop_grad(), p.numpy()) for p in module.parameters()]
    report = js.check(module, SHAPE)
    assert report and {"1.running_var", "gradient of 0.gain"} < report.errors.keys()
    after = [(p.id, p.dtype, p.is_stop_grad(), p.numpy()) for p in module.parameters()]
    np.testing.assert_equal(after, before)
    assert module[2].p == 0.5


def test_a_registered_layer_must_keep_the_size():
    @js.register_layer
    class Cropping(jt.Module):
        def execute(self, x):
            return x[:, :, 1:]

    with pytest.raises(js.UnstreamableError, match="must keep the batch and size"):
        js.Stream(Cropping()).plan(SHAPE)
    with pytest.raises(TypeError, match="register the module that calls it"):
        js.register_layer(Cube)


def test_a_large_image_is_refused():
    with pytest.raises(ValueError, match="A few hundred pixels"):
        js.check(nn.Conv(3, 64, 3), (1, 3, 9000, 9000))


def test_the_command_lists_every_obstacle(tmp_path, capsys):
    (tmp_path / "net.py").write_text(
        "import jittor as jt\n"
        "class Net(jt.Module):\n"
        "    def execute(self, x, age):\n"
        "        x = x.roll(2, 3) * age.mean()\n"
        "        print(x.mean().item())\n"
        "        return x.flatten(2).transpose(1, 2) @ x.flatten(2)\n"
    )
    assert main(["check", f"{tmp_path}/net.py:Net", "--input", "2", "1"]) == 1
    listed = "calls roll.*net.py:4.*reads the values.*net.py:5.*all pixels.*net.py:6"
    assert re.search(listed, capsys.readouterr().err, re.DOTALL)


def test_several_inputs():
    module = Net(lambda _, a, b, gain: (a + b) * gain.reshape(-1, 1, 1, 1))
    report = js.check(module, SHAPE, SHAPE, (2,))
    assert report and {"gradient of input 2", "gradient of input 3"} < report.errors.keys()


def test_the_image_and_the_tile_suit_the_module(capsys):
    assert js.check(Net(lambda _, x: x.reshape(2, 3, -1, 32, x.shape[3]).sum(3)))
    assert re.match(r"\(2, 3, 128, 160\) in [2-4] x [2-4] tiles", capsys.readouterr().out)
