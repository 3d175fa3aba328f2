"""Keeps Jittor's log out of a command's output. Its errors still show, as does a crash.

Jittor writes from C++ while it holds Python's lock, so the filter is a process: this file.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator

COMPILING = "jt-stream: compiling kernels for this machine. Later runs start from the cache."
#: Jittor's notes and warnings, perhaps in colour, and what is left of a line once they are gone.
LOG = re.compile(r"(\x1b\[[\d;]*m)*(\[[iw] \d{4} |\s*$)")
END = "\0end"


@contextlib.contextmanager
def jittor_filtered(announce: bool) -> Iterator[None]:
    """Pass stderr through the filter. `sys.stderr` bypasses it, so bars still see a terminal."""
    line = [sys.executable, "-I", "-S", __file__, COMPILING * announce]
    with contextlib.ExitStack() as stack:
        real = stack.enter_context(open(os.dup(2), "w", 1, sys.stderr.encoding, "backslashreplace"))
        if sys.stderr is sys.__stderr__:
            stack.enter_context(contextlib.redirect_stderr(real))
        with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=real, process_group=0) as child:
            assert child.stdin
            os.dup2(child.stdin.fileno(), 2)
            try:
                yield
            finally:
                os.dup2(real.fileno(), 2)
                child.stdin.write(f"\n{END}\n".encode())  # Jittor's workers keep the pipe open


def _filter(announcement: str) -> None:
    with open(0, errors="backslashreplace") as lines:
        for line in lines:
            if line.startswith(END):
                return
            if line.startswith("Compiling "):
                print(announcement, end="\n" * bool(announcement), flush=True)
                announcement = ""
            elif not LOG.match(line):
                print(line, end="", flush=True)


if __name__ == "__main__":
    _filter(sys.argv[1])
