"""Jittor starts on this machine's CUDA, compiles our kernels and runs its GPU mode, with no card.

The work is done in other processes, by `dry_run.py`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import jittor as jt
import pytest

from jt_stream.kernels import launch, pixels
from jt_stream.kernels.cuda.vectors import VECTORS
from jt_stream.runtime import machine, toolkit

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    found = toolkit.find()
    if found is None or found.release < toolkit.FIRST_ADAPTED:
        pytest.skip("there is no nvcc of CUDA 13 or later")
    if problem := toolkit.library_problem(found):
        pytest.skip(f"{problem.cause}: {problem.mend}")
    folder = tmp_path_factory.mktemp("no_card")
    for name in (f"libcudart.so.{found.release}", f"libcublas.so.{found.release}", "libcudnn.so.9"):
        (folder / "symbols").write_text(f"{name} {{ global: *; }};")
        linking = f"-Wl,-Bsymbolic,-soname,{name},--version-script={folder / 'symbols'}"
        build = [machine.compiler(), "-shared", "-fPIC", linking, ROOT / "tests/rig/no_card.cpp"]
        subprocess.run([*build, "-o", folder / name], check=True)

    def run(job, archs):
        # Host code is not optimised, which halves the time for Jittor's core. Device code is.
        settings = {"nvcc_path": str(found.nvcc), "cuda_archs": archs, "cc_flags": " -O0 "}
        settings |= {"use_mkl": "0", "cache_name": "dry_run/default"}
        settings["cc_path"] = jt.flags.cc_path  # with precompiled headers
        command = [sys.executable, "-m", "tests.cuda.dry_run", folder, job]
        done = subprocess.run(
            command,
            cwd=ROOT,
            env=os.environ | settings,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
        return json.loads(done.stdout.splitlines()[-1])

    return run


def test_jittor_starts_with_all_its_libraries(dry_run):
    assert dry_run("libraries", "90") == ["cublas", "cudnn", "curand", "cufft", "cusparse"]


def test_every_kernel_compiles_for_sm_80_and_sm_90_with_no_spills(dry_run):
    assert dry_run("without_spills", "80 90") == {"caught": True, "archs": [80, 90]}


@pytest.mark.parametrize("norms", ["frozen", pytest.param("live", marks=pytest.mark.slow)])
def test_only_the_image_crosses_the_bus_and_the_host_does_not_wait(dry_run, norms):
    steps = dry_run(f"{norms}_steps", "90")
    found = steps["ResNet-18"]
    assert found["tiles"] >= 4 and found["bytes_to_host"] == 0
    assert 0 <= found["bytes_to_device"] - 2 * found["image"] <= found["parameters"]
    assert {own["synchronisations"] for own in steps.values()} == {0}
    assert found["library_calls"] >= 3 * 19 * found["tiles"] / 2
    assert found["own_launches"] > 3 * found["library_calls"]
    assert found["peak"] < 4e9


@pytest.mark.slow
def test_no_float64_or_tf32_goes_through_jittors_library_calls(dry_run):
    assert dry_run("exact_products", "90") == {"stock": 1, "check": 0}


def test_our_flags_give_the_code_that_nvcc_makes_without_fast_math(dry_run, tmp_path):
    def ptx(*flags):
        command = [toolkit.find().nvcc, "-ptx", *flags, tmp_path / "a.cu", "-o", "-"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    calls = "activate(x, x, 0, 0, 0, e), standardise(x, x, 0, 1, 1, e, 0)"
    source = (
        f"{VECTORS}{pixels.ACTIVATE}{pixels.STANDARDISE} void f(Map x, Epilogue e) {{{calls};}}"
    )
    unit = launch.translation_unit(source, "float32", "f(*(Map*)reads, *(Epilogue*)writes)", True)
    (tmp_path / "a.cu").write_text(unit + "void* kept = (void*)jts::run;")
    plain = ptx()
    assert ptx("--use_fast_math") != plain
    assert ptx("--use_fast_math", *launch.NVCC_FLAGS.split()) == plain
