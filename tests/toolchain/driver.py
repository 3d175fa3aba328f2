"""A front for the C++ compiler that precompiles headers and builds each Jittor op once.

Run as `driver.py FOLDER COMPILER ARGUMENT...`, beside a copy of the package's `op_compiler.py`.
"""

import os
import sys

from op_compiler import STANDARD, build_once, op_command, precompiled, run


def compile_op(folder, compiler, source, flags, output):
    with open(source) as file:
        text = file.read()
    built = build_once(
        folder, (flags, text), ".so", op_command(folder, compiler, source, text, flags)
    )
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
