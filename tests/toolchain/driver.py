"""A wrapper of the C++ compiler that precompiles headers and builds each Jittor op once.

Run as `driver.py FOLDER COMPILER ARGUMENT...`, beside a copy of the package's `op_compiler.py` and
the folder `include` that `headers.py` writes. It starts for every op, so it imports little.
"""

import os
import sys

from op_compiler import OP_HEADER, OP_START, STANDARD, build_once, op_command, precompiled, run

LIGHT_HEADERS = os.path.join(os.path.dirname(__file__), "include")
#: Leaves wide characters and `std::stoi` out of the standard headers, which saves instantiations.
NARROW = "#include <bits/c++config.h>\n" + "".join(
    f"#undef _GLIBCXX_USE_{name}\n" for name in ("C99_STDLIB", "C99_WCHAR", "WCHAR_T")
)
OPS = "op_register", "array_op", "binary_op", "broadcast_to_op", "code_op", "reduce_op", "unary_op"
LIGHT_OP_HEADER = (
    f"{NARROW}{OP_HEADER}#include <assert.h>\n#include <omp.h>\n#include <sys/mman.h>\n"
    + "".join(f'#include "ops/{name}.h"\n' for name in OPS)
)


def is_light(text, flags):
    """Return whether an op is for the CPU, and needs nothing beyond the light headers."""
    lines = (line.split() for line in text.splitlines() if line.lstrip().startswith("#include "))
    return (
        text.lstrip().startswith(OP_START)
        and "-DHAS_CUDA" not in flags
        and all(
            name in LIGHT_OP_HEADER or os.path.exists(os.path.join(LIGHT_HEADERS, name.strip('"')))
            for _, name, *_ in lines
        )
    )


def compile_op(folder, compiler, source, flags, output):
    with open(source) as file:
        text = file.read()
    if is_light(text, flags):
        own = [f"-I{LIGHT_HEADERS}", *(flag for flag in flags if not flag.startswith("-I"))]
        command = [compiler, *precompiled(folder, compiler, own, LIGHT_OP_HEADER), source, *own]
    else:
        command = op_command(folder, compiler, source, text, flags)
    built = build_once(folder, (flags, text), ".so", command)
    if os.path.lexists(output):
        os.unlink(output)
    os.link(built, output)


def compile_other(folder, compiler, source, flags, output):
    """Compile a file of Jittor's core, or a program of `tests/rig`."""
    if os.path.basename(os.path.dirname(output)) == "obj_files":
        # The core schedules ops and computes nothing, so it can do with less optimisation.
        is_binding = os.path.basename(source).startswith(("pyjt_", "gen_ops_", "test_"))
        flags = [("-Og" if is_binding else "-O1") if flag == "-O2" else flag for flag in flags]
    is_rig = source.endswith(".cpp") and "-c" not in flags
    # Standard headers read none of a program's macros, so many programs share one build.
    shared = [flag for flag in flags if flag.startswith(("-std", "-O", "-f", "-m", "-g"))]
    header = precompiled(folder, compiler, shared, NARROW * is_rig + STANDARD)
    run(compiler, *header, source, *flags, "-o", output)


def main(folder, compiler, *arguments):
    is_op = arguments[:1] == ("--op",)
    if is_op:  # Jittor passes the script that we replace and the compiler, before the rest
        arguments = arguments[3:]
    sources = [name for name in arguments if name.endswith((".cc", ".cpp"))]
    is_plain = len(sources) == 1 and arguments[-2:-1] == ("-o",)
    if not is_plain or (not is_op and {"-include", "-x"} & {*arguments}):  # nvcc's steps have -x
        os.execvp(compiler, [compiler, *arguments])
    flags = [flag for flag in arguments[:-2] if flag != sources[0]]
    (compile_op if is_op else compile_other)(folder, compiler, sources[0], flags, arguments[-1])


if __name__ == "__main__":
    main(*sys.argv[1:])
