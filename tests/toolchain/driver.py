"""A front for the C++ compiler that precompiles headers and builds each Jittor op once.

Run as `driver.py FOLDER COMPILER ARGUMENT...`. It starts for every compile, so it imports little.
"""

import fcntl
import hashlib
import os
import sys

STANDARD = "".join(
    f"#include <{name}>\n"
    for name in (
        *("algorithm", "cmath", "cstdint", "cstdio", "cstdlib", "cstring", "functional"),
        *("iomanip", "iostream", "limits", "list", "map", "memory", "set", "sstream"),
        *("stdexcept", "string", "unordered_map", "unordered_set", "vector"),
    )
)
#: Every CPU op defines these two before its first include.
OP_START = "#define JIT 1\n#define JIT_cpu 1\n"
OP_HEADER = f'{OP_START}{STANDARD}#include "var.h"\n#include "fused_op.h"\n'
LINKING = ("-l", "-L", "-Wl,", "-shared", "-fuse-ld")


def run(*command):
    if status := os.waitstatus_to_exitcode(
        os.waitpid(os.posix_spawnp(command[0], command, os.environ), 0)[1]
    ):
        sys.exit(max(status, 1))


def build_once(folder, key, suffix, build):
    """The file that `build(path)` writes for this key. Others that want it wait for the first."""
    stem = os.path.join(folder, hashlib.sha256(repr(key).encode()).hexdigest()[:24])
    with open(f"{stem}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(stem + suffix):
            build(f"{stem}.draft")
            os.rename(f"{stem}.draft", stem + suffix)
    return stem + suffix


def precompiled(folder, compiler, flags, text):
    """Arguments that put `text`, compiled with these flags, in front of a source."""
    flags = [flag for flag in flags if not flag.startswith(LINKING) and flag != "-c"]

    def build(draft):
        header = draft.removesuffix(".draft") + ".h"
        with open(header, "w") as file:
            file.write(text)
        run(compiler, *flags, "-w", header, "-o", draft)

    return "-include", build_once(folder, (flags, text), ".h.gch", build).removesuffix(".gch")


def compile_op(folder, compiler, source, flags, output):
    with open(source) as file:
        text = file.read()
    header = OP_HEADER if text.lstrip().startswith(OP_START) else STANDARD

    def build(draft):
        included = precompiled(folder, compiler, flags, header)
        run(compiler, *included, source, *flags, "-o", draft)

    built = build_once(folder, (flags, text), ".so", build)
    if os.path.lexists(output):
        os.unlink(output)
    os.link(built, output)


def main(folder, compiler, *arguments):
    is_op = arguments[:1] == ("--op",)
    if is_op:  # Jittor passes the script that we replace and the compiler, before the rest
        arguments = arguments[3:]
    sources = [name for name in arguments if name.endswith((".cc", ".cpp"))]
    if len(sources) != 1 or arguments[-2:-1] != ("-o",):
        os.execvp(compiler, [compiler, *arguments])
    flags = [flag for flag in arguments[:-2] if flag != sources[0]]
    if is_op:
        compile_op(folder, compiler, sources[0], flags, arguments[-1])
    elif "-include" not in flags and "-x" not in flags:  # nvcc's own steps name a language
        # Standard headers read none of a program's macros, so many programs share one build.
        shared = [flag for flag in flags if flag.startswith(("-std", "-O", "-f", "-m", "-g"))]
        run(compiler, *precompiled(folder, compiler, shared, STANDARD), *arguments)
    else:
        os.execvp(compiler, [compiler, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
