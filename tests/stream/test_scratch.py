"""Maps that wait between phases in scratch files."""

import gc
import os
from unittest import mock

import jittor as jt
import numpy as np
import psutil
import pytest
from jittor import nn

import jt_stream as js
from jt_stream.stream.counters import COUNTS
from jt_stream.stream.plan.memory import policy
from jt_stream.stream.storage.scratch import ScratchFile
from tests.compare import to_var
from tests.whole import randomise, results

SHAPE = (2, 3, 37, 50)


@pytest.fixture
def module(rng):
    layers = (
        nn.Conv(3, 4, 3),
        nn.BatchNorm(4),
        nn.Conv(4, 4, 3),
        nn.GroupNorm(2, 4),
        nn.Conv(4, 2, 3),
    )
    return randomise(nn.Sequential(*layers), rng)


@pytest.fixture
def image(rng):
    return to_var(rng.normal(size=SHAPE), "float64")


@pytest.fixture
def on_disk(module, tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "KEPT_IN_MEMORY", 0)
    return js.Stream(module, 16, scratch=tmp_path)


def bytes_in(folder):
    """Files without a name are found among the process's descriptors."""
    total = 0
    for descriptor in range(psutil.Process().num_fds() + 64):
        path = f"/proc/self/fd/{descriptor}"
        if os.path.islink(path) and os.readlink(path).startswith(str(folder)):
            total += os.stat(path).st_size
    return total


def test_the_disk_gives_the_same_bits_and_holds_what_was_planned(module, image, tmp_path, request):
    want, sizes, put = results(js.Stream(module, 16), module, image), [], ScratchFile.put

    def measured(*arguments):
        receipt = put(*arguments)
        sizes.append(bytes_in(tmp_path))
        return receipt

    stream = request.getfixturevalue("on_disk")
    with mock.patch.object(ScratchFile, "put", measured):
        np.testing.assert_equal(results(stream, module, image), want)
    plan = stream.plan(SHAPE)  # the rows of seams in passing need not come at the same moment
    assert plan._training._replace(spills_rows=False).on_disk <= max(sizes) <= plan.scratch_bytes
    assert bytes_in(tmp_path) == 0 and not os.listdir(tmp_path)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_ctrl_c_frees_the_disk_at_once(direction, on_disk, module, image, tmp_path):
    put, enough = ScratchFile.put, COUNTS[f"{direction} tiles"] + 15

    def interrupted(*arguments):
        if COUNTS[f"{direction} tiles"] > enough:
            assert bytes_in(tmp_path) > 0
            raise KeyboardInterrupt
        return put(*arguments)

    before = module[1].running_mean.numpy()
    gc.disable()
    try:
        with (
            mock.patch.object(ScratchFile, "put", interrupted),
            pytest.raises((KeyboardInterrupt, RuntimeError)) as caught,  # Jittor rewraps it
        ):
            jt.grad(on_disk(image).sum(), image)
        assert "KeyboardInterrupt" in caught.exconly() and bytes_in(tmp_path) == 0
    finally:
        gc.enable()
    assert (module[1].running_mean.numpy() == before).all() == (direction == "forward")


def test_a_small_disk_is_refused_before_work_in_inference_too(on_disk, image):
    with (
        mock.patch("shutil.disk_usage", return_value=mock.Mock(free=10)),
        jt.no_grad(),
        pytest.raises(OSError, match=r"has 10 B free.*scratch="),
    ):
        on_disk(image)


def test_a_missing_folder(module, tmp_path):
    with pytest.raises(NotADirectoryError, match="Create it first"):
        js.Stream(module, scratch=tmp_path / "nowhere")
