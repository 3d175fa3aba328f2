"""What release 0.1.0 offered and wrote keeps working. `record.py` made the files in `0.1.0/`."""

import dataclasses
import functools
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tifffile

from jt_stream.train.data.labels import lone_slide
from jt_stream.train.run.folder import Folder
from tests.image_files import whole, write_packed_tiff
from tests.release import record, surface

RELEASE = Path(__file__).parent / "0.1.0"
#: Float32 rounding through 18 layers, which another order of sums may change.
CLOSE = {"rtol": 1e-4, "atol": 1e-6}


def recorded(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


def unpack(folder):
    with tarfile.open(RELEASE / "files.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("release"))


def test_names_and_signatures(folder):
    roots, broken = surface.roots(folder), []
    for key, then in recorded("names").items():
        root, path = key.split(":")
        try:
            now = surface.describe(functools.reduce(getattr, path.split("."), roots[root]))
        except AttributeError:
            broken.append(f"{key} is gone")
            continue
        if not surface.extends(now, then):
            broken.append(f"{key} was {then}, and is {now}")
        if path.partition(".")[0] not in getattr(roots[root], "__all__", path.split(".")):
            broken.append(f"{key} has left __all__")
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("now", "compatible"),
    [
        ("(a, b=1, *, c=None)", True),
        ("(a, b=1, d=0, *, e=2, c=None, **more)", True),
        ("(x, b=1, *, c=None)", False),
        ("(a, b=2, *, c=None)", False),
        ("(a, d=0, b=1, *, c=None)", False),
        ("(a, /, b=1, *, c=None)", False),
        ("(a, *, b=1, c=None)", False),
        ("(a, b=1, *, c=None, d)", False),
        ("(a, b=1, *, c)", False),
        ("(a, b=1)", False),
        (surface.VALUE, False),
    ],
)
def test_only_optional_parameters_may_be_added(now, compatible):
    assert surface.extends(now, "(a, b=1, *, c=None)") == compatible


def test_flags():
    flags, released = surface.flags(), recorded("flags")
    for name, then in released.items():
        now = flags.pop(name)
        if "choices" in now:
            assert "choices" in then and set(then["choices"]) <= set(now["choices"]), name
        assert now | {"choices": None} == then | {"choices": None}, name
    commands = {name.rpartition(" ")[0] for name in released}
    added = {name: flag for name, flag in flags.items() if name.rpartition(" ")[0] in commands}
    assert not [name for name, flag in added.items() if flag.get("required")]


def assert_same_predictions(got, expected):
    assert got["labels"] == expected["labels"]
    for name in ("probabilities", "embeddings"):
        np.testing.assert_allclose(got[name], expected[name], **CLOSE)


@pytest.mark.parametrize("checkpoint", ["best", "last"])
def test_its_run_predicts_the_same(folder, checkpoint):
    assert_same_predictions(record.predictions(folder, checkpoint), recorded("results")[checkpoint])


def test_its_run_resumes_to_the_same(tmp_path):
    """The third epoch depends on the stored weights, moments, settings and order of slides."""
    history, results = record.resume(unpack(tmp_path)), recorded("results")
    for got, expected in zip(history, results["history"], strict=True):
        np.testing.assert_allclose([got[key] for key in expected], [*expected.values()], **CLOSE)
    assert_same_predictions(record.predictions(tmp_path, "last"), results["resumed"])


def test_its_run_reads_a_tiff_as_it_did(folder, rng, tmp_path):
    intake, path = Folder(folder / "run").description().intake, tmp_path / "a.tif"
    tifffile.imwrite(path, rng.integers(0, 256, (40, 40, 4), np.uint8))
    assert intake.open(lone_slide(path)).shape == (3, 40, 40)
    write_packed_tiff(path, numbers := rng.integers(0, 4096, (40, 40)), 12)
    grey = dataclasses.replace(intake, channels=1, dtype="uint16")
    np.testing.assert_array_equal(whole(grey.open(lone_slide(path)))[0], numbers)


def test_its_streaming_cnn_takes_the_same_step(folder):
    got, expected = record.step(folder), recorded("results")["step"]
    assert got.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(got[name], values, atol=1e-5 * np.abs(values).max(), rtol=0)
