"""The compiled forms of the CUDA kernels."""

import functools
from collections import defaultdict

import jittor as jt
import numpy as np
from jittor import nn

import jt_stream as js
from jt_stream.intercept.nests import leaves
from jt_stream.kernels.calls import launch
from jt_stream.kernels.calls.operands import Epilogue, View, Window
from jt_stream.kernels.convolution import methods
from jt_stream.kernels.movement import batches
from jt_stream.kernels.pooling import max_pool
from tests import masked, mixed
from tests.rig.dry_gpu import dry_gpu
from tests.whole import Net, trainables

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


#: With the channels last: one for each size of patch, and one whose rows are taken in turn.
PATCHES = [*TUNED[:5], ((4, 2), (2, 1)), ((9, 13), (1, 1))]


def _launch_planar(dtype, forms):
    def view(kind=dtype):
        return View.of(jt.empty((1, 2, 4, 4), kind))

    x, computed = view(), launch.FLOATS[dtype][1]
    windows = [(Window(*form), 1) for form in forms]
    for window, ins in (*windows, (Window((3, 3), (3, 3)), 1), (Window((3, 3)), 2)):
        shape = (2, ins, *window.kernel)
        filters = methods.Filters(jt.empty(shape, computed), 2 // ins)
        for back in (False, True):
            filters.apply(x, window, back, Epilogue(view()))
        sums = jt.empty(shape, "float64"), jt.empty(2, "float64")
        methods.filter_grad(x, x, window, *sums, add=False)
    for code in ("uint8", "int32"):
        max_pool.forward(x, window, Epilogue(view()), view(code), True)
        max_pool.input_grad(x, view(code), window, Epilogue(view()))
        max_pool.locate(view(code).var, window, (4, 4))
    for pixel in ("uint8", "float32") if dtype == "float32" else ():
        draws, affine = jt.empty((1, 6), "int32"), jt.empty((2, 2), "float64")
        batches.batch(view(pixel).var, draws, 0, 1, affine, 0)


def _launch_patches(dtype, forms):
    x = View.channels_last(jt.empty((1, 16, 1, 8), dtype), (1, 8, 4, 4))
    for kernel, stride in (*forms, ((3, 3), (3, 3))):
        window, shape = Window(kernel, stride), (8, 1, *kernel)
        filters = methods.Filters(jt.empty(shape, launch.FLOATS[dtype][1]), 8)
        for back in (False, True):
            filters.apply(x, window, back, Epilogue(x))
        sums = jt.empty(shape, "float64"), jt.empty(8, "float64")
        methods.filter_grad(x, x, window, *sums, add=False)


def _blocks(self, x):
    """Apply the layers of MobileNets and ConvNeXts, with padding, averaging and dropout."""
    x = self.each(nn.relu6(self.stem(self.pad(x))))
    y = nn.layer_norm(x.permute(0, 2, 3, 1), (8,), self.scale, self.scale)
    x = x + self.linear(nn.gelu(y)).permute(0, 3, 1, 2)
    return self.drop(self.pool(x * x.mean([2, 3], keepdims=True).sigmoid()))


def _stream_networks(dtype):
    rng, wide = np.random.default_rng(0), launch.FLOATS[dtype][1]
    layers = {"stem": nn.Conv(3, 8, 3), "each": nn.Conv(8, 8, 3, groups=8), "scale": jt.ones(8)}
    layers |= {"linear": nn.Linear(8, 8), "drop": nn.Dropout(0.5, is_train=True)}
    layers |= {"pad": nn.ReflectionPad2d(1), "pool": nn.AvgPool2d(3, 2, ceil_mode=True)}
    for module, shape, mask in (
        (Net(_blocks, **layers), mixed.SHAPE, None),
        (mixed.network(rng), mixed.SHAPE, None),
        (masked.network(rng), masked.SHAPE, masked.blobs()),
    ):
        getattr(module, wide)()
        results = js.Stream(module, 24, dtype=dtype, mask=mask)(np.zeros(shape, np.uint8))
        with jt.flag_scope(no_fuse=1):
            jt.grad(sum(y.sum() for y in leaves(results)), list(trainables(module).values()))


def kernels_of(work):
    with dry_gpu() as gpu:
        work()
    return list(gpu.kernels)


def every_kernel(dtype):
    def work():
        _launch_planar(dtype, TUNED + AWKWARD)
        _launch_patches(dtype, PATCHES)
        _stream_networks(dtype)

    return kernels_of(work)


def all_in_one(kernels):
    """Join the kernels into one source per dtype, since nvcc takes seconds to start."""
    calls = defaultdict(lambda: defaultdict(dict))
    for kernel in kernels:
        calls[kernel.dtype][kernel.source][kernel.expression] = None

    def joined(sources):
        parts = [
            f"namespace part{i} {{ {source}\n"
            "void all(void* const* reads, void* const* writes, const double* numbers) {\n"
            f"{';'.join(expressions)}; }} }}\n"
            for i, (source, expressions) in enumerate(sources.items())
        ]
        uses = "".join(f"part{i}::all(buffers, buffers, numbers); " for i in range(len(parts)))
        return "".join(parts) + (
            "void none(void* const* buffers, const double* numbers) { " + uses + "}\n"
            "void keep(const T*, I never, double* numbers) {\n"
            "if (never) none((void**)numbers, numbers); }"
        )

    return {dtype: joined(sources) for dtype, sources in calls.items()}


def compile_in_parallel():
    """Have Jittor compile the kernels that are tested alone, on all cores."""
    kernels = kernels_of(functools.partial(_launch_patches, "float32", PATCHES))
    for dtype in launch.FLOATS:
        forms = [((k, k), (s, s)) for kind, k, s, _ in REAL_VALUED if kind == dtype]
        forms = TUNED + AWKWARD if dtype == "float32" else forms
        kernels += kernels_of(functools.partial(_launch_planar, dtype, forms))
    with jt.flag_scope(use_cuda=1):
        launch.entry_points(kernels)
