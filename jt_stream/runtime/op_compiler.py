"""Compiles Jittor's CPU ops faster, with precompiled headers and Jittor's own flags.

Jittor runs `python asm_tuner.py --cc_path=COMPILER ARGUMENT...` for each op. That parses the same
headers every time, and filters the assembly through Python, which few ops need. This script
replaces `python` in that command. It starts for every op, so it imports little.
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
#: Every CPU op defines these two macros before its first include.
OP_START = "#define JIT 1\n#define JIT_cpu 1\n"
OP_HEADER = f'{OP_START}{STANDARD}#include "var.h"\n#include "fused_op.h"\n'
LINKING = ("-l", "-L", "-Wl,", "-shared", "-fuse-ld")
#: Marks the lines of a source whose assembly Jittor changes.
TUNED = "@begin"


def run(*command: str) -> None:
    _, status = os.waitpid(os.posix_spawnp(command[0], command, os.environ), 0)
    if status:
        sys.exit(max(os.waitstatus_to_exitcode(status), 1))


def build_once(folder: str, key: object, suffix: str, command: list[str], text: str = "") -> str:
    """Run a compiler command once per `key`, under a file lock, and return its output's path.

    If `text` is given, it is saved as a header beside the output and is the command's source.
    """
    stem = os.path.join(folder, hashlib.sha256(repr(key).encode()).hexdigest()[:24])
    with open(f"{stem}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(stem + suffix):
            if text:
                with open(f"{stem}.h", "w") as file:
                    file.write(text)
            run(*command, *[f"{stem}.h"] * bool(text), "-o", f"{stem}.draft")
            os.rename(f"{stem}.draft", stem + suffix)
    return stem + suffix


def precompiled(folder: str, compiler: str, flags: list[str], text: str) -> tuple[str, str]:
    """Precompile `text` as a header, and return the compiler arguments that include it."""
    flags = [flag for flag in flags if not flag.startswith(LINKING) and flag != "-c"]
    built = build_once(folder, (flags, text), ".h.gch", [compiler, *flags, "-w"], text)
    return "-include", built.removesuffix(".gch")


def op_command(folder: str, compiler: str, source: str, text: str, flags: list[str]) -> list[str]:
    """Return the command that compiles an op whose source is `text`, without its `-o` argument."""
    header = OP_HEADER if text.lstrip().startswith(OP_START) else STANDARD
    # Each set of flags costs a header of 100 MB, so drop include paths that it does not read.
    core = [flag for flag in flags if not flag.startswith("-I") or _has_core_headers(flag[2:])]
    return [compiler, *precompiled(folder, compiler, core, header), source, *flags]


def _has_core_headers(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in ("var.h", "Python.h"))


def main(script: str, *arguments: str) -> None:
    if script.endswith("asm_tuner.py") and arguments[-2] == "-o" and arguments[-1].endswith(".so"):
        compiler, source, *flags, _, output = arguments
        with open(source, errors="replace") as file:
            text = file.read()
        if TUNED not in text:
            os.makedirs(folder := os.path.join(os.path.dirname(output), "headers"), exist_ok=True)
            compiler = compiler.removeprefix("--cc_path=")
            return run(*op_command(folder, compiler, source, text, flags), "-o", output)
    os.execv(sys.executable, [sys.executable, script, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
