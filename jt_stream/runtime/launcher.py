"""Reads this process's MPI rank from `mpirun`, and ends the whole job when one rank fails."""

from __future__ import annotations

import atexit
import ctypes
import os
import subprocess
import sys
import tempfile
from typing import NoReturn

# Python does not tell its exit handlers the status, but the C library does. The newest handler runs
# first, and so before Jittor's MPI_Finalize.
_LEAVE_ON_FAILURE = b"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static void leave(int status, void*) { if (status) fflush(nullptr), _exit(status); }
static const int registered = on_exit(leave, nullptr);
"""


def under_mpirun() -> bool:
    """Return whether `mpirun` started this process, by the same test as Jittor's."""
    return "OMPI_COMM_WORLD_SIZE" in os.environ


def rank() -> int:
    return int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))


def size() -> int:
    return int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))


def local_rank() -> int:
    return int(os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", 0))


def abort(status: int) -> NoReturn:
    """Exit at once. A normal exit would wait in MPI_Finalize for ranks that wait for this one."""
    try:
        sys.stderr.flush()
        sys.stdout.flush()
    finally:
        os._exit(status)


def abort_on_errors() -> None:
    """Make a failing rank end the job. Jittor replaces `sys.excepthook`, so this runs at exit."""

    def check() -> None:
        if hasattr(sys, "last_value"):
            abort(1)
        if jittor := sys.modules.get("jittor"):
            with tempfile.TemporaryDirectory(dir=jittor.flags.cache_path) as folder:
                build = [jittor.flags.cc_path, "-shared", "-fPIC", "-xc++", "-", "-o", "leave.so"]
                subprocess.run(build, input=_LEAVE_ON_FAILURE, cwd=folder, check=True)
                ctypes.CDLL(os.path.join(folder, "leave.so"))

    atexit.register(check)
