"""The choice of device, on machines that are made of a few files."""

import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from jt_stream.runtime import diagnosis, environment, toolkit

CUDA_13 = ("cublas", "curand", "cufft", "cusparse", "cudnn")


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Gives the machine a GPU. Call it with a toolkit's release and libraries."""
    root = tmp_path / "the toolkit"
    monkeypatch.setattr(toolkit, "has_gpu", lambda: True)
    monkeypatch.setattr(toolkit, "driver_release", lambda: 13)
    monkeypatch.setattr(toolkit.Toolkit, "homes", [root])

    def write(name, text=""):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)

    def install(release, libraries):
        write("bin/nvcc", f'#!/bin/sh\necho "release {release}.0" "$@"\n')
        (root / "bin/nvcc").chmod(0o755)
        write("include/cuda_runtime.h", "theirs")
        for name in libraries:
            write(f"lib64/lib{name}.so.8")
            write(f"include/{name}.h")
        return root

    path = f"{root}/bin{os.pathsep}{os.environ['PATH']}"
    settings = {"PATH": path, "JITTOR_HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    with mock.patch.dict(os.environ, settings, clear=True):
        yield install


def test_a_set_up_that_jittor_knows_is_left_alone(install):
    install(12, ["cudnn"])
    before = dict(os.environ)
    environment._choose_device()
    assert dict(os.environ) == before


def test_cuda_13_gets_a_home_and_the_toolkit_is_untouched(install):
    root = install(13, CUDA_13)
    os.environ["use_nccl"] = "1"
    environment._choose_device()
    nvcc = Path(os.environ["nvcc_path"])
    home = nvcc.parents[1]
    assert (home / "lib64/libcublas.so").resolve() == root / "lib64/libcublas.so.8"
    assert "computeMode" in (home / "include/cuda_runtime.h").read_text()
    assert (root / "include/cuda_runtime.h").read_text() == "theirs"
    assert (os.environ["use_cutt"], os.environ["use_nccl"]) == ("0", "1")
    run = subprocess.run([nvcc, "a  b", "-std=c++14"], capture_output=True, text=True, check=True)
    assert run.stdout == "release 13.0 a  b -std=c++17\n"

    before = dict(os.environ)
    environment._choose_device()  # as a child process would
    assert dict(os.environ) == before


def test_another_toolkit_gets_another_cache(install):
    names = set()
    for libraries in (CUDA_13, [*CUDA_13, "nvrtc"]):
        install(13, libraries)
        with mock.patch.dict(os.environ):
            environment._choose_device()
            names.add(os.environ["cache_name"])
    assert len(names) == 2


@pytest.mark.parametrize(
    ("release", "libraries", "cause", "remedy"),
    [
        (13, ["cublas", "curand"], "lacks cudnn, cufft, cusparse", "cuda extra"),
        (14, CUDA_13, "driver runs CUDA 13 at most", "driver for CUDA 14"),
    ],
)
def test_an_unusable_gpu_is_explained(install, release, libraries, cause, remedy):
    install(release, libraries)
    with pytest.warns(UserWarning, match=f"{cause}.*{remedy}"):
        environment._choose_device()
    assert os.environ["nvcc_path"] == ""
    assert remedy in diagnosis._cuda(loaded=False).remedy
    assert cause in diagnosis.why_no_gpu()


@pytest.mark.parametrize(
    ("visible", "rank", "want"),
    [(None, 1, "GPU-b2"), ("4,2,7", 2, "7"), ("5", 3, "5"), ("4,2", 3, "2"), (None, 2, "GPU-a1")],
)
def test_each_rank_gets_its_own_gpu(install, visible, rank, want, recwarn):
    listing = install(13, CUDA_13) / "bin/nvidia-smi"
    listing.write_text("#!/bin/sh\necho 'GPU 0: H (UUID: GPU-a1)\nGPU 1: H (UUID: GPU-b2)'\n")
    listing.chmod(0o755)
    os.environ.update(OMPI_COMM_WORLD_SIZE="4", OMPI_COMM_WORLD_LOCAL_RANK=str(rank))
    os.environ.update({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    environment._choose_device()
    environment._choose_gpu()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == want
    assert bool(recwarn) == (want in ("2", "GPU-a1"))
