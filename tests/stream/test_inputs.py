"""Modules with several inputs."""

import jittor as jt
import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from tests.compare import TOLERANCE, assert_close, gradients, to_var
from tests.whole import Net, randomise


def fused(self, coarse, fine, *, age, gain=1):
    y = self.conv(fine) + nn.resize(self.conv(coarse), fine.shape[2:])
    return y * age.reshape(-1, 1, 1, 1) * gain


def test_images_at_two_scales_and_a_number_all_get_gradients(rng):
    module = randomise(Net(fused, conv=nn.Conv(2, 3, 3, 1, 1)), rng)
    arrays = [rng.normal(size=shape) for shape in ((2, 2, 9, 12), (2, 2, 36, 48), (2,))]
    coarse, fine, age = inputs = [to_var(array, "float64") for array in arrays]
    upstream = rng.normal(size=(2, 3, 36, 48))
    with jt.flag_scope(no_fuse=1):
        y = js.Stream(module, 10)(coarse, fine=fine, age=age)
        got = [y, *gradients(y, upstream, inputs)]
    coarse, fine, age = tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    filters = [torch.tensor(p.numpy()) for p in (module.conv.weight, module.conv.bias)]
    low, high = (F.conv2d(x, *filters, 1, 1) for x in (coarse, fine))
    y = (high + F.interpolate(low, scale_factor=4)) * age[:, None, None, None]
    want = y.detach(), *torch.autograd.grad(y, tensors, torch.tensor(upstream))
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours, theirs.numpy(), TOLERANCE["float64"])


def test_how_each_kind_of_argument_is_read(tmp_path, rng):
    picture = rng.integers(0, 256, (1, 3, 9, 11), np.uint8)
    weights, labels = rng.random((1, 1, 9, 11), np.float32), picture[:, :1] % 5
    PIL.Image.fromarray(labels[0, 0]).save(tmp_path / "labels.png")
    stream = js.Stream(Net(lambda _, batch: batch), 4, mean=0.5, std=0.25)
    opened = js.open_image(tmp_path / "labels.png", labels=True)
    got = stream(batch={"pair": [picture, picture], "rest": (weights, opened, labels > 2, "text")})
    for normalised in got["pair"]:
        assert_close(normalised, (picture / 255 - 0.5) / 0.25, TOLERANCE["float32"])
    for ours, given in zip(got["rest"], (weights, labels, labels > 2), strict=False):
        np.testing.assert_array_equal(ours.numpy(), given)
    assert got["rest"][3] == "text"


def test_a_module_may_have_arguments_that_are_named_as_ours():
    class Guided(jt.Module):
        def execute(self, x, target=None, mask=None):
            return x if target is None else x + target

    stream, image = js.Stream(Guided()), np.ones((1, 1, 4, 4), np.float32)
    assert stream(image, target=image).numpy().min() == 2
    with pytest.raises(TypeError, match="by position"):
        stream(image, mask=np.eye(2))


def test_an_input_too_many_or_without_an_image():
    stream, image = js.Stream(nn.Conv(1, 1, 1)), np.ones((1, 1, 4, 4), np.float32)
    with pytest.raises(
        js.UnstreamableError, match=r"Conv.execute takes \(x\), and is called with 2"
    ):
        stream(image, image)
    with pytest.raises(TypeError, match="the image must be"):
        stream(x=3)


def test_a_mean_and_std_that_cannot_be_meant_are_refused():
    image = np.full((1, 1, 4, 4), 100, np.int16)
    stream = js.Stream(nn.Identity(), mean=-300, std=400)
    with pytest.raises(ValueError, match=r"divided by 32767 .* cannot be meant"):
        stream(image)
    assert (stream(image.astype(np.float32)).numpy() == 1).all()


def test_a_second_grey_image_is_normalised_only_when_asked():
    def second(**settings):
        ones = np.ones((1, 1, 4, 4), np.float32)
        return js.Stream(Net(lambda _, x, y: y + 0 * x), mean=0.25, **settings)(ones, ones).numpy()

    with pytest.raises(ValueError, match='normalise="all"'):
        second()
    assert (second(normalise="first") == 1).all() and (second(normalise="all") == 0.75).all()


@pytest.mark.parametrize("settings", [{}, {"mean": [0.5] * 3}], ids=["layer", "mean"])
@pytest.mark.parametrize(
    ("shape", "remedy"),
    [
        ((1, 40, 50, 3), "image.transpose(0, 3, 1, 2)"),
        ((3, 40, 50), "image[None]"),
        ((40, 50, 3), "image.transpose(2, 0, 1)[None]"),
    ],
    ids=["NHWC", "CHW", "HWC"],
)
def test_an_array_with_other_axes_gets_the_remedy_that_works(shape, remedy, settings):
    stream, image = js.Stream(nn.Conv(3, 4, 3), **settings), np.zeros(shape, np.float32)
    with pytest.raises(ValueError) as caught:
        stream(image)
    assert str(caught.value).endswith(f"pass {remedy}.")
    assert stream(eval(remedy, {"image": image})).shape == [1, 4, 38, 48]
