import os
import re
import subprocess
import sys
from unittest import mock

import jittor  # noqa: F401  (so that the core is compiled before any child process needs it)
import numpy as np
import pytest

import jt_stream as js
from jt_stream.cli.demo.stripes import striped_image
from jt_stream.cli.main import main


def command(*arguments, **settings):
    line = [sys.executable, "-m", "jt_stream", *map(str, arguments)]
    return subprocess.run(
        line, env=os.environ | settings, capture_output=True, text=True, check=False
    )


def figures(pattern, text):
    return [float(found) for found in re.findall(pattern, text)]


def test_doctor_on_a_healthy_machine():
    run = command("doctor")
    assert run.returncode == 0, run.stdout
    for pattern in (
        r"compiler .*\d",
        r"vector width +\d+ bits",
        r"threads +\d",
        "Jittor +starts",
        "oneDNN +on",
        "CUDA +",
    ):
        assert re.search(pattern, run.stdout)


def test_doctor_gives_remedies_when_jittor_cannot_start():
    run = command("doctor", cc_path="/no/such/g++", use_mkl="0", OMP_NUM_THREADS="9999")
    assert run.returncode == 1
    for remedy in ("install g++", "unset use_mkl", "set OMP_NUM_THREADS"):
        assert f"to fix: {remedy}" in run.stdout


def test_help_needs_no_compiler():
    assert "doctor" in command("--help", cc_path="/no/such/g++").stdout


def test_a_missing_image_is_one_line(tmp_path):
    run = command("demo", "--image", tmp_path / "gone.svs")
    assert run.returncode == 1
    assert "gone.svs" in run.stderr and run.stderr.count("\n") == 1


def test_a_gpu_that_is_not_there_is_one_line():
    run = command("demo", "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    assert run.returncode == 1
    assert "no NVIDIA GPU is visible" in run.stderr and run.stderr.count("\n") == 1


def test_jittors_log_shows_only_when_asked_for(tmp_path):
    (tmp_path / "model.py").write_text(
        """
import os, numpy, jittor
os.write(2, b"\\nCompiling Operators(1/2)\\rCompiling Operators(2/2)\\r\\n[e 1229 failed\\n")
(jittor.ones(3).exp() * 2).sync()
assert numpy.float32(1e-30) * numpy.float32(1e-10) > 0, "subnormals are flushed"
"""
    )
    quiet, verbose = (command("check", f"{tmp_path}/model.py:Net", *v) for v in ([], ["--verbose"]))
    compiling, error, refusal = quiet.stderr.splitlines()
    assert "compiling" in compiling and "failed" in error and "has no Net" in refusal
    assert not quiet.stdout and "[i " in verbose.stderr and "Operators" in verbose.stderr


def test_running_out_of_memory_is_said(monkeypatch, capsys):
    monkeypatch.setattr("jt_stream.images.open_image", mock.Mock(side_effect=MemoryError))
    assert main(["demo", "--image", "a.png"]) == 1
    assert "jt-stream: out of memory" in capsys.readouterr().err


def test_bad_numbers_are_usage_errors(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--steps", "0"])
    assert "--steps: must be from 1" in capsys.readouterr().err


def test_halving_the_resolution_erases_the_label():
    for seed in (0, 1):
        image, label = striped_image(240, seed)
        full = image[0, 0].astype(float)
        for pixels, visible in ((full, True), (full.reshape(120, 2, 120, 2).mean((1, 3)), False)):
            down, across = (
                abs(pixels[1:] - pixels[:-1]).mean(),
                abs(pixels[:, 1:] - pixels[:, :-1]).mean(),
            )
            assert ((across - down) * (2 * label - 1) > 1.5) == visible


def test_demo_learns(capsys):
    assert main(["demo", "--size", "256", "--tile", "96"]) == 0
    text = capsys.readouterr().out
    losses = figures(r"loss ([\d.]+)", text)
    assert losses[-1] < losses[0] / 4
    assert figures(r"accuracy +(\d+)%", text)[0] >= 90
    assert figures(r"gradient error +(\S+)", text)[0] < 1e-4


def test_demo_on_a_part_of_the_real_slide(slide_path, tmp_path, capsys):
    part = js.open_image(slide_path).read(700, 700, 400, 500)
    np.save(path := tmp_path / "part.npy", part.transpose(1, 2, 0))
    assert main(["demo", "--image", str(path), "--steps", "8", "--tile", "256"]) == 0
    text = capsys.readouterr().out
    losses = figures(r"loss ([\d.]+)", text)
    assert losses[-1] < losses[0] / 2
    assert figures(r"gradient error +(\S+)", text)[0] < 1e-3
