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
OLD = jt.zeros(1)


class Custom(jt.Function):
    def execute(self, x):
        return x


def swallowing(_, x):
    try:
        return x.flip(2)
    except Exception:
        return x


def assigning(_, x):
    x[0][1] = 0
    return x


REFUSED = {
    "wrong transposed channels": (lambda: nn.ConvTranspose(5, 4, 2, 2), "has 4 channels"),
    "wrong groups": (lambda: nn.GroupNorm(3, 6), "4 channels into 3 groups"),
    "wrong shuffle": (lambda: nn.PixelShuffle(3), "divided by upscale_factor"),
    "linear over columns": (lambda: nn.Linear(100, 2), "80001 values against 100"),
    "too many bins": (lambda: nn.AdaptiveAvgPool2d(10**6), "to more bins"),
    "wrong channels": (lambda: nn.Conv(5, 4, 1), "take 5 channels, but its input has 4"),
    "wrong norm channels": (lambda: nn.BatchNorm(5, is_train=False), "normalises 5 channels"),
    "stream in a stream": (
        lambda: Net(lambda s, x: s.s(x), s=js.Stream(nn.ReLU())),
        "inside another",
    ),
}
FUNCTIONS = {
    "attention": (
        lambda _, x: x.flatten(2).transpose(1, 2) @ x.flatten(2),
        "attention between all pixels",
    ),
    "attention in rows": (lambda _, x: x.transpose(2, 3) @ x, "attention between all pixels"),
    "roll": (lambda _, x: x.roll((3, 3), (2, 3)), "calls roll"),
    "roll past the padding": (lambda _, x: nn.pad(x, (2, 2)).roll(3, 3), "calls roll"),
    "sampling": (lambda _, x: nn.grid_sample(x, x[:, :2].permute(0, 2, 3, 1)), "deformable"),
    "class token": (lambda _, x: jt.concat([jt.ones(1, 4, 1), x.flatten(2)], 2), "tokens"),
    "large blocks": (lambda _, x: x.reshape(1, 4, 3, -1, 80_001), "blocks of at most 64"),
    "stray axis": (lambda _, x: x - x[..., None], "stray"),
    "pool indices": (
        lambda _, x: nn.max_pool2d(x, 2, return_indices=True)[1] + 1,
        "more than unpooling",
    ),
    "map in an old Var": (lambda _, x: operator.iadd(OLD, x), "there before the call"),
    "branch on a mean": (lambda _, x: x if x.mean() > 0 else -x, "reads the values"),
    "selection": (lambda _, x: x[x > 0].reshape(-1, 2), "multiply by the condition"),
    "two selections": (lambda _, x: x[x > 0] + x[x > 1], "multiply by the condition"),
    "place of a maximum": (lambda _, x: x.argmax(3), "where along the rows"),
    "spatial concat": (lambda _, x: jt.concat([x, x], 3), "far pixels side by side"),
    "flip": (lambda _, x: x.flip(3), "as a flip"),
    "backward slice": (lambda _, x: x[..., ::-1], "must run forwards"),
    "listed rows": (lambda _, x: x[:, :, [3, 1]], "by a list"),
    "circular": (lambda _, x: nn.pad(x, (1, 1, 1, 1), "circular"), "not local"),
    "constant of another size": (lambda _, x: x + jt.ones(7, 7), "another size of image"),
    "transposed window": (lambda _, x: nn.max_pool2d(x.transpose(2, 3), 2), "permute it back"),
    "unequal sizes": (lambda _, x: x + x[:, :, :2], "different sizes"),
    "values": (lambda _, x: x * x.numpy().max(), "reads the values"),
    "data": (lambda _, x: x * x.data[0, 0, 0, 0], "reads the values"),
    "branch": (lambda _, x: x if x > 0 else -x, "reads the values"),
    "numpy": (lambda _, x: np.asarray(x), "reads the values"),
    "assignment": (assigning, "item of an item"),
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


def test_a_refusal_names_the_users_line():
    with pytest.raises(js.UnstreamableError, match=r"test_refusals.py:\d+: x\[0\]\[1\] = 0$"):
        js.Stream(Net(assigning)).plan(HUGE)


def test_a_loss_with_a_stray_axis():
    image, target = np.zeros((1, 1, 9, 9), np.float32), np.zeros((1, 9, 9), np.float32)
    with pytest.raises(js.UnstreamableError, match="stray axis"):
        js.Stream(nn.ReLU())(image, target=target, loss=lambda y, t: (y - t[..., None]).mean())


def test_a_refusal_that_the_module_catches_still_counts():
    with pytest.raises(js.UnstreamableError, match="flip"):
        js.Stream(Net(swallowing)).plan(HUGE)


def test_a_square_map_cannot_be_added_to_its_transpose():
    with pytest.raises(js.UnstreamableError):
        js.Stream(Net(lambda _, x: x + x.transpose(2, 3))).plan((3, 50, 50))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda *_: jt.ones(1), "nothing that is computed from the image"),
        (lambda _, x: types.SimpleNamespace(x=x), "returns a SimpleNamespace"),
        (lambda _, x: x[x > 0], "its shape is unknown"),
    ],
)
def test_bad_results(function, message):
    with pytest.raises(js.UnstreamableError, match=message):
        js.Stream(Net(function)).plan(HUGE)


def test_a_refused_classifier_is_left_as_it_was():
    model = models.vgg11_bn()
    model.avgpool = nn.Identity()
    before = dict(vars(nn.Conv)), dict(vars(jt.Var)), dict(vars(jt))
    statistics = model.features[1].running_mean.id
    with pytest.raises(
        js.UnstreamableError, match=r"layer 'classifier.0'.*size of image that it was made for"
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
        ("slide.svs", r"js\.open_image\(path\) or js\.open_volume\(path\), not str"),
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
        ({"tile": (1, 3, 64, 64)}, "tile must be an int or 2 or 3 ints"),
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
