"""Runs the shipped kernel source in programs of its own, in place of `jt.code`.

The native loop runs a tile's calls as ever, with entry points that lead to those programs. Fresh
outputs start as all ones, which is NaN in every float type.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import struct
import subprocess
from pathlib import Path
from unittest import mock

import jittor as jt
import numpy as np

from jt_stream.kernels.calls import launch, native
from jt_stream.kernels.calls.operands import length_of
from jt_stream.runtime import toolkit
from jt_stream.runtime.op_compiler import build_once
from jt_stream.stream.exec import cache
from tests.rig.poison import poisoned_arenas

HERE = Path(__file__).parent
FAST_LINKER = ["-fuse-ld=gold"] * bool(shutil.which("ld.gold"))
SANITISE = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", *FAST_LINKER
SETTINGS = {
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    "OMP_NUM_THREADS": "3",
    "OMP_WAIT_POLICY": "passive",
}


ENTRY = ctypes.CFUNCTYPE(
    None, *[ctypes.POINTER(ctypes.c_void_p)] * 2, ctypes.POINTER(ctypes.c_double), ctypes.c_void_p
)

GLUE = """
void rig_run(void* const* reads, void* const* writes, const double* numbers) {
    jts::run(reads, writes, numbers, nullptr);
}
#ifdef RIG_CUDA
void* rig_borrow(size_t bytes);
namespace jts { namespace {
void* borrow(size_t bytes, size_t&) { return rig_borrow(bytes); }
void give_back(void*, size_t, size_t) {}
} }
#endif
"""


def memory_at(address, size):
    """View memory as writable bytes. Vars are read so too, since NumPy has no bfloat16."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def itemsize(dtype):
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


class SizedCall(launch.Call):
    """A call whose numbers end with the length of each operand, for the entry point to read."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.numbers += [length_of(operand) for operand in (*self.reads, *self.writes)]


class Rig:
    gpu = False
    #: Each call runs once per entry, as (backwards, elements past alignment). All must agree.
    runs = ((0, 0),)
    prefix = ()

    def __init__(self, folder):
        self.folder, self.programs = folder, {}
        self.repeats, self.seconds = 0, 0.0

    def compiler(self):
        """Return the compiler's command, without its source file."""
        raise NotImplementedError

    def edit(self, text):
        return text

    @contextlib.contextmanager
    def installed(self):
        entries, failures = {}, []
        compiled, run_table = launch.entry_points, native.CallTable.run

        def entry(kernel, reads, writes, numbers, _):
            try:
                addresses = reads[: len(kernel.reads)] + writes[: len(kernel.writes)]
                lengths = numbers[kernel.numbers : kernel.numbers + len(addresses)]
                parts = zip(addresses, lengths, kernel.reads + kernel.writes, strict=True)
                operands = [memory_at(a, int(n) * itemsize(kind[0])) for a, n, kind in parts]
                if not failures:
                    self._call(kernel, operands, numbers[: kernel.numbers])
            except BaseException as error:  # it cannot pass through the loop
                failures.append(error)

        def entry_points(kernels):
            if any(kernel.source is native.LOOP for kernel in kernels):
                return compiled(kernels)
            for kernel in set(kernels) - entries.keys():
                entries[kernel] = ENTRY(functools.partial(entry, kernel))
            return [ctypes.cast(entries[kernel], ctypes.c_void_p).value for kernel in kernels]

        def run(table, linkage):
            seconds = run_table(table, linkage)
            if failures:
                raise failures.pop()
            return seconds

        cache.clear()
        with (
            mock.patch.multiple(launch, execute=self.execute, entry_points=entry_points),
            mock.patch.multiple(launch, Call=SizedCall, _cuda_is_on=lambda: self.gpu),
            mock.patch.object(native.CallTable, "run", run),
            poisoned_arenas(),
        ):
            try:
                yield
            finally:
                cache.clear()

    @functools.cached_property
    def _shared(self):
        """The objects that all programs link."""
        built = self.folder / "launcher.o"
        subprocess.run([*self.compiler(), "-c", HERE / "launcher.cpp", "-o", built], check=True)
        return [built]

    @property
    def _programs_folder(self):
        return self.folder.parents[1] if "PYTEST_XDIST_WORKER" in os.environ else self.folder

    def _program(self, text):
        if text not in self.programs:
            path = self.folder / f"kernel{len(self.programs)}"
            source = path.with_suffix(".cpp")
            source.write_text(text + GLUE)
            # All workers and rigs of one test run share the programs that any of them has built.
            command = list(map(str, [*self.compiler(), source, *self._shared]))
            key = self.compiler(), text, os.environ.get("PYTEST_XDIST_TESTRUNUID")
            path.symlink_to(build_once(str(self._programs_folder), key, ".program", command))
            self.programs[text] = path, None
        path, process = self.programs[text]
        if process is None or process.poll() is not None:
            pipe = subprocess.PIPE
            with path.with_suffix(".log").open("w") as log:
                command, settings = [*self.prefix, path], os.environ | SETTINGS
                process = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=log, env=settings
                )
            self.programs[text] = path, process
        return path, process

    def _run(self, kernel, operands, numbers, backwards, skew):
        path, process = self._program(self.edit(kernel.text))
        numbers = np.array(numbers, float).tobytes()
        # Operands that are one buffer stay so. Maps for vectors and for cuDNN stay aligned.
        places = [(own.ctypes.data, own.size) for own in operands]
        buffers, kinds = list(dict.fromkeys(places)), kernel.reads + kernel.writes
        named = list(map(buffers.index, places))
        is_aligned = "CHANNELS_LAST = 1" in kernel.source or "cudnn.h" in kernel.source
        process.stdin.write(struct.pack("3Q", backwards, self.repeats, len(numbers)) + numbers)
        process.stdin.write(struct.pack("Q", len(buffers)))
        for first in map(places.index, buffers):
            step = 16 if is_aligned else itemsize(kinds[first][0])
            process.stdin.write(struct.pack("2Q", skew * step, operands[first].size))
            process.stdin.write(operands[first].tobytes())
        reads, writes = named[: len(kernel.reads)], named[len(kernel.reads) :]
        for part in (reads, writes, writes):
            process.stdin.write(struct.pack(f"{len(part) + 1}Q", len(part), *part))
        process.stdin.flush()
        results = [process.stdout.read(output.size) for output in operands[len(kernel.reads) :]]
        if len(time := process.stdout.read(4)) < 4:
            process.communicate()
            raise AssertionError(path.with_suffix(".log").read_text())
        self.seconds += struct.unpack("f", time)[0] / 1e3 / max(self.repeats, 1)
        return results

    def execute(self, call):
        fresh = call.writes[0].location() == "none"
        operands = [memory_at(var.raw_ptr, var.nbytes) for var in (*call.reads, *call.writes)]
        for output in operands[len(call.reads) :] if fresh else ():
            output[:] = 0xFF
        self._call(call.kernel, operands, call.numbers[: call.kernel.numbers])

    def _call(self, kernel, operands, numbers):
        first, *others = (self._run(kernel, operands, numbers, *run) for run in self.runs)
        agree = all(other == first for other in others)
        assert agree, "the result depends on the order of the threads or on alignment"
        for output, result in zip(operands[len(kernel.reads) :], first, strict=True):
            output[:] = np.frombuffer(result, np.uint8)

    def close(self):
        """End the programs, which start again when needed. Returns whether all ended well."""
        running = [process for _, process in self.programs.values() if process]
        for process in running:
            if process.poll() is None:
                process.communicate()
        self.programs = {text: (path, None) for text, (path, _) in self.programs.items()}
        return not any(process.returncode for process in running)


class Cpu(Rig):
    """The C++ kernels under AddressSanitizer and UBSan, at any vector width."""

    def __init__(self, folder, vector_bytes=None):
        super().__init__(folder)
        self.flags = [] if vector_bytes is None else [f"-DJTS_VECTOR_BYTES={vector_bytes}"]

    def compiler(self):
        flags = *launch.COMPILER_FLAGS.split(), "-O0", "-fopenmp", "-Wno-psabi", *self.flags
        return jt.flags.cc_path, "-std=c++14", "-march=native", *flags, *SANITISE


class CudaOnHost(Rig):
    """The CUDA kernels on the host, under the same sanitisers. It gives no timings.

    Grids are limited to a few blocks, so that the way to launch any number of them is in use.
    """

    gpu, runs = True, ((0, 0), (1, 1))

    _flags = (
        f"-I{HERE / 'include'}",
        "-DJTS_LARGEST_GRID=37",
        "-DRIG_CUDA",
    )

    def compiler(self):
        # -Og compiles as fast as -O0 does, and its programs run several times faster.
        flags = "-std=c++14", "-Og", "-fno-strict-aliasing"
        return jt.flags.cc_path, *self._flags, *flags, *SANITISE

    @functools.cached_property
    def _shared(self):
        built, flags = self.folder / "threads.o", (*self._flags, "-O2", "-fcf-protection=none")
        command = jt.flags.cc_path, *flags, "-c", HERE / "threads.cpp", "-o", built
        subprocess.run(command, check=True)
        return [*super()._shared, built]


class CudaOnGpu(Rig):
    """The CUDA kernels built by nvcc alone, under a tool of compute-sanitizer if one is named."""

    gpu, runs = True, ((0, 0), (0, 1))
    _shared = (HERE / "launcher.cpp",)  # nvcc takes every file after `-x cu` for source

    def __init__(self, folder, tool=None, arch="native"):
        super().__init__(folder)
        self.toolkit, self.tool, self.arch = toolkit.find(), tool, arch
        if tool:  # its reports must stay out of the results, which go to standard output
            self.prefix = (
                *(self.toolkit.root / "bin/compute-sanitizer", f"--tool={tool}"),
                *("--error-exitcode=1", f"--log-file={folder}/{tool}.%p.report"),
            )

    def compiler(self):
        flags = "-x", "cu", f"-arch={self.arch}", "-lineinfo", "-w", "-DRIG_CUDA"
        return self.toolkit.nvcc, *flags

    def close(self):
        if not super().close():
            reports = (path.read_text() for path in self.folder.glob("*.report"))
            raise AssertionError("".join(reports) or "a launcher failed")
