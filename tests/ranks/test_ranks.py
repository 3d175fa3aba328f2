"""Jobs of several processes, under Open MPI."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from jt_stream.cli.main import main
from jt_stream.study.run.folder import Folder
from tests.study.commands import OWN, run

pytestmark = pytest.mark.skipif(not shutil.which("mpicc"), reason="Open MPI is not installed")
ROOT = Path(__file__).parents[2]
FLAGS = "--weights", "none", "--norms", "frozen", "--mask", "tissue", "--epochs", "1"
FLAGS += "--batch", "3", "--tile", "96", "--checkpoint-every", "0"
#: Runs a command in which rank 1 fails at its first image of the second epoch.
FAILING = """
import sys
import jt_stream as js
import jittor as jt
from jt_stream.cli.main import main
from jt_stream.study.run.folder import Folder

def failing(*arguments, stock=js.Stream.__call__, **settings):
    out = Folder(sys.argv[sys.argv.index("--out") + 1])
    if jt.rank and out.has("last.safetensors") and out.load("last.safetensors")[1]["epoch"]:
        open("a slide that has gone")
    return stock(*arguments, **settings)

js.Stream.__call__ = failing
sys.exit(main())
"""


def mpirun(count, *arguments):
    options = ["--oversubscribe", "--bind-to", "none", "--timeout", "300", "-np", str(count)]
    options += ["--allow-run-as-root"] * (os.geteuid() == 0)
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    settings = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(paths)}
    settings["use_parallel_op_compiler"] = "0"  # it sleeps under a lock that the ranks share
    line = ["mpirun", *options, sys.executable, *map(str, arguments)]
    return subprocess.run(line, env=os.environ | settings, text=True, capture_output=True)


def test_ranks_share_an_image_and_one_that_fails_ends_the_job():
    job = mpirun(3, Path(__file__).with_name("blocks.py"))
    assert "ZeroDivisionError: all is well" in job.stderr and job.returncode == 1, job.stderr


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("if jt.rank: raise SystemExit(3)", 3),
        ("with contextlib.suppress(SystemExit): sys.exit(2)", 0),
    ],
    ids=["raised", "caught"],
)
def test_the_job_ends_with_a_ranks_real_status(ending, status):
    start = "import contextlib, sys, jt_stream, jittor as jt"
    job = mpirun(2, "-c", f"{start}\n{ending}\njt.mpi.mpi_barrier()")
    assert job.returncode == status, job.stderr


@pytest.fixture
def table(tmp_path, rng):
    """Slides of unequal sizes: steps of 3 and of 1, one to validate, and one of plain glass."""
    lines = ["file,label,split"]
    for i, side in enumerate((64, 200, 70, 96, 80, 64)):
        pixels = np.full((side, side + 30, 3), 240, np.uint8)
        pixels[: 40 * (i < 5), 10:60] = rng.integers(0, 200, (40 * (i < 5), 50, 3))
        PIL.Image.fromarray(pixels).save(tmp_path / f"{i}.png")
        lines.append(f"{i}.png,{i % 2},{'validation' if i == 4 else 'train'}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    return tmp_path / "labels.csv"


def test_two_ranks_train_as_one_process_does(table, capsys):
    alone, shared = Folder(table.with_name("alone")), Folder(table.with_name("shared"))
    assert main(["train", str(table), "--out", str(alone.path), *FLAGS]) == 0
    assert "all background: 5.png (row 7)" in capsys.readouterr().err
    job = mpirun(2, "-m", "jt_stream", "train", table, "--out", shared.path, *FLAGS)
    assert job.returncode == 0 and job.stdout.count("epoch 1/1") == 1, job.stderr
    (want, progress), (got, reached) = (own.load("last.safetensors") for own in (alone, shared))
    assert reached["history"][0] == pytest.approx(progress["history"][0], 1e-3, nan_ok=True)
    for name in (name for name in want if name.startswith("optimizer.m.")):
        assert np.linalg.norm(got[name] - want[name]) <= 1e-3 * np.linalg.norm(want[name]), name
    assert "5.png,background" in (shared.path / "split.csv").read_text()
    assert main(["predict", str(shared.path), str(table.with_name("5.png"))]) == 1
    assert "all background" in (shared.path / "predictions.csv").read_text()


def test_a_rank_that_fails_leaves_the_last_checkpoint(table):
    out, model = Folder(table.with_name("run")), ("--model", f"{OWN}:features")
    command = "train", table, "--out", out.path, *model
    job = mpirun(2, "-c", FAILING, *command, "--epochs", 3, "--batch", 3, "--tile", 96)
    assert job.returncode == 1 and "a slide that has gone" in job.stderr, job.stderr
    assert out.load("last.safetensors")[1]["epoch"] == 1
    assert run(*command, "--resume") == 0
    assert out.load("last.safetensors")[1]["epoch"] == 3
