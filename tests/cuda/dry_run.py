"""Jobs for Jittor's real GPU mode over a runtime that computes nothing. See `test_compile.py`.

Run as `python -m tests.cuda.dry_run FOLDER JOB [ARGUMENT...]`. The job's result is printed as JSON.
"""

import ctypes
import json
import math
import sys
from pathlib import Path
from unittest import mock

# Before anything loads the real ones, which then supply the calls that these lack.
STAND_INS = [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in Path(sys.argv[1]).glob("lib*")]

import jt_stream as js  # noqa: E402
from jt_stream.runtime import toolkit  # noqa: E402

for name in ("libcublas.so.*", "libcudnn.so.9"):
    found = (path for home in toolkit.find().homes for path in home.glob(f"lib*/{name}"))
    ctypes.CDLL(next(found), ctypes.RTLD_GLOBAL)

# isort: split
import jittor as jt  # noqa: E402
import numpy as np  # noqa: E402
from jittor import models, nn  # noqa: E402

from jt_stream.kernels.calls.launch import FLOATS, Written, allocate, launch  # noqa: E402
from tests.cuda import variants  # noqa: E402

COUNTERS = (
    *("launches", "own_launches", "library_calls", "inexact_calls"),
    *("bytes_to_device", "bytes_to_host", "synchronisations"),
)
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
    return sum(ctypes.c_long.in_dll(library, name).value for library in STAND_INS)


def counts(work):
    before = {name: counter(name) for name in COUNTERS}
    work()
    return {name: counter(name) - count for name, count in before.items()}


def libraries():
    return [
        name for name in ("cublas", "cudnn", "curand", "cufft", "cusparse") if getattr(jt, name)
    ]


def _compile(source, dtype):
    launch(
        source, "keep", dtype, jt.empty(1, FLOATS[dtype][1]), 0, Written(allocate((1,), "float64"))
    )


def without_spills(*dtypes):
    """Every kernel in these dtypes compiles, and one that keeps an array in memory does not."""
    with jt.flag_scope(use_cuda=0):
        kernels = [kernel for dtype in dtypes for kernel in variants.every_kernel(dtype)]
    strict = " -Xptxas --warn-on-spills,--warn-on-local-memory-usage,--warning-as-error "
    jt.flags.nvcc_flags = jt.flags.nvcc_flags.replace(" -w ", " ") + strict
    jt.flags.use_parallel_op_compiler = 0
    for dtype, source in variants.all_in_one(kernels).items():
        _compile(source, dtype)
    try:
        _compile(SPILLING, "float32")
    except RuntimeError:
        return {"caught": True, "archs": list(jt.flags.cuda_archs)}
    return {"caught": False}


def without_chance():
    """Replace `jt.random` while layers are built, since there is no stand-in for cuRAND."""
    return mock.patch.object(jt, "random", lambda shape, *_, **__: jt.array(np.ones(tuple(shape))))


def resnet(blocks):
    with jt.flag_scope(use_cuda=0), without_chance():
        return models.ResNet(models.resnet.BasicBlock, blocks, num_classes=10)


def step(module, side, **settings):
    """Count the work of a third training step, and add the sizes that should bound it."""
    pixels = np.broadcast_to(np.uint8(7), (1, 3, side, side))
    stream = js.Stream(module, **settings)
    parameters = [p for p in module.parameters() if not p.is_stop_grad()]

    def train():
        jt.sync(grads := jt.grad(stream(pixels).sum(), parameters, False))
        assert {grad.location() for grad in grads} == {"device"}

    train(), train()
    plan = stream.plan(pixels.shape)
    sizes = {"image": pixels.nbytes, "parameters": sum(p.nbytes for p in parameters)}
    return counts(train) | sizes | {"tiles": math.prod(plan.tiles), "peak": counter("device_bytes")}


def frozen_steps():
    deep, shallow = (js.freeze_norm_stats(resnet([n] * 4)) for n in (2, 1))
    return {
        "ResNet-18": step(deep, 8192, memory="4GB", dtype="bfloat16"),
        "ResNet-10": step(shallow, 8192, memory="4GB", dtype="bfloat16"),
        "small tiles": step(shallow, 8192, tile=1024, dtype="bfloat16"),
    }


def live_steps():
    settings = {"tile": 1024, "memory": "4GB", "dtype": "bfloat16"}
    return {f"ResNet-{8 * n + 2}": step(resnet([n] * 4), 3000, **settings) for n in (2, 1)}


def exact_products():
    """Count how often Jittor's own cuDNN and cuBLAS calls would lose precision."""

    with jt.flag_scope(use_cuda=0), without_chance():
        layers = nn.Conv(3, 3, 1, bias=False), nn.Flatten(), nn.Linear(3, 2, bias=False)
    module = nn.Sequential(lambda x: x.mean([2, 3], keepdims=True), *layers)
    wide = jt.array(np.ones((2, 3)), "float64")
    return {
        "stock": counts(lambda: nn.matmul_transpose(wide, wide).sync())["inexact_calls"],
        "check": counts(lambda: js.check(module, (1, 3, 20, 24)))["inexact_calls"],
    }


if __name__ == "__main__":
    for library in STAND_INS:
        ctypes.c_int.in_dll(library, "devices").value = 1
    jt.flags.use_cuda_host_allocator = 1  # as Jittor sets it when it starts with a GPU
    jt.flags.use_cuda = 1
    print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
