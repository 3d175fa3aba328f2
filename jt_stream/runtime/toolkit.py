"""Finds the CUDA toolkit, and checks whether Jittor can use it."""

from __future__ import annotations

import ctypes
import glob
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from .machine import Problem, output_of

#: The first CUDA release that needs `cuda_home.py`. Stock Jittor works with earlier ones.
FIRST_ADAPTED = 13
EXTRA_REMEDY = 'install jt_stream with its cuda extra (`pip install ".[cuda]"` in its folder)'


class Toolkit(NamedTuple):
    nvcc: Path
    release: int
    root: Path

    @property
    def homes(self) -> list[Path]:
        """The folders that hold `include` and `lib*`: the toolkit, and then NVIDIA's wheels."""
        spec = importlib.util.find_spec("nvidia")
        wheels = spec.submodule_search_locations or [] if spec else []
        names = f"cu{self.release}", "cudnn"
        return [self.root, *(Path(folder, name) for folder in wheels for name in names)]

    def has(self, pattern: str) -> bool:
        return any(any(home.glob(pattern)) for home in self.homes)


def has_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and bool(glob.glob("/dev/nvidia[0-9]*") or glob.glob("/dev/dxg"))


def visible_gpus() -> list[str]:
    """Return the GPUs' ids for CUDA_VISIBLE_DEVICES. Asking CUDA would freeze that variable."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return named.replace(",", " ").split()
    return re.findall("GPU-[-0-9a-f]+", output_of("nvidia-smi", "--list-gpus"))


def jittor_has_its_own() -> bool:
    """Return whether `jittor_utils.install_cuda` installed a toolkit, which Jittor prefers."""
    return (Path(os.environ.get("JITTOR_HOME") or Path.home()) / ".cache/jittor/jtcuda").is_dir()


def find() -> Toolkit | None:
    """Return the toolkit that `nvcc_path` names, or else the one that Jittor would take."""
    usual = ("nvcc", "/usr/local/cuda/bin/nvcc", "/opt/cuda/bin/nvcc")
    places = [os.environ["nvcc_path"]] if os.environ.get("nvcc_path") else usual
    nvcc = next(filter(None, map(shutil.which, places)), None)
    release = re.search(r"release (\d+)", output_of(nvcc, "--version")) if nvcc else None
    if not nvcc or not release:
        return None
    # The nvcc on PATH is often a link or a script, so ask it where it lives.
    command = [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]
    steps = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    top = re.search(r"^#\$ TOP=(.+)$", steps, re.MULTILINE)
    root = Path(top[1]).resolve() if top else Path(nvcc).resolve().parent.parent
    return Toolkit(Path(nvcc), int(release[1]), root)


def driver_release() -> int:
    """Return the newest major CUDA release that the driver supports, or 0 without a driver."""
    version = ctypes.c_int(0)
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000


def problem(toolkit: Toolkit | None) -> Problem | None:
    """Return why Jittor cannot use this machine's GPU, or None if no problem is known."""
    if toolkit is None:
        return Problem("nvcc was not found", "install the CUDA 13 toolkit and put nvcc on PATH")
    driver = driver_release()
    if driver < toolkit.release:
        found = f"runs CUDA {driver} at most" if driver else "library, libcuda.so.1, is missing"
        remedy = f"install an NVIDIA driver for CUDA {toolkit.release}"
        return Problem(f"the driver {found}", remedy)
    return library_problem(toolkit)


def library_problem(toolkit: Toolkit) -> Problem | None:
    """Return a problem if a CUDA library that Jittor needs is missing, or else None."""
    without_cudnn = os.environ.get("conv_opt", "0") != "0"
    if toolkit.release >= FIRST_ADAPTED:
        names = ["cublas", "curand", *([] if without_cudnn else ["cudnn", "cufft", "cusparse"])]
        missing = [
            name
            for name in names
            if not (toolkit.has(f"lib*/lib{name}.so*") and toolkit.has(f"include/{name}.h"))
        ]
        return Problem(f"CUDA lacks {', '.join(missing)}", EXTRA_REMEDY) if missing else None
    root = toolkit.root
    folders = (f"{root}/lib*", f"{root}/targets/*/lib", "/usr/lib*", "/usr/lib/*-linux-gnu")
    if without_cudnn or any(glob.glob(f"{folder}/libcudnn.so.[78]*") for folder in folders):
        return None
    remedy = "install cuDNN 8, or move to CUDA 13, or do without cuDNN by setting conv_opt=1"
    return Problem(f"Jittor on CUDA {toolkit.release} needs cuDNN 8, which was not found", remedy)
