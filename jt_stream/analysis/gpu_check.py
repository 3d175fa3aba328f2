"""Runs each kernel family and a streamed step on the GPU, and compares them with the CPU."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jittor as jt
import numpy as np
from jittor import nn

from ..kernels.convolution import cudnn_trials
from ..kernels.convolution.methods import method_for
from ..ops.arguments import geometry
from ..ops.convolution import convolve
from ..ops.depthwise import depthwise_conv3d
from ..ops.function import cast, from_numpy, trainable
from ..ops.max_pool import max_pool2d
from ..stream.module import Stream

#: Bounds on the relative L2 error. A half type rounds the filters and each layer's output.
TOLERANCES = {"float32": 1e-4, "float16": 2**-7, "bfloat16": 2**-4}
#: The sides of the maps on which errors, and times, are measured.
SIDES = 67, 1024
CHANNELS = 32

#: A job takes a dtype and a side, and returns a function that runs it and its kernels' name.
Job = Callable[[str, int], tuple[Callable[[], Sequence[jt.Var]], str]]
Scope = Callable[[], contextlib.AbstractContextManager[Any]]


class Row(NamedTuple):
    """The outcome of one job in one dtype."""

    job: str
    dtype: str
    kernels: str = ""
    error: float = np.nan
    seconds: float = np.nan
    #: The error's text, if the job did not finish.
    failure: str = ""

    @property
    def agrees(self) -> bool:
        return self.error <= TOLERANCES[self.dtype]


def _noise(dtype: str, *shape: int) -> jt.Var:
    """Return random multiples of 1/32, which every dtype holds exactly."""
    values = np.random.default_rng(shape).integers(-64, 65, shape, np.int8) / np.float32(32)
    return cast(from_numpy(values, "float32"), dtype).sync().detach()


def _passes(run: Callable[[], jt.Var], targets: Sequence[jt.Var]) -> Callable[[], list[jt.Var]]:
    """Return a function that runs forward and backward, and gives the output and gradients."""
    first = run()
    upstream = _noise(str(first.dtype), *first.shape)

    def passes() -> list[jt.Var]:
        y = run()
        return [y, *jt.grad((y * upstream).sum(), list(targets))]

    return passes


def _convolution(kernel: int, stride: int, groups: int, dtype: str, side: int) -> Any:
    x = _noise(dtype, 1, CHANNELS, side, side + 3)
    weight = _noise(_wide(dtype), CHANNELS, CHANNELS // groups, kernel, kernel)
    shape = geometry(x, kernel, stride, kernel // 2, 1)
    method = method_for(shape.window, groups, CHANNELS, (1, CHANNELS, *shape.size), dtype)
    kernels = "cuDNN" if method == "library" else "ours"
    return _passes(lambda: convolve(x, weight, None, groups, shape), [x, weight]), kernels


def _depthwise_3d(dtype: str, side: int) -> Any:
    x = _noise(dtype, 1, CHANNELS, 16, side // 4, side // 4 + 3)
    weight = _noise(_wide(dtype), CHANNELS, 1, 3, 3, 3)
    return _passes(lambda: depthwise_conv3d(x, weight, padding=1), [x, weight]), "ours"


def _blank(dtype: str, side: int) -> Any:
    """Sum many equal terms of one sign, as on a blank slide: the worst case for float32."""
    x = from_numpy(np.full((1, 3, 6 * side, 6 * side), np.float32(0.7)), dtype).stop_grad()
    weight, shape = _noise(dtype, 8, 3, 3, 3), geometry(x, 3, 1, 1, 1)
    return lambda: jt.grad(convolve(x, weight, None, 1, shape).sum(), [weight]), "ours"


def _wide(dtype: str) -> str:
    """Return the dtype of the weights that go with maps of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


def _max_pool(dtype: str, side: int) -> Any:
    x = _noise(dtype, 1, CHANNELS, side, side + 3)
    return _passes(lambda: max_pool2d(x, 3, 2, 1), [x]), "ours"


def _streamed(dtype: str, side: int) -> Any:
    """Stream two phases of nine tiles. The layers are smooth, so that rounding flips nothing."""
    net = nn.Sequential(
        nn.Conv(3, 16, 3, 2, 1, bias=False),
        nn.BatchNorm(16),
        nn.silu,
        nn.Conv(16, 16, 3, 1, 1, groups=16),
        nn.Conv(16, 8, 3, 1, 1),
        nn.silu,
        lambda x: x.mean([2, 3]),
        nn.Linear(8, 4),
    )
    parameters = list(filter(trainable, net.parameters()))
    for parameter in net.parameters():
        own = _noise("float32", *parameter.shape) / 4 + 0.1 if trainable(parameter) else parameter
        parameter.assign(cast(own, _wide(dtype)).sync())
    stream = Stream(net, -(-side // 2), dtype=dtype, tf32=False)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 3, side + side // 3, side + 9), np.uint8)
    return _passes(lambda: stream(pixels), parameters), "Stream"


#: Each job, its dtypes, and whether it may use cuDNN.
JOBS: dict[str, tuple[Job, Sequence[str], bool]] = {
    "depthwise 3x3": (partial(_convolution, 3, 1, CHANNELS), ("float32", "bfloat16"), True),
    "depthwise 7x7": (partial(_convolution, 7, 1, CHANNELS), ("float32",), True),
    "depthwise 3x3x3": (_depthwise_3d, ("float32", "bfloat16"), True),
    "max-pool 3x3": (_max_pool, ("float32",), True),
    "dense 3x3": (partial(_convolution, 3, 1, 1), tuple(TOLERANCES), True),
    "dense 3x3, no cuDNN": (partial(_convolution, 3, 1, 1), ("float32", "bfloat16"), False),
    "grouped 3x3 stride 2": (partial(_convolution, 3, 2, 4), ("float32", "bfloat16"), True),
    "dense 1x1": (partial(_convolution, 1, 1, 1), tuple(TOLERANCES), True),
    "blank image": (_blank, ("float32",), True),
    "streamed step": (_streamed, ("float32", "bfloat16"), True),
}


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    before, os.environ[cudnn_trials.SWITCH] = os.environ.get(cudnn_trials.SWITCH, ""), "0"
    try:
        yield
    finally:
        os.environ[cudnn_trials.SWITCH] = before


def _values(job: Job, dtype: str, side: int) -> tuple[list[Any], str]:
    run, kernels = job(dtype, side)
    jt.sync(results := list(run()))
    wide = (var if var.dtype == "float64" else var.float32() for var in results)
    return [var.numpy().astype(float) for var in wide], kernels


def _seconds(job: Job, dtype: str, side: int) -> float:
    """Time a job, as the fastest of three runs, the first of which compiles."""
    run, times = job(dtype, side)[0], []
    for _ in range(3):
        start = time.perf_counter()
        jt.sync(list(run()), True)
        times.append(time.perf_counter() - start)
    return min(times)


def check_gpu(on_gpu: Scope, sides: tuple[int, int] = SIDES) -> Iterator[Row]:
    """Yield a row per job and dtype. Outside `on_gpu()`, Jittor must be on the CPU.

    The CPU's float64 results are the reference.
    """
    for name, (job, dtypes, with_cudnn) in JOBS.items():
        want = _values(job, "float64", sides[0])[0]
        for dtype in dtypes:
            try:
                with contextlib.nullcontext() if with_cudnn else _without_cudnn(), on_gpu():
                    got, kernels = _values(job, dtype, sides[0])
                    seconds = _seconds(job, dtype, sides[1])
            except (RuntimeError, MemoryError) as error:
                yield Row(name, dtype, failure=" ".join(str(error).split())[-300:])
                continue
            pairs = zip(got, want, strict=True)
            errors = [np.linalg.norm(ours - exact) / np.linalg.norm(exact) for ours, exact in pairs]
            yield Row(name, dtype, kernels, float(np.max(errors)), seconds)
