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

from jt_stream.runtime import machine, toolkit

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    found = toolkit.find()
    if found is None or found.release < toolkit.FIRST_ADAPTED:
        pytest.skip("there is no nvcc of CUDA 13 or later")
    if problem := toolkit.library_problem(found):
        pytest.skip(f"{problem.cause}: {problem.mend}")
    folder, name = tmp_path_factory.mktemp("no_card"), f"libcudart.so.{found.release}"
    (folder / "symbols").write_text(f"{name} {{ global: *; }};")
    linking = f"-Wl,-soname,{name},--version-script={folder / 'symbols'}"
    build = [machine.compiler(), "-shared", "-fPIC", linking, ROOT / "tests/rig/no_card.cpp"]
    subprocess.run([*build, "-o", folder / name], check=True)

    def run(job, archs):
        # Host code is not optimised, which halves the time for Jittor's core. Device code is.
        settings = {"nvcc_path": str(found.nvcc), "cuda_archs": archs, "cc_flags": " -O0 "}
        settings |= {"use_mkl": "0", "cache_name": "dry_run/default"}
        settings["cc_path"] = jt.flags.cc_path  # with precompiled headers
        command = [sys.executable, "-m", "tests.cuda.dry_run", folder / name, job]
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


def test_a_streamed_step_keeps_the_image_and_the_seams_on_the_host(dry_run):
    found = dry_run("stream", "90")
    assert found["launches"] > 1000
    assert found["places"] == ["device", "device"]
    assert found["device_bytes"] < found["whole"] / 20
    # The pixels cross twice, as bytes. Seams do too, and their gradients once.
    # The output is assembled on the host, and with its gradient makes four crossings.
    moved = 2 * found["image"] + 3 * found["seams"] + 4 * found["output"]
    assert 0.99 * moved < found["bytes_to_device"] < 1.02 * moved
    assert "the GPU has 1.1 GB" in found["refusal"]
