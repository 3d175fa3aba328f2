import contextlib
import json

import jittor as jt
import numpy as np
import pytest
from jittor import nn

import jt_stream as js
from tests.compare import TOLERANCE, assert_close, to_array, to_var
from tests.whole import assert_same, numpy_layers, randomise, results

EXACT = TOLERANCE["float64"]
TILE = (1, 3, 12, 16)


@pytest.fixture
def module(rng):
    return randomise(nn.Sequential(nn.Conv(3, 4, 3, 2, 1), nn.ReLU(), nn.Conv(4, 2, 3)), rng)


@pytest.fixture
def image(rng):
    return to_var(rng.normal(size=(2, 3, 29, 40)), "float64").stop_grad()


def whole(module, image):
    """Return the whole-image output, the upstream gradient used, and the parameters' gradients."""
    with numpy_layers():
        grads = results(module, module, image)
    output = grads.pop("output")
    return output, to_var(np.random.default_rng(0).normal(size=output.shape), "float64"), grads


@pytest.mark.parametrize("enabled", [True, False])
def test_forward_and_backward(enabled, module, image):
    output, upstream, want = whole(module, image)
    net = js.StreamingCNN(
        module, TILE, deterministic=True, eps=1e-3, copy_to_gpu=False, dtype=jt.float64
    )
    net.disable()
    if enabled:
        net.enable()
    with contextlib.nullcontext() if enabled else numpy_layers():
        assert_close(net.forward(image, result_on_cpu=True), output, EXACT)
        assert_same(net.backward(image, upstream), want, EXACT)


def test_disable_runs_what_cannot_be_streamed(image):
    net = js.StreamingCNN(nn.Sequential(lambda x: x.flip(2)), TILE)
    with pytest.raises(js.UnstreamableError):
        net.forward(image)
    net.disable()
    assert_close(net.forward(image), to_array(image)[:, :, ::-1], EXACT)


def test_backward_uses_the_image_and_weights_it_is_called_with(module, image, rng):
    net, other = js.StreamingCNN(module, TILE), (image * 0.5).stop_grad()
    net.forward(image)
    _, upstream, want = whole(module, other)
    assert_same(net.backward(other, upstream), want, EXACT)
    net.forward(image)
    _, upstream, want = whole(randomise(module, rng), image)
    assert_same(net.backward(image, upstream), want, EXACT)


def test_gradients_join_the_heads_in_one_optimiser_step(module, image):
    output, upstream, want = whole(module, image)
    net, gain = js.StreamingCNN(module, TILE), to_var(np.ones((2, 1, 1)), "float64")
    optimizer = jt.optim.SGD([*module.parameters(), gain], 0.5)
    before = {name: to_array(p) for name, p in module.named_parameters()}
    features = net.forward(image)
    loss = (gain * features * upstream).sum()
    grad = jt.grad(loss, features)
    optimizer.backward(loss)
    net.backward(image, grad, optimizer)
    optimizer.step()
    assert optimizer.n_step == 1
    assert_close(gain, 1 - 0.5 * (output * to_array(upstream)).sum((0, 2, 3))[:, None, None], EXACT)
    for name, p in module.named_parameters():
        assert_close(p, before[name] - 0.5 * want[name], EXACT, name)


@pytest.mark.parametrize(
    ("options", "mean", "std"),
    [
        ({}, 0, 1),
        ({"normalize_on_gpu": True}, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ({"mean": [0.1, 0.2, 0.3], "std": [0.5] * 3}, [0.1, 0.2, 0.3], 0.5),
        ({"mean": [0.1, 0.2, 0.3], "normalize_on_gpu": False}, 0, 1),
    ],
)
def test_normalisation(options, mean, std, module, rng):
    pixels = rng.integers(0, 256, (1, 3, 29, 40), np.uint8)
    values = (pixels / 255 - np.reshape(mean, (-1, 1, 1))) / np.reshape(std, (-1, 1, 1))
    want = whole(module, to_var(values, "float64").stop_grad())[0]
    net = js.StreamingCNN(module, TILE, **options)
    assert_close(net.forward(pixels), want, EXACT)
    net.disable()
    with numpy_layers():
        assert_close(net.forward(pixels), want, EXACT)


def test_state_version_1_loads(module, image, capsys):
    stored = '{"version": 1, "tile_shape": [1, 3, 12, 16]}'
    assert js.StreamingCNN(module, TILE).state_dict() == json.loads(stored)
    net = js.StreamingCNN(module, (1, 3, 99, 99), verbose=True, state_dict=json.loads(stored))
    net.forward(image)
    assert "12 x 16 pixels apart" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gather_gradients": True}, "gather_gradients=True is not supported"),
        ({"dtype": "float16"}, "dtype=float16, but"),
        ({"tile_shape": (64, 64)}, r"tile_shape must be \(N, C, H, W\)"),
        ({"state_dict": {"output_stride": [1, 2, 2]}}, "another streaming package"),
    ],
)
def test_refused_options(options, message, module):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        js.StreamingCNN(module, **{"tile_shape": TILE} | options)


def test_a_gradient_of_the_wrong_shape(module, image):
    with pytest.raises(ValueError, match="grad must have the output's shape"):
        js.StreamingCNN(module, TILE).backward(image, jt.ones((1, 2, 1, 1)))


def test_a_backward_pass_that_must_run_the_module_again(rng):
    norm, pixels = randomise(nn.BatchNorm(3), rng), rng.normal(size=(2, 3, 9, 11))
    streamed = js.StreamingCNN(nn.Sequential(norm), (1, 3, 4, 4))
    output = streamed.forward(pixels)
    moved = norm.running_mean.numpy()
    streamed.backward(pixels.copy(), output)
    np.testing.assert_array_equal(norm.running_mean.numpy(), moved)
    streamed.stream_module.append(nn.Dropout(0.5, is_train=True))
    with pytest.raises(ValueError, match="the very image object"):
        streamed.backward(pixels.copy(), streamed.forward(pixels))


def test_several_outputs_are_refused():
    with jt.no_grad(), pytest.raises(js.UnstreamableError, match=r"Use js\.Stream"):
        js.StreamingCNN(nn.Sequential(lambda x: (x, x)), (1, 3, 4, 4))(np.zeros((1, 3, 5, 5)))


def test_saliency_map(module, image):
    _, upstream, want = whole(module, image.detach())
    net = js.StreamingCNN(module, TILE, saliency=True)
    for _ in range(2):
        net.forward(image)
        assert_close(net.backward(image, upstream)["0.weight"], want["0.weight"], EXACT)
        assert_close(net.saliency_map, want["image"], TOLERANCE["float32"])
