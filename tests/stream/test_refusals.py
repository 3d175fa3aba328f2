"""What cannot be streamed is refused by name, before any pixel is read."""

import operator
import types

import jittor as jt
import numpy as np
import pytest
from jittor import models, nn

import jt_stream as js
from tests.whole import Net

HUGE = (1, 3, 100_001, 80_003)  # nothing of this size could be computed by mistake


class Custom(jt.Function):
    def execute(self, x):
        return x


def swallowing(_, x):
    try:
        return x - x.mean(2, keepdims=True)
    except Exception:
        return x


def assigning(_, x):
    x[:, 0] = 0
    return x


REFUSED = {
    "adaptive pool": (lambda: nn.AdaptiveAvgPool2d(7), "only 1 streams"),
    "aligned corners": (lambda: nn.Upsample(2, "bilinear", True), "align_corners=True"),
    "bicubic": (lambda: nn.Upsample(2, "bicubic"), "Use nearest or bilinear"),
    "fractional factor": (lambda: nn.Upsample(1.5), "by a whole factor"),
    "wrong transposed channels": (lambda: nn.ConvTranspose(5, 4, 2, 2), "has 4 channels"),
    "wrong groups": (lambda: nn.GroupNorm(3, 6), "4 channels into 3 groups"),
    "wrong shuffle": (lambda: nn.PixelShuffle(3), "shuffles 9 channels"),
    "flatten": (nn.Flatten, "merges or splits the rows or columns"),
    "linear over columns": (lambda: nn.Linear(80_001, 2), "across pixels"),
    "layer norm over columns": (lambda: nn.LayerNorm(80_001), "mixes different pixels"),
    "pool indices": (
        lambda: nn.MaxPool2d(2, return_indices=True),
        r"\(MaxPool2d\).*return_indices",
    ),
    "wrong channels": (lambda: nn.Conv(5, 4, 1), "take 5 channels, but its input has 4"),
    "wrong norm channels": (lambda: nn.BatchNorm(5, is_train=False), "normalises 5 channels"),
    "stream in a stream": (
        lambda: Net(lambda s, x: s.s(x), s=js.Stream(nn.ReLU())),
        "inside another",
    ),
}
FUNCTIONS = {
    "merged axes": (lambda _, x: x.flatten(2).exp(), "merges the rows and columns"),
    "branch on a mean": (lambda _, x: x if x.mean() > 0 else -x, "reads the values"),
    "added to in place": (lambda _, x: operator.iadd(jt.zeros(1), x.mean()), "stores something"),
    "selection": (lambda _, x: (m := x.mean([2, 3]))[m > 0], "Multiply by the condition"),
    "stored mean": (lambda _, x: jt.zeros(1).assign(x.mean()), "stores something"),
    "row maximum": (lambda _, x: x.max(3, keepdims=True), "mixes different pixels"),
    "spatial softmax": (lambda _, x: nn.softmax(x, 2), "mixes different pixels"),
    "spatial concat": (lambda _, x: jt.concat([x, x], 3), "mixes different pixels"),
    "flip": (lambda _, x: x.flip(3), "reindex, which has no streaming rule"),
    "backward slice": (lambda _, x: x[..., ::-1], "must run forwards"),
    "one row": (lambda _, x: x[:, :, 3], "by index"),
    "circular": (lambda _, x: nn.pad(x, (1, 1, 1, 1), "circular"), "not local"),
    "noise": (lambda _, x: x + jt.random(x.shape), "must not vary over rows or columns"),
    "ramp": (lambda _, x: x * jt.arange(x.shape[3]), "must not vary over rows or columns"),
    "transposed window": (lambda _, x: nn.max_pool2d(x.transpose(2, 3), 2), "back to NCHW"),
    "unequal sizes": (lambda _, x: x + x[:, :, :1], "different sizes"),
    "values": (lambda _, x: x * x.numpy().max(), "reads the values"),
    "data": (lambda _, x: x * x.data[0, 0, 0, 0], "reads the values"),
    "branch": (lambda _, x: x if x > 0 else -x, "reads the values"),
    "numpy": (lambda _, x: np.asarray(x), "reads the values"),
    "assignment": (assigning, "no streaming rule"),
    "inline code": (
        lambda _, x: jt.code(x.shape, x.dtype, [x], cpu_src=";"),
        "code.*no streaming rule",
    ),
    "custom function": (lambda _, x: Custom.apply(x), "Custom, a jt.Function"),
}
REFUSED |= {name: (lambda f=f: Net(f), message) for name, (f, message) in FUNCTIONS.items()}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_the_layer_and_the_cause(name):
    make, message = REFUSED[name]
    module = Net(lambda self, x: self.body(x), body=nn.Sequential(nn.Conv(3, 4, 3), make()))
    with pytest.raises(js.UnstreamableError, match=r"layer 'body\.1'") as refusal:
        js.Stream(module).plan(HUGE)
    refusal.match(message)
    jt.sync_all()  # the error, still held, must not keep a map of the image's size pending


def test_a_refusal_that_the_module_catches_still_counts():
    with pytest.raises(js.UnstreamableError, match="mixes different pixels"):
        js.Stream(Net(swallowing)).plan(HUGE)


def test_a_square_map_cannot_be_added_to_its_transpose():
    with pytest.raises(js.UnstreamableError):
        js.Stream(Net(lambda _, x: x + x.transpose(2, 3))).plan((3, 50, 50))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda *_: jt.ones(1), "nothing that is computed from the image"),
        (lambda _, x: types.SimpleNamespace(x=x), "returns a SimpleNamespace"),
        (lambda _, x: x.flatten(2), "merges the rows and columns"),
    ],
)
def test_bad_results(function, message):
    with pytest.raises(js.UnstreamableError, match=message):
        js.Stream(Net(function)).plan(HUGE)


def test_a_refused_classifier_is_left_as_it_was():
    model = models.vgg11_bn()
    before = dict(vars(nn.Conv)), dict(vars(jt.Var)), dict(vars(jt))
    statistics = model.features[1].running_mean.id
    with pytest.raises(
        js.UnstreamableError, match=r"layer 'avgpool'.*End the streamed module before"
    ):
        js.Stream(model).plan(HUGE)
    assert model.features[1].running_mean.id == statistics
    for owner, members in zip((nn.Conv, jt.Var, jt), before, strict=True):
        assert all(vars(owner)[name] is member for name, member in members.items())


def test_an_image_too_small_for_the_network():
    with pytest.raises(js.UnstreamableError, match="larger than the padded input, 2 x 9"):
        js.Stream(nn.Conv(3, 4, 3)).plan((3, 2, 9))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("slide.svs", r"js\.open_image\(path\), not str"),
        (np.zeros((8, 8, 3), np.uint8), r"transpose\(2, 0, 1\)"),
        (np.zeros((0, 3, 8, 8), np.uint8), "no empty axis"),
        (np.zeros((1, 3, 8, 8), np.int64), "not int64"),
        (np.zeros((1, 8, 8, 3), np.uint8), "mean has 3 values, but the image.* has 8 channels"),
    ],
)
def test_bad_images(image, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.Stream(nn.Conv(3, 4, 3), mean=(0.5, 0.5, 0.5))(image)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tile": 0}, "tile must be at least 1"),
        ({"tile": (1, 3, 64, 64)}, "tile must be an int or 2 ints"),
        ({"tile": 64.0}, "tile must be an int"),
        ({"std": (1, 0, 1)}, "std must be a positive number"),
        ({"mean": "imagenet"}, "mean must be a finite number"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        js.Stream(nn.Conv(3, 4, 3), **settings)


def test_an_output_that_cannot_fit_in_memory_is_refused_at_once():
    image = np.broadcast_to(np.uint8(0), (1, 3, 500_000, 500_000))
    with pytest.raises(MemoryError, match="this pass needs about"):
        js.Stream(nn.Conv(3, 64, 3), 2048)(image)
