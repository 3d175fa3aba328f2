"""An arena is filled with NaN before each tile, so that no stale value passes for a right one."""

from unittest import mock

from jt_stream.kernels import memory
from jt_stream.stream.exec.workspace import Workspace


def poisoned_arenas(run=Workspace.run):
    def poisoned(workspace, program, host, key):
        if isinstance(workspace._arena, memory.HostArena):
            block = workspace._block
            workspace._arena._bytes[: block.start] = 0xFF
            if not block.holds(key):
                start = block.place(key, program.retained_bytes)
                workspace._arena._bytes[start : start + program.retained_bytes] = 0xFF
        run(workspace, program, host, key)

    return mock.patch.object(Workspace, "run", poisoned)
