"""Arenas and new blocks are filled with NaN, so that no stale value passes for a right one."""

import contextlib
from unittest import mock

from jt_stream.kernels.device import memory
from jt_stream.stream.exec.workspace import Workspace


@contextlib.contextmanager
def poisoned_arenas(run=Workspace.run):
    def poisoned(workspace, program, host, key):
        if isinstance(workspace._arena, memory.HostArena):
            block = workspace._block
            workspace._arena.bytes[: block.start] = 0xFF
            if not block.holds(key):
                start = block.place(key, program.retained_bytes)
                workspace._arena.bytes[start : start + program.retained_bytes] = 0xFF
        run(workspace, program, host, key)

    def fresh(block, size, values=None, make=memory.HostMemory.__init__):
        make(block, size, values)
        if values is None and type(block) is memory.HostMemory:
            block.bytes[:] = 0xFF

    with (
        mock.patch.object(Workspace, "run", poisoned),
        mock.patch.object(memory.HostMemory, "__init__", fresh),
    ):
        yield
