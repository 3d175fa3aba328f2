"""The compiled forms of the CUDA kernels."""

from collections import defaultdict
from unittest import mock

import jittor as jt

from jt_stream.kernels import (
    batches,
    border,
    convolution,
    copy,
    launch,
    libraries,
    max_pool,
    norms,
    pixels,
    planes,
    resample,
    statistics,
    unfold,
)
from jt_stream.kernels.operands import Epilogue, View, Window

#: The depthwise filters that the benchmarks time, as (kernel, stride).
TUNED = [
    ((3, 3), (1, 1)),
    ((3, 3), (2, 2)),
    ((5, 5), (1, 1)),
    ((5, 5), (2, 2)),
    ((7, 7), (1, 1)),
    ((13, 13), (1, 1)),
    ((31, 31), (1, 1)),
    ((1, 11), (1, 1)),
]
#: Even sizes, a single tap, unequal strides, and the most shared memory that any form takes.
AWKWARD = [((4, 2), (2, 1)), ((1, 1), (2, 2)), ((15, 15), (2, 2))]
#: What is tested on real values, as (dtype, kernel, stride, dilation).
REAL_VALUED = [
    ("float32", 3, 1, 1),
    ("float16", 3, 2, 1),
    ("bfloat16", 7, 1, 1),
    ("float16", 3, 1, 2),
    ("float64", 31, 1, 1),
    ("float64", 15, 2, 1),
]


def _launch_on_statistics(dtype):
    running, moments = jt.empty((1, 2, 3), "float64"), jt.empty((2, 1, 2), "float64")
    table, vector, groups = jt.empty((1, 2), dtype), jt.empty(2, dtype), jt.zeros((2, 1), "int32")
    statistics.join("sum", [moments], 1, jt.empty((1, 2, 3), "float64"))
    statistics.result("sum", running, groups, dtype)
    statistics.seed("sum", running, groups, table, 1, dtype)
    norms.forward(moments, norms.Grouping(1), vector, vector, 1e-5, dtype)
    norms.backward(moments, norms.Grouping(1), vector, moments, [table, table])
    norms.follow(moments, vector, vector, 0.1)
    copy.flag_overflow(moments, jt.empty((1, 1), "float64"))
    with mock.patch.object(planes, "allocate", jt.empty):
        planes.aim([jt.empty((1, 2), "float64")], 1, jt.empty((1, 2), dtype))


def _launch_all(dtype, forms):
    def view(kind=dtype):
        return View.of(jt.empty((1, 2, 4, 4), kind))

    x, epilogue, computed = view(), Epilogue(view()), launch.FLOATS[dtype][1]
    windows = [(Window(*form), 1) for form in forms]
    for window, ins in (*windows, (Window((3, 3), (3, 3)), 1), (Window((3, 3)), 2)):
        shape = (2, ins, *window.kernel)
        filters = convolution.Filters(jt.empty(shape, computed), 2 // ins)
        filters.forward(x, window, epilogue)
        filters.input_grad(x, window, epilogue)
        sums = jt.empty(shape, "float64"), jt.empty(2, "float64")
        convolution.filter_grad(x, x, window, *sums, add=False)
    if dtype != "float64" and libraries.are_loaded():
        libraries.convolve(x, jt.empty(shape, computed), 1, window, False, epilogue, False)
        libraries.filter_grad(x, x, window, *sums, False, False)
    if dtype == computed:
        _launch_on_statistics(dtype)
    for code in ("uint8", "int32"):
        max_pool.forward(x, window, epilogue, view(code).var, True)
        max_pool.input_grad(x, view(code).var, window, epilogue)
        max_pool.locate(view(code).var, window, (4, 4))
    for total in sums:
        copy.narrow(total, dtype)
    copy.copy(x, epilogue)
    copy.pick(x, jt.empty((4, 4), "int32"), epilogue)
    for pixel in ("uint8", "uint16", "float32", "float64"):
        copy.normalise(view(pixel), jt.empty((2, 2), "float64"), x)
    for pixel in ("uint8", "float32") if dtype == "float32" else ():
        draws, affine = jt.empty((1, 6), "int32"), jt.empty((2, 2), "float64")
        batches.batch(view(pixel).var, draws, 0, 1, affine, 0)
    for other in {"float32": ("float16", "bfloat16")}.get(dtype, (dtype, computed)):
        copy.convert(view(other), epilogue, 2.0)
    border.extend(x, epilogue, (0, 0), (4, 4), ((0, 0), (0, 0)), False, False)
    border.average(x, (0, 0), window, (4, 4), epilogue, (0, 0), False, False)
    pixels.activate(x, "gelu", epilogue)
    pixels.drop(x, (0, 0), jt.empty(2, computed), 0.5, epilogue)
    numbers = jt.empty((4, 2), "int32")
    pixels.gather(x, numbers, numbers, epilogue)
    pixels.multiply(x, x, (1, 1, 1), (False, False), epilogue)
    for other in {"float32": ("float32", "float16", "bfloat16")}.get(dtype, (dtype, computed)):
        resample.resample(view(other), 0, numbers, jt.empty((4, 2), computed), (0, 0), epilogue)
    unfold.unfold(x, window, epilogue)
    unfold.unpool(x, x, (window, window), (4, 4), ((0, 0),) * 3, False, epilogue)
    planes.apply(x, None, None, None, epilogue)
    planes.attention_grad(x, x, jt.empty((1, 4), computed), False, epilogue)
    with (
        mock.patch.object(pixels, "allocate", jt.empty),
        mock.patch.object(planes, "allocate", jt.empty),
    ):
        pixels.standardise(x, 1e-5, epilogue)
        planes.sums(x)


def all_in_one(dtype):
    """A source with every kernel in it, since nvcc spends seconds on Jittor's headers per op."""
    calls = defaultdict(list)
    with (
        mock.patch.object(launch, "_cuda_is_on", return_value=True),
        mock.patch.object(
            launch, "execute", lambda call: calls[call.kernel.source].append(call.kernel.expression)
        ),
    ):
        _launch_all(dtype, TUNED + AWKWARD)
    parts = [
        f"namespace part{i} {{ {source}\n"
        "void all(void* const* reads, void* const* writes, const double* numbers) {\n"
        f"{';'.join(expressions)}; }} }}\n"
        for i, (source, expressions) in enumerate(calls.items())
    ]
    uses = "".join(f"part{i}::all(buffers, buffers, numbers); " for i in range(len(parts)))
    return "".join(parts) + (
        "void none(void* const* buffers, const double* numbers) { " + uses + "}\n"
        "void keep(const T*, I never, double* numbers) {\n"
        "if (never) none((void**)numbers, numbers); }"
    )


def compile_in_parallel():
    """Put the tested kernels in one lazy graph, which Jittor compiles on all cores."""
    results, execute = [], launch.execute

    def keep(call):
        execute(call)
        results.append(call.writes[0].clone())

    with mock.patch.object(launch, "execute", keep):
        for dtype in launch.FLOATS:
            forms = [((k, k), (s, s)) for kind, k, s, _ in REAL_VALUED if kind == dtype]
            _launch_all(dtype, TUNED + AWKWARD if dtype == "float32" else forms)
    jt.sync(results, True)
