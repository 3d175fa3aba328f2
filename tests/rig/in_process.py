"""The CUDA kernels on the host, optimised and in this process, for whole networks.

The native loop calls them as it would on a GPU. There are no sanitisers.
"""

import contextlib
import ctypes
import hashlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jittor as jt
import numpy as np

from jt_stream.kernels.calls import launch, native
from jt_stream.kernels.convolution import cudnn, cudnn_trials
from jt_stream.stream.exec import cache
from tests.rig.poison import poisoned_arenas
from tests.rig.programs import ENTRY, FAST_LINKER, HERE, memory_at

GLUE = """
namespace jts { namespace {
void* borrow(size_t bytes, size_t&) {
    void* memory;
    return cudaMalloc(&memory, bytes), memset(memory, 0xff, bytes);
}
void give_back(void* memory, size_t, size_t) { cudaFree(memory); }
} }
extern "C" void* entry() { return (void*)jts::run; }
"""
FLAGS = (
    *("-std=c++14", "-fno-strict-aliasing", "-fcf-protection=none", "-fPIC", "-shared", "-w"),
    *(f"-I{HERE / 'include'}", "-DJTS_LARGEST_GRID=100000", *FAST_LINKER),
)


@contextlib.contextmanager
def float64_by_library():
    """Make the imitation of cuDNN take float64 in the place of float32."""
    with (
        mock.patch.multiple(cudnn, TYPES=("float64",), has_filter_grad=lambda *_: True),
        mock.patch.object(cudnn_trials, "is_sound", lambda *_: True),
    ):
        yield


class InProcess:
    def __init__(self, folder, optimised=False):
        """With `optimised`, each kernel takes a few seconds to compile."""
        self.folder, self._entries = folder, {}
        self._flags = ("-O3", "-march=native", "-fopenmp-simd") if optimised else ("-O0",)
        self._threads = folder / "libthreads.so"
        command = jt.flags.cc_path, *FLAGS, "-O2", HERE / "threads.cpp", "-o", self._threads
        subprocess.run(command, check=True)

    def _build(self, text):
        path = self.folder / (
            hashlib.sha256(repr((text, self._flags)).encode()).hexdigest() + ".so"
        )
        if not path.exists():
            path.with_suffix(".cpp").write_text(text + GLUE)
            sources = path.with_suffix(".cpp"), self._threads
            subprocess.run(
                [jt.flags.cc_path, *FLAGS, *self._flags, *sources, "-o", path], check=True
            )
        entry = ctypes.CDLL(path).entry
        entry.restype = ctypes.c_void_p
        return entry()

    def entry_points(self, kernels, compiled=launch.entry_points):
        if any(kernel.source is native.LOOP for kernel in kernels):
            return compiled(kernels)
        if new := list({kernel.text for kernel in kernels} - self._entries.keys()):
            with ThreadPoolExecutor(2) as pool:
                self._entries.update(zip(new, pool.map(self._build, new), strict=True))
        return [self._entries[kernel.text] for kernel in kernels]

    def execute(self, call):
        for var in call.writes if call.writes[0].location() == "none" else ():
            memory_at(var.raw_ptr, var.nbytes)[:] = 0xFF
        reads, writes = (
            (ctypes.c_void_p * len(own))(*(var.raw_ptr for var in own))
            for own in (call.reads, call.writes)
        )
        numbers = np.array(call.numbers, float).ctypes.data_as(ctypes.POINTER(ctypes.c_double))
        ENTRY(self.entry_points([call.kernel])[0])(reads, writes, numbers, None)

    @contextlib.contextmanager
    def installed(self):
        """Make ops and Streams take their CUDA path, with the imitation of cuDNN."""
        cache.clear()
        with (
            mock.patch.multiple(launch, execute=self.execute, entry_points=self.entry_points),
            mock.patch.object(launch, "_cuda_is_on", lambda: True),
            mock.patch.object(cudnn_trials, "is_loaded", lambda: True),
            poisoned_arenas(),
        ):
            try:
                yield
            finally:
                cache.clear()
