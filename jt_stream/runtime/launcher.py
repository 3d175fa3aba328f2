"""What `mpirun` says of this process, and how one rank ends the whole job."""

from __future__ import annotations

import atexit
import os
import sys
from typing import NoReturn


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
    os._exit(status)


def abort_on_errors() -> None:
    """At exit, since Jittor replaces `sys.excepthook`. It also notes the status of `sys.exit`."""

    def check() -> None:
        status = getattr(getattr(sys.modules.get("jittor"), "hooks", None), "exit_code", None)
        if hasattr(sys, "last_value") or status:
            abort(status if isinstance(status, int) and 0 < status < 256 else 1)

    atexit.register(check)
