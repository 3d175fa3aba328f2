"""`js.models` against timm itself, on weights that timm saves."""

import json

import jittor as jt
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import torch.nn.functional as F
from huggingface_hub.errors import LocalEntryNotFoundError

import jt_stream as js
from jt_stream.models.catalogue import CATALOGUE
from tests.compare import JITTOR_CONSTANTS, TOLERANCE, assert_close, to_var
from tests.pytorch import EPS, in_pytorch, tensors
from tests.whole import assert_agree, in_jittor, randomise

CLASSIFIERS = [
    name for name, entry in CATALOGUE.items() if entry.repository and name != "resnet18_3d"
]
#: These models repeat the blocks of a smaller one, so only their forward pass is compared.
LARGER = "resnet34", "mobilenet_v3_large"


def saved_by_timm(timm, name, folder, repository=None):
    torch.manual_seed(0)
    repository = repository or CATALOGUE[name].repository.removeprefix("timm/")
    model = timm.create_model(repository, num_classes=5)
    timm.models._hub.save_config_for_hf(model, folder / "config.json")
    for key, value in model.state_dict().items():  # no zero or unit value may hide a fault
        if value.ndim == 1:
            value.uniform_(0.5, 1.0) if key.endswith(("weight", "var")) else value.normal_(0, 0.2)
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    return model.double()


@pytest.mark.parametrize("name", [name for name in CLASSIFIERS if name not in LARGER])
def test_a_streamed_training_step_matches_timm(name, timm, tmp_path, rng):
    theirs, pixels = saved_by_timm(timm, name, tmp_path), rng.normal(size=(2, 3, 69, 101))
    ours = getattr(js.models, name)(tmp_path, num_classes=5)
    for p in ours.parameters():
        p.assign(to_var(p.numpy(), "float64"))
    want = in_pytorch(lambda _, x: theirs(x), dict(theirs.named_parameters()), pixels)
    got = in_jittor(js.Stream(ours, 64), ours, pixels)
    if name == "mobilenet_v2":
        got = {ours.timm_name(key) if "." in key else key: value for key, value in got.items()}
    assert_agree(got, want, JITTOR_CONSTANTS)
    assert js.Stream(ours).plan(pixels.shape).output_shape == (2, 5)


@pytest.mark.parametrize(
    ("name", "repository"),
    [
        ("efficientnet_b0", "tf_efficientnet_b0"),
        ("mobilenet_v3_large", "tf_mobilenetv3_large_100"),
        *((name, None) for name in LARGER),
    ],
)
def test_larger_models_and_weights_from_tensorflow(name, repository, timm, tmp_path, rng):
    theirs = saved_by_timm(timm, name, tmp_path, repository).eval()
    ours, pixels = js.models.create(name, tmp_path, num_classes=5), rng.normal(size=(1, 3, 70, 101))
    with jt.no_grad(), torch.no_grad():
        got = js.Stream(js.freeze_norm_stats(ours), 64)(pixels)
        assert_close(got, theirs(torch.tensor(pixels)).numpy(), TOLERANCE["float32"])


def test_the_published_weights_need_no_configuration(timm):
    usual = js.models.unet()
    for name in CLASSIFIERS:
        stated = timm.get_pretrained_cfg(CATALOGUE[name].repository.removeprefix("timm/"))
        assert (usual.mean, usual.std) == (stated.mean, stated.std)


@pytest.mark.usefixtures("published_resnet18")
def test_published_weights_from_the_hub(timm, rng):
    ours = js.models.resnet18("imagenet")
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True).double().eval()
    pixels = rng.normal(size=(2, 3, 97, 131))
    ours.eval()
    with jt.no_grad(), torch.no_grad():
        got = js.Stream(ours, 64)(pixels)
        assert_close(got, theirs(torch.tensor(pixels)).numpy(), TOLERANCE["float32"])


def unet(p, x):
    def twice(name, x):
        for i in (0, 3):
            x = F.conv2d(x, p[f"{name}.{i}.weight"], padding=1)
            scale, shift = p[f"{name}.{i + 1}.weight"], p[f"{name}.{i + 1}.bias"]
            x = F.batch_norm(x, None, None, scale, shift, training=True, eps=EPS).relu()
        return x

    def level(depth, x):
        skip = twice(f"down.{depth}", x)
        if depth == 4:
            return skip
        name = 3 - depth
        x = level(depth + 1, F.max_pool2d(skip, 2))
        x = F.conv_transpose2d(x, p[f"up.{name}.weight"], p[f"up.{name}.bias"], 2)
        x = F.pad(x, (0, skip.shape[3] % 2, 0, skip.shape[2] % 2))
        return twice(f"join.{name}", torch.cat([skip, x], 1))

    return F.conv2d(level(0, x), p["head.weight"], p["head.bias"])


def test_unet(rng):
    model, pixels = randomise(js.models.unet(num_classes=2), rng), rng.normal(size=(2, 3, 53, 75))
    want = in_pytorch(unet, tensors(model), pixels)
    assert_agree(in_jittor(js.Stream(model, 32), model, pixels), want)


@pytest.fixture(scope="module")
def arrays(timm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    saved_by_timm(timm, "mobilenet_v3_small", folder)
    return safetensors.numpy.load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bn1.running_var": None}, "lacks bn1.running_var"),
        ({"extra.weight": np.zeros(1)}, "no place for extra.weight"),
        ({"bn1.bias": np.zeros(3)}, r"has bn1.bias \(3,\), not \(16,\)"),
        ({"classifier.bias": np.zeros(3)}, "new_head=True"),
    ],
)
def test_weights_that_do_not_fit(change, message, arrays, tmp_path):
    changed = {key: value for key, value in (arrays | change).items() if value is not None}
    safetensors.numpy.save_file(changed, tmp_path / "w.safetensors")
    with pytest.raises(ValueError, match=message):
        js.models.mobilenet_v3_small(tmp_path / "w.safetensors", num_classes=5)


def test_a_new_head_and_a_grey_stem(arrays, tmp_path):
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
    model = js.models.mobilenet_v3_small(tmp_path, num_classes=2, in_channels=1, new_head=True)
    assert_close(model.conv_stem.weight, arrays["conv_stem.weight"].sum(1, keepdims=True), 0)
    assert model.classifier.weight.shape[0] == 2
    assert model.bn1.running_var.is_stop_grad() and not model.bn1.weight.is_stop_grad()


def test_what_a_configuration_says(arrays, tmp_path):
    def load(config, name="model.safetensors", **settings):
        safetensors.numpy.save_file(arrays, tmp_path / name)
        (tmp_path / "config.json").write_text(json.dumps(config))
        return js.models.mobilenet_v3_small(tmp_path / name, num_classes=5, **settings)

    own = {"architecture": "mobilenetv3_small_100"}
    miil = own | {"pretrained_cfg": {"mean": [0, 0, 0], "std": [1, 2, 3]}}
    assert (load(miil).mean, load(miil, "tuned.safetensors").std) == ((0, 0, 0), (1, 2, 3))
    assert load(miil, in_channels=1).std == (2,)
    assert load(own | {"model_args": {"bn_eps": 0.01, "drop_rate": 0.1}}).bn1.eps == 0.01
    blurred = miil | {"architecture": "resnetblur50"}
    assert load(blurred, "other.safetensors").bn1.eps == 1e-5
    for config, message in (
        ({"architecture": "mobilenet_v3_small", "mean": 0.5}, "is not timm's"),
        (blurred, "describes resnetblur50, which computes otherwise"),
        (own | {"model_args": {"act_layer": "gelu"}}, "act_layer"),
        (own | {"pretrained_cfg": {"std": [0]}}, "not a model's configuration"),
    ):
        with pytest.raises(ValueError, match=message):
            load(config)


def test_an_error_of_the_hub_keeps_its_reason(tmp_path, monkeypatch):
    def download(repository, name):
        if repository == "a/gated":
            raise OSError("401 Client Error.\n\nAccess is restricted. Please log in.")
        if name == "config.json":
            raise LocalEntryNotFoundError("no connection")
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for repository, reason in (("a/gated", "Please log in"), ("a/cached", "no connection")):
        with pytest.raises(OSError, match=reason):
            js.models.resnet18(repository)


def test_sources_that_are_not_weights(tmp_path):
    for name, reason in (("pickled.pkl", "never opened"), ("empty.pt", "no named tensors")):
        torch.save({}, tmp_path / name)
        with pytest.raises(ValueError, match=reason):
            js.models.resnet18(tmp_path / name)
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        js.models.resnet18(tmp_path)
    with pytest.raises(ValueError, match="no published weights"):
        js.models.unet("imagenet")
    with pytest.raises(ValueError, match="Choose from resnet18"):
        js.models.create("resnet19")


def test_inflated_weights_respond_alike_to_a_volume_of_copies(timm, tmp_path, rng):
    """The middle slice is compared, since no padding reaches it through the first layer."""
    saved_by_timm(timm, "resnet18", tmp_path)
    flat = js.models.resnet18(tmp_path, num_classes=5)
    deep = js.models.resnet18_3d(tmp_path, num_classes=5, in_channels=3)
    image = torch.tensor(rng.normal(size=(1, 3, 9, 9)), dtype=torch.float32)
    first, second = (torch.tensor(own.conv1.weight.numpy()) for own in (flat, deep))
    got = torch.conv3d(image[:, :, None].expand(-1, -1, 7, -1, -1), second)[:, :, 0]
    np.testing.assert_allclose(got, torch.conv2d(image, first), atol=1e-4)
    np.testing.assert_array_equal(deep.layer4[0].bn1.running_var, flat.layer4[0].bn1.running_var)
