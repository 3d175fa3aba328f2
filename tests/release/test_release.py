"""What released versions stored still opens, and gives the results that they recorded."""

import dataclasses
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tifffile

import jt_stream as js

# isort: split
from jittor import nn

from jt_stream.study.data.labels import unlisted_item
from jt_stream.study.run.folder import Folder
from tests.image_files import whole, write_packed_tiff
from tests.release import record

#: Float32 rounding through 18 layers, which another order of sums may change.
CLOSE = {"rtol": 1e-4, "atol": 1e-6}


@pytest.fixture
def unpacked(tmp_path, monkeypatch):
    """Unpacks a format's files into the working folder, and returns what its release recorded."""

    def unpack(version):
        release = Path(__file__).parent / f"format_{version}"
        with tarfile.open(release / "files.tar.xz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(tmp_path)
        monkeypatch.chdir(tmp_path)
        return json.loads((release / "results.json").read_text())

    return unpack


def assert_predicts(checkpoint, expected):
    predictor = js.train.Predictor("run", checkpoint)
    found = [predictor.predict(f"{i}.png") for i in range(6)]
    assert [one.label for one in found] == expected["labels"]
    chances = [[one.probabilities[name] for name in ("blue", "red")] for one in found]
    np.testing.assert_allclose(chances, expected["probabilities"], **CLOSE)
    np.testing.assert_allclose(
        [one.embedding[:4] for one in found], expected["embeddings"], **CLOSE
    )


def assert_same_history(history, recorded):
    """Old runs recorded Dice and IoU pooled over their images."""
    for got, expected in zip(history, recorded, strict=True):
        names = ["pooled_" * key.startswith(("dice", "iou")) + key for key in expected]
        np.testing.assert_allclose([got[key] for key in names], [*expected.values()], **CLOSE)


def test_a_run_of_format_1_predicts_and_resumes(unpacked):
    """The third epoch depends on the stored weights, moments, settings and order of slides."""
    results = unpacked(1)
    for checkpoint in ("best", "last"):
        assert_predicts(checkpoint, results[checkpoint])
    with pytest.raises(ValueError, match="has only 6 image"):
        js.train.evaluate("run", "labels.csv")
    history = js.train.fit("labels.csv", "run", resume=True, epochs=3)
    assert_same_history(history, results["history"])
    assert_predicts("last", results["resumed"])
    assert_predicts("best", results["best"])


def test_a_run_of_format_1_reads_a_tiff_as_it_did(unpacked, rng):
    unpacked(1)
    stored, path = Folder("run").description(), Path("a.tif")
    tifffile.imwrite(path, rng.integers(0, 256, (40, 40, 4), np.uint8))
    assert stored.preprocessing.open(unlisted_item(path), stored.settings.choices).shape == (
        3,
        40,
        40,
    )
    for bits, dtype in ((12, "uint16"), (4, "uint8")):
        write_packed_tiff(path, numbers := rng.integers(0, 2**bits, (40, 40)), bits)
        grey = dataclasses.replace(stored.preprocessing, channels=1, dtype=dtype)
        image = grey.open(unlisted_item(path), stored.settings.choices)
        np.testing.assert_array_equal(whole(image)[0], numbers)


@pytest.mark.parametrize("name", record.RUNS)
def test_a_run_of_format_4_predicts_and_resumes(name, unpacked):
    """A new run would split these tables otherwise, and read other values from their files."""
    results = unpacked(4)[name]
    np.testing.assert_allclose(record.predictions(name), results["last"], **CLOSE)
    assert_same_history(record.resume(name), results["history"])
    np.testing.assert_allclose(record.predictions(name), results["resumed"], **CLOSE)
    model = f"models.py:{record.RUNS[name][0]}"
    metrics = js.train.evaluate(name, split="validation", model=model)
    assert "chose the best epoch" in metrics["cautions"][0]


def test_a_format_that_no_release_wrote_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"version": 3}')
    with pytest.raises(ValueError, match="format 3, and this jt_stream reads formats 1, 4, 5"):
        Folder(tmp_path).description()


def test_a_streaming_cnn_of_state_1_takes_the_same_step(unpacked):
    expected = unpacked(1)["step"]
    module = nn.Sequential(nn.Conv(3, 4, 3, padding=1), nn.ReLU(), nn.Conv(4, 2, 3, stride=2))
    module.load_parameters(safetensors.numpy.load_file("module.safetensors"))
    state = json.loads(Path("streaming_cnn.json").read_text())
    streamed = js.StreamingCNN(module, (1, 3, 64, 64), state_dict=state)
    image = js.open_image("0.png").read(0, 0, 41, 53)[None]
    output = streamed.forward(image)
    got = {name: grad.numpy().ravel() for name, grad in streamed.backward(image, output).items()}
    got |= {"tile_shape": streamed.tile_shape, "output": output.numpy()[0, :, ::6, ::6]}
    assert got.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(got[name], values, atol=1e-5 * np.abs(values).max(), rtol=0)
