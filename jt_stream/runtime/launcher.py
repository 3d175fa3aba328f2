"""What `mpirun` says of this process, and how one rank ends the whole job."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
from typing import Any, NoReturn


def under_mpirun() -> bool:
    """As Jittor decides it."""
    return "OMPI_COMM_WORLD_SIZE" in os.environ


def rank() -> int:
    return int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))


def size() -> int:
    return int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))


def abort(status: int) -> NoReturn:
    """An orderly exit would wait in MPI_Finalize for ranks that wait for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    # mpirun waits for whoever holds our output open, as Jittor's compiling workers do.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(status)


def abort_on_errors() -> None:
    report = sys.excepthook

    def hook(*error: Any) -> None:
        try:
            report(*error)
        finally:
            abort(1)

    sys.excepthook = hook
