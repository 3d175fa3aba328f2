"""Checks the tools and packages that Jittor needs, without starting Jittor."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from .launcher import under_mpirun

PYTHON = f"python3.{sys.version_info.minor}"


class Problem(NamedTuple):
    cause: str
    remedy: str


def compiler() -> str | None:
    default = "clang++" if sys.platform == "darwin" else "g++"
    return shutil.which(os.environ.get("cc_path") or default)


def output_of(*command: str) -> str:
    """Return a command's standard output, or "" if the command cannot be run."""
    try:
        return subprocess.run(command, capture_output=True, text=True, input="", check=False).stdout
    except OSError:
        return ""


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def python_config_known_to_jittor() -> Path | None:
    """Return the `python3.x-config` that Jittor finds by itself, searching in Jittor's order."""
    beside = Path(sys.executable).parent
    places = (
        os.environ.get("python_config_path", ""),
        beside / f"{PYTHON}-config",
        f"{sys.executable}-config",
        f"/usr/bin/{PYTHON}-config",
        f"/usr/local/bin/{PYTHON}-config",
        beside / "python3-config",
    )
    return next((Path(place) for place in places if Path(place).is_file()), None)


def python_config_of_base() -> Path | None:
    """Return the `python3.x-config` of the Python that this virtual environment was made from."""
    path = Path(sysconfig.get_config_var("BINDIR"), f"{PYTHON}-config")
    return path if path.is_file() else None


def fatal_problems() -> list[Problem]:
    """Return everything that would stop Jittor from building, or make its results wrong."""
    problems = []
    numpy = version_of("numpy")
    if numpy is None or int(numpy.split(".")[0]) >= 2:
        cause = f"Jittor needs NumPy 1.x and silently corrupts arrays under NumPy 2; found {numpy}"
        problems.append(Problem(cause, 'run `pip install "numpy<2"`'))
    if sys.version_info >= (3, 13):
        problems.append(
            Problem("Jittor cannot load ops on Python 3.13 or later", "use 3.11 or 3.12")
        )
    if compiler() is None:
        remedy = "install g++ (`apt install g++`), or point cc_path at a C++ compiler"
        problems.append(Problem("no C++ compiler was found", remedy))
    if python_config_known_to_jittor() is None:
        remedy = f"install Python's headers (`apt install {PYTHON}-dev`), or set python_config_path"
        problems.append(Problem(f"{PYTHON}-config was not found", remedy))
    has_mpi = os.environ.get("use_mpi", "1") == "1" and shutil.which(
        os.environ.get("mpicc_path", "mpicc")
    )
    if under_mpirun() and not has_mpi:
        remedy = "install its headers (`apt install libopenmpi-dev`), and leave use_mpi unset"
        problems.append(Problem("this runs under mpirun, and Jittor is without Open MPI", remedy))
    return problems


def cache_home() -> Path:
    """Return the folder for files that jt_stream keeps between runs and can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "jt_stream"
