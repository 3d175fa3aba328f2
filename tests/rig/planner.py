"""Asks the real cuDNN for our plans, as an H100 or an A100 would get them. It needs no GPU."""

import ctypes
import importlib.util
import json
import subprocess
from pathlib import Path

import jittor as jt

from jt_stream.kernels.convolution.cudnn import Problem
from jt_stream.kernels.cuda.cudnn_plans import PLANS, PROBLEM
from jt_stream.runtime import toolkit

#: NVIDIA's published figures for the two GPUs, under the names that cuDNN reads.
_SHARED = {
    **{"warpSize": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxCtasPerSM": 32},
    **{"regsPerBlock": 2**16, "maxRegistersPerSM": 2**16, "maxSharedMemoryPerBlock": 48 << 10},
    **{"reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0},
    **{"maxBlockSize": [1024, 1024, 64], "maxGridSize": [2**31 - 1, 65535, 65535]},
    **{"totalGlobalMem": 80 << 30, "memoryBusWidth": 5120, "supportCoopLaunch": 1},
    **{"pciDeviceId": 0, "cudaDeviceId": 0, "isTccDriver": 0, "driverVer": 13000},
}
_DIFFERING = {
    "deviceName": ("NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"),
    "deviceVer": (900, 800),
    "multiProcessorCount": (132, 108),
    "maxSharedMemoryPerBlockOptin": (227 << 10, 163 << 10),
    "l2CacheSize": (50 << 20, 40 << 20),
    "smClockRateKHz": (1_980_000, 1_410_000),
    "memClockRateKHz": (2_619_000, 1_593_000),
}
GPUS = {
    name: json.dumps(_SHARED | {key: values[i] for key, values in _DIFFERING.items()}).encode()
    for i, name in enumerate(("H100", "A100"))
}


def library_home():
    """Return the folder of NVIDIA's cuDNN wheel, if it and CUDA's headers are installed."""
    found = toolkit.find() and importlib.util.find_spec("nvidia")
    found = found and importlib.util.find_spec("nvidia.cudnn")
    return found and Path(found.submodule_search_locations[0])


def problem_of(numbers):
    """Rebuild a `Problem` from the numbers that a kernel call passes."""
    sizes = (numbers[start : start + 3] for start in range(9, 30, 3))
    return Problem(*numbers[:9], *sizes, *numbers[30:])


class Planner:
    def __init__(self, folder):
        home, source = library_home(), folder / "planner.cpp"
        own = Path(__file__).with_suffix(".cpp").read_text()
        source.write_text(f"#include <cstdint>\ntypedef int64_t I;{PROBLEM}{PLANS}{own}")
        flags = "-shared", "-fPIC", f"-I{home}/include", f"-I{toolkit.find().root}/include"
        linking = home / "lib/libcudnn.so.9", f"-Wl,-rpath,{home}/lib", "-o", folder / "planner.so"
        subprocess.run([jt.flags.cc_path, *flags, source, *linking], check=True)
        self._ask = ctypes.CDLL(folder / "planner.so").workspace_for
        self._ask.restype = ctypes.c_int64

    def workspace(self, gpu, problem, room):
        """Return the workspace of cuDNN's plan in bytes, or None if it has no plan."""
        numbers = (ctypes.c_int64 * len(problem.numbers))(*problem.numbers)
        found = self._ask(GPUS[gpu], numbers, ctypes.c_int64(room))
        return None if found < 0 else found
