"""A GPU on which nothing is computed, for counting the work of steps at full size.

Jittor stays on the CPU. Streams plan, lower and run as on a GPU, but each kernel returns at once.
"""

import contextlib
import ctypes
from unittest import mock

import jittor as jt

from jt_stream.kernels.calls import launch, native
from jt_stream.kernels.convolution import cudnn_trials
from jt_stream.kernels.device import cuda_runtime, transfers
from jt_stream.stream.exec import cache
from jt_stream.stream.storage import arenas
from tests.rig.gpu import LateGpu

NOTHING = ctypes.cast(ctypes.CDLL(None).pthread_self, ctypes.c_void_p).value


class DryGpu(LateGpu):
    def __init__(self, free):
        super().__init__(free)
        #: Every kernel that was called, and the numbers of every problem that cuDNN was given.
        self.kernels, self.problems = {}, set()

    def take(self, size):
        return 2**44

    def copy(self, direction, target, source, size, stream):
        self.moved[direction] += size

    def clear(self, target, size):
        pass


def _execute(call):
    for var in call.writes:
        if var.location() == "none" and var.sync(False, False).nbytes < 2**24:
            ctypes.memset(var.raw_ptr, 1, var.nbytes)  # zeros would pass for no gradient


@contextlib.contextmanager
def dry_gpu(free=80 * 2**30, with_library=True):
    runtime, compiled = DryGpu(free), launch.entry_points

    def entry_points(kernels):
        is_loop = any(kernel.source is native.LOOP for kernel in kernels)
        return compiled(kernels) if is_loop else [NOTHING] * len(kernels)

    class NotedCall(launch.Call):
        def __init__(self, source, function, dtype, arguments):
            super().__init__(source, function, dtype, arguments)
            runtime.kernels[self.kernel] = None
            if function.startswith("library_"):
                runtime.problems.add(tuple(arguments[0]))

    def location(var, real=jt.Var.location):
        return real(var).replace("cpu", "device")  # so that all that we read of a Var is counted

    cache.clear()
    with (
        mock.patch.multiple(cuda_runtime, runtime=lambda: runtime, is_in_use=lambda: True),
        mock.patch.multiple(launch, execute=_execute, entry_points=entry_points, Call=NotedCall),
        mock.patch.object(launch, "_cuda_is_on", lambda: True),
        mock.patch.multiple(cudnn_trials, is_loaded=lambda: with_library, is_sound=lambda *_: 1),
        mock.patch.object(jt.Var, "location", location),
    ):
        try:
            yield runtime
        finally:
            for clear in (
                cache.clear,
                transfers.shared_transfers.cache_clear,
                arenas.release,
                jt.gc,
            ):
                clear()
