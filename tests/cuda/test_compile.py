"""Jittor starts on this machine's CUDA, compiles our kernels and runs its GPU mode, with no GPU.

The work is done in other processes, by `dry_run.py`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import jittor as jt
import numpy as np
import pytest

import jt_stream as js
from jt_stream.kernels.calls import launch
from jt_stream.runtime import machine, toolkit
from tests.cuda import variants
from tests.stream.test_expressions import SMOOTH, smooth_functions

ROOT = Path(__file__).parents[2]
OTHER_DTYPES = "float32", "float16", "float64"


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    found = toolkit.find()
    if found is None or found.release < toolkit.FIRST_ADAPTED:
        pytest.skip("there is no nvcc of CUDA 13 or later")
    if problem := toolkit.library_problem(found):
        pytest.skip(f"{problem.cause}: {problem.remedy}")
    folder = tmp_path_factory.mktemp("no_gpu")
    for name in (f"libcudart.so.{found.release}", f"libcublas.so.{found.release}", "libcudnn.so.9"):
        (folder / "symbols").write_text(f"{name} {{ global: *; }};")
        linking = f"-Wl,-Bsymbolic,-soname,{name},--version-script={folder / 'symbols'}"
        build = [machine.compiler(), "-shared", "-fPIC", linking, ROOT / "tests/rig/no_gpu.cpp"]
        subprocess.run([*build, "-o", folder / name], check=True)

    def run(job, archs, *arguments):
        # Host code is not optimised, which halves the time for Jittor's core. Device code is.
        settings = {"nvcc_path": str(found.nvcc), "cuda_archs": archs, "cc_flags": " -O0 "}
        settings |= {"use_mkl": "0", "cache_name": "dry_run/default"}
        settings["cc_path"] = jt.flags.cc_path  # with precompiled headers
        command = [sys.executable, "-m", "tests.cuda.dry_run", folder, job, *arguments]
        options = {"cwd": ROOT, "env": os.environ | settings, "capture_output": True, "text": True}
        done = subprocess.run(command, check=False, **options)
        if "jit_utils updated" in done.stderr:  # an earlier toolchain built the cache
            done = subprocess.run(command, check=False, **options)
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
        return json.loads(done.stdout.splitlines()[-1])

    return run


def test_jittor_starts_with_all_its_libraries(dry_run):
    assert dry_run("libraries", "90") == ["cublas", "cudnn", "curand", "cufft", "cusparse"]


@pytest.mark.parametrize(
    "dtype", ["bfloat16", *(pytest.param(own, marks=pytest.mark.slow) for own in OTHER_DTYPES)]
)
def test_every_kernel_compiles_for_sm_80_and_sm_90_with_no_spills(dry_run, dtype):
    assert dry_run("without_spills", "80 90", dtype) == {"caught": True, "archs": [80, 90]}


@pytest.mark.slow
@pytest.mark.parametrize("norms", ["frozen", "live"])
def test_only_the_image_is_transferred_and_the_host_does_not_wait(dry_run, norms):
    steps = dry_run(f"{norms}_steps", "90")
    found = steps["ResNet-18"]
    assert found["tiles"] >= 4 and found["bytes_to_host"] == 0
    assert 0 <= found["bytes_to_device"] - found["image"] <= found["parameters"]
    assert {own["synchronisations"] for own in steps.values()} == {0}
    assert found["library_calls"] >= 3 * 19 * found["tiles"] / 2
    assert 0 < found["own_launches"] < 3 * found["library_calls"]
    assert found["peak"] < 4e9


@pytest.mark.slow
def test_no_float64_or_tf32_goes_through_jittors_library_calls(dry_run):
    assert dry_run("exact_products", "90") == {"stock": 1, "check": 0}


def test_our_flags_give_the_code_that_nvcc_makes_without_fast_math(dry_run, tmp_path):
    def ptx(*flags):
        command = [toolkit.find().nvcc, "-ptx", *flags, tmp_path / "a.cu", "-o", "-"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    module = jt.nn.Sequential(lambda x: smooth_functions(jt, x, [1.5] * (len(SMOOTH) + 4)))
    kernels = variants.kernels_of(lambda: js.Stream(module)(np.zeros((1, 3, 9, 9), np.float32)))
    source = variants.all_in_one(kernels)["float32"]
    unit = launch.translation_unit(source, "float32", "none(reads, numbers)", True)
    (tmp_path / "a.cu").write_text(unit + "void* kept = (void*)jts::run;")
    plain = ptx()
    assert ptx("--use_fast_math") != plain
    assert ptx("--use_fast_math", *launch.NVCC_FLAGS.split()) == plain
