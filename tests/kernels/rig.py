"""Runs the shipped kernel source in sanitised programs of its own, in place of `jt.code`.

Every buffer is a heap block of exactly its size, so AddressSanitizer sees any stray access. Fresh
outputs start as all ones, which is NaN in every float type.
"""

import os
import struct
import subprocess

import jittor as jt
import numpy as np

from jt_stream.kernels.launch import COMPILER_FLAGS, translation_unit

MAIN = r"""
#include <cstdio>
static size_t number() { size_t n; if (fread(&n, 8, 1, stdin) != 1) exit(0); return n; }
struct Blocks {
    std::vector<void*> data;
    std::vector<size_t> sizes;
    Blocks() {
        for (size_t count = number(); count--;) {
            sizes.push_back(number());
            data.push_back(malloc(sizes.back()));
            if (fread(data.back(), 1, sizes.back(), stdin) != sizes.back()) exit(1);
        }
    }
    ~Blocks() { for (void* block : data) free(block); }
};
int main() {
    for (;;) {
        Blocks reads, writes, numbers;
        jts::run(reads.data.data(), writes.data.data(), (double*)numbers.data[0]);
        for (size_t i = 0; i < writes.data.size(); i++)
            fwrite(writes.data[i], 1, writes.sizes[i], stdout);
        fflush(stdout);
    }
}
"""


class Rig:
    def __init__(self, folder, vector_bytes=None):
        self.folder, self.programs = folder, {}
        self.flags = [] if vector_bytes is None else [f"-DJTS_VECTOR_BYTES={vector_bytes}"]

    def _program(self, text):
        if text not in self.programs:
            path = self.folder / f"kernel{len(self.programs)}"
            command = [
                *(jt.flags.cc_path, "-x", "c++", "-", "-o", path, "-std=c++14", "-march=native"),
                *(*COMPILER_FLAGS.split(), "-O0", "-fopenmp", "-Wno-psabi", *self.flags),
                *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
            ]
            subprocess.run(command, input=text + MAIN, text=True, check=True)
            settings = {
                "OMP_NUM_THREADS": "3",
                "OMP_WAIT_POLICY": "passive",
                "ASAN_OPTIONS": "detect_leaks=0",
            }
            pipe = subprocess.PIPE
            self.programs[text] = subprocess.Popen(
                path, stdin=pipe, stdout=pipe, stderr=pipe, env=os.environ | settings
            )
        return self.programs[text]

    def execute(self, source, call):
        program = self._program(translation_unit(source, call.dtype, call.expression))
        in_place = call.writes[0].location() != "none"
        reads = [var.numpy().tobytes() for var in call.reads]
        writes = [
            var.numpy().tobytes() if in_place else b"\xff" * var.nbytes for var in call.writes
        ]
        for blocks in (reads, writes, [np.array(call.numbers, float).tobytes()]):
            program.stdin.write(struct.pack("Q", len(blocks)))
            for block in blocks:
                program.stdin.write(struct.pack("Q", len(block)) + block)
        program.stdin.flush()
        for var in call.writes:
            data = program.stdout.read(var.nbytes)
            assert len(data) == var.nbytes, program.stderr.read().decode()
            var.data[...] = np.frombuffer(data, str(var.dtype)).reshape(tuple(var.shape))

    def close(self):
        for program in self.programs.values():
            program.communicate()
