"""Jobs for Jittor's real GPU mode over a runtime that computes nothing. See `test_compile.py`.

Run as `python -m tests.cuda.dry_run LIBRARY JOB`. What a job returns is printed as JSON.
"""

import ctypes
import json
import sys

RUNTIME = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)  # before anything loads the real one

import jt_stream as js  # noqa: E402

# isort: split
import jittor as jt  # noqa: E402
import numpy as np  # noqa: E402
from jittor import nn  # noqa: E402

from jt_stream.kernels.launch import FLOATS, Written, allocate, launch  # noqa: E402
from tests.cuda import variants  # noqa: E402

SPILLING = """
struct Spill {
    static constexpr int THREADS = 256, RESIDENT = 8;
    double* numbers;
    DEVICE void run(I) const {
        double held[64];
        UNROLL for (int i = 0; i < 64; i++) held[i] = numbers[i * threadIdx.x];
        __syncthreads();
        UNROLL for (int i = 0; i < 64; i++) numbers[i + threadIdx.x] = held[i];
    }
};
void keep(const T*, I never, double* numbers) { launch(Spill{numbers}, never); }
"""


def counter(name):
    return ctypes.c_long.in_dll(RUNTIME, name).value


def libraries():
    return [
        name for name in ("cublas", "cudnn", "curand", "cufft", "cusparse") if getattr(jt, name)
    ]


def _compile(source, dtype):
    launch(
        source, "keep", dtype, jt.empty(1, FLOATS[dtype][1]), 0, Written(allocate((1,), "float64"))
    )


def without_spills():
    """Every kernel in every dtype compiles, and one that keeps an array in memory does not."""
    strict = " -Xptxas --warn-on-spills,--warn-on-local-memory-usage,--warning-as-error "
    jt.flags.nvcc_flags = jt.flags.nvcc_flags.replace(" -w ", " ") + strict
    jt.flags.use_parallel_op_compiler = 0
    for dtype in FLOATS:
        _compile(variants.all_in_one(dtype), dtype)
    try:
        _compile(SPILLING, "float32")
    except RuntimeError:
        return {"caught": True, "archs": list(jt.flags.cuda_archs)}
    return {"caught": False}


def stream():
    """One training step on a large uint8 image."""
    module = nn.Sequential(
        nn.Conv(3, 8, 3, 2, 1, bias=False),
        nn.Pool(3, 2, 1),
        nn.Conv(8, 8, 3, 2, 1, groups=8, bias=False),
    )
    rng = np.random.default_rng(0)
    for p in module.parameters():
        p.assign(jt.array(rng.normal(size=tuple(p.shape))))
    pixels = rng.integers(0, 256, (1, 3, 6000, 8000), np.uint8)
    streamed = js.Stream(module, 512)
    grads = jt.grad(streamed(pixels).sum(), module.parameters(), False)
    jt.sync(grads)
    plan = streamed.plan(pixels.shape)
    counts = ("launches", "bytes_to_device", "bytes_to_host", "device_bytes")
    found = {name: counter(name) for name in counts}

    try:
        js.Stream(module, 12000)(np.broadcast_to(np.uint8(0), (1, 3, 12000, 12000)))
    except MemoryError as error:
        found["refusal"] = str(error)
    return found | {
        "places": [grad.location() for grad in grads],
        "image": pixels.nbytes,
        "seams": plan.seam_bytes,
        "output": plan.output_bytes,
        "whole": plan.whole_image_bytes,
    }


if __name__ == "__main__":
    ctypes.c_int.in_dll(RUNTIME, "devices").value = 1
    jt.flags.use_cuda_host_allocator = 1  # as Jittor sets it when it starts with a card
    jt.flags.use_cuda = 1
    print(json.dumps(globals()[sys.argv[2]]()))
