"""Runs the shipped kernel source in programs of its own, in place of `jt.code`.

Fresh outputs start as all ones, which is NaN in every float type.
"""

import contextlib
import ctypes
import os
import struct
import subprocess
from pathlib import Path
from unittest import mock

import jittor as jt
import numpy as np

from jt_stream.kernels import launch
from jt_stream.runtime import toolkit
from jt_stream.stream.exec import tile_buffer as piece

HERE = Path(__file__).parent
SANITISE = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
SETTINGS = {
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    "OMP_NUM_THREADS": "3",
    "OMP_WAIT_POLICY": "passive",
}


def memory_of(var):
    """A Var's bytes, writable. NumPy has no bfloat16, so they are reached by address."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * var.nbytes).from_address(var.raw_ptr))


def allocate_poisoned(shape, dtype):
    var = launch.allocate(shape, dtype)
    memory_of(var)[:] = 0xFF
    return var


class Rig:
    gpu = False
    #: Each call runs once per entry, as (backwards, elements past alignment). All must agree.
    runs = ((0, 0),)
    prefix = ()

    def __init__(self, folder):
        self.folder, self.programs = folder, {}
        self.repeats, self.seconds = 0, 0.0

    def compiler(self):
        """The command that builds a source file that follows it."""
        raise NotImplementedError

    def edit(self, text):
        return text

    @contextlib.contextmanager
    def installed(self):
        with (
            mock.patch.object(launch, "execute", self.execute),
            mock.patch.object(launch, "_cuda_is_on", return_value=self.gpu),
            mock.patch.object(piece, "allocate", allocate_poisoned),
        ):
            yield

    def _program(self, text):
        if text not in self.programs:
            path = self.folder / f"kernel{len(self.programs)}"
            source = path.with_suffix(".cpp")
            source.write_text(text + (HERE / "launcher.cpp").read_text())
            subprocess.run([*self.compiler(), source, "-o", path], check=True)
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

    def _run(self, text, call, outputs, backwards, skew):
        path, process = self._program(text)
        numbers = np.array(call.numbers, float).tobytes()
        process.stdin.write(struct.pack("3Q", backwards, self.repeats, len(numbers)) + numbers)
        for buffers, contents in ((call.reads, map(memory_of, call.reads)), (call.writes, outputs)):
            process.stdin.write(struct.pack("Q", len(buffers)))
            for var, content in zip(buffers, contents, strict=True):
                element = var.nbytes // max(var.numel(), 1)
                process.stdin.write(struct.pack("2Q", skew * element, var.nbytes))
                process.stdin.write(content.tobytes())
        process.stdin.flush()
        results = [process.stdout.read(var.nbytes) for var in call.writes]
        if len(time := process.stdout.read(4)) < 4:
            process.communicate()
            raise AssertionError(path.with_suffix(".log").read_text())
        self.seconds += struct.unpack("f", time)[0] / 1e3 / max(self.repeats, 1)
        return results

    def execute(self, source, call):
        text = self.edit(launch.translation_unit(source, call.dtype, call.expression, self.gpu))
        fresh = call.writes[0].location() == "none"
        outputs = [memory_of(var) for var in call.writes]
        if fresh:
            for output in outputs:
                output[:] = 0xFF
        first, *others = (self._run(text, call, outputs, *run) for run in self.runs)
        agree = all(other == first for other in others)
        assert agree, "the result depends on the order of the threads or on alignment"
        for output, result in zip(outputs, first, strict=True):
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

    def compiler(self):
        common = jt.flags.cc_path, f"-I{HERE / 'include'}", "-DJTS_LARGEST_GRID=37", "-DRIG_CUDA"
        threads = self.folder / "threads.o"
        if not threads.exists():
            command = [*common, "-O2", "-fcf-protection=none", "-c", HERE / "threads.cpp"]
            subprocess.run([*command, "-o", threads], check=True)
        return *common, "-std=c++14", "-fno-strict-aliasing", *SANITISE, threads


class CudaOnCard(Rig):
    """The CUDA kernels built by nvcc alone, under a tool of compute-sanitizer if one is named."""

    gpu, runs = True, ((0, 0), (0, 1))

    def __init__(self, folder, tool=None, arch="native"):
        super().__init__(folder)
        self.toolkit, self.tool, self.arch = toolkit.find(), tool, arch
        if tool:  # its reports must stay out of the results, which go to standard output
            self.prefix = (
                *(self.toolkit.root / "bin/compute-sanitizer", f"--tool={tool}"),
                *("--error-exitcode=1", f"--log-file={folder}/{tool}.%p.report"),
            )

    def compiler(self):
        flags = "-x", "cu", f"-arch={self.arch}", "--use_fast_math", "-lineinfo", "-w", "-DRIG_CUDA"
        return self.toolkit.nvcc, *flags

    def close(self):
        if not super().close():
            reports = (path.read_text() for path in self.folder.glob("*.report"))
            raise AssertionError("".join(reports) or "a launcher failed")
