"""Stream in a training script: inputs, optimisers, freezing, checkpoints and resources."""

import copy
import gc
import io
import os
import sys
from pathlib import Path
from unittest import mock

import jittor as jt
import numpy as np
import PIL.Image
import pytest
from jittor import models, nn

import jt_stream as js
from jt_stream.stream.counters import counting
from jt_stream.stream.exec import tiles
from jt_stream.stream.exec.function import PhaseFunction
from jt_stream.stream.plan.axis_maps import WindowMap
from jt_stream.stream.plan.memory import policy
from jt_stream.stream.plan.regions import Span
from jt_stream.stream.plan.schedule import schedule
from tests.compare import TOLERANCE, assert_close, assert_equal, to_array, to_var
from tests.whole import (
    Net,
    assert_same,
    assert_streams,
    numpy_layers,
    randomise,
    results,
    trainables,
)

EXACT = TOLERANCE["float64"]
MEAN, STD = np.array([0.5, 0.4, 0.6]), np.array([0.2, 0.3, 0.25])


@pytest.fixture
def module(rng):
    layers = nn.Sequential(
        nn.Conv(3, 4, 3, 2, 1),
        nn.BatchNorm(4),
        nn.ReLU(),
        nn.Conv(4, 4, 5, 1, 2, groups=4),
        nn.Conv(4, 2, 3),
    )
    return randomise(js.freeze_norm_stats(layers), rng)


@pytest.fixture
def pixels(rng):
    return rng.integers(0, 256, (2, 3, 37, 50), np.uint8)


@pytest.fixture
def image(rng):
    return to_var(rng.normal(size=(2, 3, 37, 50)), "float64")


def normalised(values):
    return to_var((values - MEAN[:, None, None]) / STD[:, None, None], "float64")


def whole(module, image):
    with numpy_layers():
        return results(module, module, image)


def memory_map(pixels, folder):
    np.save(folder / "image.npy", pixels)
    return np.load(folder / "image.npy", mmap_mode="r")


FORMS = {
    "uint8": lambda pixels, _: pixels,
    "uint8 Var": lambda pixels, _: jt.array(pixels),
    "memory map": memory_map,
    "channels last in memory": lambda p, _: p.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2),
    "big-endian uint16": lambda pixels, _: (pixels.astype(np.uint16) * 257).astype(">u2"),
    "float64": lambda pixels, _: pixels / 255,
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_image(form, module, pixels, tmp_path):
    want = whole(module, normalised(pixels / 255).stop_grad())
    stream = js.Stream(module, 16, mean=MEAN, std=STD)
    assert_same(results(stream, module, FORMS[form](pixels, tmp_path)), want, EXACT)


def test_an_opened_image_is_read_one_tile_at_a_time(module, pixels, tmp_path):
    PIL.Image.fromarray(pixels[0].transpose(1, 2, 0)).save(tmp_path / "image.png")
    image = js.open_image(tmp_path / "image.png")
    with mock.patch.object(image, "read", wraps=image.read) as read:
        got = results(js.Stream(module, 16, mean=MEAN, std=STD), module, image)
    assert_same(got, whole(module, normalised(pixels[:1] / 255).stop_grad()), EXACT)
    assert max(max(call.args[2:]) for call in read.call_args_list) <= 17  # the tile and one seam


def test_the_image_gradient_goes_through_the_normalisation(module, image):
    want = whole(module, normalised(to_array(image)))
    want["image"] /= STD[:, None, None]
    assert_same(results(js.Stream(module, 16, mean=MEAN, std=STD), module, image), want, EXACT)


def test_two_calls_and_a_layer_before_and_after(module, image, rng):
    gain = randomise(Net(lambda self, x: x * self.gain, gain=jt.ones(1)), rng)

    def model(backbone):
        def execute(self, x):
            return self.gain(self.backbone(self.gain(x)) * self.backbone(x * x))

        return Net(execute, backbone=backbone, gain=gain)

    streamed = model(js.Stream(module, 16))
    assert_same(results(streamed, streamed, image), whole(model(module), image), EXACT)


def test_optimiser_steps_with_accumulation(module, image):
    def train(model, run):
        optimizer = jt.optim.SGD(model.parameters(), 0.0625, momentum=0.5)
        for _ in range(2):
            optimizer.backward(run(image).sqr().mean())
            optimizer.step(run(image * 0.5).sqr().mean())
        return {name: to_array(p) for name, p in model.named_parameters()}

    twin, start = copy.deepcopy(module), to_array(module[0].weight)
    twin[1].running_mean.stop_grad(), twin[1].running_var.stop_grad()  # a copy forgets this
    with numpy_layers():
        want = train(twin, twin)
    stream = js.Stream(module, 16)
    with jt.flag_scope(no_fuse=1):  # as above: the optimiser's float32 constants round alike
        got = train(stream, stream)
    assert_same(got, want, EXACT)
    assert np.abs(got["0.weight"] - start).max() > 1e-3


def test_tiles_large_enough_to_bypass_the_cache(rng):
    layers = nn.Conv(1, 8, 1), nn.ReLU(), nn.Conv(8, 8, (1, 2), groups=8), nn.Pool(2)
    module = randomise(nn.Sequential(*layers), rng)
    assert_streams(module, to_var(rng.normal(size=(1, 1, 530, 1051)), "float64"), [530])


def test_a_retained_graph_can_be_differentiated_again(module, image):
    loss = js.Stream(module, 16)(image).sqr().sum()
    assert_equal(jt.grad(loss, module[0].weight), jt.grad(loss, module[0].weight))


def test_gradients_are_for_the_values_of_the_forward_pass(module, image):
    module[4].weight.stop_grad()
    want = jt.grad(js.Stream(module, 16)(image).sum(), module[0].weight).numpy()
    loss = js.Stream(module, 16)(image).sum()
    module[4].weight.assign(module[4].weight * 2)
    image.assign(image * 2)
    assert_equal(jt.grad(loss, module[0].weight), want)


def test_an_array_changed_before_the_backward_pass_is_an_error(module, pixels):
    loss = js.Stream(module, 16)(pixels).sum()
    pixels[1, 2, 20, 30] ^= 1
    with pytest.raises(Exception, match="image changed between the forward and backward"):
        jt.grad(loss, module[0].weight)


def test_a_second_derivative_is_an_error_not_zero(module, image):
    grad = jt.grad(js.Stream(module, 16)(image).sum(), image)
    with pytest.raises(Exception, match="first derivatives only"):
        jt.grad(grad.sqr().sum(), module[0].weight)


def test_frozen_early_layers_cost_no_backward_work(module, image):
    for layer in (module[0], module[1]):
        layer.eval()
    image.stop_grad()
    with counting() as done:
        assert_streams(module, image, [64])
    assert (done["backward tiles"], done["calls of filter_grad"]) == (1, 2)  # of 3 layers


def test_no_grad_inside_the_module(module, image):
    def execute(self, x):
        with jt.no_grad():
            x = self.layers[0](x)
        return self.layers[3](self.layers[1](x))

    assert_streams(Net(execute, layers=module), image, [16])


def test_no_grad_keeps_no_seams_and_training_keeps_the_planned_ones(module, image):
    stream = js.Stream(module, 16)
    with counting() as training:
        want = stream(image)
    with counting() as inference, jt.no_grad():
        assert_equal(stream(image), want)
    assert (training["seam bytes"], inference["seam bytes"]) == (
        stream.plan(image.shape).seam_bytes,
        0,
    )


def test_seams_on_disk_give_the_same_bits(module, image, monkeypatch):
    stream = js.Stream(module, 16)
    want = results(stream, module, image)
    monkeypatch.setattr(policy, "KEPT_IN_MEMORY", 0)
    assert "on disk" in str(stream.plan(image.shape))
    with counting() as done:
        np.testing.assert_equal(results(stream, module, image), want)
    assert done["bytes on disk"] > stream.plan(image.shape).seam_bytes


def test_a_full_disk_is_explained(module, image, monkeypatch):
    monkeypatch.setattr(policy, "KEPT_IN_MEMORY", 0)
    stream = js.Stream(module, 16)
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=10)):
        with pytest.raises(OSError, match=r"has 10 B free.*TMPDIR"):
            stream(image)
        with jt.no_grad():
            stream(image)
    full = mock.Mock(**{"write.side_effect": OSError(28, "No space left on device")})
    monkeypatch.setattr("tempfile.TemporaryFile", lambda dir: full)
    with pytest.raises(OSError, match=r"No space left.*TMPDIR"):
        stream(image)


def test_every_activation_is_computed_once_per_pass(module, pixels):
    with counting() as done:
        results(js.Stream(module, 8), module, pixels)
    assert done["pixels convolved"] == 2 * len(pixels) * (19 * 25 + 19 * 25 + 17 * 23)


def test_the_comparison_sees_a_seam_one_pixel_short(module, image, request):
    def short(self, span, size, stock=WindowMap.need):
        start, stop = stock(self, span, size)
        return Span(start + (self.extent == 5 and 0 < start < stop), stop)

    schedule.cache_clear()
    request.addfinalizer(schedule.cache_clear)
    with mock.patch.object(WindowMap, "need", short), pytest.raises(AssertionError, match="output"):
        assert_streams(module, image, [16])


def test_checkpoints_are_the_bare_modules(module, rng):
    stream = js.Stream(module, 16)
    assert list(stream.state_dict()) == list(module.state_dict())
    outer, bare = Net(None, backbone=stream), Net(None, backbone=copy.deepcopy(module))
    randomise(bare, rng)
    outer.load_state_dict(bare.state_dict())
    for name, p in bare.named_parameters():
        assert_equal(outer.state_dict()[name], p)
    assert list(copy.deepcopy(stream).state_dict()) == list(module.state_dict())


def test_frozen_statistics_outlast_train_and_leave_scale_and_shift_trainable(module, image):
    outer = Net(None, stream=js.Stream(module, 16))
    outer.eval()
    outer.train()
    before = to_array(module[1].running_mean)
    module(image.stop_grad()).shape  # noqa: B018  (a whole-image call must not move them either)
    assert_streams(module, image, [16])
    assert_equal(module[1].running_mean, before)
    assert {"1.weight", "1.bias"} <= trainables(module).keys()


def test_training_a_module_in_eval_mode_warns(module, image):
    optimizer = jt.optim.SGD(module.parameters(), 0.1)
    module.eval()
    with pytest.warns(UserWarning, match="nothing to train") as caught:
        optimizer.step(js.Stream(module, 16)(image).sum())
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_inference_does_not_warn(module, image):
    module.eval()
    js.Stream(module, 16)(image)
    optimizer = jt.optim.SGD(module.parameters(), 0)
    js.Stream(module, 16).eval()(image)
    stream = js.Stream(module, 16).train()
    optimizer.step(stream(image).sum())
    Net(None, backbone=stream).eval()  # validation between epochs
    stream(image)


def test_writes_and_deletions_reach_the_module(rng):
    def execute(self, x):
        return self.fc(self.conv(x).mean([2, 3])) * self.factor

    module = Net(
        execute, conv=nn.Conv(3, 4, 3), fc=nn.Linear(4, 9), factor=1.0, spare=nn.Linear(1, 1)
    )
    stream = js.Stream(module, 16)
    stream.fc, stream.factor = nn.Linear(4, 5), 2.0
    stream.add_module("added", nn.Linear(1, 1, bias=False))
    stream.register_buffer("count", jt.zeros(1).stop_grad())
    del stream.spare
    assert stream.unwrap() is module and stream.fc is module.fc and not hasattr(stream, "spare")
    names = {"conv.weight", "conv.bias", "fc.weight", "fc.bias", "added.weight", "count"}
    assert stream.state_dict().keys() == module.state_dict().keys() == names
    del stream.added
    image = to_var(rng.normal(size=(1, 3, 20, 30)), "float64")
    randomise(module, rng)
    with numpy_layers():
        want = to_array(module(image))
    assert want.shape == (1, 5)
    assert_close(stream(image), want, EXACT)
    with pytest.raises(AttributeError):
        del stream.missing


def test_hooks_and_a_subclass_keep_to_the_stream(module, image):
    class Counted(js.Stream):
        def __init__(self, inner):
            self.before = 1
            super().__init__(inner, 16)
            self.calls = 0

    stream, seen = Counted(module), []
    stream.register_forward_hook(lambda _, given, result: seen.append(result.numpy().shape))
    stream.calls += 1
    assert tuple(stream(image).shape) == seen[0] and len(seen) == 1
    assert (stream.before, stream.calls) == (1, 1) and not hasattr(module, "calls")


def test_the_plan_prints_its_figures():
    m = js.freeze_norm_stats(models.resnet18())
    trunk = nn.Sequential(m.conv1, m.bn1, m.relu, m.maxpool, m.layer1, m.layer2, m.layer3, m.layer4)
    plan = js.Stream(trunk, 1024).plan((1, 3, 100_001, 80_003))
    assert (plan.receptive_field, plan.stride) == ((435, 435), (32, 32))
    assert plan.output_shape == (1, 512, 3126, 2501)
    for words in (
        "tiles",
        "98 x 79",
        "receptive field",
        "435 x 435",
        "stride",
        "seams",
        "peak memory",
    ):
        assert words in str(plan)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(terminal, module, image, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(tiles, "PROGRESS_DELAY", 0)
    results(js.Stream(module, 16), module, image)
    assert ["forward" in screen.getvalue(), "backward" in screen.getvalue()] == [terminal] * 2


@pytest.mark.parametrize("phased", [False, True])
def test_steps_leave_nothing_behind(phased, module, pixels, rng):
    if phased:
        module.append(randomise(nn.BatchNorm(2), rng))
    stream = js.Stream(module, 16)
    optimizer, counts = jt.optim.SGD(stream.parameters(), 1e-3), []
    gc.collect()
    gc.disable()  # seams must go when the step ends, not when the collector next runs
    try:
        for _ in range(6):
            optimizer.step(stream(pixels).sqr().mean())
            jt.sync_all()
            sweeps = sum(type(o) is PhaseFunction for o in gc.get_objects())
            counts.append((jt.core.number_of_lived_vars(), sweeps))
    finally:
        gc.enable()
    assert counts[-1] == counts[2]


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="lists libraries through /proc")
def test_a_new_image_size_compiles_nothing(rng):
    def loaded():
        return {
            line.split()[-1]
            for line in Path("/proc/self/maps").read_text().splitlines()
            if "_op.so" in line
        }

    module = nn.Sequential(
        nn.ReflectionPad2d(1),
        nn.Conv(3, 4, 3, 2),
        nn.PReLU(4),
        nn.Pool(2),
        nn.Conv(4, 4, 3, 1, 1, groups=4),
    )
    stream = js.Stream(module, 16)

    def step(*size):
        loss = stream(rng.integers(0, 256, (2, 3, *size), np.uint8)).sum()
        jt.sync(jt.grad(loss, module.parameters()))

    step(48, 48)
    before = loaded()
    for size in [(17, 33), (8, 9), (101, 50), (18, 19)]:
        step(*size)
    assert before and loaded() == before


def test_identity_and_mixed_dtypes(image):
    assert_close(js.Stream(nn.Identity(), 16)(image), image, 0)
    layer = nn.Conv(3, 2, 3)
    assert js.Stream(layer, 16)(image).dtype == "float64"
    assert js.Stream(layer, 16)(to_array(image)).dtype == "float32"
    assert jt.grad(js.Stream(layer, 16)(image).sum(), layer.weight).dtype == "float32"
