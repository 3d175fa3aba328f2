"""An arena is filled with NaN before each tile, so that no stale value passes for a right one."""

from unittest import mock

from jt_stream.kernels import memory
from jt_stream.stream.exec.workspace import Workspace


def poisoned_arenas(run=Workspace.run):
    def poisoned(workspace, program, host):
        if isinstance(workspace._arena, memory.HostArena):
            workspace._arena._bytes[:] = 0xFF
        run(workspace, program, host)

    return mock.patch.object(Workspace, "run", poisoned)
